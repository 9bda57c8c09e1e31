"""A tensor operation as the commands see it."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import ops, reference
from ..cases import DTYPES, Case
from ..ops.plans import Plan, plan
from ..reference import check
from .layers import random_tensor


@dataclass(frozen=True)
class TensorOp:
    """On tensors of the size of the case's input. "set" and "scale" take the first scale as their value."""

    case: Case

    @property
    def op(self) -> str:
        return str(self.case.operator)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, DTYPES[self.case.dtype])

    @property
    def direction(self) -> str:
        return self.op

    @property
    def shape(self) -> tuple[int, ...]:
        return self.case.n, self.case.c, *self.case.input

    @property
    def title(self) -> str:
        return f"{self.op}, {self.case.dtype}, {'x'.join(map(str, self.shape))}"

    def factors(self, device: Any) -> tuple[torch.Tensor, ...]:
        count = 1 if self.op in ("set", "scale") else 3 if self.case.scales[2] else 2
        return tuple(random_tensor(self.shape, self.dtype, device) for _ in range(count))

    def _arguments(self, tensors: tuple[torch.Tensor, ...]) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        if len(tensors) == 1:
            return f"{self.op}_tensor", (*tensors, self.case.scales[0]), {}
        a, b, *out = tensors
        numbers = dict(zip(("alpha1", "alpha2", "beta"), self.case.scales, strict=True))
        return "tensor_op", (self.op, a, b), {**numbers, "out": next(iter(out), None)}

    def ours(self, *tensors: torch.Tensor) -> torch.Tensor:
        name, args, kwargs = self._arguments(tensors)
        return getattr(ops, name)(*args, **kwargs)

    def theirs(self, a: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        """In as few of PyTorch's kernels as the scales allow."""
        alpha1, alpha2, beta = self.case.scales
        if not others:
            return a.fill_(alpha1) if self.op == "set" else a.mul_(alpha1)
        a, b = (tensor if alpha == 1 else tensor * alpha for tensor, alpha in ((a, alpha1), (others[0], alpha2)))
        result = getattr(torch, {"min": "minimum", "max": "maximum"}.get(self.op, self.op))(a, b)
        return torch.add(result, others[1], alpha=beta, out=others[1]) if beta else result

    def plan(self, *tensors: torch.Tensor, **more: Any) -> Plan:
        name, args, kwargs = self._arguments(tensors)
        return plan(getattr(ops, name), *args, **kwargs | more)

    def oracle(self, chosen: Plan, *tensors: torch.Tensor, on_gpu: bool | None = None) -> tuple[Any, str]:
        name, args, kwargs = self._arguments(tensors)
        return getattr(reference, name)(*args, **kwargs), "the float64 reference"

    @property
    def bounds(self) -> dict[str, Any]:
        return {"precision": "ieee"}

    def verify(self, result: torch.Tensor, expected: torch.Tensor) -> None:
        check(result, expected, **self.bounds)
