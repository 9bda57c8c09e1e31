"""A pass before the main kernel that does what it cannot: a prologue, a change of layout, or padding
that repeats the input. One pass does all three, and its copy is no larger than the padded operand."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ...problem.conv import ConvProblem, Operand
from ...problem.expression import ElementwiseProblem, Expression, Fused, Result
from ...problem.geometry import Direction
from ...problem.strided import VECTOR_BYTES, Strided
from ...problem.window import Axis, Window
from ...runtime.device import Device
from .. import cost
from ..family import Offer, PlanBuilder, Refusal
from . import elementwise
from .arguments import CHANNELS, channels_last, image_order

_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def repeats_input(problem: ConvProblem) -> bool:
    return any(axis.mode != "zeros" for axis in problem.window)


def copying(operand: Operand, target: Strided) -> ElementwiseProblem:
    if operand.prologue is not None:
        return ElementwiseProblem(target.sizes, operand.prologue, (Result(target),))
    raw = _RAW[target.dtype.itemsize]  # move the bits untouched
    function = Fused(Expression.identity(raw), (replace(operand.tensor, dtype=raw),))
    return ElementwiseProblem(target.sizes, function, (Result(replace(target, dtype=raw)),))


def repeated_borders(window: Window) -> dict[int, Axis]:
    return {3 + i: axis for i, axis in enumerate(window) if axis.mode != "zeros"}


def copy_into(builder: PlanBuilder, operand: Operand, copy: Strided, borders: Mapping[int, Axis], steady: int) -> None:
    elementwise.launch(builder, copying(operand, copy), "prologue" if operand.prologue else "repack", borders, steady)


def stage(
    builder: PlanBuilder, operand: Operand, order: Sequence[int], window: Window = (), pitched: bool = False
) -> Operand:
    """A copy with its axes in `order`. With `pitched`, each of its innermost lines starts on 16 bytes."""
    source, borders = operand.tensor, repeated_borders(window)
    sizes = tuple(borders[i].reach if i in borders else size for i, size in enumerate(source.sizes))
    copy = builder.scratch(source.dtype, sizes, order, VECTOR_BYTES // source.dtype.itemsize if pitched else 1)
    copy_into(builder, operand, copy, borders, order[-1])
    return Operand(copy)


def staged(builder: PlanBuilder, problem: ConvProblem, a: bool, b: bool, pitched: bool = True) -> ConvProblem:
    """The problem over channels-last copies of the chosen operands. Only zeros are left to pad with."""
    order = image_order(rank := len(problem.sizes))
    if a or repeats_input(problem):
        window = tuple(axis.padded() for axis in problem.window)
        problem = replace(problem, a=stage(builder, problem.a, order, problem.window, pitched), window=window)
    if b:
        order = order if problem.direction is Direction.BACKWARD_WEIGHT else channels_last(rank)
        problem = replace(problem, b=stage(builder, problem.b, order, pitched=pitched))
    return problem


def scattered(result: Result) -> bool:
    """Whether a kernel whose threads run along the channels would store it an element at a time."""
    return not result.summed and result.tensor.sizes[CHANNELS] >= 8 and result.tensor.strides[CHANNELS] != 1


def into_scratch(builder: PlanBuilder, problem: ConvProblem, wanted: bool) -> ConvProblem:
    """The problem with channels-last scratch for its scattered results."""
    order = (channels_last if problem.direction is Direction.BACKWARD_WEIGHT else image_order)(len(problem.sizes))
    results = tuple(
        Result(builder.scratch(result.tensor.dtype, problem.sizes, order)) if wanted and scattered(result) else result
        for result in problem.results
    )
    return replace(problem, results=results)


def put_in_place(builder: PlanBuilder, made: Sequence[Result], results: Sequence[Result], steady: int) -> None:
    for scratch, result in zip(made, results, strict=True):
        if scratch is not result:
            elementwise.launch(builder, copying(Operand(scratch.tensor), result.tensor), "repack", steady=steady)


@contextmanager
def detoured(builder: PlanBuilder, problem: ConvProblem, wanted: bool) -> Iterator[ConvProblem]:
    """`into_scratch`, whose results are put in place on leaving the block."""
    yield (diverted := into_scratch(builder, problem, wanted))
    steady = -1 if problem.direction is Direction.BACKWARD_WEIGHT else CHANNELS  # a filter has no image's axes
    put_in_place(builder, diverted.results, problem.results, steady)


def _passes(problem: ConvProblem, device: Device, a: bool, b: bool, scatters: bool) -> tuple[float, float]:
    """Their rate and their seconds."""
    weight, strides = problem.direction is Direction.BACKWARD_WEIGHT, math.prod(axis.stride for axis in problem.window)
    spreads = problem.direction is Direction.BACKWARD_DATA
    moved = a * problem.depth * (1 if spreads else strides) + (b and weight) * problem.sizes[1]
    detours = sum(map(scattered, problem.results)) if scatters and not weight else 0
    moved += detours * problem.columns * (strides if spreads else 1)
    work = cost.Work(memory=2 * problem.groups * moved * problem.dtype.itemsize)
    rate = cost.shared_seconds(work, cost.STREAMING, device)
    return rate, rate * problem.pixels + (a + (b and weight) + (detours > 0)) * cost.PASS_SECONDS


def with_passes(
    replies: Sequence[Offer | Refusal], problem: ConvProblem, device: Device, a: bool, b: bool
) -> list[Offer | Refusal]:
    """Adds to each estimate the staging of the chosen images, and the detour of results that an offer `scatters`."""
    kinds = {each.scatters for each in replies if isinstance(each, Offer)}
    passes = {scatters: _passes(problem, device, a, b, scatters) for scatters in kinds}

    def charged(offer: Offer) -> Offer:
        rate, seconds = passes[offer.scatters]
        return offer._replace(passes=offer.passes + seconds, rate=offer.rate + rate) if rate else offer

    return [charged(each) if isinstance(each, Offer) else each for each in replies]
