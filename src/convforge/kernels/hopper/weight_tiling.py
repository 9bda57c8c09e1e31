"""How tiles of one configuration cover a backward-weight problem, and how long they take."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ...problem.conv import ConvProblem
from ...problem.strided import SECTOR_BYTES
from ...runtime.device import Device
from ..common import boxes
from ..common.boxes import Cover, Halo
from ..family import cdiv
from . import cycles, maps
from .stream_k import Partition, evenly, partitions
from .tiles import Slot, TileConfig

_MAX_HALO_COLUMNS = 320
_SLAB_ROWS = 16  # the depth of one wgmma
# What a row of x adds, in ragged rows: if tiles read it at different shifts, if its own tile reads it again
# under another tap, and if its whole box lies in the padding.
_SHIFTED_ROW, _REPEATED_ROW, _OUTSIDE_ROW = 0.2, 0.3, 2.5
_REREAD_ROW = 0.07  # what any row of a pointwise layer adds, if several tiles read it from L2
_SPLIT_ROW = 0.35  # and any row that shares a sector with the next
# Threads store their sums themselves, which costs as much as TMA moving so many bytes.
_PIECE_STORE, _FINAL_STORE = 4, 12


@dataclass(frozen=True)
class WeightTiling:
    problem: ConvProblem
    kind: TileConfig  # one with a halo has no widths yet
    device: Device

    @property
    def transposes(self) -> bool:
        return self.problem.dtype.itemsize == 4

    @property
    def chunk(self) -> int:
        """Channels of x in one TMA load."""
        depth = self.problem.depth
        return 32 if self.transposes or (cdiv(depth, 32) % 2 and depth < 256) else 64

    @property
    def chunks(self) -> int:
        """Under one tap."""
        return cdiv(self.problem.depth, self.chunk)

    @property
    def pixels(self) -> int:
        """In one step."""
        if self.transposes:
            return 32
        return 128 if self.kind.halo or self.kind.m + self.kind.n <= 192 else 64

    @cached_property
    def halo(self) -> Halo | None:
        """The longest run of taps along the last axis that can share one copy of x."""
        if not self.kind.halo:
            return None
        axis = self.problem.window[-1]
        runs = range(1, _MAX_HALO_COLUMNS // self.chunk + 1) if axis.stride == axis.dilation == 1 else (1,)
        run = max(run for run in runs if axis.filter % run == 0)
        return Halo(len(self.problem.window), run, self.pixels // _SLAB_ROWS, 1)

    @cached_property
    def tile(self) -> TileConfig:
        if self.halo is None:
            return self.kind
        return replace(self.kind, widths=tuple(bit for bit in (256, 128, 64, 32) if self.halo.run * self.chunk & bit))

    @property
    def slot(self) -> Slot:
        tile, halo, size = self.tile, self.halo, self.problem.dtype.itemsize
        if halo is None:
            parts = 2 if self.transposes else 1
            return Slot(
                self.pixels,
                (tile.m + tile.n) * self.pixels * size,
                self.pixels,
                parts,
                from_registers=self.transposes,
            )
        slab = _SLAB_ROWS * self.chunk * size
        total = tile.m * self.pixels * size + halo.slabs * slab
        return Slot(self.pixels, total, _SLAB_ROWS, halo.box, halo.slabs, slab, tile.widths[0] // self.chunk)

    @cached_property
    def cover(self) -> Cover:
        return boxes.cover(self.problem, self.pixels, maps.LIMITS, self.halo)

    @property
    def counts(self) -> tuple[int, int, int]:
        """Groups, row tiles and column tiles."""
        problem, tile = self.problem, self.tile
        columns = self.chunks * self.chunk * problem.taps
        return problem.groups, cdiv(problem.sizes[1], tile.m), cdiv(columns, tile.n)

    def _outside(self) -> float:
        """The share of boxes that see only padding under the first tap, whose tile is then the slowest."""
        axes = zip(self.cover.sweeps, self.cover.box, strict=True)
        return 1 - math.prod(replace(sweep, taps=1).visits(box) / sweep.boxes(box) for sweep, box in axes)

    def _step(self, outside: float) -> cycles.Step:
        problem, tile, halo, padded = self.problem, self.tile, self.halo, self.chunks * self.chunk
        dy, x = tile.m * problem.dtype.itemsize // 128, halo.slabs / halo.box if halo else tile.n // self.chunk
        ragged = x * _OUTSIDE_ROW * outside
        if problem.groups == 1:
            ragged += dy * (1 - problem.sizes[1] / self.counts[1] / tile.m) + x * (1 - problem.depth / padded)
        pairs = ((dy, problem.sizes[1]), (x, problem.depth))
        ragged += sum(rows * _SPLIT_ROW for rows, channels in pairs if channels * problem.dtype.itemsize % SECTOR_BYTES)
        if problem.taps > 1:
            ragged += x * (_SHIFTED_ROW + (0 if halo else _REPEATED_ROW * max(1 - padded / tile.n, 0)))
        elif math.prod(self.counts[1:]) > 1:
            ragged += (dy + x) * _REREAD_ROW
        step = cycles.Step(self.pixels * problem.dtype.itemsize, (dy + x) * self.pixels, ragged * self.pixels, dy + x)
        return replace(step, squares=x) if self.transposes else step

    def seconds(self, partition: Partition) -> float:
        tile, processors = self.tile, self.device.processors
        step = replace(self._step(self._outside()), apart=partition.helpers > 0)
        if not partition.cut:
            work = cycles.TileWork(tile, partition.boxes, step, _FINAL_STORE)
            return cycles.seconds(work, partition.whole, self.device, self.problem.bytes)
        waves = partition.whole // processors
        steps = waves * partition.boxes + partition.length
        work = cycles.TileWork(tile, steps, step, waves * _FINAL_STORE + _PIECE_STORE)
        partial_bytes = partition.pieces * tile.m * tile.n * self.problem.accumulator.itemsize
        adding = cycles.reduce_seconds(partial_bytes, self.device)
        return cycles.seconds(work, min(partition.programs, processors), self.device, self.problem.bytes) + adding

    def rate(self) -> float:
        one_step = cycles.seconds_per_tile(cycles.TileWork(self.tile, 1, self._step(0), 0), self.device)
        return one_step * math.prod(self.counts) / self.pixels

    @cached_property
    def partition(self) -> Partition:
        tiles, length = math.prod(self.counts), self.cover.boxes
        if self.problem.slices:
            return evenly(tiles, length, self.problem.slices)
        overhead = cycles.steps_to_store(cycles.TileWork(self.tile, 1, self._step(0), _PIECE_STORE))
        return min(partitions(tiles, length, self.device.processors, overhead), key=self.seconds)
