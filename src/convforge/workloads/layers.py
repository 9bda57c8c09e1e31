"""One direction of a case, as tensors and as a call: ours, and PyTorch's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from .. import ops, reference
from ..cases import DTYPES, Case
from ..ops.plans import Plan, plan
from ..problem import dtypes
from ..problem.geometry import Direction, Role
from ..problem.layout import channels_last_order, parse_layouts
from ..problem.strided import dense_strides
from ..reference import check

_REFERENCE_FLOPS = 2e9  # past this, a GPU's results are judged by another of its kernels
_CALLS = {"forward": "conv", "backward_data": "conv_backward_data", "backward_weight": "conv_backward_weight"}


def random_tensor(
    shape: Sequence[int], dtype: torch.dtype, device: Any, last: bool = False, scale: float = 1
) -> torch.Tensor:
    strides = dense_strides(shape, channels_last_order(len(shape)) if last else None)
    tensor = torch.empty_strided(shape, strides, dtype=torch.float16 if dtype in dtypes.FP8 else dtype, device=device)
    if not tensor.is_meta:
        tensor = tensor.normal_(0, scale) if dtype.is_floating_point else tensor.random_(torch.iinfo(dtype).min, None)
    return tensor.to(dtype)


def _rounding(dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda value: value.to(dtype).to(value.dtype)


@dataclass(frozen=True)
class Layer:
    """Tensors have PyTorch's axes, channels last in memory or not, unless `layouts` names others."""

    case: Case
    direction: str
    channels_last: bool = True
    layouts: tuple[str, ...] | None = None
    precision: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, DTYPES[self.case.dtype])

    def type_of(self, role: Role) -> torch.dtype:
        return getattr(torch, DTYPES[self.case.types[role]]) if self.case.types else self.dtype

    @property
    def roles(self) -> tuple[Role, ...]:
        return Direction[self.direction.upper()].value

    @property
    def call_name(self) -> str:
        return _CALLS[self.direction]

    @property
    def title(self) -> str:
        case, layouts = self.case, " ".join(self.layouts or ["channels last"])
        return f"{case.dtype}, N {case.n}, C {case.c}, K {case.k}, groups {case.groups}, {case.window}, {layouts}"

    def shape(self, role: Role) -> tuple[int, ...]:
        case = self.case
        c, k = case.c // case.groups, case.k // case.groups
        sizes = ((case.n, c, *case.input), (k, c, *case.filter), (case.n, k, *case.output))[role]
        return parse_layouts(self.layouts, len(case.input), False)[role].shape((case.groups, *sizes))

    def tensor(self, role: Role, device: Any, scale: float = 1) -> torch.Tensor:
        return random_tensor(
            self.shape(role), self.type_of(role), device, self.channels_last and not self.layouts, scale
        )

    def factors(self, device: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Scaled so that results have the size of a trained network's, and fit fp16."""
        scale = 1 if self.dtype in dtypes.FP8 else max(self.case.terms(self.direction) ** -0.5, 0.01)
        return self.tensor(self.roles[0], device), self.tensor(self.roles[1], device, scale)

    def bound(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call` with every argument but the two factors."""
        case, shape = self.case, [self.shape(self.roles[2])] * (self.direction != "forward")
        padding = tuple(zip(case.pad_left, case.pad_right, strict=True))
        options = {"stride": case.stride, "padding": padding, "dilation": case.dilation, "groups": case.groups}
        options |= {"layouts": self.layouts, "precision": self.precision}
        options |= {"out_dtype": self.type_of(self.roles[2])} if case.types else {}
        for role in self.roles[:2] if case.casts else ():
            if cast := (case.casts or ())[role]:
                options[f"{('x', 'w', 'dy')[role]}_op"] = _rounding(getattr(torch, DTYPES[cast]))
        return lambda a, b, **more: call(a, b, *shape, **options | more)

    def ours(self) -> Callable[..., Any]:
        return self.bound(getattr(ops, self.call_name))

    def plan(self, *factors: torch.Tensor, **more: Any) -> Plan:
        return self.bound(lambda *args, **kwargs: plan(getattr(ops, self.call_name), *args, **kwargs))(*factors, **more)

    def theirs(self, like: torch.Tensor) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        """PyTorch's call, for a case with even padding. 1-D runs as 2-D, which spares PyTorch a copy."""
        case, rank = self.case, len(self.case.input)
        lead = (1,) * (rank == 1)
        steps = ((*lead, *case.stride), ((0,) * len(lead) + case.pad_left), (*lead, *case.dilation))
        window: tuple[Any, ...] = (*steps, False, (0,) * max(rank, 2), case.groups)
        shape = self.shape(self.roles[2])
        absent = like.new_empty_strided(
            shape, dense_strides(shape, channels_last_order(rank + 2) if self.channels_last else None)
        )
        mask = (self.direction == "backward_data", self.direction == "backward_weight", False)
        places = [self.roles.index(role) for role in Role]

        def call(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            given = [tensor.unsqueeze(2) if lead else tensor for tensor in (a, b, absent)]
            x, w, y = [given[place] for place in places]
            if not any(mask):
                result = torch.convolution(x, w, None, *window)
            else:
                result = torch.ops.aten.convolution_backward(y, x, w, None, *window, mask)[mask.index(True)]
            return result.squeeze(2) if lead else result

        return call

    def oracle(
        self, chosen: Plan, *factors: torch.Tensor, on_gpu: bool | None = None, **more: Any
    ) -> tuple[torch.Tensor, str]:
        """The expected result, from convforge itself, and the name of its source. By default, its size decides."""
        if not factors[0].is_cuda or not (chosen.flops > _REFERENCE_FLOPS if on_gpu is None else on_gpu):
            return self.bound(getattr(reference, self.call_name))(*factors, **more), "the float64 reference"
        other, wide = "portable" if chosen.kernel == "naive" else "naive", dtypes.accumulator(self.dtype)
        return self.plan(*factors, kernel=other, **{"out_dtype": wide} | more)(), f"the {other} kernel"

    @property
    def bounds(self) -> dict[str, Any]:
        """For `check`."""
        return {"terms": self.case.terms(self.direction), "precision": self.precision}

    def verify(self, result: torch.Tensor, expected: torch.Tensor) -> None:
        check(result, expected, **self.bounds)

    def evenly_padded(self) -> "Layer":
        """What PyTorch's users run for uneven padding: the larger on both sides, and then a free slice."""
        pads = tuple(map(max, self.case.pad_left, self.case.pad_right))
        return replace(self, case=replace(self.case, pad_left=pads, pad_right=pads))

    def expected(self, a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The result from PyTorch, in a type wide enough to judge ours."""
        case, zeros = self.case, (0,) * len(self.case.input)
        dtype = dtype or (torch.float32 if self.dtype in (*dtypes.HALF, *dtypes.FP8) else torch.float64)
        pads = [amount for pair in zip(case.pad_left[::-1], case.pad_right[::-1], strict=True) for amount in pair]
        padded = tuple(map(sum, zip(case.input, case.pad_left, case.pad_right, strict=True)))
        unpadded = replace(self, case=replace(case, input=padded, pad_left=zeros, pad_right=zeros))
        a, b = a.to(dtype), b.to(dtype)
        if self.direction == "backward_data":
            return F.pad(unpadded.theirs(a)(a, b), [-amount for amount in pads])
        return unpadded.theirs(a)(F.pad(a, pads), b)
