"""How a tile of forward or backward data leaves the processor."""

from dataclasses import dataclass

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from . import maps, tiles
from .tiles import Shape

_SHORT_SUM = 640
_STAGING_BYTES = 32 << 10  # for each consumer; more would cost the largest tiles their fourth stage


@dataclass(frozen=True)
class Exit:
    """One result goes through shared memory and TMA, where its layout allows."""

    slice_width: int
    result: int | None
    residual: int | None  # the epilogue's operand that arrives in the same buffers
    slices: int  # that the buffers hold
    bytes: int


def ends_inside_a_slice(problem: ConvProblem) -> bool:
    return problem.groups > 1 and problem.columns % 32 != 0


def exit_for(problem: ConvProblem, shape: Shape, ring_bytes: int, shared_bytes: int) -> Exit:
    width = min(64, *shape.widths)
    results = [(i, r.tensor) for i, r in enumerate(problem.results) if not r.summed and maps.writes_image(r.tensor)]
    if not results or (ends_inside_a_slice(problem) and len(problem.window) == 3):  # no axis is left for the groups
        return Exit(width, None, None, 1, 0)
    result, tensor = results[0]
    if tensor.dtype.itemsize == 4 or (problem.groups > 1 and problem.columns % width):
        width = 32
    count, slice_bytes = shape.n // width, shape.m * width * tensor.dtype.itemsize * shape.consumers
    for i, operand in enumerate(problem.epilogue.operands):
        fits = tiles.stages(shared_bytes - count * slice_bytes, ring_bytes) >= tiles.MIN_STAGES
        if fits and operand.dtype == tensor.dtype and maps.reads_image(operand):
            return Exit(width, result, i, count, count * slice_bytes)
    count = min(max(_STAGING_BYTES * shape.consumers // slice_bytes, 1), count)
    return Exit(width, result, None, count, count * slice_bytes)


def detours(problem: ConvProblem, shape: Shape) -> bool:
    """Scattered stores hide behind a long sum, unless phases interleave them or their addresses would spill."""
    interleaved = problem.direction is Direction.BACKWARD_DATA and problem.window[-1].stride > 1
    across_images = shape.halo and len(problem.window) == 1  # a warp's rows then share no sector
    short = problem.depth * problem.taps <= _SHORT_SUM * (8 if across_images else 1)
    return interleaved or shape.accumulators > 128 or short
