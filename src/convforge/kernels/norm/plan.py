"""Fit a problem to `normalize` and `merge_sets`."""

import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from ...problem.expression import ElementwiseProblem, Expression, Fused, Node, Result
from ...problem.norm import NormProblem
from ...problem.strided import VECTOR_BYTES, Strided
from ...runtime.device import Device
from ...runtime.steps import Bits, Integer, Launch
from ..common import arguments
from ..common.access import Target, View
from ..common.emit import TRITON_TYPES
from ..common.sums import Tiling, add_up, routed
from ..family import PlanBuilder, cdiv
from .kernels import Job, Walk, normalize
from .statistics import Sets, merge_sets
from .tiling import NormTiling

# For each element of a tile: the bytes that a thread has registers to spare for, and those that hide memory's latency.
_HELD_BYTES = 32
_BYTES_IN_FLIGHT = 8


def gathers(problem: NormProblem) -> bool:
    return problem.measures or problem.dweight is not None


def lines(tiling: NormTiling) -> int:
    return math.prod(tiling.lines.tensor.sizes)


def _precise(problem: NormProblem) -> torch.dtype:
    """fp32 needs fp64 to keep its last bits. A pixel's channels are too few to need that, or to pay for it."""
    return torch.float64 if problem.x.dtype == torch.float32 and 0 not in problem.summed else problem.accumulator


def _vectors(tensors: Sequence[Strided | None], device: Device) -> tuple[View, ...]:
    return tuple(arguments.view(tensor, device, 0) for tensor in tensors if tensor is not None)


def _sets(problem: NormProblem, device: Device, running: Sequence[Strided], concluded: Sequence[Strided]) -> Sets:
    has_variance = not problem.measures and not (problem.backward and problem.rstd)
    given = (problem.running_mean, problem.running_var) if has_variance else (problem.mean, problem.rstd)
    saved = (problem.mean, problem.rstd)
    if problem.backward:
        saved = (problem.dbias, problem.dweight) if problem.sets_are_channels else (None, None)
    wide = problem.accumulator.itemsize == 8
    return Sets(
        backward=tl.constexpr(problem.backward),
        center=tl.constexpr(problem.center),
        accumulator=tl.constexpr(TRITON_TYPES[problem.accumulator]),
        precise=tl.constexpr(TRITON_TYPES[_precise(problem)]),
        size=Integer(problem.set_size, wide=True),
        eps=Bits(problem.eps.slot, wide),
        momentum=Bits(problem.momentum.slot, wide),
        blends=tl.constexpr(problem.sets_are_channels),
        has_variance=tl.constexpr(has_variance),
        given=_vectors(given if problem.backward or has_variance else (), device),
        saved=_vectors(saved, device),
        running=_vectors(running, device),
        concluded=_vectors(concluded, device),
    )


def _batch(problem: NormProblem, tiling: NormTiling, whole: bool) -> tuple[int, bool]:
    """The steps that are read together, and whether they are all."""
    tensors = (problem.x, *problem.epilogue.operands)
    fits = tiling.steps * len(tensors) * problem.accumulator.itemsize <= _HELD_BYTES
    if whole and fits and 0 in problem.summed:  # only a pixel's channels take the same steps at every size
        return tiling.steps, True
    in_flight = _BYTES_IN_FLIGHT * (2 if tiling.keeps_columns and problem.backward else 1)  # in half the programs
    return max(in_flight // sum(tensor.dtype.itemsize for tensor in tensors), 1), False


def _walk(tiling: NormTiling, per_part: int, per_set: int, batch: int, resident: bool) -> Walk:
    sizes, counts, summed = tiling.sizes, tiling.counts, tiling.lines.summed
    digits, wide = [-1, *tiling.kept, *tiling.walked], max(*sizes, lines(tiling)) >= 2**30
    vector = math.gcd(sizes[-1], VECTOR_BYTES // min(t.dtype.itemsize for t in tiling.merged.function.operands))

    def numbering(axis: int, stride: int) -> Any:
        """A thread's lines that are neighbours read their statistics as vectors."""
        if axis in summed:
            return None
        if axis == len(sizes) - 1 and stride == 1:
            return tl.constexpr(1)
        return Integer(stride, math.gcd(stride, vector) if tiling.keeps_columns else 1, wide)

    return Walk(
        rows=tl.constexpr(tiling.rows),
        columns=tl.constexpr(tiling.columns),
        sums_rows=tl.constexpr(len(sizes) - 2 in summed),
        sums_columns=tl.constexpr(len(sizes) - 1 in summed),
        wide=tl.constexpr(wide),
        batch=tl.constexpr(batch),
        resident=tl.constexpr(resident),
        digit_of=tuple(tl.constexpr(digits.index(axis)) for axis in range(len(sizes))),
        programs=tuple(map(arguments.divisor, (cdiv(tiling.steps, per_part), *(counts[a] for a in tiling.kept)))),
        steps=tuple(arguments.divisor(counts[axis]) for axis in tiling.walked),
        length=tiling.steps,
        per_part=per_part,
        height=Integer(sizes[-2], wide=wide),
        width=Integer(sizes[-1], vector, sizes[-1] >= 2**31),
        per_set=(arguments.divisor(per_set),) * (per_set > 1),
        numbering=tuple(itertools.starmap(numbering, enumerate(tiling.lines.tensor.strides))),
    )


def _job(problem: NormProblem, tiling: NormTiling, device: Device) -> Job:
    """Without what it writes, which differs between launches."""
    last, (x, weight, bias, *operands) = len(tiling.sizes) - 1, tiling.merged.function.operands
    affine = [arguments.view(tensor, device, last, broadcast=True) for tensor in (weight, bias)]
    return Job(
        measures=tl.constexpr(problem.measures),
        weighs=tl.constexpr(not problem.sets_are_channels),
        steady=tl.constexpr(tiling.steady),
        x=arguments.view(x, device, last),
        weight=(affine[0],) * (problem.weight is not None),
        bias=(affine[1],) * (problem.bias is not None),
        partial=(),
        gradients=(),
        targets=(),
        epilogue=arguments.epilogue_hook(replace(problem.epilogue, operands=tuple(operands)), device, last),
    )


def _gradient_targets(
    builder: PlanBuilder, tiling: NormTiling, sums: Sequence[Result], parts: int
) -> AbstractContextManager[tuple[Target, ...]]:
    """A steady program adds up its own steps, so it has one partial sum, which an axis of parts in front numbers."""
    sizes, counts, last = tiling.sizes, tiling.counts, len(tiling.sizes) - 1
    if not tiling.steady:
        return routed(builder, sizes, sums, Tiling((last - 1,), (last,), counts), last)
    counts = tuple(1 if axis in tiling.walked else count for axis, count in enumerate(counts))

    def with_parts(result: Result) -> Result:
        tensor = replace(result.tensor, sizes=(1, *result.tensor.sizes), strides=(0, *result.tensor.strides))
        return Result(tensor, (0, *(axis + 1 for axis in result.summed)))

    sides = Tiling((last,), (last + 1,), (parts, *counts))
    return routed(builder, (parts, *counts[:-2], *sizes[-2:]), [*map(with_parts, sums)], sides, last + 1)


def _launch(builder: PlanBuilder, label: str, tiling: NormTiling, args: tuple[Job, Sets, Walk], *loops: bool) -> None:
    programs, device = math.prod(each.value for each in args[2].programs), builder.device
    warps = max(tiling.rows * tiling.columns // 8 // device.warp_size, 1)
    constants = map(tl.constexpr, (*loops, device.overlaps_launches))
    # Unless it is given a limit, ptxas for sm_120 spills to stay within 64 registers.
    options = {"num_warps": warps} | ({"maxnreg": 255} if builder.device.arch == 120 else {})
    builder.steps.append(Launch(label, normalize, programs, (*args, *constants), options))


def _merge(builder: PlanBuilder, sets: Sets, partial: Strided, per_set: int) -> None:
    planes, parts, count = partial.sizes
    members, count = parts * per_set, count // per_set
    shape = (256, 1) if members > 32 else (8, 32)
    args = (sets, arguments.view(partial, builder.device, None), count, members, arguments.divisor(per_set))
    constants = map(tl.constexpr, (planes, *shape, builder.device.overlaps_launches))
    builder.steps.append(Launch("reduce", merge_sets, cdiv(count, shape[1]), (*args, *constants), {"num_warps": 4}))


def _average_into(builder: PlanBuilder, problem: NormProblem, per_image: Strided, running: Strided) -> None:
    """Instance norm's running statistics follow the mean of the images' own."""
    wide = problem.accumulator
    nodes = (
        *(Node("input", wide, detail=i) for i in (0, 1)),
        *(Node("scalar", wide, detail=i) for i in (0, 1)),
        Node("div", wide, (0, 3)),
        Node("sub", wide, (4, 1)),
        Node("mul", wide, (5, 2)),
        Node("add", wide, (1, 6)),
    )
    blend = Fused(Expression(nodes, (7,)), (running,), (problem.momentum, problem.images))
    add_up(builder, per_image, problem.sizes[1], (0,), ElementwiseProblem(running.sizes, blend, (Result(running),)))


def build(builder: PlanBuilder, problem: NormProblem, name: str, tiling: NormTiling, parts: int | None) -> None:
    """Without `parts`, a program walks whole sets."""
    device, count = builder.device, math.prod(problem.sizes) // problem.set_size

    def pair() -> list[Strided]:
        return [builder.scratch(problem.accumulator, (count,), (0,)) for _ in range(2)]

    running = [each for each in (problem.running_mean, problem.running_var) if each and problem.updates]
    per_image = pair() if running and not problem.sets_are_channels else []
    splits, per_set = parts is not None and gathers(problem), lines(tiling) // count
    sets = _sets(problem, device, per_image or running, pair() if splits else ())
    job = _job(problem, tiling, device)
    walk = _walk(tiling, cdiv(tiling.steps, parts or 1), per_set, *_batch(problem, tiling, parts is None))
    if splits:
        planes = 3 if problem.center and not problem.backward else 2
        partial = builder.scratch(_precise(problem), (planes, walk.programs[0].value, lines(tiling)), (0, 1, 2))
        gathering = job._replace(partial=(arguments.view(partial, device, None),))
        _launch(builder, "statistics", tiling, (gathering, sets, walk), True, False)
        _merge(builder, sets, partial, per_set)
    last, results = len(tiling.sizes) - 1, tiling.merged.results[: len(problem.results)]
    with (
        routed(builder, tiling.sizes, results, Tiling((last - 1,), (last,), tiling.counts), last) as targets,
        _gradient_targets(builder, tiling, tiling.merged.results[len(results) : -1], walk.programs[0].value) as sums,
    ):
        applying = job._replace(targets=targets, gradients=sums)
        _launch(builder, name, tiling, (applying, sets, walk), gathers(problem) and not splits, True)
    for own, kept in zip(per_image, running, strict=False):
        _average_into(builder, problem, own, kept)
