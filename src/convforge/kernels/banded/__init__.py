"""The banded family: depthwise and narrow groups on the tensor cores. Each row of the filter is a banded matrix."""

import functools
import math

from ...problem import dtypes
from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.strided import SECTOR_BYTES
from ...runtime.compiler import RELEASE, gluon_fault
from ...runtime.device import Device
from .. import cost
from ..family import Offer, Refusal, cdiv, next_power_of_2
from . import plan
from .tiling import BandTiling, TileConfig, vector_axis, widths

# By the channels of a group. Wider ones fill Hopper's tiles well enough.
_GROUPED = {
    2: TileConfig(16, 16, 8, 4, 4, 3, 2),
    4: TileConfig(16, 16, 4, 2, 4, 3, 2),
    8: TileConfig(4, 16, 4, 2, 4, 3, 4),
}
_MAX_WIDTH = max(_GROUPED)
_MAX_POSITIONS = 2**29


def _tiles(problem: ConvProblem) -> list[TileConfig]:
    """For depthwise filters of up to 7 rows, of up to 14, and of any size."""
    weight, signal = problem.direction is Direction.BACKWARD_WEIGHT, len(problem.window) == 1
    last = all(vector_axis(image) is not None for image in problem.factors[: 1 + weight])
    if (width := next_power_of_2(problem.depth)) > 1:
        return [_GROUPED[width]]
    if signal:
        usual = TileConfig(16, 16, 16, 16, 4, 4, 2) if last else TileConfig(4, 32, 16, 16, 4, 4, 3)
        lone = TileConfig(1, 16, 32, 32, 1, 4, 8) if weight else TileConfig(1, 64, 32, 32, 4, 8, 2)
        return [usual, lone]
    resident = 2 if weight and problem.window[-2].filter > 5 and RELEASE != "3.6" else 3  # later Tritons would spill
    usual = TileConfig(16, 16, 16, 8, 4 if weight else 8, 7, 2) if last else TileConfig(8, 16, 16, 8, 4, 7, resident)
    lone = TileConfig(1, 16, 32, 16, 1, 8, 8) if weight else TileConfig(1, 64, 32, 16, 4, 16, 2)
    return [usual, TileConfig(8, 16, 32, 8, 8, 14, 1), lone]


def _step_work(tiling: BandTiling) -> cost.Work:
    """Of one tile, over all chunks. Its time goes on moving elements through L1, where a result is twice as wide."""
    sources, results, (groups, m, k), (_, _, n), *_ = tiling.shapes
    chunks = math.prod(tiling.chunks)
    moved = math.prod(sources) * chunks + 2 * math.prod(results) * (chunks if tiling.is_weight else 1)
    if groups > 1 and vector_axis(tiling.problem.a.tensor) is not None:  # a pixel's channels may fill no sector
        moved *= cdiv(SECTOR_BYTES, 2 * sources[2])
    if tiling.is_weight and tiling.problem.depth > 1:  # both images are transposed, channel by channel
        moved += math.prod(sources)
    if chunks > 1 and not (tiling.is_weight or tiling.is_padded):  # each warp reads its bands from L2 again
        moved += 2 * chunks * tiling.run * groups * k * n
    return cost.Work(tensor=chunks * tiling.run * groups * m * k * n, cache=2 * moved)


def _passes(tiling: BandTiling) -> cost.Work:
    """For one result in each group. Sums leave the kernel an element at a time."""
    problem, lone = tiling.problem, tiling.tile.groups == 1
    images = problem.factors if tiling.is_weight else [problem.a.tensor, *problem.written]
    copies = sum(lone and vector_axis(image) is not None for image in images) or tiling.is_padded
    planes = sum(1 + 2 * result.moments for result in problem.results if result.summed and not tiling.is_weight)
    return cost.Work(memory=problem.groups * problem.depth * (4 * copies + 8 * planes))


def _offer(problem: ConvProblem, device: Device, tile: TileConfig) -> Offer | Refusal:
    tiling = BandTiling(problem, tile, device)
    if tiling.slack < 0:
        return Refusal(tile.name, "at this stride, a block of results reads more than a window")
    results = math.prod(course.spread for course in tiling.courses)  # for one window position
    efficiency = cost.BANDED[0 if tiling.is_queued and tile.groups > 1 else 1 if problem.depth == 1 else 2]
    step = cost.shared_seconds(_step_work(tiling), efficiency, device) * tiling.lanes
    passes = cost.shared_seconds(_passes(tiling), cost.STREAMING, device) * results

    def seconds() -> float:
        pieces = tiling.slices + cdiv(tiling.all_steps, tiling.steps)  # each fills its run anew
        return cost.BANDED_SECONDS + step * (tiling.all_steps + pieces * (tiling.run - 1) / 2)

    build = functools.partial(plan.build_weight if tiling.is_weight else plan.build_taps, tiling=tiling)
    rate = step * results / (tile.m * tile.block) + passes
    return Offer(tile.name, build, seconds, rate, passes=passes * problem.pixels)


def _fault(problem: ConvProblem, device: Device) -> str | None:
    if device.backend != "interpreter" and (fault := gluon_fault(device)):
        return fault
    depth, columns = map(next_power_of_2, widths(problem))
    if problem.dtype not in dtypes.HALF or depth != columns or depth > _MAX_WIDTH:
        return f"it is for half precision, in groups of up to {_MAX_WIDTH} channels and about as many filters"
    if depth > 1 and (problem.groups == 1 or len(problem.window) == 1):
        return "it takes several channels only in groups, over images and volumes"
    lengths = (max(axis.input, axis.reach) + axis.span + abs(axis.left) for axis in problem.window)
    if problem.batch * math.prod(lengths) >= _MAX_POSITIONS:
        return "it counts pixels in 32 bits"
    return None


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    if fault := _fault(problem, device):
        return [Refusal("banded", fault)]
    return [_offer(problem, device, tile) for tile in _tiles(problem)]
