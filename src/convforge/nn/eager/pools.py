"""ATen's pools of two and three axes, and their gradients. It runs one axis as two."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...cases import joined
from ...problem.layout import channels_last_order, looks_channels_last
from ...problem.pool import (
    AVG_POOL,
    AVG_POOL_BACKWARD,
    MAX_POOL,
    MAX_POOL_BACKWARD,
    Adaptive,
    PoolOptions,
    resolve_pool,
)
from ...problem.window import MAX_LENGTH
from ...runtime.device import describe
from ...signatures import Request
from .. import rule
from .translation import Declined, Part, Translation, listed, per_axis, require_real


def _sliding(rank: int, taps: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> PoolOptions:
    taps, stride, padding, dilation = (per_axis(each, rank) for each in (taps, stride or taps, padding, dilation))
    if any(2 * pad > size for pad, size in zip(padding, taps, strict=False)):
        raise Declined("its padding is more than half a window")
    return PoolOptions(taps, stride, padding, dilation, ceil_mode, None)


def _maximum(
    lengths: Sequence[int], taps: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> PoolOptions:
    return _sliding(len(lengths), taps, stride, padding, dilation, ceil_mode)


def _average(
    lengths: Sequence[int],
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> PoolOptions:
    options = _sliding(len(lengths), taps, stride, padding, 1, ceil_mode)
    if len(lengths) == 3 and any(size > length for size, length in zip(options.kernel_size, lengths, strict=False)):
        raise Declined("its window is larger than its volume")
    return options._replace(count_include_pad=count_include_pad, divisor_override=divisor_override)


def _adaptive(lengths: Sequence[int], counts: Sequence[int]) -> PoolOptions:
    """Windows that tile the image make a plain pool, whose kernels are the tuned ones."""
    if len(counts) != len(lengths) or min(counts) < 1:
        raise Declined("its result is empty, or has another rank")
    axes = list(zip(lengths, counts, strict=True))
    if not any(length % count for length, count in axes):
        return PoolOptions(tuple(length // count for length, count in axes), None, 0, 1, False, None)
    if any(length * count > MAX_LENGTH for length, count in axes):
        raise Declined("its windows cannot be placed in 32 bits")
    return PoolOptions(Adaptive(tuple(counts)), None, 0, 1, False, None)


class _Kind(NamedTuple):
    name: str  # of the operator, with {} for its rank
    window: Callable[..., PoolOptions]  # from the lengths of x, and the arguments that follow x
    maximum: bool
    arity: int  # of those arguments going backward
    keeps_format: tuple[int, ...]  # the ranks at which ATen gives a channels-last x channels-last results


_KINDS = (
    _Kind("max_pool{}d_with_indices", _maximum, True, 5, (2, 3)),
    _Kind("avg_pool{}d", _average, False, 6, (2,)),
    _Kind("adaptive_max_pool{}d", _adaptive, True, 0, (2,)),
    _Kind("_adaptive_avg_pool{}d", _adaptive, False, 0, (2,)),
)


def _translate(
    kind: _Kind, rank: int, backward: bool, x: Tensor, window: Sequence[Any], read: dict[int, Tensor]
) -> Translation:
    """`read` has the tensors that the kernel reads, by their places among the call's arguments."""
    unbatched = x.dim() == rank + 1
    if x.dim() != rank + 2 and not (unbatched and x.is_contiguous()):
        raise Declined("it has no batch axis and is not contiguous, or has another rank")
    x, *tensors = (tensor.unsqueeze(0) if unbatched else tensor for tensor in (x, *read.values()))
    last = rank in kind.keeps_format and not unbatched and looks_channels_last(x.shape, x.stride())
    options = kind.window(x.shape[2:], *window)._replace(
        input_shape=tuple(x.shape) if backward else None,
        return_indices=kind.maximum and not backward,
        order=channels_last_order(rank + 2) if last else tuple(range(rank + 2)),
    )
    pooling = ((AVG_POOL, AVG_POOL_BACKWARD), (MAX_POOL, MAX_POOL_BACKWARD))[kind.maximum][backward]
    geometry = resolve_pool(pooling, [tensor.shape for tensor in tensors], options)
    own = {"index_mode": "image"} if kind.maximum else {"count_include_pad": options.count_include_pad}
    case: Any = listed("max_pool" if kind.maximum else "avg_pool", x, x.shape[1], 1, geometry.window, last, **own)
    if isinstance(options.kernel_size, Adaptive):
        case = f"adaptive {case.op} {case.dtype} {joined(x.shape)} to {joined(options.kernel_size.counts)}"
    request = Request(pooling, tuple(tensors), (None, None), options, None, None, None)
    part = Part("backward_data" if backward else "forward", request, tuple(read))
    return Translation(case, [part], rule.for_type(describe(x.device), x.dtype), unbatched)


def _forward(kind: _Kind, rank: int, x: Tensor, *window: Any) -> Translation:
    def backward(y: Tensor, *indices: Tensor) -> tuple[str, tuple[Any, ...]]:
        defaults = ([], [0] * rank, *(([1] * rank, False) if kind.maximum else (False, True, None)))
        whole = (*window, *defaults[len(window) - 1 :])[: kind.arity]
        return kind.name.format(rank) + "_backward", (y, x, *whole, *indices)

    require_real(x)
    return _translate(kind, rank, False, x, window, {0: x})._replace(backward=backward)


def _backward(kind: _Kind, rank: int, dy: Tensor, x: Tensor, *rest: Any) -> Translation:
    require_real(dy, x)
    read = {0: dy} | ({2 + kind.arity: rest[kind.arity]} if kind.maximum else {})
    return _translate(kind, rank, True, x, rest[: kind.arity] or [dy.shape[-rank:]], read)


OPERATORS = {
    kind.name.format(rank) + suffix: functools.partial(translate, kind, rank)
    for kind in _KINDS
    for rank in (2, 3)
    for suffix, translate in (("", _forward), ("_backward", _backward))
}
