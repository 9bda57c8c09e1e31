"""Run a job's candidates on one set of tensors, check them, and time them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..ops.plans import Plan
from ..problem.strided import extent
from ..reference.checking import Comparison, compare
from ..runtime import timing
from .fused import Expected
from .jobs import Job
from .tensors import TensorOp

_GUARD_BYTES, _GUARD_VALUE = 4096, 0xA5
_GUARDS = (slice(_GUARD_BYTES), slice(-_GUARD_BYTES, None))
_PATIENCE = 1.0  # seconds; a slow kernel is timed with fewer calls


def compile_together(plans: Iterable[Plan]) -> None:
    programs = [plan._call.program for plan in plans if plan._call.program]
    if programs and programs[0].device.is_gpu:
        from ..runtime.workers import compile_all

        compile_all((launch for program in programs for launch in program.launches), programs[0].device)


def _saturated(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.itemsize > 1 or expected.dtype == dtype:
        return expected
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return expected.clamp(limits.min, limits.max)


class Trial:
    """The results lie between guard bytes, and are spoilt before each run, so no stale or stray write passes."""

    def __init__(
        self, job: Job, tensors: Sequence[torch.Tensor], like: torch.Tensor | None = None, **more: Any
    ) -> None:
        """`like` has the strides of the first result, if they are not the usual ones. `more` goes to the call."""
        self.job, self.tensors, self.more = job, tensors, more
        self.device = tensors[0].device
        self.chosen = job.plan(*tensors, **more)
        self.expected: Any = None
        self.bounds = job.bounds
        self.fenced: list[torch.Tensor] = []
        self.outs: list[torch.Tensor] = []
        if not isinstance(job, TensorOp):  # which may work in place
            for i, (shape, strides, dtype) in enumerate(self.chosen._call.outputs):
                self.outs.append(self._fence(shape, like.stride() if like is not None and i == 0 else strides, dtype))

    def _fence(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = extent(shape, strides) * dtype.itemsize
        self.fenced.append(torch.full((size + 2 * _GUARD_BYTES,), _GUARD_VALUE, dtype=torch.uint8, device=self.device))
        return self.fenced[-1][_GUARD_BYTES:-_GUARD_BYTES].view(dtype).as_strided(shape, strides)

    def plan(self, kernel: str | None = None) -> Plan:
        out: dict[str, Any] = {"out": tuple(self.outs) if len(self.outs) > 1 else self.outs[0]} if self.outs else {}
        return self.job.plan(*self.tensors, kernel=kernel, **self.more, **out)

    def work_out(self, on_gpu: bool | None) -> str:
        """Make the expected result, and say where: "GPU" or "CPU". Call it before a run, which may work in place."""
        self.expected, _ = self.job.oracle(self.chosen, *self.tensors, on_gpu=on_gpu, **self.more)
        if isinstance(self.expected, Expected):
            self.expected, self.bounds = self.expected.value, {"atol": self.expected.atol}
        return "GPU" if tree_leaves(self.expected)[0].is_cuda else "CPU"

    def run(self, plan: Plan) -> list[torch.Tensor]:
        for room in self.fenced:
            room[_GUARD_BYTES:-_GUARD_BYTES] = 0xFF  # NaN in every floating type
        results = tree_leaves(plan())
        if any((room[side] != _GUARD_VALUE).any() for room in self.fenced for side in _GUARDS):
            raise AssertionError(f"{plan.kernel} wrote outside its result")
        return results

    def judge(self, results: Sequence[torch.Tensor]) -> Comparison:
        """Of the result that does worst."""
        pairs = zip(results, tree_leaves(self.expected), strict=True)
        found = (compare(got, _saturated(wanted, got.dtype), **self.bounds) for got, wanted in pairs)
        return max(found, key=lambda each: each.wrong)


def seconds(plan: Plan, device: torch.device, count: int, together: bool) -> list[float]:
    """Times of `count` calls: one mean if they run `together`, else each."""
    if not together:
        return timing.samples(plan, device, count)
    (first,) = timing.samples(plan, device, 1)
    return timing.samples(plan, device, 1, max(min(count, math.ceil(_PATIENCE / first)), 1))
