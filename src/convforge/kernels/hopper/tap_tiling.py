"""How tiles of one configuration cover a forward or backward-data problem, and how long they take."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from ...problem import dtypes
from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.strided import SECTOR_BYTES, VECTOR_BYTES, Strided
from ...runtime.device import Device
from .. import cost
from ..common import boxes
from ..common.arguments import CHANNELS
from ..common.boxes import Cover, Halo, Limits
from ..family import cdiv
from . import cycles, maps, stores
from .tiles import MIN_STAGES, Slot, TileConfig

_RAGGED_IMAGE_SHARE = 0.5  # of the cost of a ragged row of the filter, which every processor reads at once
_LEAST_BUSY = 0.9  # of the processors, if each is to stay with one filter
_SPLIT_SECTOR = 4  # ragged rows that cost as much as one of a filter whose rows share sectors
_WIDE_GROUP_BYTES = 256
_UNSTAGED_BYTES = 28  # through TMA, that cost as much as an element which the threads move themselves


class Feed(Enum):
    """How the filter reaches the tensor cores."""

    DIRECT = auto()
    COPIED = auto()
    PADDED = auto()  # copied, with zeros up to whole tiles
    TRANSPOSED = auto()  # in shared memory


def _streams_filter(problem: ConvProblem) -> bool:
    """Whether the filter is much the larger factor."""
    return problem.b.tensor.bytes > 4 * problem.a.tensor.bytes


def _varies_by_image(problem: ConvProblem) -> bool:
    """Whether an operand of the prologue does."""
    return any(operand.strides[1] for operand in problem.a.tensors[1:])


def layer_key(problem: ConvProblem) -> Hashable:
    """All that a tiling asks of its problem, outside `cover`. Most sizes of a layer agree on it."""

    def image(tensor: Strided) -> Hashable:
        along = tensor.sizes[CHANNELS], min(tensor.strides[CHANNELS], 2)
        return tensor.dtype, *along, maps.reads_image(tensor), any(tensor.strides[3:])

    return (
        (problem.direction, problem.dtype, problem.depth, problem.b.tensor, problem.epilogue.expression),
        tuple((axis.filter, axis.stride, axis.dilation, axis.mode) for axis in problem.window),
        tuple(map(image, problem.epilogue.operands)),
        tuple((image(result.tensor), bool(result.summed), result.moments) for result in problem.results),
        (maps.needs_staging(problem), _streams_filter(problem), problem.a.tensor.strides[0] == problem.depth),
        (stores.has_ragged_lines(problem), stores.in_lines(problem), problem.a.seam),
        problem.a.prologue and (problem.a.prologue.expression, _varies_by_image(problem)),
    )


@dataclass(frozen=True)
class TapTiling:
    problem: ConvProblem
    tile: TileConfig
    device: Device
    halo: Halo | None = None
    feed: Feed = Feed.DIRECT

    @cached_property
    def depth_bytes(self) -> int:
        """Of one step: a 128-byte swizzle row, unless a shorter one wastes less of the channels."""
        problem, tile = self.problem, self.tile
        if self.feed is Feed.TRANSPOSED:
            return 128
        depth = problem.depth * problem.dtype.itemsize
        tiny = tile.m * tile.n <= 64 * 64 and problem.dtype not in dtypes.FP8 and not tile.prologue
        if tiny and depth % 256 == 0 and self.loads == 1:  # so small a step would be all barrier
            return 256
        short = tile.stacked or (cdiv(depth, 64) % 2 and depth < 512)  # a stack's slot holds many taps
        return 32 if depth <= 32 else 64 if short else 128

    @cached_property
    def steps(self) -> int:
        """Under one tap."""
        return cdiv(self.problem.depth * self.problem.dtype.itemsize, self.depth_bytes)

    @property
    def columns(self) -> int:
        """Channel tiles in one group."""
        return cdiv(self.problem.columns, self.tile.n)

    @cached_property
    def lanes(self) -> int:
        """Tiles over one box."""
        return self.problem.groups * self.columns

    @cached_property
    def phases(self) -> int:
        backward = self.problem.direction is Direction.BACKWARD_DATA
        return math.prod(axis.stride for axis in self.problem.window) if backward else 1

    @cached_property
    def one_image(self) -> bool:
        """Whether a box must lie in one."""
        return self.tile.prologue and _varies_by_image(self.problem)

    @cached_property
    def copies(self) -> int:
        """Of the box that has the stride: the image's going forward, and the result's going backward."""
        return maps.copies(self.problem, self.tile.m)

    @property
    def loads(self) -> int:
        """Those of them that fill a slot."""
        return self.copies if self.phases == 1 else 1

    @cached_property
    def limits(self) -> Limits:
        return replace(maps.LIMITS, extent=maps.LIMITS.extent * self.copies)

    def _cover_of(self, problem: ConvProblem) -> Cover:
        run = SECTOR_BYTES // problem.results[0].tensor.dtype.itemsize if self.store.in_lines else 1
        return boxes.cover(problem, self.tile.m, self.limits, self.halo, self.one_image, run)

    @cached_property
    def cover(self) -> Cover:
        return self._cover_of(self.problem)

    @cached_property
    def run(self) -> int:
        """Taps in a step."""
        return math.prod(each.run for each in boxes.nested(self.halo))

    @cached_property
    def slot(self) -> Slot:
        tile, halo, size = self.tile, self.halo, self.depth_bytes
        k = size // self.problem.dtype.itemsize
        if halo is None:
            return Slot(k, (tile.m + tile.n) * size, tile.m)
        outer = halo.outer or Halo(0, 1, 1, 1)
        rows, slabs = tile.m // (outer.box * halo.box), outer.slabs * halo.slabs
        total = (rows * slabs + self.run * tile.n) * size
        return Slot(k, total, rows, halo.run, slabs, rows * size, halo.box, taps=outer.run)

    @cached_property
    def store(self) -> stores.StorePlan:
        return stores.plan_store(self.problem, self.tile, self.halo, self.slot.spare_bytes(self.device.shared_bytes))

    @cached_property
    def period(self) -> int | None:
        """The steps of a stacked tile, if the ring can hold whole tiles. A slot then meets the same taps at every lap.

        Other tiles would lose more by the shorter ring than they gain by keeping the filter in it.
        """
        steps, most = self.steps * self.problem.taps // self.run, self._most_stages
        return steps if self.tile.stacked and self.phases == 1 and most - most % steps >= MIN_STAGES else None

    @cached_property
    def _most_stages(self) -> int:
        return self.slot.stages(self.device.shared_bytes - self.store.bytes)

    @property
    def stages(self) -> int:
        return self._most_stages - self._most_stages % (self.period or 1)

    @property
    def groups_lie_apart(self) -> bool:
        """Whether they share no lines of memory."""
        tensor = self.problem.a.tensor
        return not maps.side_by_side(tensor) or self.problem.depth * tensor.dtype.itemsize >= _WIDE_GROUP_BYTES

    @cached_property
    def keepers(self) -> int:
        """Programs that can each keep one filter in the ring, since all of a program's tiles are alike; or 0."""
        processors = self.device.processors
        programs = processors // self.lanes * self.lanes
        lanes_first = not (self.streams_filter or (self.groups_lie_apart and self.problem.groups > 1))
        enough = programs >= _LEAST_BUSY * processors and self.cover.boxes * self.lanes > 2 * processors
        return programs if self.period and lanes_first and enough and not self.cover.skips else 0

    @property
    def streams_filter(self) -> bool:
        return _streams_filter(self.problem)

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
    def _step(self) -> cycles.Step:
        """The work of one step. TMA is slower on a ragged row: one that passes the end of its tensor."""
        problem, tile, size, run = self.problem, self.tile, self.depth_bytes, self.run
        filters, swizzle_rows, itemsize = problem.b.tensor, cdiv(size, 128), problem.dtype.itemsize
        rows, filter_rows = self.slot.bytes // size * swizzle_rows, run * tile.n * swizzle_rows
        image_rows = rows - filter_rows
        # The shares of the steps that overhang the channels, and of the filter's rows that overhang its columns.
        image_tail, filter_tail = (
            (tensor.sizes[CHANNELS] * itemsize % size != 0) / self.steps for tensor in (problem.a.tensor, filters)
        )
        column_tail = max(1 - filters.sizes[1] / self.columns / tile.n, 0)
        if self.streams_filter:  # the roles are swapped, and no row of the filter is read by many at once
            ragged = image_rows * image_tail + filter_rows * filter_tail * _RAGGED_IMAGE_SHARE
        else:
            along = CHANNELS if self.feed is Feed.COPIED else maps.filter_axis(filters) or CHANNELS
            splits_sectors = filters.sizes[along] * itemsize % SECTOR_BYTES != 0
            penalty = _SPLIT_SECTOR if splits_sectors else max(filter_tail, column_tail)
            ragged = image_rows * image_tail * _RAGGED_IMAGE_SHARE * (not self.runs_on)
            ragged += filter_rows * penalty * (self.feed is not Feed.PADDED)
        squares = tile.n // 32 if self.feed is Feed.TRANSPOSED else 0
        filter_copies = (run + 1) / 2 * len(tile.widths)  # a run's copies share most of their instructions
        copies = ((self.loads + 1) / 2 + (squares or filter_copies)) * swizzle_rows
        step = cycles.Step(size * run, rows, ragged, copies, run * (problem.dtype in dtypes.FP8), squares)
        if tile.stacked:
            return replace(step, reread=(tile.tiers + self.slot.taps - 1) / (tile.tiers * self.slot.taps))
        if tile.prologue and problem.a.prologue:
            each = cycles.prologue_cycles(problem.a.prologue.expression)
            return replace(step, rewritten=image_rows * size, rewriting=image_rows * self.slot.k * each)
        return step

    @cached_property
    def _epilogue(self) -> tuple[int, int, int]:
        """The bytes that it moves and its operations, for each element; and its sums."""
        problem = self.problem
        images = [
            t for t in (*problem.written, *problem.epilogue.operands) if any(t.strides[3:]) and t.strides[CHANNELS]
        ]
        operations = sum(bool(node.args) for node in problem.epilogue.expression.nodes)
        sums = sum(bool(result.summed) + result.moments for result in problem.results)
        moved = sum(tensor.dtype.itemsize for tensor in images) + self.store.left_out * _UNSTAGED_BYTES
        moved += self.store.in_lines * problem.written[0].dtype.itemsize  # the threads wait for their own stores
        return moved, operations, sums

    def _work(self, taps: float) -> cycles.TileWork:
        return cycles.TileWork(self.tile, taps * self.steps / self.run, self._step, *self._epilogue)

    def seconds(self, problem: ConvProblem) -> float:
        """Of any problem with the same `layer_key`."""
        cover = self._cover_of(problem)
        usual, longest = self._work(cover.visits / cover.boxes), self._work(cover.most_taps)
        main = cycles.seconds(usual, cover.boxes * self.lanes, self.device, problem.bytes, longest)
        copies = self.feed in (Feed.COPIED, Feed.PADDED)
        main += self.tile.stacked * cost.STACKED_SECONDS
        return main + copies * cycles.repack_seconds(problem.b.tensor.bytes, self.device)

    def rates(self) -> tuple[float, float]:
        """With the epilogue, and without."""
        phases = self.phases
        steady = self._work(self.problem.taps / phases)
        bare = cycles.TileWork(self.tile, steady.steps, steady.step, self.problem.written[0].dtype.itemsize)
        tiles = self.lanes * phases / self.tile.m
        rate = cycles.seconds_per_tile(steady, self.device) * tiles
        return rate, rate if bare == steady else cycles.seconds_per_tile(bare, self.device) * tiles
