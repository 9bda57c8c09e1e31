"""Fit a problem to `wide_pool`."""

import functools
import math
from dataclasses import replace

import triton.language as tl

from ...problem.pool import PoolProblem
from ...problem.strided import Strided
from ...runtime.device import Device
from ...runtime.steps import Launch
from ..common import arguments
from ..common.arguments import CHANNELS
from ..family import PlanBuilder, Refusal, cdiv
from . import jobs
from .jobs import Way
from .wide import wide_pool

_MIN_TAPS = 16
_UNROLL = 4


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


def _merged(tensor: Strided, walked: int) -> Strided:
    kept, whole = tensor.sizes[: 3 + walked], tensor.sizes[3 + walked :]
    return replace(tensor, sizes=(*kept, *[1] * (len(whole) - 1), math.prod(whole))) if whole else tensor


def _build(builder: PlanBuilder, problem: PoolProblem, name: str, tile: tuple[int, int, int]) -> None:
    walked, last = _walked(problem), jobs.channels_last(problem)
    window = [jobs.slide(problem, axis, False) for axis in problem.window]
    lengths = [axis.filter for axis in problem.window[:walked]]
    lengths += [problem.taps // math.prod(lengths)] * (walked < len(window))
    counts = [size // tile[2] if axis == CHANNELS else size for axis, size in enumerate(problem.sizes)]
    vector_axis = CHANNELS if last else None if walked else len(counts) - 1
    options = {"num_warps": 8 if math.prod(tile) > 2048 else 4}
    merged = replace(problem, source=problem.source.mapped(lambda tensor: _merged(tensor, walked)))
    with jobs.job(builder, merged, window, counts, vector_axis) as job:
        taps = problem.taps if last or walked else arguments.vector_length(problem.taps)
        args = (
            job,
            tuple(window[:walked]),
            tuple(map(arguments.divisor, lengths)),
            taps,
            *map(tl.constexpr, (*tile, _UNROLL)),
        )
        builder.steps.append(Launch(name, wide_pool, cdiv(math.prod(counts), tile[0]), args, options))


def _fills(problem: PoolProblem, device: Device) -> bool:
    """Whether the results alone give every processor work."""
    return math.prod(problem.sizes) >= 2048 * device.processors


def _tiles(problem: PoolProblem, device: Device) -> list[tuple[int, int, int]]:
    """The likely best first: the one with the most taps that still loops a few times before it must reduce."""
    tiles = [(1, 1024, 1), (16, 64, 1), (64, 8, 1)]
    if jobs.channels_last(problem):
        tiles = []
        for area, taps, most in ((4096, 256, 16), (2048, 32, 64), (2048, 8, 64), (1024, 1, 256)):
            channels = math.gcd(most, problem.sizes[CHANNELS])
            tiles.append((area // taps // channels, taps, channels))
        if _fills(problem, device):
            tiles.insert(0, tiles.pop())
    return sorted(tiles, key=lambda tile: 3 * tile[1] > problem.taps and tile[1])


def suits(problem: PoolProblem, device: Device) -> bool:
    """Whether it beats a patch: for a window that covers its image, unless a lane can unroll that in vectors."""
    unrolls = jobs.channels_last(problem) and problem.taps <= 64 and _fills(problem, device)
    return all(axis.output == 1 for axis in problem.window) and not unrolls


def ways(problem: PoolProblem, device: Device) -> list[Way | Refusal]:
    if problem.pooling.backward:
        return [Refusal("pool_wide", "it runs forward only")]
    if problem.taps < _MIN_TAPS:
        return [Refusal("pool_wide", f"a window of fewer than {_MIN_TAPS} taps is too small to share among threads")]
    names = {
        f"pool_wide_{'x'.join(map(str, tile))}": tile for tile in _tiles(problem, device) if tile[1] < 2 * problem.taps
    }
    return [Way(name, functools.partial(_build, problem=problem, name=name, tile=tile)) for name, tile in names.items()]
