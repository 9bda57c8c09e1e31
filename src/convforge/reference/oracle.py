"""Work a request out on the CPU. Fusion functions are simply called."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..fusion.binding import Fusion, as_tensor
from ..fusion.sources import assembly_in
from ..fusion.widening import Widening
from ..problem import dtypes, outputs
from ..problem.geometry import Operation, Options, resolve
from ..problem.layout import Layout
from ..problem.norm import Normalization, NormOptions, resolve_norm
from ..problem.outputs import Member
from ..problem.pool import Pooling, PoolOptions, resolve_pool, result_order
from ..problem.strided import dense_strides
from ..signatures import Request
from .sums import convolve
from .windows import Windows


def _widen(tensor: torch.Tensor, floats: torch.dtype) -> torch.Tensor:
    wanted = torch.promote_types(dtypes.widened(tensor.dtype), floats) if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", wanted, copy=True)


class _Calling(Widening):
    """Brings the tensors that a function captures to the CPU too."""

    def __init__(self, floats: torch.dtype) -> None:
        super().__init__()
        self.floats = floats

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return _widen(tensor, self.floats)


def _call(
    fusion: Fusion, floats: torch.dtype, stored: Sequence[Any], *value: Any
) -> tuple[list[torch.Tensor], list[Member], bool]:
    """`value` is a tensor, and the type that the function sees on it."""
    mode = _Calling(floats)
    arguments = [mode.hold(*value)] if value else []
    for operand in fusion.operands:
        arguments.append(
            mode.hold(mode.widen(operand), operand.dtype) if isinstance(operand, torch.Tensor) else operand
        )
    with mode:
        returned = fusion.fn(*arguments)
    values, members = mode.results(returned, stored)
    if value and any(member.summed is None and member.shape != value[0].shape for member in members):
        raise ValueError(f"the function gives shapes {[m.shape for m in members]}; expected {tuple(value[0].shape)}")
    return values, members, isinstance(returned, tuple | list)


def _seen(dtype: torch.dtype, default: torch.dtype, stored: Sequence[Any]) -> torch.dtype:
    """The type on a value that is made from tensors of `dtype`."""
    return outputs.value_type(torch.float64 if dtype == torch.float64 else torch.float32, default, stored)


def _bounded(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """What a store to `dtype` does, short of rounding a float."""
    if dtype in dtypes.INTEGER:
        info = torch.iinfo(dtype)
        if not value.is_floating_point():
            return value.long().clamp(info.min, info.max).to(dtype)
        whole = torch.from_numpy(np.asarray(np.rint(np.nan_to_num(value.double().numpy()))))
        return torch.where(whole >= info.max, info.max, whole.clamp(info.min, info.max).to(dtype))
    if dtype in dtypes.FP8:
        return value.double().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return value.bool() if dtype == torch.bool else value.double()


def _factor(tensor: torch.Tensor, prologue: Fusion | None, floats: torch.dtype) -> np.ndarray:
    value = _widen(tensor, floats)
    if prologue is not None:
        stored, value = [tensor.dtype], value if value.is_floating_point() else value.int()
        value = _call(prologue, floats, stored, value, _seen(tensor.dtype, tensor.dtype, stored))[0][0]
        value = _bounded(value, tensor.dtype).to(tensor.dtype)
    return value.double().numpy()


def _spelled(layout: Layout) -> str:
    return layout.letters if "G" in layout.letters else layout.letters.replace(layout.grouped, "G" + layout.grouped)


def _to_inner(array: np.ndarray, layout: Layout, sizes: Sequence[int]) -> np.ndarray:
    split = array.reshape([sizes[layout.canonical.index(letter)] for letter in _spelled(layout)])
    return split.transpose([_spelled(layout).index(letter) for letter in layout.canonical])


def _from_inner(array: np.ndarray, layout: Layout) -> np.ndarray:
    split = array.transpose([layout.canonical.index(letter) for letter in _spelled(layout)])
    return np.ascontiguousarray(split).reshape(layout.shape(array.shape))


def _convolution(request: Request, operation: Operation) -> tuple[torch.Tensor, torch.dtype]:
    """The epilogue's input, and the type of its floats."""
    (a, b, *bias), prologues = request.tensors, request.fusions[:2]
    if prologues[0] and assembly_in(prologues[0]):
        a, prologues = prologues[0].fn(a, *prologues[0].operands), (None, prologues[1])
    dtypes.require_pair(operation.names[:2], a.dtype, b.dtype)
    dtypes.resolve_precision(request.precision, a.device)
    geometry = resolve(operation, a.shape, b.shape, Options(*request.options))
    *roles, result = operation.direction.value
    # An int8 sum is exact, so only fp32's own rounding can say on which side of a tie a requantised value falls.
    floats = torch.float64 if a.is_floating_point() else torch.float32
    factors = [
        _to_inner(_factor(tensor, prologue, floats), geometry.layouts[role], geometry.sizes(role))
        for tensor, prologue, role in zip((a, b), prologues, roles, strict=False)
    ]
    with np.errstate(invalid="ignore", over="ignore"):
        inner = convolve(operation.direction, geometry, *factors)
    total = torch.from_numpy(_from_inner(inner, geometry.layouts[result]))
    total = total if a.is_floating_point() else total.long().int()
    for vector in bias:
        outputs.require_bias(vector, inner.shape[0] * inner.shape[2], a.dtype)
        total = total + geometry.layouts[result].along_channels(_widen(vector, floats), geometry.groups)
    return total, floats


def _pooling(request: Request, pooling: Pooling, outs: Sequence[Any]) -> tuple[torch.Tensor, torch.dtype, list[Any]]:
    """The epilogue's input, the type of its floats, and any indices to return."""
    (source, *given), options = request.tensors, PoolOptions(*request.options)
    dtypes.require(f"the dtype of {pooling.operand}", source.dtype, dtypes.POOLED)
    geometry = resolve_pool(pooling, [tensor.shape for tensor in request.tensors], options)
    layout, image, pooled = geometry.layout, geometry.input_sizes, geometry.output_sizes
    read, made = (pooled, image) if pooling.backward else (image, pooled)
    strides = source.stride()
    if pooling.backward:
        strides = dense_strides(layout.shape(image), result_order(options, request.tensors[-1]))
        strides = outs[0].stride() if outs and outs[0] is not None and outs[0].shape == layout.shape(image) else strides
    strides = layout.strides(strides, image)
    windows = Windows(geometry.window, options, strides, geometry.planes)

    def flat(array: np.ndarray) -> np.ndarray:
        return _to_inner(array, layout, read).reshape(-1, math.prod(read[3:]))

    def shaped(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(_from_inner(array.reshape(made), layout))

    floats, found = torch.float64 if source.is_floating_point() else torch.float32, []
    planes = flat(_factor(source, request.fusions[0], floats))
    with np.errstate(invalid="ignore", over="ignore"):
        if pooling.backward:
            value = windows.backward(planes, flat(given[0].cpu().long().numpy()) if given else None)
        elif pooling.maximum:
            lowest = -math.inf if source.is_floating_point() else torch.iinfo(source.dtype).min
            value, places = windows.maximum(planes, lowest)
            found = [shaped(places)] * bool(options.return_indices)
        else:
            value = windows.average(planes)
    return (
        shaped(value).to(floats if pooling.accumulator(source.dtype).is_floating_point else torch.int32),
        floats,
        found,
    )


def _normalization(request: Request, operation: Normalization) -> torch.Tensor:
    options = NormOptions(*request.options)
    geometry = resolve_norm(operation, request.tensors, options)
    x, *vectors = (_widen(tensor, torch.float64).numpy() for tensor in request.tensors)
    x = _to_inner(x, geometry.layout, geometry.sizes)
    shape = (geometry.sizes[0], 1, -1, *[1] * (x.ndim - 3))
    given: dict[str, Any] = {name: each.reshape(shape) for name, each in zip(options.given, vectors, strict=True)}

    def average(terms: np.ndarray) -> np.ndarray:
        """Along a strided axis NumPy adds in order, and would lose more bits than a kernel does."""
        return (terms.sum(geometry.summed, np.longdouble, keepdims=True) / geometry.set_size).astype(np.float64)

    with np.errstate(all="ignore"):
        mean, variance = given.get("running_mean", 0), given.get("running_var", 1)
        if options.measures:
            mean = average(x) if options.center else 0
            variance = average(np.square(x - mean))
        value = (x - mean) / np.sqrt(variance + options.eps) * given.get("weight", 1) + given.get("bias", 0)
    return torch.from_numpy(_from_inner(value, geometry.layout))


def work_out(request: Request) -> Any:
    entries = request.out if isinstance(request.out, tuple | list) else [request.out] * (request.out is not None)
    outs: Sequence[Any] = [None if out is None else as_tensor("out", out) for out in entries]
    found: list[torch.Tensor] = []
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        if request.operation is None:
            assert request.fusions[0] is not None
            stored = outputs.stored_types(request.out_dtype, outs)
            values, members, is_tuple = _call(request.fusions[0], torch.float64, stored)
            defaults = [member.dtype for member in members]
        else:
            dtype = default = request.tensors[0].dtype
            if isinstance(request.operation, Pooling):
                total, floats, found = _pooling(request, request.operation, outs)
            elif isinstance(request.operation, Normalization):
                total, floats = _normalization(request, request.operation), torch.float64
            else:
                (total, floats), default = _convolution(request, request.operation), dtypes.default_result(dtype)
            epilogue = request.fusions[-1] or Fusion(lambda value: value, ())
            stored = outputs.stored_types(request.out_dtype, outs, default)
            values, members, is_tuple = _call(epilogue, floats, stored, total, _seen(dtype, default, stored))
            defaults = outputs.epilogue_defaults(members, default)
        outs, index_out = outputs.split_off_indices(outs, len(values), bool(found))
        outs = outputs.per_member("out", outs or None, len(values))
        types = outputs.result_types([m._replace(summed=None) for m in members], defaults, request.out_dtype, outs)
        results = [
            _bounded(value, dtype if member.summed is None else value.dtype)
            for value, member, dtype in zip(values, members, types, strict=True)
        ]
    for places in found:  # -1 wraps to uint8's 255
        asked = PoolOptions(*request.options).index_dtype or torch.int64
        results.append(places.to(asked if index_out is None else index_out.dtype))
    return tuple(results) if is_tuple or found else results[0]
