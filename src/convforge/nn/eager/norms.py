"""ATen's batch and group norm, by its native, cuDNN and MIOpen routes. It runs instance norm as batch norm."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...cases import standard_layouts, unwindowed
from ...ops.norm_gradients import plain_backward
from ...problem import dtypes
from ...problem.layout import channels_last_order
from ...problem.norm import BATCH_NORM, GROUP_NORM, Normalization, NormOptions, result_order
from ...problem.strided import memory_order
from ...runtime.device import describe
from ...signatures import Request
from .. import rule
from .translation import SHORT_NAMES, Declined, Part, Translation, require_real


def _translate(
    operation: Normalization, args: Sequence[Any], places: dict[str, int], options: NormOptions, finish: Any
) -> Translation:
    """`places` says where x and the other tensors are among `args`. Any dy comes last."""
    places = {name: place for name, place in places.items() if args[place] is not None}
    tensors = {name: args[place] for name, place in places.items()}
    x, dy = tensors.pop("x"), tensors.pop("dy", None)
    require_real(x, dy)
    if dy is not None and dy.shape != x.shape:
        raise Declined("the gradient does not have the result's shape")
    if len({each.dtype for name, each in tensors.items() if name not in ("mean", "rstd")}) > 1:
        raise Declined("its vectors differ in type")
    options, own = options._replace(given=tuple(tensors)), (x, *tensors.values())
    request = Request(operation, own, (None,), options, None, None, None)
    request = request if dy is None else plain_backward(operation, own, dy, options)
    last = x.dim() > 2 and result_order(options, x) == channels_last_order(x.dim())
    more: Any = {"layouts": standard_layouts(operation.name, max(x.dim() - 2, 1), last)}
    more |= {"training": options.measures} if operation is BATCH_NORM else {}
    n, c, *lengths = x.shape
    case = unwindowed(operation.name, SHORT_NAMES[x.dtype], n, c, tuple(lengths), options.groups, **more)
    part = Part("forward" if dy is None else "backward_data", request, tuple(places.values()))
    return Translation(case, [part], rule.for_type(describe(x.device), x.dtype), finish=finish)


def _order(x: Tensor, preserves: bool) -> tuple[int, ...]:
    """ATen's native forward kernels on a GPU keep any order of axes, and the others one of two memory formats."""
    if not 2 <= x.dim() <= 5:
        raise Declined("it has more than three spatial axes, or no channels")
    if preserves:
        return memory_order(torch.empty_like(x, device="meta").stride())
    return result_order(NormOptions((), None, 0), x) if x.dim() > 3 else tuple(range(x.dim()))


def _type_of(x: Tensor, *vectors: Tensor | None) -> torch.dtype:
    return next((each for each in vectors if each is not None), x).dtype


def _wanted(*tensors: Tensor | None) -> list[bool]:
    return [each is not None and each.requires_grad for each in tensors]


def _masked(args: Sequence[Any], results: list[Any]) -> list[Any]:
    return [each if wanted else None for each, wanted in zip([*results, None, None], args[-1], strict=False)]


def _gradients(dtype: torch.dtype, wanted: bool) -> tuple[tuple[str, torch.dtype], ...]:
    return (("dweight", dtype), ("dbias", dtype)) * wanted


def _batch_results(route: str, args: Sequence[Any], results: list[Any]) -> list[Any]:
    """In inference only the native kernel on a GPU returns statistics. cuDNN's backward pass expects a reserve."""
    x, training = args[0], args[5]
    if len(results) == 1:
        results += [x.new_empty(0, dtype=_type_of(x, *args[1:5])) for _ in range(2)]
    if route == "cudnn":
        size = torch._C._get_cudnn_batch_norm_reserve_space_size(x, True) if training else 0  # type: ignore[attr-defined]
        results.append(x.new_empty(size, dtype=torch.uint8))
    return results


def _batch(route: str, *args: Any) -> Translation:
    x, *vectors, training, momentum, eps = args
    native_gpu = route == "native" and x.is_cuda
    dtype = dtypes.accumulator(x.dtype) if x.is_cuda else _type_of(x, *vectors)
    extras = (("mean", dtype), ("rstd", dtype)) * (training or native_gpu)
    options = NormOptions((), None, eps, momentum, training, extras=extras, order=_order(x, native_gpu))
    places = {name: place for place, name in enumerate(("x", "weight", "bias", "running_mean", "running_var"))}
    translation = _translate(BATCH_NORM, args, places, options, functools.partial(_batch_results, route))

    def backward(*made: Tensor) -> tuple[str, tuple[Any, ...]]:
        y, mean, rstd, *reserve = translation.finish(args, [*made])
        kept = (vectors[0], *vectors[2:], mean, rstd)
        if route == "native" or not training:
            return "native_batch_norm_backward", (y, x, *kept, training, eps, _wanted(x, *vectors[:2]))
        return f"{route}_batch_norm_backward", (x, y, *kept, eps, *reserve)

    return translation._replace(backward=backward)


def _batch_backward(*args: Any) -> Translation:
    _, x, weight, running_mean, running_var, _, _, training, eps, mask = args
    statistics = {"mean": 5, "rstd": 6} if training else {"running_mean": 3, "running_var": 4}
    if any(args[place] is None for place in statistics.values()):
        raise Declined("it has no statistics")
    extras = _gradients(_type_of(x, weight, running_mean, running_var), any(mask[1:]))
    order = _order(x, False)
    if x.is_cuda and not (training and x.permute(order).is_contiguous()):  # ATen's dx is then channels-first
        order = tuple(range(x.dim()))
    options = NormOptions((), None, eps, 0, training, extras=extras, order=order)
    return _translate(BATCH_NORM, args, {"x": 1, "weight": 2, **statistics, "dy": 0}, options, _masked)


def _vendor_backward(*args: Any) -> Translation:
    x, _, weight, _, _, mean, rstd, eps, *_ = args
    if mean is None or rstd is None:
        raise Declined("it has no statistics")
    options = NormOptions((), None, eps, extras=_gradients(weight.dtype, True), order=_order(x, False))
    return _translate(BATCH_NORM, args, {"x": 0, "weight": 2, "mean": 5, "rstd": 6, "dy": 1}, options, None)


def _group_options(x: Tensor, vectors: Sequence[Tensor | None], sizes: Sequence[int], eps: float) -> NormOptions:
    """On a GPU, ATen's results are channels-first, and it mixes no types."""
    order = _order(x, False)
    if [*x.shape[:2], math.prod(x.shape[2:])] != [*sizes[:3]]:
        raise Declined("its sizes are not those of its input")
    if x.is_cuda:
        require_real(x, *vectors)
    return NormOptions((), None, eps, groups=sizes[3], order=tuple(range(x.dim())) if x.is_cuda else order)


def _by_image(args: Sequence[Any], results: list[Any]) -> list[Any]:
    return [results[0], *(each.resize_(args[3], args[6]) for each in results[1:])]


def _group(*args: Any) -> Translation:
    x, weight, bias, *sizes, eps = args
    dtype = _type_of(x, weight, bias)
    options = _group_options(x, (weight, bias), sizes, eps)._replace(extras=(("mean", dtype), ("rstd", dtype)))

    def backward(*made: Tensor) -> tuple[str, tuple[Any, ...]]:
        y, mean, rstd = _by_image(args, [*made])
        return "native_group_norm_backward", (y, x, mean, rstd, weight, *sizes, _wanted(x, weight, bias))

    return _translate(GROUP_NORM, args, {"x": 0, "weight": 1, "bias": 2}, options, _by_image)._replace(
        backward=backward
    )


def _group_backward(*args: Any) -> Translation:
    _, x, _, _, weight, *sizes, mask = args
    options = _group_options(x, (weight,), sizes, 0)._replace(extras=_gradients(_type_of(x, weight), any(mask[1:])))
    return _translate(GROUP_NORM, args, {"x": 1, "weight": 4, "mean": 2, "rstd": 3, "dy": 0}, options, _masked)


OPERATORS: dict[str, Callable[..., Translation]] = {
    **{f"{route}_batch_norm": functools.partial(_batch, route) for route in ("native", "cudnn", "miopen")},
    "_native_batch_norm_legit": functools.partial(_batch, "native"),  # as an exported graph calls it
    "native_batch_norm_backward": _batch_backward,
    "cudnn_batch_norm_backward": _vendor_backward,
    "miopen_batch_norm_backward": _vendor_backward,
    "native_group_norm": _group,
    "native_group_norm_backward": _group_backward,
}
