"""One direction of a pooling case, as tensors and as a call: ours, and PyTorch's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import ops, reference
from ..cases import DTYPES, Case
from ..ops.plans import Plan, plan
from ..problem.layout import parse_pool_layout
from ..reference import check
from .layers import random_tensor


@dataclass(frozen=True)
class Pool:
    """Tensors have PyTorch's axes, channels last in memory or not, unless `layout` names others."""

    case: Case
    direction: str
    channels_last: bool = True
    layout: str | None = None
    index_dtype: torch.dtype | None = None  # of a maximum's indices; without it, only backward has any
    propagate_nan: bool = True

    @property
    def op(self) -> str:
        return self.case.op

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, DTYPES[self.case.dtype])

    @property
    def backward(self) -> bool:
        return self.direction != "forward"

    @property
    def title(self) -> str:
        case = self.case
        return f"{self.op}, {case.dtype}, N {case.n}, C {case.c}, {case.window}, {self.layout or 'channels last'}"

    def shape(self, image: tuple[int, ...]) -> tuple[int, ...]:
        sizes = (1, self.case.n, self.case.c, *image)
        return parse_pool_layout(self.layout, "x", sizes[1:]).shape(sizes)

    def tensor(self, number: int, device: Any) -> torch.Tensor:
        """x, y, dx or dy."""
        case, last = self.case, self.channels_last and not self.layout
        dense = random_tensor(self.shape(case.output if number % 2 else case.input), self.dtype, device, last)
        if not case.strides or not (strides := case.strides[number]):
            return dense
        ordered = [strides[("NC" + "DHW"[-len(case.input) :]).index(letter)] for letter in self.layout or ""]
        return dense.new_empty_strided(dense.shape, ordered or strides).copy_(dense)

    def _call(self, call: Callable[..., Any], *args: Any, indexed: bool = False, **more: Any) -> Any:
        case = self.case
        options = {"stride": case.stride, "padding": tuple(zip(case.pad_left, case.pad_right, strict=True))}
        own = {"index_mode": case.index_mode, "count_include_pad": case.count_include_pad}
        more |= {name: value for name, value in own.items() if value is not None}
        more |= {} if self.propagate_nan or self.backward or self.op != "max_pool" else {"propagate_nan": False}
        more |= {"return_indices": True, "index_dtype": self.index_dtype} if indexed else {}
        return call(*args, case.filter, dilation=case.dilation, layout=self.layout, **options, **more)

    def factors(self, device: Any) -> tuple[torch.Tensor, ...]:
        if not self.backward:
            return (self.tensor(0, device),)
        dy = self.tensor(3, device)
        return (dy, self.indices(self.tensor(0, device))) if self.op == "max_pool" else (dy,)

    def indices(self, x: torch.Tensor) -> torch.Tensor:
        return self._call(ops.max_pool, x, indexed=True)[1]

    def bound(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call` with every argument but the tensors."""
        shape, indexed = [self.shape(self.case.input)] * self.backward, bool(self.index_dtype) and not self.backward
        return lambda *tensors, **more: self._call(call, *tensors, *shape, indexed=indexed, **more)

    @property
    def call_name(self) -> str:
        return self.op + "_backward" * self.backward

    def ours(self) -> Callable[..., Any]:
        return self.bound(getattr(ops, self.call_name))

    def plan(self, *tensors: torch.Tensor, **more: Any) -> Plan:
        return self.bound(lambda *args, **kwargs: plan(getattr(ops, self.call_name), *args, **kwargs))(*tensors, **more)

    def oracle(self, chosen: Plan, *tensors: torch.Tensor, on_gpu: bool | None = None) -> tuple[Any, str]:
        return self.bound(getattr(reference, self.call_name))(*tensors), "the float64 reference"

    @property
    def bounds(self) -> dict[str, Any]:
        return {"terms": math.prod(self.case.filter), "precision": "ieee"}

    def verify(self, result: Any, expected: Any) -> None:
        check(result, expected, **self.bounds)

    def theirs(self, like: torch.Tensor) -> dict[str, Callable[..., torch.Tensor]]:
        """Each way that PyTorch's users have. 1-D runs as 2-D."""
        case, maximum, rank = self.case, self.op == "max_pool", len(self.case.input)
        if case.pad_left != case.pad_right or any(2 * p > f for p, f in zip(case.pad_left, case.filter, strict=True)):
            raise ValueError("PyTorch takes only even padding, of at most half a window")
        if like.itemsize == 1 or (not maximum and max(case.dilation) > 1):
            raise ValueError("PyTorch has neither 8-bit pooling on a GPU, nor a dilated average")
        lead, last = (1,) * (rank == 1), self.channels_last
        window = ((*lead, *case.filter), (*lead, *case.stride), (0,) * len(lead) + case.pad_left)
        rest = ((*lead, *case.dilation), False) if maximum else (False, case.count_include_pad, None)
        name = f"{self.op}{max(rank, 2)}d" + "_with_indices" * maximum + "_backward" * self.backward
        kernel = getattr(torch.ops.aten, name)
        x = random_tensor(self.shape(case.input), like.dtype, like.device, last) if self.backward else like

        def call(*tensors: torch.Tensor) -> torch.Tensor:
            first, *indices, image = (tensor.unsqueeze(2) if lead else tensor for tensor in (*tensors, x))
            result = kernel(first, *[image] * self.backward, *window, *rest, *indices)
            result = result[0] if isinstance(result, tuple) else result
            return result.squeeze(2) if lead else result

        calls: dict[str, Callable[..., torch.Tensor]] = {"pool": call}
        axes = tuple(range(2, 2 + rank))
        if case.filter == case.input and not any(case.pad_left):
            if not self.backward:
                calls["reduction"] = lambda x: (torch.amax if maximum else torch.mean)(x, axes, keepdim=True)
            elif not maximum:
                calls["reduction"] = lambda dy: torch.div(
                    dy.expand_as(x), math.prod(case.filter), out=torch.empty_like(x)
                )
        return calls

    def expected(self, *tensors: torch.Tensor) -> torch.Tensor:
        """From PyTorch, in a wider type. Channels first, since its padded channels-last gradient can be wrong."""
        wide = tensors[0].to(torch.float32 if self.dtype.itemsize < 4 else torch.float64).contiguous()
        first = Pool(self.case, self.direction, channels_last=False)
        return first.theirs(wide)["pool"](wide, *(tensor.contiguous() for tensor in tensors[1:]))
