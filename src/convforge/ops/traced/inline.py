"""A request as a tracer sees it. Dynamo reads all of this file, so it keeps to plain Python."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as despite_side_effects

from ...fusion.binding import Fusion
from ...fusion.sources import assembly_in
from ...fusion.widening import Widening, name_of
from ...kernels.cpu.fused import narrow
from ...problem import dtypes, outputs
from ...problem.norm import Normalization
from ...problem.pool import Pooling, PoolOptions
from ...signatures import Request
from ..autocast import under_autocast
from . import folding, norms, operators

folding.register()


@torch.compiler.assume_constant_result
def _name_of(func: Any) -> str:
    return name_of(func)


class _AsFused(Widening):
    """As in a kernel, a function gets wide copies of the tensors that it did not make."""

    def __init__(self) -> None:
        super().__init__()
        self.outside: list[torch.Tensor] = []
        self.with_gradients = torch.is_grad_enabled()

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        self.outside.append(tensor)
        with torch.set_grad_enabled(self.with_gradients):  # the copy outlives a no_grad block of the function's
            return tensor.to(dtypes.widened(tensor.dtype), copy=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        result = self.run(name, func, args, kwargs)
        # Dynamo hides `.data` from a mode, so its result is copied like a captured tensor.
        if args and (name == "setitem" or name.endswith("_") or kwargs.get("inplace")):
            if any(args[0] is each for each in self.outside):
                raise ValueError("an operation cannot be fused here: it writes to a view, or to a captured tensor")
            if (wide := self.twin(args[0])) is not args[0]:
                args[0].copy_(wide)
        return result


class _Applied:
    """What a fusion function returned. `value` is a tensor, and the type that the function sees on it."""

    def __init__(self, fusion: Fusion, device: torch.device, stored: Sequence[Any], *value: Any) -> None:
        mode, operands = _AsFused(), fusion.operands
        arguments = [mode.hold(value[0].clone(), value[1])] if value else []
        for each in operands:
            is_tensor = isinstance(each, torch.Tensor)
            arguments.append(mode.hold(mode.widen(each), each.dtype) if is_tensor else each)

        def call() -> Any:
            with torch.autocast(device.type if device.type == "cuda" else "cpu", enabled=False), mode:
                return fusion.fn(*arguments)

        returned = despite_side_effects(call)  # inside a checkpoint, Dynamo takes entering a mode for one
        self.is_tuple = isinstance(returned, tuple | list)
        self.values, self.members = mode.results(returned, stored)
        for member in self.members if value else ():
            if member.summed is None and member.shape != tuple(value[0].shape):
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


def _outs(request: Request) -> Any:
    return request.out if isinstance(request.out, tuple | list) else [] if request.out is None else [request.out]


def _elementwise(request: Request, fusion: Any) -> Any:
    tensors = [operand for operand in fusion.operands if isinstance(operand, torch.Tensor)]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    applied = _Applied(fusion, device, outputs.stored_types(request.out_dtype, _outs(request)))
    results = _finish(request, applied, [member.dtype for member in applied.members], request.out)
    return tuple(results) if applied.is_tuple else results[0]


def run(request: Request) -> Any:
    if request.operation is None:
        return _elementwise(request, request.fusions[0])
    request = under_autocast(request)
    tensors, epilogue, first = list(request.tensors), request.fusions[-1], request.tensors[0]
    for i, prologue in enumerate(request.fusions[:-1]):
        if prologue is not None and assembly_in(prologue):
            tensors[i] = prologue.fn(tensors[i], *prologue.operands)
        elif prologue is not None:
            dtype = tensors[i].dtype
            value = tensors[i].to(dtypes.accumulator(dtype))
            applied = _Applied(prologue, first.device, [dtype], value, outputs.value_type(value.dtype, dtype, [dtype]))
            tensors[i] = narrow(applied.values[0], dtype)

    outs = _outs(request)
    default, wide, indexed = dtypes.default_result(first.dtype), dtypes.accumulator(first.dtype), False
    if isinstance(request.operation, Pooling):
        default, wide = first.dtype, request.operation.accumulator(first.dtype)
        indexed = PoolOptions(*request.options).return_indices
    elif len(tensors) == 3 and not isinstance(request.operation, Normalization):
        wide = torch.promote_types(wide, dtypes.widened(tensors[2].dtype))

    plain = epilogue is None and not outs and request.out_dtype is None
    if isinstance(request.operation, Normalization):
        results = [norms.normalized(request, request.operation).to(default if plain else wide)]
    else:
        results = operators.apply(request._replace(tensors=tuple(tensors)), default if plain else wide)
    if plain:
        return (results[0], results[1]) if indexed else results[0]
    types = outputs.stored_types(request.out_dtype, outs, default)
    seen = outputs.value_type(wide, default, types)
    applied = _Applied(epilogue or Fusion(torch.clone, ()), first.device, types, results[0], seen)
    outs, index_out = outputs.split_off_indices(outs, len(applied.members), indexed)
    stored = _finish(request, applied, outputs.epilogue_defaults(applied.members, default), outs or None)
    if indexed:
        stored.append(results[1] if index_out is None else index_out.copy_(results[1]))
    return tuple(stored) if applied.is_tuple or indexed else stored[0]
