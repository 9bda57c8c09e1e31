"""Fit a problem to `patch_pool`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import triton.language as tl

from ...problem.pool import PoolProblem
from ...problem.strided import SECTOR_BYTES, VECTOR_BYTES
from ...problem.window import Axis
from ...runtime.steps import Launch
from ..common.arguments import CHANNELS
from ..family import PlanBuilder, Refusal, cdiv
from . import jobs
from .jobs import Way
from .patch import Walk, patch_pool

_LANES = 128
_MAX_TAPS = 256
_MAX_UNROLLED = 36  # sources; more cost compile time and gain nothing
_MAX_PATCH = 16
_MAX_PHASES = 4


def _is_single(problem: PoolProblem, axis: Axis) -> bool:
    """Going backward from one window, as in global pooling, nothing of its size need be compiled in."""
    return problem.pooling.backward and axis.output == 1 and axis.dilation == 1 and not problem.adaptive


def _sources(problem: PoolProblem, axis: Axis, patch: int) -> tuple[str, int]:
    """The kind of walk, and its length."""
    if not problem.pooling.backward:
        return "forward", (patch - 1) * axis.stride + axis.filter
    if problem.adaptive:
        return "windows", cdiv(axis.output, axis.input) + 1
    if axis.dilation > 1:
        return "dilated", axis.filter
    if patch % axis.stride or axis.output == 1 or (patch == 1 and axis.filter > axis.output):
        return "windows", min(cdiv(axis.filter, axis.stride), axis.output)
    return "phased", max((axis.left + patch - 1) // axis.stride - cdiv(axis.left - axis.filter + 1, axis.stride) + 1, 1)


def _walks(problem: PoolProblem, patch: Sequence[int]) -> tuple[Walk, ...]:
    walks, unrolled = [], 1
    for i in reversed(range(len(patch))):
        kind, sources = _sources(problem, problem.window[i], patch[i])
        unrolled *= sources
        taps = 0 if problem.pooling.backward else math.prod(axis.filter for axis in problem.window[i + 1 :])
        fields = (kind, patch[i], sources, sources if unrolled <= _MAX_UNROLLED else 1, math.prod(patch[i + 1 :]), taps)
        walks.append(Walk(*map(tl.constexpr, fields)))
        if problem.adaptive:  # its windows change with the image
            walks[-1] = walks[-1]._replace(sources=sources, unroll=tl.constexpr(1), inner_taps=taps)
    return tuple(reversed(walks))


def _counts(problem: PoolProblem, patch: Sequence[int], channels: int) -> list[int]:
    return [cdiv(size, each) for size, each in zip(problem.sizes, (1, 1, channels, *patch), strict=True)]


def _build(builder: PlanBuilder, problem: PoolProblem, name: str, patch: Sequence[int], channels: int) -> None:
    last, counts = jobs.channels_last(problem), _counts(problem, patch, channels)
    window = [
        jobs.slide(problem, replace(axis, stride=1), True)._replace(filter=axis.filter)
        if _is_single(problem, axis)
        else jobs.slide(problem, axis, not problem.adaptive)
        for axis in problem.window
    ]
    with jobs.job(builder, problem, window, counts, CHANNELS if last else len(counts) - 1) as job:
        args = (job, _walks(problem, patch), None if last else counts[CHANNELS], *map(tl.constexpr, (_LANES, channels)))
        options = {"num_warps": _LANES // builder.device.warp_size}
        builder.steps.append(Launch(name, patch_pool, cdiv(math.prod(counts), _LANES), args, options))


def _length(problem: PoolProblem, axis: Axis, windows: int) -> int:
    """Of a patch of so many windows; 1 where neighbours would share nothing."""
    if axis.dilation > 1 or windows == 0 or problem.adaptive:
        return 1
    if not problem.pooling.backward:
        return windows if axis.stride < axis.filter else 1
    if axis.output == 1:
        return windows
    return windows * axis.stride if axis.stride <= _MAX_PHASES else 1


def _shapes(problem: PoolProblem) -> list[tuple[tuple[int, int, int], int]]:
    """Windows along each axis, and channels, for a lane; the likely best first.

    A patch saves loads where windows overlap, and spreads a lane's set-up over more stores going backward.
    """
    backward, overlap = problem.pooling.backward, math.prod(max(a.filter / a.stride, 1) for a in problem.window)
    if jobs.channels_last(problem):
        vector = VECTOR_BYTES // max(problem.dtype.itemsize, 2)
        small, large = ((1, 1, 1), vector), ((1, 2, 2), vector // 2)
        return [large, small] if backward or overlap >= 4 or problem.taps > 16 else [small, large]
    # Neighbouring lanes must stay neighbours in memory, so the innermost axis has no patch.
    small, large = ((1, 1, 0), 4), ((1, 4, 0), 2)
    if not backward:
        return [large, small] if overlap >= (2 if problem.indices else 4) else [small, large]
    if all(axis.output == 1 for axis in problem.window):
        return [((0, 0, 0), 16), ((1, 4, 0), 4)]
    # Rows that end inside a sector make a tall patch write partial ones.
    ragged = problem.window[-1].input * problem.dtype.itemsize % SECTOR_BYTES
    if problem.window[-1].stride == 1:
        return [((1, 8, 0), 2), large, small]
    return [small, large] if ragged and not problem.pooling.maximum else [large, small]


def ways(problem: PoolProblem) -> list[Way | Refusal]:
    if not problem.pooling.backward and problem.taps > _MAX_TAPS:
        return [Refusal("pool_patch", f"one lane would read more than {_MAX_TAPS} taps")]
    found: dict[str, Way | Refusal] = {}
    for windows, most in (*_shapes(problem), ((0, 0, 0), 8)):
        axes = zip(problem.window, windows[-len(problem.window) :], strict=True)
        patch = tuple(_length(problem, axis, count) for axis, count in axes)
        channels = math.gcd(most, problem.sizes[CHANNELS])
        name = f"pool_patch_{'x'.join(map(str, (*patch, channels)))}"
        if math.prod(patch) <= _MAX_PATCH:
            found[name] = Way(
                name, functools.partial(_build, problem=problem, name=name, patch=patch, channels=channels)
            )
    return list(found.values())
