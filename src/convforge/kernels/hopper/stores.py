"""How a tile of forward or backward data is stored: by TMA, in transposed lines, or straight from its threads."""

from dataclasses import dataclass

from ...problem.conv import ConvProblem
from ...problem.expression import Result
from ...problem.geometry import Direction
from ...problem.strided import SECTOR_BYTES, VECTOR_BYTES
from ..common.boxes import Halo
from ..common.staging import scattered
from . import maps
from .tiles import TileConfig

_SHORT_SUMS = (640, 1024)  # the second for wide tiles of short elements, which multiply faster
_LONG_LINE_BYTES = 512
_MAX_SETS = 4  # a tensor map takes 200 of the 4,096 bytes of a kernel's arguments
_STAGING_BYTES = 32 << 10  # for each consumer; more would cost the largest tiles their fourth stage


@dataclass(frozen=True)
class StorePlan:
    """Results go through shared memory and TMA, where their layout allows. Each takes a set of buffers, in which
    one of the epilogue's operands may first arrive."""

    slice_width: int
    results: tuple[int, ...] = ()
    residuals: tuple[int, ...] = ()
    slices: int = 1  # that a set holds
    bytes: int = 0
    left_out: int = 0  # tensors that found no room
    in_lines: int = 0  # how many of the first results are channels-first, and are transposed through one buffer

    @property
    def sets(self) -> int:
        return max(len(self.results), len(self.residuals))


def ends_inside_a_slice(problem: ConvProblem) -> bool:
    return problem.groups > 1 and problem.columns % 32 != 0


def _is_apart(problem: ConvProblem, halo: Halo | None) -> bool:
    """Whether the last axis lies outermost in a tile, or has only the 8 rows that a stack leaves it."""
    return halo is not None and (halo.axis == len(problem.window) or halo.outer is not None)


def in_lines(problem: ConvProblem, halo: Halo | None = None) -> int:
    """How many of the first results are channels-first, in lines of whole sectors; 0 if another is not summed.

    Half a sector at a time is slower than a copy. Elements of 32 bits need this only after a short sum.
    """
    longest = {Direction.FORWARD: maps.LIMITS.step, Direction.BACKWARD_DATA: 1}.get(problem.direction, 0)
    if problem.window[-1].stride > longest or _is_apart(problem, halo):
        return 0
    images, last = [result for result in problem.results if not result.summed], len(problem.sizes) - 1
    short = problem.depth * problem.taps <= _SHORT_SUMS[0]

    def fits(result: Result) -> bool:
        tensor, size = result.tensor, result.tensor.dtype.itemsize
        whole = tensor.sizes[last] * size % SECTOR_BYTES == 0 and tensor.vector_bytes(last) == VECTOR_BYTES
        alike = tensor.dtype == images[0].tensor.dtype and (size == 2 or (size == 4 and short))
        return scattered(result) and tensor.strides[last] == 1 and whole and alike

    return len(images) * all(map(fits, problem.results[: len(images)]))


def plan_store(problem: ConvProblem, tile: TileConfig, halo: Halo | None, spare_bytes: int) -> StorePlan:
    if count := in_lines(problem, halo):
        return StorePlan(
            32, bytes=tile.m * 32 * problem.results[0].tensor.dtype.itemsize * tile.consumers, in_lines=count
        )
    width = min(64, *tile.widths)
    types = {i: r.tensor.dtype for i, r in enumerate(problem.results) if not r.summed and maps.writes_image(r.tensor)}
    phased = problem.direction is Direction.BACKWARD_DATA
    if phased and any(axis.stride > maps.LIMITS.step for axis in problem.window):
        return StorePlan(width)
    if not types or (ends_inside_a_slice(problem) and len(problem.window) == 3):  # no axis is left for the groups
        return StorePlan(width)
    dtype = next(iter(types.values()))
    if dtype.itemsize == 4 or (problem.groups > 1 and problem.columns % width):
        width = 32
    results = tuple(i for i in types if types[i] == dtype)
    residuals = tuple(i for i, t in enumerate(problem.epilogue.operands) if t.dtype == dtype and maps.reads_image(t))
    count, slice_bytes = tile.n // width, tile.m * width * dtype.itemsize * tile.consumers
    room, wanted = spare_bytes // slice_bytes, len(results) + len(residuals)
    if residuals and room >= count:  # a residual is sent for whole, before the multiplies
        sets = min(max(len(results), len(residuals)), room // count, _MAX_SETS)
    else:
        sets, residuals = max(min(len(results), room, _MAX_SETS), 1), ()
        count = min(max(min(_STAGING_BYTES * tile.consumers // slice_bytes, room) // sets, 1), count)
    results, residuals = results[:sets], residuals[:sets]
    return StorePlan(
        width, results, residuals, count, sets * count * slice_bytes, wanted - len(results) - len(residuals)
    )


def has_ragged_lines(problem: ConvProblem) -> bool:
    """Whether the result's last axis is short, and ends inside a sector."""
    line = problem.sizes[-1] * problem.written[0].dtype.itemsize
    return line % SECTOR_BYTES != 0 and line < _LONG_LINE_BYTES


def detours(problem: ConvProblem, tile: TileConfig, halo: Halo | None) -> bool:
    """Scattered stores hide behind a long sum, unless their addresses would spill or they fill few of their sectors."""
    interleaved = problem.direction is Direction.BACKWARD_DATA and problem.window[-1].stride > 1
    ragged = has_ragged_lines(problem) and tile.consumers == 1 and tile.m > 64
    short = problem.depth * problem.taps <= _SHORT_SUMS[tile.n > 64 and problem.dtype.itemsize < 4]
    slow = interleaved or _is_apart(problem, halo) or ragged or short or tile.accumulators > 128
    return slow and not in_lines(problem, halo)
