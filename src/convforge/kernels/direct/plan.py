"""Fit a problem to the direct kernels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl

from ...problem.conv import ConvProblem
from ...problem.expression import ElementwiseProblem
from ...problem.geometry import Direction
from ...problem.strided import LINE_BYTES, SECTOR_BYTES, Strided
from ...runtime.compiler import gluon_fault
from ...runtime.device import REGISTERS, Device
from ...runtime.steps import Integer, Launch, map_leaves
from ..common import arguments, splits
from ..common.access import Hook, Target
from ..common.arguments import GROUPS
from ..common.emit import TRITON_TYPES
from ..common.staging import repeats_input, stage
from ..common.sums import Tiling, add_up, routed
from ..family import PlanBuilder, cdiv
from .kernels import Job, direct, direct_taps, direct_weight
from .stencil import Walk, stencil

_LANES = 128
_LEAST_GROUPS = 8  # with fewer, both layouts fill their sectors
_LIGHT_PRODUCTS = 72  # up to which a lane fits half of those registers
_BRIEF_FLOPS = 2e7  # up to which latency sets the time, and gathering a filter costs less than one more launch
_RESIDENT_LANES = 512  # of a processor
# In channels-first backward weight:
_WAVES = 8  # of resident lanes, so that the last is a small part of the whole
_LEAST_PATCHES = 4  # of a lane; fewer take less time than adding up its sums


@dataclass(frozen=True)
class TileConfig:
    walks: tuple[Walk, ...]
    vector: int

    @property
    def name(self) -> str:
        patch, chunk = ("x".join(str(getattr(walk, field)) for walk in self.walks) for field in ("patch", "chunk"))
        return f"direct_{patch}_{chunk}_{self.vector}" + "_spread" * (self.walks[-1].spacing > self.walks[-1].dilation)


def _lies_last(tensor: Strided) -> bool:
    return 0 < tensor.strides[GROUPS] < min((stride for stride in tensor.strides[3:] if stride), default=math.inf)


def groups_innermost(problem: ConvProblem) -> bool:
    """Whether the image is channels-last."""
    return _lies_last(problem.a.tensor)


def _order(problem: ConvProblem, last: bool) -> tuple[int, ...]:
    spatial = range(3, len(problem.sizes))
    return (1, *spatial, 2, GROUPS) if last else (1, GROUPS, 2, *spatial)


def uncrossed(builder: PlanBuilder, problem: ConvProblem) -> ConvProblem:
    """Lanes follow one image's memory, and would use a sector for each element of an image that lies the other way."""
    weight = problem.direction is Direction.BACKWARD_WEIGHT
    a, other = problem.a.tensor, problem.b.tensor if weight else problem.written[0]
    whole = all(any(tensor.strides[3:]) and tensor.strides[GROUPS] for tensor in (a, other))
    if not whole or _lies_last(a) == _lies_last(other) or problem.groups < _LEAST_GROUPS or is_brief(problem):
        return problem
    if weight:
        return replace(problem, b=stage(builder, problem.b, _order(problem, _lies_last(a))))
    return replace(problem, a=stage(builder, problem.a, _order(problem, _lies_last(other))))


def is_brief(problem: ConvProblem) -> bool:
    return problem.flops <= _BRIEF_FLOPS


def _prepared(builder: PlanBuilder, problem: ConvProblem, vector: int) -> ConvProblem:
    """A pass of its own for what the kernel would redo at every tap, and for filters that must load as vectors."""
    order = _order(problem, last := groups_innermost(problem))
    a, b, window = problem.a, problem.b, problem.window
    if repeats_input(problem) or (a.prologue and problem.taps > 2):
        a, window = stage(builder, a, order, window), tuple(axis.padded() for axis in window)
    slow = not is_brief(problem) or (problem.taps > 9 and vector > 1)
    gathered = last and b.tensor.strides[GROUPS] != 1 and slow
    if problem.direction is not Direction.BACKWARD_WEIGHT and (b.prologue or gathered):
        b = stage(builder, b, order)
    return replace(problem, a=a, b=b, window=window)


def _cluster(problem: ConvProblem, vector: int) -> int:
    """Vectors that lie side by side in a program: about a cache line, so that it spans rows that share sources."""
    vectors, size = problem.groups // vector, vector * problem.a.tensor.strides[GROUPS] * problem.dtype.itemsize
    if not groups_innermost(problem):
        return 1
    counts = range(cdiv(LINE_BYTES, size), min(vectors, 4 * LINE_BYTES))
    return next((n for n in counts if vectors % n == 0 and n * size % SECTOR_BYTES == 0), vectors)


def _job(
    problem: ConvProblem, device: Device, tile: TileConfig, hooks: Any, own: Sequence[int], order: Sequence[int]
) -> Job:
    """`own` counts the kernel's digits, which follow the two of the groups. `order` sorts them all, slowest first."""
    cluster, vector_axis = _cluster(problem, tile.vector), GROUPS if groups_innermost(problem) else None
    counts = (problem.groups // tile.vector // cluster, cluster, *own)
    wide = math.prod(counts) > 2**30
    covered = problem.b.tensor.sizes if problem.direction is Direction.BACKWARD_WEIGHT else problem.sizes
    along = vector_axis if vector_axis is not None else len(problem.sizes) - 1
    return Job(
        arguments.factor_hook(problem.a, device, along, aligned=vector_axis is not None),
        arguments.factor_hook(problem.b, device, along, aligned=vector_axis is not None),
        hooks[0],
        hooks[1],
        map_leaves(tl.constexpr, tile.walks),
        problem.a.tensor.sizes[3:],
        covered[3:],
        Integer(math.prod(counts), wide=wide),
        tuple(arguments.divisor(counts[digit], wide) for digit in order),
        tuple(tl.constexpr(order.index(digit)) for digit in range(len(order))),
        cluster,
        tl.constexpr(TRITON_TYPES[problem.accumulator]),
        tl.constexpr(device.overlaps_launches),
    )


def _launch(
    builder: PlanBuilder, tile: TileConfig, body: Any, job: Job, *args: Any, lanes: int = _LANES, resident: int = 0
) -> None:
    """With `resident`, registers are capped so that so many lanes fit a processor."""
    kernel = direct
    if not gluon_fault(builder.device):
        from .laid_out import direct as kernel
    args = (tl.constexpr(body), job, args, tl.constexpr(lanes), tl.constexpr(tile.vector))
    options = {"num_warps": lanes // builder.device.warp_size}
    if resident and builder.device.backend == "cuda":
        options["maxnreg"] = REGISTERS // resident
    builder.steps.append(Launch(tile.name, kernel, cdiv(job.lanes.value, lanes), args, options))


def _resident(problem: ConvProblem, tile: TileConfig) -> int:
    """Backward weight counts on its lanes being resident together, unless they would then spill."""
    sums = math.prod(walk.chunk for walk in tile.walks) * tile.vector
    plain = not (problem.a.prologue or problem.b.prologue) and all(walk.stride == 1 for walk in tile.walks)
    light = (
        plain and problem.dtype.itemsize <= 4 and sums * math.prod(walk.patch for walk in tile.walks) <= _LIGHT_PRODUCTS
    )
    return 0 if sums >= 64 else _RESIDENT_LANES * (2 if light and not groups_innermost(problem) else 1)


def _spatial_order(problem: ConvProblem, first: int) -> list[int]:
    """Channels-last lanes run down the axis that the stencil leaves to a loop, whose sources then stay in L1."""
    order = list(range(first, first + len(problem.window)))
    return order[-1:] + order[:-1] if groups_innermost(problem) else order


def _rebased(problem: ConvProblem, tile: TileConfig) -> TileConfig:
    """Padding that a pass has put into the image is no longer the walk's."""
    walks = (walk._replace(left=axis.left) for walk, axis in zip(tile.walks, problem.window, strict=True))
    return replace(tile, walks=tuple(walks))


def build_taps(builder: PlanBuilder, problem: ConvProblem, tile: TileConfig) -> None:
    last, problem = groups_innermost(problem), _prepared(builder, problem, tile.vector)
    tile = _rebased(problem, tile)
    blocks = [walk.blocks(length) for walk, length in zip(tile.walks, problem.sizes[3:], strict=True)]
    outer, *inner = _spatial_order(problem, 4)
    order = (2, outer, 0, *inner, 1, 3) if last else (2, 0, 1, 3, outer, *inner)
    patched = tuple(3 + i for i, walk in enumerate(tile.walks) if walk.patch > 1)
    tiling, vector_axis = Tiling(patched, (), (*problem.sizes[:3], *blocks)), GROUPS if last else None
    with routed(builder, problem.sizes, problem.results, tiling, vector_axis) as targets:
        hooks = (arguments.epilogue_hook(problem.epilogue, builder.device, vector_axis), targets)
        job = _job(problem, builder.device, tile, hooks, (*problem.sizes[1:3], *blocks), order)
        chunks = math.prod(walk.chunks for walk in tile.walks)
        ragged = any(walk.filter % walk.chunk for walk in tile.walks)
        depth = tl.constexpr(1) if problem.depth == 1 else problem.depth
        _launch(
            builder, tile, direct_taps, job, depth, *map_leaves(tl.constexpr, (*stencil(tile.walks), chunks, ragged))
        )


def patches(problem: ConvProblem, tile: TileConfig) -> list[int]:
    """Of dy, along the batch and each spatial axis."""
    return [problem.batch, *(walk.blocks(axis.output) for walk, axis in zip(tile.walks, problem.window, strict=True))]


@contextmanager
def _sliced(builder: PlanBuilder, problem: ConvProblem, slices: int) -> Iterator[tuple[Hook, tuple[Target, ...]]]:
    """As `splits.sliced`, but a slice is laid out as more filters, so that a lane's groups stay one vector."""
    device, (groups, filters, *rest) = builder.device, problem.sizes
    if slices == 1 and not groups_innermost(problem):
        with routed(builder, problem.sizes, problem.results, vector_axis=None) as targets:
            yield arguments.epilogue_hook(problem.epilogue, device, None), targets
        return
    order = (*range(1, len(problem.sizes)), GROUPS)
    partial = builder.scratch(problem.accumulator, (groups, slices * filters, *rest), order)
    yield Hook(None, (), ()), (arguments.target(partial, device, GROUPS),)
    add_up(builder, partial, slices, order, ElementwiseProblem(problem.sizes, problem.epilogue, problem.results))


def _slices(problem: ConvProblem, device: Device, patches: int, teams: int, team: int) -> int:
    """That are stored. Each takes so many `teams` of `team` lanes, which add up their sums first."""
    steps, resident = cdiv(patches, team), device.processors * _RESIDENT_LANES // team
    most = resident // teams if team == 1 else min(cdiv(_WAVES * resident, teams), cdiv(steps, _LEAST_PATCHES))
    return splits.choices(problem, steps, max(most, 1))[-1]


def build_weight(builder: PlanBuilder, problem: ConvProblem, tile: TileConfig) -> None:
    last, problem = groups_innermost(problem), _prepared(builder, problem, tile.vector)
    tile, device = _rebased(problem, tile), builder.device
    counts, own = patches(problem, tile), (*problem.sizes[1:3], *(walk.chunks for walk in tile.walks))
    # Channels-first, a warp's lanes sum the same taps. Alone, each would store every sum into a sector of its own.
    team = 1 if last else device.warp_size
    slices = _slices(problem, device, math.prod(counts), problem.groups // tile.vector * math.prod(own), team)
    chunks, walk_order = range(5, 5 + len(tile.walks)), (0, *_spatial_order(problem, 1))
    order = (0, 2, *chunks, 1, 3, 4) if last else (0, 1, 3, 4, *chunks, 2)
    args = (
        problem.sizes[1],
        slices * team,
        math.prod(counts),
        tuple(arguments.divisor(counts[digit]) for digit in walk_order),
        tuple(tl.constexpr(walk_order.index(digit)) for digit in range(len(counts))),
        *map_leaves(tl.constexpr, (not last, *stencil(tile.walks))),
    )
    with _sliced(builder, problem, slices) as hooks:
        job, lanes = _job(problem, device, tile, hooks, (slices * team, *own), order), _LANES if last else team
        _launch(builder, tile, direct_weight, job, *args, lanes=lanes, resident=_resident(problem, tile))
