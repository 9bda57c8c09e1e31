"""The tile shapes, and how each divides a processor's shared memory and registers."""

from dataclasses import dataclass, replace

import triton.language as tl

from ...problem import dtypes
from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...runtime.steps import map_leaves
from ..common.boxes import Halo
from ..common.emit import TRITON_TYPES
from .pipeline import Config

MIN_STAGES, _MAX_STAGES = 3, 8
_RESERVED_BYTES = 3 << 10  # barriers, alignment, and scratch for sums across warps
_REGISTERS = 504  # for one thread of each of the three warpgroups; a multiple of 8 for each


@dataclass(frozen=True)
class Shape:
    m: int
    widths: tuple[int, ...]
    warps: int  # of one consumer
    consumers: int
    size_class: int
    halo: bool = False  # whether a step takes a run of taps from one copy of the box

    @property
    def n(self) -> int:
        return sum(self.widths)

    @property
    def name(self) -> str:
        return f"hopper_{self.m}x{self.n or 'any'}" + ("_pingpong" if self.consumers == 2 else "") + "_halo" * self.halo

    @property
    def accumulators(self) -> int:
        """Registers that each thread gives to the sum."""
        return self.m * self.n // (32 * self.warps)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "maxnreg": _REGISTERS // 3 if self.warps * self.consumers == 8 else 248}


def _joint(m: int, *widths: int, size_class: int) -> Shape:
    """Two warpgroups share a tile: the least traffic for a multiply, but nothing hides the epilogue."""
    return Shape(m, widths, 8, 1, size_class)


def _pingpong(m: int, *widths: int, size_class: int) -> Shape:
    return Shape(m, widths, 4, 2, size_class)


def _single(m: int, *widths: int, size_class: int) -> Shape:
    return Shape(m, widths, 4, 1, size_class)


TAP_SHAPES = (
    _joint(128, 256, size_class=0),
    _joint(256, 128, size_class=0),
    _joint(256, 128, 32, size_class=0),
    _joint(256, 64, 32, size_class=0),
    _joint(128, 128, 64, size_class=0),
    _joint(128, 128, size_class=1),
    _pingpong(128, 128, size_class=1),
    _pingpong(128, 128, 32, size_class=2),
    _pingpong(128, 64, 32, size_class=2),
    _pingpong(256, 64, size_class=1),
    _pingpong(256, 32, size_class=1),
    _pingpong(128, 64, size_class=2),
    _pingpong(128, 32, size_class=2),
    _single(64, 64, size_class=3),
    _single(64, 32, size_class=4),
    # A narrow tile does few multiplies for each row that TMA moves.
    *(
        replace(shape, halo=True)
        for shape in (
            _pingpong(256, 32, size_class=2),
            _pingpong(128, 64, size_class=2),
            _pingpong(128, 64, 32, size_class=2),
        )
    ),
)

WEIGHT_SHAPES = (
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
    _single(64, 64, size_class=2),
    # Their width is that of a run of taps.
    replace(_single(64, size_class=4), halo=True),
    replace(_joint(128, size_class=4), halo=True),
)


def stage_rows(shape: Shape, halo: Halo | None) -> int:
    return shape.m // halo.box * halo.slabs + halo.run * shape.n if halo else shape.m + shape.n


def stage_bytes(problem: ConvProblem, shape: Shape, k: int, halo: Halo | None = None) -> int:
    if halo and problem.direction is Direction.BACKWARD_WEIGHT:
        return (shape.m * k + shape.n // halo.run * k // halo.box * halo.slabs) * problem.dtype.itemsize
    return stage_rows(shape, halo) * k * problem.dtype.itemsize


def stages(shared_bytes: int, one_stage: int) -> int:
    return min((shared_bytes - _RESERVED_BYTES) // one_stage, _MAX_STAGES)


def spare_bytes(shared_bytes: int, one_stage: int) -> int:
    """Beside the shortest ring."""
    return shared_bytes - _RESERVED_BYTES - MIN_STAGES * one_stage


def config(
    problem: ConvProblem,
    shape: Shape,
    k: int,
    slice_width: int,
    shared_bytes: int,
    producer_registers: int,
    halo: Halo | None = None,
) -> Config:
    """`shared_bytes` is what the ring may use."""
    one_stage, weight = stage_bytes(problem, shape, k, halo), problem.direction is Direction.BACKWARD_WEIGHT
    plain = Config(
        m=shape.m,
        widths=shape.widths,
        n=shape.n,
        k=k,
        accumulator=TRITON_TYPES[problem.accumulator],
        promotes=problem.dtype in dtypes.FP8,
        stages=stages(shared_bytes, one_stage),
        stage_bytes=one_stage,
        consumers=shape.consumers,
        consumer_registers=(_REGISTERS - producer_registers) // 2,
        producer_registers=producer_registers,
        parts=(halo.box if weight else halo.run) if halo else 1,
        slabs=halo.slabs if halo else 1,
        slab_rows=(k if weight else shape.m) // (halo.box if halo else 1),
        slice_width=slice_width,
    )
    return map_leaves(tl.constexpr, plain)
