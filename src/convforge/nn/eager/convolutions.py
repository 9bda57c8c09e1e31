"""`aten::_convolution` and `aten::convolution_backward`, through which every convolution passes.

`aten::convolution` lies too high, since `jit.trace` records what that calls. cuDNN's operators lie too low: depthwise
layers and ROCm pass them by.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...cases import Case
from ...ops import gradients
from ...problem import dtypes
from ...problem.geometry import CONV, CONV_TRANSPOSE, Operation, Options, Resolved, resolve
from ...problem.layout import channels_last_order
from ...runtime.device import describe
from ...signatures import Request
from .. import rule
from .translation import FIRST_MADE, Declined, Part, Translation, listed, per_axis, require_real

BACKWARD = "convolution_backward"


class _Layer(NamedTuple):
    operation: Operation
    resolved: Resolved
    precision: str
    case: Case
    refusal: str | None


def _as_in_pytorch(x: Tensor, w: Tensor, *options: Any) -> tuple[bool, bool]:
    """Whether PyTorch's results would be channels-last, and whether cuDNN, which alone uses TF32, would make them.

    ATen's own choice says. It checks the arguments too, and runs one axis as two.
    """
    try:
        backend = torch._C._select_conv_backend(x, w, None, *options, None)
    except RuntimeError as error:
        raise Declined(str(error)) from None
    images = (x.contiguous().unsqueeze(2), w.unsqueeze(2)) if x.dim() == 3 else (x, w)
    last = torch._C._conv_determine_backend_memory_format(*images, backend) != torch.contiguous_format
    return last, backend.name.startswith("Cudnn")


def _layer(x: Tensor, w: Tensor, biased: bool, options: Sequence[Any], allow_tf32: bool) -> _Layer:
    last, on_cudnn = _as_in_pytorch(x, w, *options)
    *_, transposed, _, groups = options
    stride, padding, dilation, extra = (per_axis(options[i], x.dim() - 2) for i in (0, 1, 2, 4))
    if any(extra) and not transposed:
        raise Declined("it has output padding, and is not transposed")
    operation = CONV_TRANSPOSE if transposed else CONV
    geometry = resolve(operation, x.shape, w.shape, Options(stride, padding, dilation, groups, None, "zeros", extra))
    order = channels_last_order(x.dim()) if last else tuple(range(x.dim()))
    precision = "tf32" if allow_tf32 and on_cudnn else "ieee"
    case = listed(
        "conv_transpose" if transposed else "conv",
        x,
        w.shape[1] * groups if transposed else w.shape[0],
        groups,
        geometry.window,
        last,
        output_padding=extra if transposed else None,
        bias=biased or None,
        precision=precision if x.is_cuda and x.dtype == torch.float32 else None,
    )
    refusal = rule.for_convolution(describe(x.device), x.dtype, precision == "tf32", w.shape, groups)
    return _Layer(operation, Resolved(geometry, order), precision, case, refusal)


def forward(x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Translation:
    *options, _, _, _, allow_tf32 = rest
    require_real(x, w, bias)
    layer, tensors = _layer(x, w, bias is not None, options, allow_tf32), (x, w) if bias is None else (x, w, bias)
    request = Request(layer.operation, tensors, (None, None, None), layer.resolved, layer.precision, None, None)
    mask = [x.requires_grad, w.requires_grad, bias is not None and bias.requires_grad]

    def backward(y: Tensor) -> tuple[str, tuple[Any, ...]]:
        return BACKWARD, (y, x, w, [0] if bias is None else [*bias.shape], *options, mask)

    part = Part("forward", request, tuple(range(len(tensors))))
    return Translation(layer.case, [part], layer.refusal, backward=backward)


def backward(dy: Tensor, x: Tensor, w: Tensor, bias_shape: Sequence[int] | None, *rest: Any) -> Translation:
    *options, mask = rest
    require_real(dy, x, w)
    biased = mask[2] or any(bias_shape or ())
    layer = _layer(x, w, biased, options, dtypes.resolve_precision(None, x.device) == "tf32")
    direction = layer.operation.direction
    if dy.shape != layer.resolved.geometry.shape(direction.value[2]):
        raise Declined("the gradient does not have the result's shape")

    copying = gradients.shared_copy(layer.resolved.geometry, dy) if mask[0] and mask[1] else None
    tensors: dict[int, Any] = {0: dy, 1: x, 2: w, FIRST_MADE: copying and copying.out}

    def part(slot: int, name: str) -> Part:
        operation, places = gradients.producing(direction, slot, FIRST_MADE if copying else 0, 2 - slot)
        factors = tuple(tensors[place] for place in places)
        request = Request(operation, factors, (None, None, None), layer.resolved, layer.precision, None, None)
        return Part(name, request, places)

    parts = [part(slot, name) if mask[slot] else None for slot, name in enumerate(("backward_data", "backward_weight"))]
    first = [Part("", copying, (0,))] if copying else []
    return Translation(layer.case, [*first, *parts], layer.refusal, finish=_with_bias_gradient)


def _with_bias_gradient(args: Sequence[Any], results: list[Any]) -> list[Any]:
    """That is the plain sum which PyTorch itself takes beside cuDNN."""
    dy, *_, mask = args
    return [*results[-2:], dy.sum((0, *range(2, dy.dim()))) if mask[2] else None]
