"""What a kernel family hands to planning."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from ..problem.conv import ConvProblem
from ..problem.strided import WORKSPACE, Strided, dense_strides
from ..runtime.device import Device
from ..runtime.steps import Step

SPARE_WORKSPACE = 64_000_000  # bytes that a plan may use beyond the size of its own tensors
SCRATCH_ALIGNMENT = 256


@dataclass
class PlanBuilder:
    """Collects the steps of a plan and the scratch memory that they need."""

    device: Device
    steps: list[Step] = field(default_factory=list)
    workspace_bytes: int = 0

    def scratch(self, dtype: torch.dtype, sizes: Sequence[int], order: Sequence[int], pitch: int = 1) -> Strided:
        """A tensor in the workspace, whose innermost axis is padded to a multiple of `pitch`."""
        padded = [cdiv(size, pitch) * pitch if axis == order[-1] else size for axis, size in enumerate(sizes)]
        tensor = Strided(WORKSPACE, dtype, tuple(sizes), dense_strides(padded, order), self.workspace_bytes)
        self.workspace_bytes += cdiv(math.prod(padded) * dtype.itemsize, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return tensor


class Offer(NamedTuple):
    """One way to run a problem.

    `rate` depends on the layer alone, never on batch or image size. Planning uses it to keep one
    offer of each `size_class`, which bounds the kernels that a layer can ever compile.
    """

    name: str
    build: Callable[[PlanBuilder], None]
    seconds: float | Callable[[], float]  # estimated, for this problem. Few are ever compared, so it may be put off
    rate: float  # estimated seconds for one window position, on a full GPU
    size_class: int = 0
    fusion_rate: float = 0  # the part of `rate` that the epilogue adds, where the family estimates it
    by_size: bool = False  # whether it suits only some sizes of the layer, and so has no say in its family
    inner: str = ""  # of a rewrite: the family that runs its inner problem
    passes: float = 0  # seconds of the passes around its kernel
    counts_tiles: bool = False  # whether `seconds` does, and so holds for small images too
    scatters: bool = True  # whether a channels-first result costs it as much as a pass would

    @property
    def route(self) -> tuple[str, str]:
        """Its family or rewrite, and the family of its kernel."""
        outer = self.name.partition("_")[0]
        return outer, self.inner or outer

    @property
    def total_seconds(self) -> float:
        return (self.seconds() if callable(self.seconds) else self.seconds) + self.passes


@dataclass(frozen=True)
class Refusal:
    name: str
    reason: str


def ranked(
    build: Callable[..., None], problem: ConvProblem, tiles: Mapping[str, object], rate: float, start: float = 0
) -> list[Offer | Refusal]:
    """Offers for named tiles that one estimate serves. The earlier are preferred. `start` is in seconds."""
    seconds = start + rate * problem.pixels
    return [
        Offer(name, partial(build, problem=problem, name=name, tile=tile), seconds, rate * (1 + i / 100))
        for i, (name, tile) in enumerate(tiles.items())
    ]


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()
