"""A request as a tracer sees it. Dynamo reads all of this file, so it keeps to plain Python."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as despite_side_effects
from torch.overrides import TorchFunctionMode

from ...fusion.binding import Fusion
from ...kernels.cpu.fused import narrow
from ...problem import dtypes, outputs
from ...problem.outputs import Member
from ...problem.pool import Pooling, PoolOptions
from ...signatures import Request
from ..autocast import under_autocast
from . import folding, operators

folding.register()

_SUMS = (torch.sum, torch.mean, torch.Tensor.sum, torch.Tensor.mean)


@torch.compiler.assume_constant_result
def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


class _AsFused(TorchFunctionMode):
    """As in a kernel, a function gets wide copies of the tensors that it did not make. Its sums are noted."""

    def __init__(self) -> None:
        super().__init__()
        self.given: list[torch.Tensor] = []
        self.own: list[tuple[torch.Tensor, torch.Tensor]] = []  # a tensor, and what stands for it
        self.sums: list[torch.Tensor] = []
        self.with_gradients = torch.is_grad_enabled()

    def lift(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        for tensor, copy in self.own:
            if tensor is value:
                return copy
        with torch.set_grad_enabled(self.with_gradients):  # the copy outlives a no_grad block of the function's
            copy = value.to(dtypes.widened(value.dtype), copy=True)
        self.given.append(value)
        self.own += [(value, copy), (copy, copy)]
        return copy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Dynamo hides `.data` from a mode, so its result would be copied like a captured tensor.
        if args and (_writes(func) or kwargs.get("inplace")) and not any(args[0] is copy for _, copy in self.own):
            raise ValueError("an operation cannot be fused here: it writes to a view, or to a captured tensor")
        result = func(*[self.lift(arg) for arg in args], **{key: self.lift(arg) for key, arg in kwargs.items()})
        made = result if isinstance(result, tuple | list) else [result]
        self.own += [(each, each) for each in made if isinstance(each, torch.Tensor)]
        if func in _SUMS:
            self.sums.append(result)
        return result


class _Applied:
    """What a fusion function returned."""

    def __init__(self, fusion: Fusion, device: torch.device, *value: torch.Tensor) -> None:
        mode = _AsFused()
        arguments = [mode.lift(each) for each in (*value, *fusion.operands)]

        def call() -> Any:
            with torch.autocast(device.type if device.type == "cuda" else "cpu", enabled=False), mode:
                return fusion.fn(*arguments)

        returned = despite_side_effects(call)  # inside a checkpoint, Dynamo takes entering a mode for one
        self.is_tuple, self.given = isinstance(returned, tuple | list), mode.given
        self.values = [mode.lift(each) for each in (returned if self.is_tuple else [returned])]
        self.members = [
            Member(each.shape, each.dtype, () if any(each is total for total in mode.sums) else None)
            for each in self.values
        ]
        for member in self.members if value else ():
            if member.summed is None and member.shape != value[0].shape:
                raise ValueError(f"a result has shape {member.shape}; expected {value[0].shape}, or a sum over that")


def _store(values: Sequence[torch.Tensor], types: Sequence[torch.dtype], outs: Sequence[Any]) -> list[torch.Tensor]:
    results = []
    for value, dtype, out in zip(values, types, outs, strict=True):
        if out is not None and torch.is_grad_enabled() and (value.requires_grad or out.requires_grad):
            raise ValueError("out is given while a tensor requires grad; expected no out, or torch.no_grad()")
        if out is not None and out.shape != value.shape:
            raise ValueError(f"out has shape {out.shape}; expected {value.shape}")
        results.append(narrow(value, dtype) if out is None else out.copy_(narrow(value, dtype)))
    return results


def _finish(request: Request, applied: _Applied, defaults: Sequence[torch.dtype], out: Any) -> list[torch.Tensor]:
    outs = outputs.per_member("out", out, len(applied.members))
    return _store(applied.values, outputs.result_types(applied.members, defaults, request.out_dtype, outs), outs)


def _elementwise(request: Request, fusion: Any) -> Any:
    tensors = [operand for operand in fusion.operands if isinstance(operand, torch.Tensor)]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    applied = _Applied(fusion, device)
    results = _finish(request, applied, outputs.elementwise_defaults(applied.members, applied.given), request.out)
    return tuple(results) if applied.is_tuple else results[0]


def run(request: Request) -> Any:
    if request.operation is None:
        return _elementwise(request, request.fusions[0])
    request = under_autocast(request)
    tensors, epilogue, first = list(request.tensors), request.fusions[-1], request.tensors[0]
    for i, prologue in enumerate(request.fusions[:-1]):
        if prologue is not None:
            value = tensors[i].to(dtypes.accumulator(tensors[i].dtype))
            tensors[i] = narrow(_Applied(prologue, first.device, value).values[0], tensors[i].dtype)

    outs: Any = request.out if isinstance(request.out, tuple | list) else [] if request.out is None else [request.out]
    default, wide, indexed = dtypes.default_result(first.dtype), dtypes.accumulator(first.dtype), False
    if isinstance(request.operation, Pooling):
        default, wide = first.dtype, request.operation.accumulator(first.dtype)
        indexed = PoolOptions(*request.options).return_indices
    elif len(tensors) == 3:
        wide = torch.promote_types(wide, dtypes.widened(tensors[2].dtype))

    plain = epilogue is None and not outs and request.out_dtype is None
    results = operators.apply(request._replace(tensors=tuple(tensors)), default if plain else wide)
    if plain:
        return (results[0], results[1]) if indexed else results[0]
    applied = _Applied(epilogue or Fusion(torch.clone, ()), first.device, results[0])
    outs, index_out = outputs.split_off_indices(outs, len(applied.members), indexed)
    stored = _finish(request, applied, outputs.epilogue_defaults(applied.members, default), outs or None)
    if indexed:
        stored.append(results[1] if index_out is None else index_out.copy_(results[1]))
    return tuple(stored) if applied.is_tuple or indexed else stored[0]
