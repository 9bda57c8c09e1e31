"""Pooling through ATen."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...problem.indices import coordinates, no_winner, positions
from ...problem.pool import PoolProblem
from ...problem.window import Window
from .fused import pad_by, read_factor, tensor_of


def _padded(x: torch.Tensor, window: Window, fill: float = 0) -> torch.Tensor:
    """ATen takes neither uneven padding, nor more of it than half a window."""
    return pad_by(x, [(axis.left, axis.reach - axis.input - axis.left) for axis in window], fill)


def _largest(x: torch.Tensor, window: Window) -> tuple[torch.Tensor, torch.Tensor]:
    """Each window's maximum, and its row-major place in the padded image."""
    lead = (1,) * (3 - len(window))
    padded = _padded(x, window, -math.inf)
    taps, stride, dilation = (
        lead + each for each in zip(*((a.filter, a.stride, a.dilation) for a in window), strict=True)
    )
    volumes = padded.reshape(-1, 1, *lead, *padded.shape[3:])
    best, place = F.max_pool3d(volumes, taps, stride, 0, dilation, return_indices=True)
    sizes = (*x.shape[:3], *(axis.output for axis in window))
    return best.view(sizes), place.view(sizes)


def _maximum(problem: PoolProblem, x: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    window = problem.window
    best, place = _largest(x if problem.propagate_nan else x.nan_to_num(-math.inf, math.inf, -math.inf), window)
    indices = []
    if problem.indices:
        touches, first = _largest(torch.ones_like(x[:1, :1, :1]), window)
        place = torch.where(best == -math.inf, first, place)  # a tie with the padding
        where = coordinates(best)
        digits = torch.unravel_index(place, [axis.reach for axis in window])
        taps = [(at - o * axis.stride) // axis.dilation for at, o, axis in zip(digits, where[3:], window, strict=True)]
        for tensor, numbering in problem.indices:
            terms = zip((*where, *taps), (*numbering.per_window, *numbering.per_tap), strict=True)
            index = sum((at * step for at, step in terms), torch.tensor(numbering.offset))
            indices.append(torch.where(touches == 1, index, no_winner(tensor.dtype)))
    if not problem.dtype.is_floating_point:
        best = best.clamp(min=torch.iinfo(problem.dtype).min)
    return best, indices


def _divisors(problem: PoolProblem, dtype: torch.dtype) -> torch.Tensor:
    counts = torch.tensor(problem.divisor or 1, dtype=dtype)
    for axis in () if problem.divisor else problem.window:
        low, high = problem.counted(axis)
        at = torch.arange(axis.output)[:, None] * axis.stride + torch.arange(axis.filter) * axis.dilation - axis.left
        counts = counts[..., None] * ((at >= low) & (at < high)).sum(1).clamp(min=1)
    return counts


def _sums(x: torch.Tensor, window: Window) -> torch.Tensor:
    x = _padded(x, window)
    for dim, axis in enumerate(window, 3):
        x = x.unfold(dim, axis.span, axis.stride)[..., :: axis.dilation].sum(-1)
    return x


def _spread(dy: torch.Tensor, window: Window) -> torch.Tensor:
    """The transpose of `_sums`."""
    for dim, axis in enumerate(window, 3):
        total = dy.new_zeros(*dy.shape[:dim], axis.reach, *dy.shape[dim + 1 :])
        for tap in total.unfold(dim, axis.span, axis.stride)[..., :: axis.dilation].unbind(-1):
            tap += dy
        dy = total
    return pad_by(dy, [(-axis.left, axis.input + axis.left - axis.reach) for axis in window])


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
