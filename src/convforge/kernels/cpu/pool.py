"""Pooling through ATen."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...problem.indices import coordinates, no_winner, positions
from ...problem.pool import PoolProblem
from ...problem.window import Window
from .fused import read_factor, tensor_of
from .windows import Reading, taps_within


def _along(vector: torch.Tensor, dim: int, like: torch.Tensor) -> torch.Tensor:
    return vector.view(-1, *[1] * (like.dim() - 1 - dim))


def _largest(x: torch.Tensor, window: Window) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Each window's maximum, and its coordinates. The last axis goes first, which keeps ties in row-major order."""
    found: list[torch.Tensor] = []
    for dim, axis in reversed(list(enumerate(window, 3))):
        reading = Reading.of(axis, every_tap=False)
        own, image = reading.axis, reading.gather(x, dim, -math.inf)
        lines = image.reshape(-1, 1, own.input, math.prod(x.shape[dim + 1 :]))
        x, place = F.max_pool2d(lines, (own.filter, 1), (own.stride, 1), 0, (own.dilation, 1), return_indices=True)
        x = x.view(*image.shape[:dim], own.output, *image.shape[dim + 1 :])
        at = reading.positions[place.view(x.shape) // lines.shape[-1]].clamp(0, axis.input - 1)
        found = [at, *(inner.gather(dim, at) for inner in found)]
    return x, found


def _maximum(problem: PoolProblem, x: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    window = problem.window
    best, found = _largest(x if problem.propagate_nan else x.nan_to_num(-math.inf, math.inf, -math.inf), window)
    indices, where, taps, touches = [], coordinates(best), [], torch.tensor(True)
    for dim, (axis, at) in enumerate(zip(window, found, strict=True) if problem.indices else (), 3):
        first, count = (_along(each, dim, best) for each in taps_within(axis, 0, axis.input))
        tap = (at + axis.left - where[dim] * axis.stride) // axis.dilation
        taps.append(torch.where(best == -math.inf, first, tap))  # a tie with the padding
        touches = touches & (count > 0)
    for tensor, numbering in problem.indices:
        terms = zip((*where, *taps), (*numbering.per_window, *numbering.per_tap), strict=True)
        index = sum((at * step for at, step in terms), torch.tensor(numbering.offset))
        indices.append(torch.where(touches, index, no_winner(tensor.dtype)))
    if not problem.dtype.is_floating_point:
        best = best.clamp(min=torch.iinfo(problem.dtype).min)
    return best, indices


def _divisors(problem: PoolProblem, dtype: torch.dtype) -> torch.Tensor:
    counts = torch.tensor(problem.divisor or 1, dtype=dtype)
    for axis in () if problem.divisor else problem.window:
        counts = counts[..., None] * taps_within(axis, *problem.counted(axis))[1].clamp(min=1)
    return counts


def _sums(x: torch.Tensor, window: Window) -> torch.Tensor:
    for dim, axis in enumerate(window, 3):
        reading = Reading.of(axis, every_tap=False)
        x = reading.taps(reading.gather(x, dim), dim).sum(-1)
    return x


def _spread(dy: torch.Tensor, window: Window) -> torch.Tensor:
    """The transpose of `_sums`."""
    for dim, axis in enumerate(window, 3):
        reading = Reading.of(axis, every_tap=False)
        total = dy.new_zeros(*dy.shape[:dim], reading.axis.input, *dy.shape[dim + 1 :])
        for tap in reading.taps(total, dim).unbind(-1):
            tap += dy
        dy = reading.scatter(total, dim)
    return dy


def _scattered(problem: PoolProblem, dy: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    places, valid = positions(indices, problem.indices[0].numbering, problem.window)
    dx = dy.new_zeros(problem.sizes)
    dx.flatten(3).scatter_add_(3, places.flatten(3), torch.where(valid, dy, 0).flatten(3))
    return dx


def pool(problem: PoolProblem, arguments: Sequence[Any]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The epilogue's input, and any indices to store."""
    pooling, accumulator = problem.pooling, problem.accumulator
    source = read_factor(arguments, problem.source, accumulator)
    if pooling.maximum and pooling.backward:
        return _scattered(problem, source, tensor_of(arguments, problem.indices[0].tensor)), []
    if pooling.maximum:
        best, indices = _maximum(problem, source if source.is_floating_point() else source.float())
        return best.to(accumulator), indices
    divisors = _divisors(problem, accumulator)
    if not pooling.backward:
        return _sums(source, problem.window) / divisors, []
    if problem.divisor:  # dividing last keeps a sum of integers exact
        return _spread(source, problem.window) / divisors, []
    return _spread(source / divisors, problem.window), []
