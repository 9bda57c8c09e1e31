"""Fit a problem to `wide_pool`."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import triton.language as tl

from ...problem.conv import Operand
from ...problem.pool import PoolProblem
from ...problem.strided import Strided
from ...runtime.device import Device
from ...runtime.steps import Launch
from ..common import arguments
from ..common.arguments import CHANNELS
from ..family import Offer, Recipe, Refusal, cdiv
from . import jobs
from .wide import wide_pool

_MIN_TAPS = 16


def _walked(problem: PoolProblem) -> int:
    """How many axes come before those that the window covers whole and that every source holds as one run."""
    window, count = problem.window, len(problem.window)
    while count:
        axis, i = window[count - 1], 2 + count
        run = math.prod(inner.input for inner in window[count:])
        whole = (axis.output, axis.filter, axis.left, axis.dilation) == (1, axis.input, 0, 1)
        if not whole or any(axis.input > 1 and t.strides[i] != t.strides[-1] * run for t in problem.source.tensors):
            break
        count -= 1
    return count


def _merged(source: Operand, walked: int) -> Operand:
    def merge(tensor: Strided) -> Strided:
        whole = tensor.sizes[3 + walked :]
        return (
            replace(tensor, sizes=(*tensor.sizes[: 3 + walked], *[1] * (len(whole) - 1), math.prod(whole)))
            if whole
            else tensor
        )

    prologue = source.prologue and replace(source.prologue, operands=tuple(map(merge, source.prologue.operands)))
    return Operand(merge(source.tensor), prologue)


def _build(recipe: Recipe, problem: PoolProblem, name: str, tile: tuple[int, int, int], warps: int) -> None:
    walked, last = _walked(problem), jobs.channels_last(problem)
    window = [jobs.slide(problem, axis, False) for axis in problem.window]
    lengths = [axis.filter for axis in problem.window[:walked]]
    lengths += [problem.taps // math.prod(lengths)] * (walked < len(window))
    counts = [size // tile[2] if axis == CHANNELS else size for axis, size in enumerate(problem.sizes)]
    vector_axis = CHANNELS if last else None if walked else len(counts) - 1
    merged = replace(problem, source=_merged(problem.source, walked))
    with jobs.job(recipe, merged, window, counts, vector_axis) as job:
        taps = problem.taps if last or walked else arguments.vector_length(problem.taps)
        args = (
            job,
            tuple(window[:walked]),
            tuple(map(arguments.divisor, lengths)),
            taps,
            *map(tl.constexpr, (*tile, 4)),
        )
        recipe.steps.append(Launch(name, wide_pool, cdiv(math.prod(counts), tile[0]), args, {"num_warps": warps}))


def _shapes(problem: PoolProblem) -> Iterator[tuple[tuple[int, int, int], int]]:
    if jobs.channels_last(problem):
        for area, taps, most, warps in (
            (1024, 1, 256, 4),
            (1024, 2, 128, 4),
            (1024, 4, 64, 4),
            (2048, 8, 64, 4),
            (2048, 32, 64, 4),
            (4096, 64, 64, 8),
            (4096, 128, 32, 8),
            (4096, 256, 16, 8),
        ):
            channels = math.gcd(most, problem.sizes[CHANNELS])
            taps = taps * most // channels if taps > 8 else taps
            yield (max(area // taps // channels, 1), taps, channels), warps
    else:
        for lanes, taps, warps in (
            (64, 8, 4),
            (128, 8, 4),
            (32, 16, 4),
            (64, 16, 4),
            (16, 64, 4),
            (4, 256, 4),
            (8, 256, 4),
            (1, 1024, 4),
            (1, 4096, 8),
        ):
            yield (lanes, taps, 1), warps


def offers(problem: PoolProblem, device: Device) -> Iterator[Offer | Refusal]:
    if problem.pooling.backward:
        yield Refusal("pool_wide", "it runs forward only")
    elif problem.taps < _MIN_TAPS:
        yield Refusal("pool_wide", f"a window of fewer than {_MIN_TAPS} taps is too small to share among threads")
    else:
        for tile, warps in dict.fromkeys(_shapes(problem)):
            name = f"pool_wide_{'x'.join(map(str, tile))}"
            if tile[1] < 2 * problem.taps:
                yield Offer(name, functools.partial(_build, problem=problem, name=name, tile=tile, warps=warps), 1, 1)
