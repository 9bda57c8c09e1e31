"""The arguments of the public calls. Each function here only gathers them into a `Request`, which
`ops` runs, `plan` inspects and `reference` works out again."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias

import torch

from .fusion import tensor_ops
from .fusion.binding import Fusion, as_fusion, as_number, as_tensor, as_writable, fuse
from .fusion.sources import Concatenated, Upsampled, as_prologue
from .problem import dtypes
from .problem.geometry import CONV, CONV_BACKWARD_DATA, CONV_BACKWARD_WEIGHT, CONV_TRANSPOSE, Operation
from .problem.norm import BATCH_NORM, CHANNEL_NORM, GROUP_NORM, INSTANCE_NORM, Normalization
from .problem.pool import AVG_POOL, AVG_POOL_BACKWARD, MAX_POOL, MAX_POOL_BACKWARD, Pooling
from .problem.window import Padding, PerAxis

Arguments = ParamSpec("Arguments")
Array: TypeAlias = Any  # a tensor, or an array with DLPack
Function: TypeAlias = Fusion | Callable[..., Any] | None
Layouts: TypeAlias = Sequence[str] | None
OutDtype: TypeAlias = torch.dtype | Sequence[torch.dtype | None] | None
Out: TypeAlias = Array | Sequence[Array | None] | None

_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Request(NamedTuple):
    operation: Operation | Pooling | Normalization | None  # None for an element-wise function
    tensors: tuple[torch.Tensor, ...]  # the factors, two for a convolution and else one; then any others
    fusions: tuple[Fusion | None, ...]  # the factors' prologues and the epilogue, or the one function
    options: Any  # the fields of `Options`, `PoolOptions` or `NormOptions`, or a `Resolved`
    precision: str | None
    out_dtype: OutDtype
    out: Out


def performed_by(perform: Callable[[Request], Any], gather: Callable[Arguments, Request]) -> Callable[Arguments, Any]:
    """A public function with the arguments and documentation of `gather`, which it keeps as `__wrapped__`."""

    @functools.wraps(gather)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        return perform(gather(*args, **kwargs))

    call.__module__ = perform.__module__.rpartition(".")[0]  # where pickle looks for it
    call.__signature__ = inspect.signature(gather).replace(return_annotation=Any)  # type: ignore[attr-defined]
    return call


def _convolution(
    operation: Operation, a: Array, b: Array, bias: Array | None, fusions: tuple[Function, ...], *rest: Any
) -> Request:
    """Every call pays for this, so the usual arguments pass without a further one."""
    if type(a) not in _TENSORS or type(b) not in _TENSORS:
        a, b = as_tensor(operation.names[0], a), as_tensor(operation.names[1], b)
    tensors = (a, b) if bias is None else (a, b, as_tensor("bias", bias))
    a_op, b_op, epilogue = fusions
    if a_op is not None or b_op is not None:
        a_op, b_op = as_fusion(f"{operation.names[0]}_op", a_op), as_fusion(f"{operation.names[1]}_op", b_op)
    if epilogue is not None and type(epilogue) is not Fusion:
        epilogue = as_fusion("epilogue", epilogue)
    return tuple.__new__(Request, (operation, tensors, (a_op, b_op, epilogue)) + rest)


def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    x_op: Function = None,
    w_op: Function = None,
    epilogue: Function = None,
    layouts: Layouts = None,
    precision: str | None = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """`epilogue(sum(x_op(x) * w_op(w)) + bias)` over 1, 2 or 3 spatial axes.

    x is [N, C, ...] and w is [K, C / groups, ...], unless `layouts` names other axes for x, w and y.
    `padding` is an int, an int or a (left, right) pair for each axis, "valid" or "same".
    x may also be what `cat` or `upsample` returns.
    """
    if isinstance(x, (Concatenated, Upsampled)):
        if x_op is not None:
            raise ValueError("x_op is given with cat or upsample; expected it only with a plain tensor")
        x, x_op = as_prologue(x, layouts, groups)
    options = (stride, padding, dilation, groups, layouts, padding_mode)
    return _convolution(CONV, x, w, bias, (x_op, w_op, epilogue), options, precision, out_dtype, out)


def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    x_op: Function = None,
    w_op: Function = None,
    epilogue: Function = None,
    layouts: Layouts = None,
    precision: str | None = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """Transposed convolution. w is [C, K / groups, ...]; the other arguments are as for `conv`."""
    options = (stride, padding, dilation, groups, layouts, "zeros", output_padding)
    return _convolution(CONV_TRANSPOSE, x, w, bias, (x_op, w_op, epilogue), options, precision, out_dtype, out)


def conv_backward_data(
    dy: Array,
    w: Array,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    dy_op: Function = None,
    w_op: Function = None,
    epilogue: Function = None,
    layouts: Layouts = None,
    precision: str | None = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """The gradient of `conv` with respect to an x of `input_shape`."""
    options = (stride, padding, dilation, groups, layouts, "zeros", 0, input_shape)
    return _convolution(CONV_BACKWARD_DATA, dy, w, None, (dy_op, w_op, epilogue), options, precision, out_dtype, out)


def conv_backward_weight(
    x: Array,
    dy: Array,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    x_op: Function = None,
    dy_op: Function = None,
    epilogue: Function = None,
    layouts: Layouts = None,
    precision: str | None = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """The gradient of `conv` with respect to a w of `weight_shape`."""
    options = (stride, padding, dilation, groups, layouts, "zeros", 0, weight_shape)
    return _convolution(CONV_BACKWARD_WEIGHT, x, dy, None, (x_op, dy_op, epilogue), options, precision, out_dtype, out)


def _pool(
    pooling: Pooling, arrays: tuple[Array, ...], prologue: Function, epilogue: Function, options: Any, *rest: Any
) -> Request:
    tensors = tuple(map(as_tensor, (pooling.operand, "indices"), arrays))
    fusions = (as_fusion(f"{pooling.operand}_op", prologue), as_fusion("epilogue", epilogue))
    return Request(pooling, tensors, fusions, options, None, *rest)


def max_pool(
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    index_mode: str = "image",
    index_dtype: torch.dtype | None = None,
    propagate_nan: bool = True,
    layout: str | None = None,
    x_op: Function = None,
    epilogue: Function = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """`epilogue(max(x_op(x)))` over windows of 1, 2 or 3 axes, which lie side by side unless `stride` is given.

    With `return_indices` the last result says where the first maximum, or the last NaN, lies: in its
    "image", its "window" or the whole input "buffer". Padding never wins.
    """
    window = (kernel_size, stride, padding, dilation, ceil_mode, layout)
    options = (*window, None, index_mode, index_dtype, return_indices, propagate_nan)
    return _pool(MAX_POOL, (x,), x_op, epilogue, options, out_dtype, out)


def avg_pool(
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    layout: str | None = None,
    x_op: Function = None,
    epilogue: Function = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """`epilogue(mean(x_op(x)))` over windows. The divisors are PyTorch's."""
    window = (kernel_size, stride, padding, dilation, ceil_mode, layout)
    options = (*window, None, "image", None, False, True, count_include_pad, divisor_override)
    return _pool(AVG_POOL, (x,), x_op, epilogue, options, out_dtype, out)


def max_pool_backward(
    dy: Array,
    indices: Array,
    input_shape: Sequence[int],
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    index_mode: str = "image",
    layout: str | None = None,
    dy_op: Function = None,
    epilogue: Function = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """The gradient of `max_pool` with respect to an x of `input_shape`. An index outside its window adds nothing."""
    options = (kernel_size, stride, padding, dilation, ceil_mode, layout, input_shape, index_mode)
    return _pool(MAX_POOL_BACKWARD, (dy, indices), dy_op, epilogue, options, out_dtype, out)


def avg_pool_backward(
    dy: Array,
    input_shape: Sequence[int],
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    layout: str | None = None,
    dy_op: Function = None,
    epilogue: Function = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """The gradient of `avg_pool` with respect to an x of `input_shape`."""
    window = (kernel_size, stride, padding, dilation, ceil_mode, layout)
    options = (*window, input_shape, "image", None, False, True, count_include_pad, divisor_override)
    return _pool(AVG_POOL_BACKWARD, (dy,), dy_op, epilogue, options, out_dtype, out)


def _norm(
    operation: Normalization, x: Array, vectors: tuple[Array | None, ...], epilogue: Function, options: Any, *rest: Any
) -> Request:
    names, tensors = [], [as_tensor(operation.operand, x)]
    for name, vector in zip(("weight", "bias", "running_mean", "running_var"), vectors, strict=False):
        if vector is not None:
            names.append(name)
            tensors.append(as_writable(name, vector) if "running" in name and options[3] else as_tensor(name, vector))
    return Request(operation, tuple(tensors), (as_fusion("epilogue", epilogue),), (tuple(names), *options), None, *rest)


def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    epilogue: Function = None,
    layout: str | None = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """`epilogue(F.batch_norm(...))`: each channel, over the batch and 0 to 3 spatial axes.

    With `training` it uses the statistics of `input`, and updates any running ones in place.
    """
    vectors, options = (weight, bias, running_mean, running_var), (layout, eps, momentum, training)
    return _norm(BATCH_NORM, input, vectors, epilogue, options, out_dtype, out)


def instance_norm(
    input: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    epilogue: Function = None,
    layout: str | None = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """`epilogue(F.instance_norm(...))`: each channel of each image."""
    vectors, options = (weight, bias, running_mean, running_var), (layout, eps, momentum, use_input_stats)
    return _norm(INSTANCE_NORM, input, vectors, epilogue, options, out_dtype, out)


def group_norm(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    epilogue: Function = None,
    layout: str | None = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """`epilogue(F.group_norm(...))`: each group of channels of each image."""
    return _norm(GROUP_NORM, input, (weight, bias), epilogue, (layout, eps, 0, True, num_groups), out_dtype, out)


def channel_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    center: bool = True,
    epilogue: Function = None,
    layout: str | None = None,
    out_dtype: OutDtype = None,
    out: Out = None,
) -> Request:
    """Layer norm over the channels of each pixel, or with `center=False` RMS norm; and then `epilogue`."""
    return _norm(CHANNEL_NORM, x, (weight, bias), epilogue, (layout, eps, 0, True, 1, center), out_dtype, out)


def elementwise(fn: Callable[..., Any], *operands: Any, out_dtype: OutDtype = None, out: Out = None) -> Request:
    """`fn(*operands)` as one kernel. `fn` is any fusion function, and may return a tuple and sums."""
    if isinstance(fn, Fusion):
        fn, operands = fn.fn, (*operands, *fn.operands)
    return Request(None, (), (fuse(fn, *operands),), None, None, out_dtype, out)


def tensor_op(
    op: str, a: Array, b: Array, *, alpha1: float = 1, alpha2: float = 1, beta: float = 0, out: Array | None = None
) -> Request:
    """`out = op(alpha1 * a, alpha2 * b) + beta * out`, where `op` is "add", "mul", "min" or "max".

    a and b broadcast. With `beta == 0` the old contents of `out` are never read.
    """
    if not isinstance(op, str) or op not in tensor_ops.COMBINE:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(tensor_ops.COMBINE)}")
    a, b = as_tensor("a", a), as_tensor("b", b)
    operands = (a, b, as_number("alpha1", alpha1), as_number("alpha2", alpha2))
    if out is None:
        if as_number("beta", beta) != 0:
            raise ValueError(f"beta is {beta}; expected 0, since there is no out to scale")
        return elementwise(tensor_ops.COMBINERS[op, False], *operands, out_dtype=dtypes.promote(a.dtype, b.dtype))
    out = as_writable("out", out)
    return elementwise(tensor_ops.COMBINERS[op, bool(as_number("beta", beta) != 0)], *operands, out, beta, out=out)


def set_tensor(t: Array, value: float) -> Request:
    """Fill t with `value`, in place."""
    t = as_writable("t", t)
    return elementwise(tensor_ops.fill, t, as_number("value", value), out=t)


def scale_tensor(t: Array, value: float) -> Request:
    """Multiply t by `value`, in place."""
    t = as_writable("t", t)
    return elementwise(tensor_ops.scale, t, as_number("value", value), out=t)
