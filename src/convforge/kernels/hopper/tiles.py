"""The tile shapes, and how each divides a processor's shared memory and registers."""

from dataclasses import dataclass, replace

import triton.language as tl

from ...problem import dtypes
from ...problem.conv import ConvProblem
from ...runtime.gluon import slab_multiple
from ...runtime.steps import map_leaves
from ..common.emit import TRITON_TYPES
from ..family import cdiv
from .pipeline import TIER_ROWS, Config

MIN_STAGES, _MAX_STAGES = 3, 8
_RESERVED_BYTES = 3 << 10  # barriers, alignment, and scratch for sums across warps
_REGISTERS = 504  # for one thread of each of the three warpgroups; a multiple of 8 for each


@dataclass(frozen=True)
class TileConfig:
    m: int
    widths: tuple[int, ...]
    warps: int  # of one consumer
    consumers: int
    size_class: int
    halo: bool = False  # whether a step takes a run of taps from one copy of the box
    stacked: bool = False  # whether its tiers lie along a second axis with a halo
    prologue: bool = False  # whether the spare warps apply the image's to each slot

    @property
    def n(self) -> int:
        return sum(self.widths)

    @property
    def name(self) -> str:
        halo = "_stacked" * self.stacked + "_halo" * self.halo
        traits = "_pingpong" * (self.consumers == 2) + halo + "_prologue" * self.prologue
        return f"hopper_{self.m}x{self.n or 'any'}{traits}"

    @property
    def tiers(self) -> int:
        return self.m // TIER_ROWS.value

    @property
    def accumulators(self) -> int:
        """Registers that each thread gives to the sum."""
        return self.m * self.n // (32 * self.warps)

    @property
    def spare_registers(self) -> int:
        """The most that the producer's warpgroup can have, for its warps that transform slots."""
        return 88 if self.warps * self.consumers == 8 else 168

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "maxnreg": _REGISTERS // 3 if self.warps * self.consumers == 8 else 248}


def _joint(m: int, *widths: int, size_class: int) -> TileConfig:
    """Two warpgroups share a tile: the least traffic for a multiply, but nothing hides the epilogue."""
    return TileConfig(m, widths, 8, 1, size_class)


def _pingpong(m: int, *widths: int, size_class: int) -> TileConfig:
    return TileConfig(m, widths, 4, 2, size_class)


def _single(m: int, *widths: int, size_class: int) -> TileConfig:
    return TileConfig(m, widths, 4, 1, size_class)


TAP_TILES = (
    _joint(128, 256, size_class=0),
    _joint(256, 128, size_class=0),
    _joint(256, 128, 32, size_class=5),
    _joint(256, 64, 32, size_class=5),
    _joint(128, 128, 64, size_class=5),
    _joint(128, 128, size_class=1),
    _pingpong(128, 128, size_class=1),
    _pingpong(128, 128, 32, size_class=2),
    _pingpong(128, 64, 32, size_class=2),
    _pingpong(256, 64, size_class=1),
    _pingpong(256, 32, size_class=1),
    _pingpong(128, 64, size_class=6),
    _pingpong(128, 32, size_class=2),
    _single(64, 64, size_class=3),
    _single(64, 32, size_class=4),
    # A narrow tile does few multiplies for each row that TMA moves.
    *(
        replace(tile, halo=True)
        for tile in (
            _pingpong(256, 32, size_class=2),
            _pingpong(128, 64, size_class=7),
            _pingpong(128, 64, 32, size_class=2),
            replace(_pingpong(256, 32, size_class=2), stacked=True),
        )
    ),
)

# None has a halo: the three warps that apply a prologue cannot keep up with its taps, so a separate pass is faster.
PROLOGUE_TILES = tuple(replace(tile, prologue=True) for tile in TAP_TILES if not tile.halo)

WEIGHT_TILES = (
    _joint(128, 256, size_class=0),
    _joint(256, 128, size_class=0),
    _joint(128, 128, 64, size_class=3),
    _joint(256, 64, size_class=5),
    _joint(256, 32, size_class=5),
    _joint(128, 32, size_class=2),
    _single(64, 256, size_class=0),
    _single(64, 128, 64, size_class=0),
    _joint(128, 128, size_class=1),
    _pingpong(128, 128, size_class=1),
    _joint(128, 64, size_class=2),
    _single(64, 64, size_class=6),
    # Their width is that of a run of taps.
    replace(_single(64, size_class=4), halo=True),
    replace(_joint(128, size_class=4), halo=True),
)


@dataclass(frozen=True)
class Slot:
    """What a loader puts in the ring for one step. The operand that has a halo lies in slabs."""

    k: int
    bytes: int
    slab_rows: int
    parts: int = 1
    slabs: int = 1
    slab_bytes: int = 0
    widest: int = 1  # slabs in one matrix
    from_registers: bool = False
    taps: int = 1  # of an outer halo's run, in one part

    def ring_slabs(self, stages: int) -> int:
        return cdiv(stages * self.slabs, slab_multiple(self.widest)) * slab_multiple(self.widest)

    def spare_bytes(self, shared_bytes: int, stages: int = MIN_STAGES) -> int:
        padding = (self.ring_slabs(stages) - stages * self.slabs) * self.slab_bytes
        return shared_bytes - _RESERVED_BYTES - stages * self.bytes - padding

    def stages(self, shared_bytes: int) -> int:
        return max(stages for stages in range(_MAX_STAGES + 1) if self.spare_bytes(shared_bytes, stages) >= 0)


def config(
    problem: ConvProblem, tile: TileConfig, slot: Slot, slice_width: int, stages: int, producer_registers: int
) -> Config:
    plain = Config(
        m=tile.m,
        widths=tile.widths,
        n=tile.n,
        k=slot.k,
        accumulator=TRITON_TYPES[problem.accumulator],
        promotes=problem.dtype in dtypes.FP8,
        stages=stages,
        stage_bytes=slot.bytes,
        consumers=tile.consumers,
        consumer_registers=(_REGISTERS - producer_registers) // 2,
        producer_registers=producer_registers,
        parts=slot.parts,
        products=slot.taps * len(tile.widths),
        slabs=slot.slabs,
        ring_slabs=slot.ring_slabs(stages),
        slab_rows=slot.slab_rows,
        from_registers=slot.from_registers,
        drains=tile.stacked,
        slice_width=slice_width,
    )
    return map_leaves(tl.constexpr, plain)
