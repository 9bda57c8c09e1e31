"""The cycles that a Hopper tile takes, from the limits of one processor, and so the time of a launch.

A step is bound by the slowest of the tensor cores, shared memory, TMA and the producer warp. The rates
that no data sheet gives are fitted to timings of every tile on an H100 SXM (benchmarks/sweep.py).
"""

from dataclasses import dataclass

from ...problem.expression import Expression
from ...runtime.device import Device
from .. import cost
from ..family import cdiv
from .tiles import TileConfig

_SHARED_BYTES_PER_CYCLE = 128
_ROW_CYCLES = 1.85  # TMA moves a row of up to 128 bytes at a time, however short
_UNSHARED_ROW_CYCLES = 2.8  # L2 answers requests for one line together, if they come together
_RAGGED_ROW_CYCLES = 5.0  # more for a row that it must fill with zeros
_COPY_CYCLES = 110  # of the producer, for each TMA instruction
_SQUARE_BYTES = 2 * 32 * 128  # that are read and written to transpose one
_PROMOTION_CYCLES = 0.0147  # for each fp8 accumulator, at each step
_STORE_BYTES_PER_CYCLE = 62
_OPERATIONS_PER_CYCLE = 22
_SUM_CYCLES = 8  # for each column of a tile
_REWRITE_CYCLES = 1000  # that a prologue takes to begin on a slot
_REWRITING_LANES = 73  # of three warps' 96, since a lone warp cannot issue at every cycle
_MOVING_INSTRUCTIONS = 7  # that it spends on each element beside its function
_LIBRARY_INSTRUCTIONS = 100  # of a function that is not listed
_INSTRUCTIONS = dict.fromkeys(("sigmoid", "exp", "exp2", "rsqrt", "div"), 9)
_INSTRUCTIONS |= dict.fromkeys(
    ("add", "sub", "mul", "abs", "relu", "maximum", "minimum", "where", "cast", "detach", "composite"), 1
)
_INSTRUCTIONS |= dict.fromkeys(("lt", "le", "eq", "ne", "and", "or", "not", "round_to"), 2)
_THROTTLE = 0.22  # the share of an idle processor's time that the others win back as clock and bandwidth
_SHARPNESS = 3.2  # limits overlap, but not perfectly


@dataclass(frozen=True)
class Step:
    depth_bytes: int  # of the summed axis
    rows: float  # that TMA moves
    ragged_rows: float
    copies: float
    promotions: int = 0
    squares: float = 0  # that are transposed
    apart: bool = False  # whether the program reads what no other does at the time
    rewritten: float = 0  # bytes, by a prologue
    rewriting: float = 0  # cycles of that
    reread: float = 1  # the share of the multiplies that read their first operand from shared memory


@dataclass(frozen=True)
class TileWork:
    """What one tile does."""

    tile: TileConfig
    steps: float
    step: Step
    moved_bytes: int  # by the epilogue, for each element
    operations: int = 0  # of the epilogue, for each element
    sums: int = 0


def _slowest(*limits: float) -> float:
    return sum(limit**_SHARPNESS for limit in limits) ** (1 / _SHARPNESS)


def prologue_cycles(expression: Expression) -> float:
    """For each element."""
    function = sum(_INSTRUCTIONS.get(node.op, _LIBRARY_INSTRUCTIONS) for node in expression.nodes if node.args)
    return (_MOVING_INSTRUCTIONS + function) / _REWRITING_LANES


def _step_cycles(tile: TileConfig, step: Step) -> float:
    multiplies = tile.tiers * step.depth_bytes / 32  # wgmma takes 64 rows by 32 bytes of depth
    tensor_cores = multiplies * tile.n / 2 + step.promotions * tile.m * tile.n * _PROMOTION_CYCLES
    shared = multiplies * 32 * (64 * len(tile.widths) * step.reread + tile.n) / _SHARED_BYTES_PER_CYCLE
    if step.squares:  # shared memory is then the limit, so what TMA writes counts too
        shared += (step.squares * _SQUARE_BYTES + step.rows * 128) / _SHARED_BYTES_PER_CYCLE
    tma = step.rows * (_UNSHARED_ROW_CYCLES if step.apart else _ROW_CYCLES) + step.ragged_rows * _RAGGED_ROW_CYCLES
    shared += 2 * step.rewritten / _SHARED_BYTES_PER_CYCLE
    rewriting = step.rewriting + _REWRITE_CYCLES * bool(step.rewritten)
    return _slowest(tensor_cores, shared, tma, step.copies * _COPY_CYCLES, rewriting)


def _tile_cycles(work: TileWork) -> tuple[float, float]:
    """Cycles between tiles in a long run, and what the last tile adds."""
    tile = work.tile
    multiply = work.steps * _step_cycles(tile, work.step)
    each = work.moved_bytes / _STORE_BYTES_PER_CYCLE + work.operations / _OPERATIONS_PER_CYCLE
    epilogue = tile.m * tile.n * each + work.sums * tile.n * _SUM_CYCLES
    if tile.consumers == 1:
        return multiply + epilogue, 0
    return _slowest(multiply, (multiply + epilogue) / 2), epilogue


def steps_to_store(work: TileWork) -> float:
    return work.tile.m * work.tile.n * work.moved_bytes / _STORE_BYTES_PER_CYCLE / _step_cycles(work.tile, work.step)


def seconds_per_tile(work: TileWork, device: Device) -> float:
    """In a long run that fills the GPU."""
    return cost.shared_seconds(cost.Work(cycles=_tile_cycles(work)[0]), cost.HOPPER, device)


def seconds(work: TileWork, tiles: int, device: Device, dram_bytes: int, longest: TileWork | None = None) -> float:
    """Where phases or padding make tiles uneven, `work` is their mean, and some processor draws the `longest`."""
    share, waves = tiles / device.processors, cdiv(tiles, device.processors)
    between, last = _tile_cycles(work)
    most = (waves - 1) * between + (_tile_cycles(longest)[0] if longest else between)
    busiest = cost.Work(cycles=most - _THROTTLE * (most - share * between) + last)
    moving = cost.shared_seconds(cost.Work(memory=dram_bytes), cost.HOPPER, device)
    return cost.HOPPER_LAUNCH_SECONDS + _slowest(cost.seconds(busiest, cost.HOPPER, device), moving)


def reduce_seconds(partial_bytes: int, device: Device) -> float:
    """To add the slices of a split sum in a second kernel."""
    return cost.HOPPER_REDUCE_SECONDS + cost.shared_seconds(cost.Work(memory=partial_bytes), cost.HOPPER_REDUCE, device)


def repack_seconds(filter_bytes: int, device: Device) -> float:
    return cost.PASS_SECONDS + cost.shared_seconds(cost.Work(memory=2 * filter_bytes), cost.HOPPER, device)
