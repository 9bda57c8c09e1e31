"""A tensor operation as `convforge run` sees it."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import ops, reference
from ..ops.plans import Plan, plan
from ..reference import check
from .cases import DTYPES, Case
from .layers import random_tensor


@dataclass(frozen=True)
class TensorOp:
    """On tensors of the size of the case's input. "set" and "scale" take `alpha1` as their value."""

    case: Case
    op: str
    alpha1: float
    alpha2: float
    beta: float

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
        count = 1 if self.op in ("set", "scale") else 3 if self.beta else 2
        return tuple(random_tensor(self.shape, self.dtype, device) for _ in range(count))

    def _arguments(self, tensors: tuple[torch.Tensor, ...]) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        if len(tensors) == 1:
            return f"{self.op}_tensor", (*tensors, self.alpha1), {}
        a, b, *out = tensors
        numbers = {"alpha1": self.alpha1, "alpha2": self.alpha2, "beta": self.beta}
        return "tensor_op", (self.op, a, b), {**numbers, "out": next(iter(out), None)}

    def plan(self, *tensors: torch.Tensor, **more: Any) -> Plan:
        name, args, kwargs = self._arguments(tensors)
        return plan(getattr(ops, name), *args, **kwargs, **more)

    def oracle(self, chosen: Plan, *tensors: torch.Tensor) -> tuple[Any, str]:
        name, args, kwargs = self._arguments(tensors)
        return getattr(reference, name)(*args, **kwargs), "the float64 reference"

    def verify(self, result: torch.Tensor, expected: torch.Tensor) -> None:
        check(result, expected, precision="ieee")
