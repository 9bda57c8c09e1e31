"""How long a Hopper tile takes, from the limits of the chip.

A step is bound by the slowest of the tensor cores, shared memory and the path from L2. The figures
are those of an H100 SXM under load.
"""

from dataclasses import dataclass

from ..family import cdiv
from .tiles import Shape

CLOCK = 1.6e9
DRAM_BYTES_PER_SECOND = 2.9e12
LAUNCH_SECONDS = 3e-6

_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 40  # to each processor while all of them load
_LONE_L2_BYTES_PER_CYCLE = 64
_STEP_CYCLES = 150  # a barrier round trip
_TILE_CYCLES = 600
_STORE_BYTES_PER_CYCLE = 48


@dataclass(frozen=True)
class Work:
    """What one tile does."""

    shape: Shape
    steps: float
    step_depth_bytes: int  # of the summed axis
    step_load_bytes: float  # that really come from L2; zero fill is free
    store_bytes: int


def _step_cycles(work: Work, busy: float) -> float:
    shape = work.shape
    multiplies = shape.m // 64 * work.step_depth_bytes / 32  # wgmma takes 64 rows by 32 bytes of depth
    tensor_cores = multiplies * shape.n / 2
    shared = multiplies * 32 * (64 * len(shape.widths) + shape.n) / _SHARED_BYTES_PER_CYCLE
    l2 = work.step_load_bytes / min(_L2_BYTES_PER_CYCLE / busy, _LONE_L2_BYTES_PER_CYCLE)
    # The limits overlap, but not perfectly.
    return sum(cycles**6 for cycles in (tensor_cores, shared, l2, _STEP_CYCLES)) ** (1 / 6)


def _tile_cycles(work: Work, busy: float) -> tuple[float, float]:
    """Cycles between tiles in a long run, and what the last tile adds."""
    multiply = work.steps * _step_cycles(work, busy)
    epilogue = _TILE_CYCLES + work.store_bytes / _STORE_BYTES_PER_CYCLE
    if work.shape.consumers == 1:
        return multiply + epilogue, 0
    return max(multiply, (multiply + epilogue) / 2), epilogue


def seconds_per_tile(work: Work, processors: int) -> float:
    """In a long run that fills the GPU."""
    return _tile_cycles(work, 1)[0] / CLOCK / processors


def seconds(work: Work, tiles: int, processors: int, dram_bytes: int, uneven: bool = False) -> float:
    """Tiles of `uneven` length leave no sharp edge between waves."""
    waves: float = cdiv(tiles, processors)
    if uneven and tiles > processors:
        waves = tiles / processors + 0.5
    between, last = _tile_cycles(work, tiles / max(waves * processors, tiles))
    compute = (waves * between + last) / CLOCK
    return LAUNCH_SECONDS + (compute**4 + (dram_bytes / DRAM_BYTES_PER_SECOND) ** 4) ** (1 / 4)


def reduce_seconds(partial_bytes: int) -> float:
    """To write the slices of a split sum, and add them in a second kernel."""
    return 2e-6 + 1.5 * partial_bytes / DRAM_BYTES_PER_SECOND
