"""How tiles of one shape cover a forward or backward-data problem, and how long they take."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from ...problem import dtypes
from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.strided import SECTOR_BYTES, VECTOR_BYTES
from ...runtime.device import Device
from ..common import boxes
from ..common.arguments import CHANNELS
from ..common.boxes import Cover, Halo
from ..family import cdiv
from . import cost, exits, maps
from .tiles import Shape, Slot

_RAGGED_IMAGE_SHARE = 0.5  # of the cost of a ragged row of the filter, which every processor reads at once
_SPLIT_SECTOR = 4  # ragged rows that cost as much as one of a filter whose rows share sectors
_UNSTAGED_BYTES = 28  # through TMA, that cost as much as an element which the threads move themselves


class Feed(Enum):
    """How the filter reaches the tensor cores."""

    DIRECT = auto()
    COPIED = auto()
    PADDED = auto()  # copied, with zeros up to whole tiles
    TRANSPOSED = auto()  # in shared memory


@dataclass(frozen=True)
class TapTiling:
    problem: ConvProblem
    shape: Shape
    device: Device
    halo: Halo | None = None
    feed: Feed = Feed.DIRECT

    @cached_property
    def depth_bytes(self) -> int:
        """Of one step: a 128-byte swizzle row, unless a shorter one wastes less of the channels."""
        problem, shape = self.problem, self.shape
        if self.feed is Feed.TRANSPOSED:
            return 128
        depth = problem.depth * problem.dtype.itemsize
        tiny = shape.m * shape.n <= 64 * 64 and problem.dtype not in dtypes.FP8
        if tiny and depth % 256 == 0:  # so small a step would be all barrier
            return 256
        return 32 if depth <= 32 else 64 if cdiv(depth, 64) % 2 and depth < 512 else 128

    @property
    def steps(self) -> int:
        """Under one tap."""
        return cdiv(self.problem.depth * self.problem.dtype.itemsize, self.depth_bytes)

    @property
    def columns(self) -> int:
        """Channel tiles in one group."""
        return cdiv(self.problem.columns, self.shape.n)

    @property
    def lanes(self) -> int:
        """Tiles over one box."""
        return self.problem.groups * self.columns

    @property
    def phases(self) -> int:
        backward = self.problem.direction is Direction.BACKWARD_DATA
        return math.prod(axis.stride for axis in self.problem.window) if backward else 1

    @cached_property
    def cover(self) -> Cover:
        return boxes.cover(self.problem, self.shape.m, maps.LIMITS, self.halo)

    @cached_property
    def slot(self) -> Slot:
        shape, halo, size = self.shape, self.halo, self.depth_bytes
        k = size // self.problem.dtype.itemsize
        if halo is None:
            return Slot(k, (shape.m + shape.n) * size, shape.m)
        rows = shape.m // halo.box
        return Slot(
            k, (rows * halo.slabs + halo.run * shape.n) * size, rows, halo.run, halo.slabs, rows * size, halo.box
        )

    @cached_property
    def exit(self) -> exits.Exit:
        return exits.exit_for(self.problem, self.shape, self.slot.spare_bytes(self.device.shared_bytes))

    @property
    def streams_filter(self) -> bool:
        """Whether the filter is much the larger factor."""
        return self.problem.b.tensor.bytes > 4 * self.problem.a.tensor.bytes

    @cached_property
    def runs_on(self) -> bool:
        """Whether a group's last step reads the next group's channels, instead of zeros."""
        problem = self.problem
        depth = problem.depth * problem.dtype.itemsize
        if problem.groups == 1 or depth % self.depth_bytes == 0:
            return False
        staged = maps.needs_staging(problem)[0] or any(axis.mode != "zeros" for axis in problem.window)
        return depth % VECTOR_BYTES == 0 if staged else problem.a.tensor.strides[0] == problem.depth

    @cached_property
    def _step(self) -> cost.Step:
        """A row is ragged if it passes the end of its tensor, which none of a padded filter does."""
        problem, shape, size, run = self.problem, self.shape, self.depth_bytes, self.slot.parts
        filters, pieces, itemsize = problem.b.tensor, cdiv(size, 128), problem.dtype.itemsize
        rows, filter_rows = self.slot.bytes // size * pieces, run * shape.n * pieces
        short, shallow = ((t.sizes[CHANNELS] * itemsize % size != 0) / self.steps for t in (problem.a.tensor, filters))
        empty = max(1 - filters.sizes[1] / self.columns / shape.n, 0)
        if self.streams_filter:  # the roles are swapped, and no row of the filter is read by many at once
            ragged = (rows - filter_rows) * short + filter_rows * shallow * _RAGGED_IMAGE_SHARE
        else:
            along = CHANNELS if self.feed is Feed.COPIED else maps.filter_axis(filters) or CHANNELS
            faulty = _SPLIT_SECTOR if filters.sizes[along] * itemsize % SECTOR_BYTES else max(shallow, empty)
            ragged = (rows - filter_rows) * short * _RAGGED_IMAGE_SHARE * (not self.runs_on)
            ragged += filter_rows * faulty * (self.feed is not Feed.PADDED)
        squares = shape.n // 32 if self.feed is Feed.TRANSPOSED else 0
        copies = (1 + (squares or run * len(shape.widths))) * pieces
        return cost.Step(size * run, rows, ragged, copies, run * (problem.dtype in dtypes.FP8), squares)

    def _work(self, taps: float) -> cost.Work:
        problem = self.problem
        images = [
            t for t in (*problem.written, *problem.epilogue.operands) if any(t.strides[3:]) and t.strides[CHANNELS]
        ]
        operations = sum(bool(node.args) for node in problem.epilogue.expression.nodes)
        sums = sum(bool(result.summed) + result.moments for result in problem.results)
        moved = sum(tensor.dtype.itemsize for tensor in images) + self.exit.left_out * _UNSTAGED_BYTES
        return cost.Work(self.shape, taps * self.steps / self.slot.parts, self._step, moved, operations, sums)

    @cached_property
    def seconds(self) -> float:
        cover, problem = self.cover, self.problem
        work = self._work(cover.visits / cover.boxes)
        main = cost.seconds(work, cover.boxes * self.lanes, self.device.processors, problem.bytes, cover.phases > 1)
        return main + (self.feed in (Feed.COPIED, Feed.PADDED)) * cost.repack_seconds(problem.b.tensor.bytes)

    def rates(self) -> tuple[float, float]:
        """With the epilogue, and without."""
        phases = self.phases
        steady = self._work(self.problem.taps / phases)
        bare = cost.Work(self.shape, steady.steps, steady.step, self.problem.written[0].dtype.itemsize)
        tiles = self.lanes * phases / self.shape.m
        rate = cost.seconds_per_tile(steady, self.device.processors) * tiles
        return rate, rate if bare == steady else cost.seconds_per_tile(bare, self.device.processors) * tiles
