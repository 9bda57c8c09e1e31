"""The two sides of a thin layer: the image with a few channels, which is gathered, and the wide one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import triton.language as tl

from ...problem.conv import ConvProblem, Operand
from ...problem.geometry import Direction
from ...problem.strided import Strided
from ...runtime.device import Device
from ...runtime.steps import map_leaves
from .. import cost
from ..common import arguments, boxes, splits
from ..common.access import Hook
from ..common.arguments import CHANNELS
from ..common.taps import TapAxis
from ..family import PlanBuilder, cdiv
from .gather import Fold, Gradient

MAX_DEPTH = 7

Side = TypeVar("Side")


def swapped(problem: ConvProblem) -> bool:
    """Whether dy is the thin operand of backward weight."""
    return problem.direction is Direction.BACKWARD_WEIGHT and problem.sizes[1] < problem.depth


def thin_first(problem: ConvProblem, a: Side, b: Side) -> tuple[Side, Side]:
    """Of something that each factor has. It is its own inverse."""
    return (b, a) if swapped(problem) else (a, b)


def thin_image(problem: ConvProblem) -> Strided:
    return thin_first(problem, problem.a, problem.b)[0].tensor


def wide_image(problem: ConvProblem) -> Strided:
    weight = problem.direction is Direction.BACKWARD_WEIGHT
    return thin_first(problem, problem.a, problem.b)[1].tensor if weight else problem.written[0]


def width_of(problem: ConvProblem) -> int:
    """Channels on the wide side."""
    return problem.sizes[1 if problem.direction is Direction.BACKWARD_WEIGHT and not swapped(problem) else CHANNELS]


def fold_of(problem: ConvProblem) -> Fold:
    depth = problem.sizes[1] if swapped(problem) else problem.depth
    taps, dilations = zip(*((axis.filter, axis.dilation) for axis in problem.window), strict=True)
    return Fold(taps, dilations, depth, depth * problem.taps)


def sweeps_of(problem: ConvProblem) -> tuple[boxes.Sweep, ...]:
    return boxes.sweeps(problem, swapped(problem))


def gathered(operand: Operand, device: Device, vector_axis: int | None = None) -> Hook:
    """The strides within a pixel, and to the next, are compiled in: a row of taps then shares one address."""
    hook = arguments.factor_hook(operand, device, vector_axis)
    view, *extras = hook.operands
    pitch = max(MAX_DEPTH + 1, operand.tensor.sizes[CHANNELS])
    near = [axis for axis in (CHANNELS, len(view.strides) - 1) if operand.tensor.strides[axis] <= pitch]
    strides = tuple(tl.constexpr(s.value) if axis in near else s for axis, s in enumerate(view.strides))
    return hook._replace(operands=(view._replace(strides=strides), *extras))


def rate_of(problem: ConvProblem, device: Device, width: int, elements: float) -> float:
    """For tiles of that `width`, whose work on a pixel is that of gathering so many `elements`."""
    work = cost.Work(gathered=problem.groups * cdiv(width_of(problem), width) * elements)
    interleaved = problem.groups > 1 and problem.a.tensor.strides[0] < problem.a.tensor.strides[-1]
    return cost.shared_seconds(work, cost.THIN, device) * (cost.THIN_INTERLEAVED if interleaved else 1)


@contextmanager
def gradient(
    builder: PlanBuilder,
    problem: ConvProblem,
    hooks: tuple[Hook, Hook],
    axes: tuple[TapAxis, ...],
    fold: Fold,
    count: int,
    parts: tuple[int, int, int],
) -> Iterator[Gradient]:
    """The job of backward weight over `count` boxes. `parts` are its slices, groups and tiles of channels."""
    with splits.sliced(builder, problem, parts[0]) as (epilogue, targets):
        yield Gradient(
            *hooks,
            epilogue,
            targets,
            axes,
            splits.Split(count, cdiv(count, parts[0])),
            tuple(map(arguments.divisor, parts)),
            arguments.vector_length(width_of(problem)),
            *map_leaves(tl.constexpr, (fold, swapped(problem))),
        )
