"""A call that has been described and planned, and is ready for any tensors of the same description."""

import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..fusion.trace import Trace
from ..planning.program import Program
from ..problem import Problem
from ..problem.geometry import Geometry
from ..problem.norm import NormGeometry
from ..problem.pool import PoolGeometry
from ..runtime.launchers import Runner, allocator

_dry_jobs: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("dry_jobs", default=None)


class Output(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Launcher(NamedTuple):
    """Takes a call's tensors and returns its results. It holds only what a launch needs, so very many may be kept."""

    runner: Runner
    device: torch.device
    outputs: tuple[Output, ...]
    workspace_bytes: int
    numbers: tuple[Any, ...]
    bits: tuple[int, ...]

    def __call__(self, tensors: list[torch.Tensor], outs: Sequence[torch.Tensor | None] = ()) -> list[torch.Tensor]:
        runner, device, outputs, workspace_bytes, numbers, bits = self
        allocate = allocator(device)
        results = _results(allocate, outputs, outs) if outs or len(outputs) > 1 else [allocate(*outputs[0])]
        workspace = allocate((workspace_bytes,), (1,), torch.uint8) if workspace_bytes else None
        runner(tensors + results, numbers, bits, workspace)
        return results


class Bound(NamedTuple):
    """A trace, and the slot of each of its sources."""

    trace: Trace
    slots: Sequence[int]


@dataclass(frozen=True, eq=False)
class Call:
    """Its slots hold the request's tensors, `constants`, the results, and then the scalars."""

    problem: Problem
    program: Program | None  # None if there is nothing to compute, or the tensors are meta and there is no target
    device: torch.device
    outputs: tuple[Output, ...]
    constants: list[torch.Tensor]
    numbers: tuple[Any, ...]
    bits: tuple[int, ...]
    options: Any  # as the request spelled them
    function: Bound  # the epilogue, or the element-wise function
    prologues: tuple[Bound | None, ...] = ()
    geometry: Geometry | PoolGeometry | NormGeometry | None = None
    returns_indices: bool = False

    @property
    def returned(self) -> int:
        """How many results are the caller's. Any others are autograd's."""
        return len(self.function.trace.members) + self.returns_indices

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether it runs kernels for one bare result."""
        return len(self.outputs) == 1 and not self.function.trace.is_tuple and self.program is not None

    @functools.cached_property
    def _has_data(self) -> bool:
        return self.device.type != "meta"

    @functools.cached_property
    def launcher(self) -> Launcher:
        """Compiles the program."""
        program: Any = self.program
        return Launcher(program.runner, self.device, self.outputs, program.workspace_bytes, self.numbers, self.bits)

    def launch(self, tensors: list[torch.Tensor], outs: Sequence[torch.Tensor | None] = ()) -> list[torch.Tensor]:
        if self.program is not None and self._has_data:
            if (jobs := _dry_jobs.get()) is None:
                return self.launcher(tensors, outs)
            from ..runtime import workers

            jobs += workers.start(self.program.launches, self.program.device)
            return _results(allocator(self.device), self.outputs, outs)
        results = _results(allocator(self.device), self.outputs, outs)
        kinds = [member.kind for member in self.function.trace.members] + ["sum"] * len(results)
        # A sum of nothing is 0, and a mean of nothing is NaN.
        return [each.fill_(0 if kind == "sum" else math.nan) for each, kind in zip(results, kinds, strict=False)]


def _results(allocate: Any, outputs: Sequence[Output], outs: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    return [allocate(*output) if out is None else out for output, out in itertools.zip_longest(outputs, outs)]


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """The block's calls write nothing, and their kernels compile side by side. Leaving it waits for those."""
    from ..runtime import workers

    jobs: list[Any] = []
    token = _dry_jobs.set(jobs)
    try:
        yield
    finally:
        _dry_jobs.reset(token)
    workers.finish(jobs)
