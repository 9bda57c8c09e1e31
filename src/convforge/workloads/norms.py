"""One direction of a norm, as tensors and as a call: ours, and PyTorch's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..cases import DTYPES, Case, joined
from ..ops import norm_gradients
from ..ops.execute import run
from ..ops.plans import Plan
from ..problem import dtypes, norm
from ..reference import check
from ..reference.oracle import work_out
from ..runtime.timing import Timed
from ..signatures import Request
from .layers import random_tensor

_EPS = 1e-5
_ON_CHIP_BYTES = 200 << 10  # of a set, that one processor could hold


@dataclass(frozen=True)
class Norm:
    """Tensors have PyTorch's axes. Going forward they are x and its vectors; going backward x, dy and theirs."""

    case: Case
    direction: str
    channels_last: bool = True

    @property
    def backward(self) -> bool:
        return self.direction != "forward"

    @property
    def measures(self) -> bool:
        return self.case.training is not False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.case.n, self.case.c, *self.case.input

    @property
    def title(self) -> str:
        case, layout = self.case, f"channels {'last' if self.channels_last else 'first'}"
        return f"{case.op}, {case.dtype}, N {case.n}, C {case.c}, groups {case.groups}, {joined(case.input)}, {layout}"

    @property
    def _operation(self) -> norm.Normalization:
        return getattr(norm, self.case.op.upper())

    def _options(self, *given: str) -> norm.NormOptions:
        return norm.NormOptions(given, None, _EPS, 0.1, self.measures, self.case.groups)

    def factors(self, device: Any) -> tuple[torch.Tensor, ...]:
        """Batch and instance norm have fp32 vectors, as under autocast. PyTorch's other two mix no types."""
        dtype = getattr(torch, DTYPES[self.case.dtype])
        x = random_tensor(self.shape, dtype, device, self.channels_last)
        kind = dtypes.accumulator(dtype) if self.case.op in ("batch_norm", "instance_norm") else dtype
        vectors = [random_tensor(self.shape[1:2], kind, device).abs() + 0.5 for _ in range(4)]
        vectors = vectors[: 4 if self.case.op == "batch_norm" else 2]
        if not self.backward:
            return x, *vectors
        request, wide = self._forward(x, *vectors), dtypes.accumulator(dtype)
        saving = request._replace(options=request.options._replace(extras=(("mean", wide), ("rstd", wide))))
        mean, rstd = norm_gradients.results_of(saving)[1:]
        return x, random_tensor(self.shape, dtype, device, self.channels_last), vectors[0], mean, rstd

    def _forward(self, *tensors: torch.Tensor) -> Request:
        options = self._options(*("weight", "bias", "running_mean", "running_var")[: len(tensors) - 1])
        return Request(self._operation, tensors, (None,), options, None, None, None)

    def _request(self, *tensors: torch.Tensor) -> Request:
        if not self.backward:
            return self._forward(*tensors)
        x, dy, *vectors = tensors
        extras = (("dweight", vectors[0].dtype), ("dbias", vectors[0].dtype))
        options = self._options("weight", "mean", "rstd")._replace(extras=extras)
        return norm_gradients.plain_backward(self._operation, (x, *vectors), dy, options)

    def ours(self, *tensors: torch.Tensor) -> Any:
        return run(self._request(*tensors))

    def plan(self, *tensors: torch.Tensor, kernel: str | None = None) -> Plan:
        return Plan(self._request, tensors, {}, kernel)

    def _functional(self, x: torch.Tensor, weight: torch.Tensor, bias: Any, *running: torch.Tensor) -> torch.Tensor:
        match self.case.op:
            case "batch_norm":
                mean, variance = running or (None, None)
                return F.batch_norm(x, mean, variance, weight, bias, self.measures)
            case "instance_norm":
                return F.instance_norm(x, weight=weight, bias=bias)
            case "group_norm":
                return F.group_norm(x, self.case.groups, weight, bias)
        return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)

    def theirs(self, *tensors: torch.Tensor) -> Timed:
        """Going backward, the operator that autograd would call, on what the forward pass would have saved."""
        if not self.backward:
            return Timed(self._functional, tensors)
        (x, dy, weight, *_), aten, mask, case = tensors, torch.ops.aten, [True] * 3, self.case
        saved: tuple[Any, ...]
        if case.op == "channel_norm":
            x, rest = x.movedim(1, -1), (weight.shape, weight, weight)
            saved = (rest[0], *aten.native_layer_norm(x, *rest, _EPS)[1:], *rest[1:], mask)
            return Timed(lambda x, dy: aten.native_layer_norm_backward(dy.movedim(1, -1), x, *saved), (x, dy))
        if case.op == "group_norm":
            x, sizes = x.contiguous(), (case.n, case.c, math.prod(case.input), case.groups)
            saved = (*aten.native_group_norm(x, weight, weight, *sizes, _EPS)[1:], weight, *sizes, mask)
            return Timed(lambda x, dy: aten.native_group_norm_backward(dy.contiguous(), x, *saved), (x, dy))
        if case.op == "instance_norm":
            x, weight = x.contiguous().view(1, -1, *case.input), weight.repeat(case.n)
        running = (torch.zeros_like(weight), torch.ones_like(weight))
        settings = (self.measures, 0.1, _EPS, True)
        _, *statistics, reserve, route = aten._batch_norm_impl_index(x, weight, weight, *running, *settings)
        saved = (weight, *running, *statistics, self.measures, _EPS, mask, reserve)
        return Timed(lambda x, dy: aten._batch_norm_impl_index_backward(route, x, dy.reshape(x.shape), *saved), (x, dy))

    def oracle(self, chosen: Plan, *tensors: torch.Tensor, on_gpu: bool | None = None) -> tuple[Any, str]:
        if not self.backward and not tensors[0].is_cuda:
            return work_out(self._forward(*tensors)), "the float64 reference"
        x, *others = (tensor.to(torch.float64, copy=True) for tensor in tensors)
        if not self.backward:
            return self._functional(x, *others), "PyTorch in float64"
        dy, weight, mean, rstd = others
        leaves = [each.requires_grad_() for each in (x, weight, torch.zeros_like(weight))]
        y = self._functional(*leaves, *(() if self.measures else (mean, rstd**-2 - _EPS)))
        return torch.autograd.grad(y, leaves, dy), "PyTorch in float64"

    @property
    def _set_size(self) -> int:
        pixels, case = math.prod(self.case.input), self.case
        sizes = {"batch_norm": case.n * pixels, "instance_norm": pixels, "channel_norm": case.c}
        return sizes.get(case.op, case.c // case.groups * pixels)

    def floor_bytes(self, x: torch.Tensor) -> int:
        """What is summed must be read twice, unless a set fits on chip."""
        reads = 1 + self.backward
        twice = self.measures and self._set_size * x.itemsize * reads > _ON_CHIP_BYTES
        return (reads * (1 + twice) + 1) * x.nbytes

    @property
    def bounds(self) -> dict[str, Any]:
        """A bias's gradient is the longest sum."""
        return {"terms": max(self._set_size, math.prod(self.shape) // self.case.c * self.backward), "precision": "ieee"}

    def verify(self, result: Any, expected: Any) -> None:
        check(result, expected, **self.bounds)
