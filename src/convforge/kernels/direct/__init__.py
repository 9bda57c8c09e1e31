"""The direct family, in plain Triton: depthwise layers, and other groups of a few channels."""

import math

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.strided import VECTOR_BYTES
from ...runtime.device import Device
from .. import cost
from ..common.arguments import GROUPS
from ..family import Offer, PlanBuilder, Refusal, ranked
from . import plan, stencil
from .plan import TileConfig

_MAX_PAIRS = 16  # of an input and an output channel, in a group
_MAX_STRIDE = 8
_MAX_PRODUCTS = 512  # unrolled; compile time grows faster than they do
# Instructions for each product, as a multiple of the least: channels first and last, in backward weight or not.
_DEPTHWISE = ((1.7, 2.8), (1.2, 1.5))


def _tile(problem: ConvProblem, rows: int, columns: int, vector: int) -> TileConfig:
    """The patch along the last two axes; 0 leaves an axis's taps to a loop."""
    backward, wanted = problem.direction is Direction.BACKWARD_DATA, (0, rows, columns)[-len(problem.window) :]
    walks = [stencil.walk(axis, backward, max(n, 1), n > 0) for axis, n in zip(problem.window, wanted, strict=True)]
    lone = len(walks) == 1 and not plan.groups_innermost(problem) and problem.direction is not Direction.BACKWARD_WEIGHT
    if lone and walks[0].stride == 1 and walks[0].filter <= 8:  # too few taps to pay for loads that do not coalesce
        walks[0] = walks[0]._replace(spacing=32)
    most = VECTOR_BYTES // problem.dtype.itemsize
    return TileConfig(tuple(walks), math.gcd(min(vector, most), problem.groups))


def _channels_last(problem: ConvProblem) -> list[tuple[int, int, int]]:
    weight, plane = problem.direction is Direction.BACKWARD_WEIGHT, problem.window[-2:]
    if problem.a.tensor.strides[GROUPS] != 1:  # a group's channels lie between those of a vector
        return [(0, 8, 1)]
    if len(plane) == 2 and math.prod(axis.filter for axis in plane) <= 9:  # the whole plane unrolls
        if weight and len(problem.window) == 2:
            short = [(4, 2, 2)] * (problem.dtype.itemsize > 2)  # wide elements leave fewer registers
            return [(2, 2, 4), (0, 8, 4)] if plane[-1].stride > 1 else [*short, (4, 4, 2), (0, 8, 4)]
        return [(2, 4, 4), (0, 8, 4)]
    # Backward weight has a sum for each tap and channel, and no registers left for a long patch.
    return [(0, 4, 8), (0, 8, 4)] if weight and len(plane) == 2 and plane[-1].filter <= 9 else [(0, 8, 4), (0, 4, 8)]


def _channels_first(problem: ConvProblem) -> list[tuple[int, int, int]]:
    """Neighbouring lanes take neighbouring pixels, so a patch runs down the image where it can."""
    weight, plane = problem.direction is Direction.BACKWARD_WEIGHT, problem.window[-2:]
    if len(plane) == 1:
        return [(0, 4 if weight else 8, 1)]
    if math.prod(axis.filter for axis in plane) <= 25 and (weight or plane[-1].stride == 1):
        return [(4, 2, 1), (16, 0, 1)]
    return [(16, 0, 1), (0, 8, 1)] if plane[0].filter <= 16 else [(0, 8, 1), (16, 0, 1)]


def _brief(problem: ConvProblem) -> list[tuple[int, int, int]]:
    """Many lanes with little for each, where the usual patch would leave most processors idle."""
    if len(problem.window) != 2 or problem.a.tensor.strides[GROUPS] != 1 or not plan.is_brief(problem):
        return []
    if problem.direction is Direction.BACKWARD_WEIGHT:
        return [(0, 4, 2) if problem.taps > 9 else (2, 2, 2)]
    return [(2, 2, 1)] * (problem.taps > 9)


def _tiles(problem: ConvProblem, device: Device) -> list[TileConfig]:
    """The likely best first."""
    usual = _channels_last(problem) if plan.groups_innermost(problem) else _channels_first(problem)
    most = 2 if device.is_rdna and problem.taps > 9 else VECTOR_BYTES  # it keeps each 16-bit source in a register
    return [_tile(problem, rows, columns, min(vector, most)) for rows, columns, vector in _brief(problem) + usual]


def _build(builder: PlanBuilder, problem: ConvProblem, name: str, tile: TileConfig) -> None:
    build = plan.build_weight if problem.direction is Direction.BACKWARD_WEIGHT else plan.build_taps
    build(builder, plan.uncrossed(builder, problem), tile)


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    weight = problem.direction is Direction.BACKWARD_WEIGHT
    pairs = problem.depth * problem.sizes[1 if weight else 2]
    if pairs > (_MAX_PAIRS if problem.groups > 1 else not weight):
        return [Refusal("direct", f"it is for many groups, each with at most {_MAX_PAIRS} pairs of channels")]
    if any(axis.stride > _MAX_STRIDE for axis in problem.window):
        return [Refusal("direct", f"it unrolls strides of at most {_MAX_STRIDE}")]
    if problem.pixels >= 2**30:
        return [Refusal("direct", "it counts pixels in 32 bits")]
    work = cost.Work(
        fma=problem.flops_per_pixel / 2 * (_DEPTHWISE[plan.groups_innermost(problem)][weight] if pairs == 1 else 4)
    )
    rate = cost.shared_seconds(work, cost.DIRECT, device)
    inner = plan.uncrossed(PlanBuilder(device), problem)
    configs = [tile for tile in _tiles(inner, device) if stencil.size(tile.walks) <= _MAX_PRODUCTS]
    named = {tile.name: tile for tile in configs or [_tile(inner, 0, 0, 1)]}
    return ranked(_build, problem, named, rate)
