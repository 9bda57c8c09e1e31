"""A call that has been described and planned, and is ready for any tensors of the same description."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..fusion.trace import Trace
from ..planning.program import Program
from ..problem import Problem
from ..problem.geometry import Geometry
from ..problem.pool import PoolGeometry


class Output(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Bound(NamedTuple):
    """A trace, and the slot of each of its sources."""

    trace: Trace
    slots: Sequence[int]


@dataclass(frozen=True, eq=False)
class Call:
    """Its slots hold the request's tensors, `constants`, the results, and then the scalars."""

    problem: Problem
    program: Program | None  # None if there is nothing to compute, or the tensors are meta
    device: torch.device
    outputs: tuple[Output, ...]
    constants: list[torch.Tensor]
    numbers: tuple[Any, ...]
    bits: tuple[int, ...]
    function: Bound  # the epilogue, or the element-wise function
    prologues: tuple[Bound | None, ...] = ()
    geometry: Geometry | PoolGeometry | None = None
    returns_indices: bool = False

    @property
    def returned(self) -> int:
        """How many results are the caller's. Any others are autograd's."""
        return len(self.function.trace.members) + self.returns_indices

    def launch(self, tensors: list[torch.Tensor], outs: Sequence[torch.Tensor | None] = ()) -> list[torch.Tensor]:
        device, program = self.device, self.program
        results = [
            outs[i]
            if i < len(outs) and outs[i] is not None
            else torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for i, (shape, strides, dtype) in enumerate(self.outputs)
        ]
        if program is None:
            return [result.zero_() for result in results]  # type: ignore[union-attr]
        size = program.workspace_bytes
        workspace = torch.empty(size, dtype=torch.uint8, device=device) if size else None
        program.runner(tensors + results, self.numbers, self.bits, workspace)  # type: ignore[operator]
        return results  # type: ignore[return-value]
