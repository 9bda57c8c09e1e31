"""A call that has been described and planned, and is ready for any tensors of the same description."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..fusion.trace import Trace
from ..planning.program import Program
from ..problem import Problem
from ..problem.geometry import Geometry
from ..problem.pool import PoolGeometry
from ..runtime.launchers import allocator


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
    options: Any  # as the request spelled them
    function: Bound  # the epilogue, or the element-wise function
    prologues: tuple[Bound | None, ...] = ()
    geometry: Geometry | PoolGeometry | None = None
    returns_indices: bool = False
    notes: dict[str, Any] = field(default_factory=dict, init=False)  # what autograd has worked out about it

    @property
    def returned(self) -> int:
        """How many results are the caller's. Any others are autograd's."""
        return len(self.function.trace.members) + self.returns_indices

    @functools.cached_property
    def _gpu(self) -> int | None:
        return self.device.index if self.device.type == "cuda" else None

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether it runs kernels for one bare result, with no workspace."""
        bare = len(self.outputs) == 1 and not self.function.trace.is_tuple
        return bare and self.program is not None and not self.program.workspace_bytes

    def launch_plain(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """`launch` for the commonest call, in fewer steps. It adds the result to `tensors`."""
        result = allocator(self.device, self._gpu)(*self.outputs[0])
        tensors.append(result)
        self.program.runner(tensors, self.numbers, self.bits, None)  # type: ignore[union-attr]
        return result

    def launch(self, tensors: list[torch.Tensor], outs: Sequence[torch.Tensor | None] = ()) -> list[torch.Tensor]:
        program, allocate = self.program, allocator(self.device, self._gpu)
        results: list[torch.Tensor] = []
        for output in self.outputs:
            out = outs[len(results)] if len(results) < len(outs) else None
            results.append(allocate(*output) if out is None else out)
        if program is None:  # a sum of nothing is 0, and a mean of nothing is NaN
            kinds = [member.kind for member in self.function.trace.members] + ["sum"] * len(results)
            return [each.fill_(0 if kind == "sum" else math.nan) for each, kind in zip(results, kinds, strict=False)]
        size = program.workspace_bytes
        workspace = allocate((size,), (1,), torch.uint8) if size else None
        program.runner(tensors + results, self.numbers, self.bits, workspace)
        return results
