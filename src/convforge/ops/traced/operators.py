"""The two `torch.library` operators. `call` is differentiable; `fused` also has an epilogue, and takes any strides."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ...fusion.binding import Fusion
from ...fusion.script import SerializedFusion
from ...fusion.sources import Assembly
from ...problem import dtypes, indices, outputs
from ...problem.geometry import Operation, Resolved, resolve_with_order
from ...problem.pool import Pooling, resolve_pool, result_order
from ...problem.strided import VECTOR_BYTES
from ...signatures import Request
from .. import gradients
from ..call import Call
from ..describe import Kept
from ..lookup import MAX_CALLS, look_up
from .spec import Spec

_library = torch.library.Library("convforge", "DEF")
_SCHEMA = "(str spec, Tensor[] tensors, SymInt[] numbers) -> Tensor[]"
_library.define("call" + _SCHEMA, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
_library.define("fused" + _SCHEMA, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
CALL, FUSED = torch.ops.convforge.call.default, torch.ops.convforge.fused.default
UNDISPATCHED = "torch.ops.convforge.fused.launch"  # a name that Inductor's generated code can reach


def apply(request: Request, dtype: torch.dtype) -> list[torch.Tensor]:
    """A request without fusions, as an operator with a result of `dtype`."""
    text, numbers = Spec.of(request, dtype).encoded()
    return CALL(text, list(request.tensors), numbers)


@functools.lru_cache(maxsize=MAX_CALLS)
def _prepared(text: str, *numbers: int) -> tuple[Spec, Request]:
    spec = Spec.decoded(text, numbers)
    return spec, spec.request()


def planned(text: str, tensors: list[torch.Tensor], numbers: Sequence[int]) -> Call:
    spec, request = _prepared(text, *numbers)
    (own, others, operands), (first, *prologues, epilogue) = spec.parted(tensors), request.fusions
    if spec.joined:
        first = Fusion(Assembly(spec.joined[0], ((1,) * own[0].dim(),) * (1 + len(others))), tuple(others))
    elif spec.prologue:
        first = Fusion(spec.prologue, tuple(others))
    fusions = (first, *prologues, epilogue and Fusion(epilogue.fn, tuple(operands)))
    return look_up(request._replace(tensors=tuple(own), fusions=fusions), None, Kept(spec.keeps_taps))[0]


_calls: dict[Hashable, Call] = {}


def _launch(text: str, tensors: list[torch.Tensor], numbers: Sequence[int]) -> list[torch.Tensor]:
    """A script captures nothing, so its text makes a cheaper key than `look_up`'s. A light model waits for this."""
    first, numbers = tensors[0], numbers or ()  # AOTInductor passes None for an empty list
    parts: list[Any] = [text, *numbers, first.dtype is torch.float32 and dtypes.resolve_precision(None, first.device)]
    for t in tensors:
        parts += (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES)
    if (call := _calls.get(key := tuple(parts))) is None:
        if len(_calls) >= MAX_CALLS:
            _calls.clear()
        call = _calls[key] = planned(text, tensors, numbers)
    return call.launch(tensors)


def _convolved(request: Request, operation: Operation, own: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    dtypes.require_pair(operation.names[:2], own[0].dtype, own[1].dtype)
    geometry, order = resolve_with_order(operation, own[0], own[1], request.options)
    role = operation.direction.value[2]
    for bias in own[2:]:
        outputs.require_bias(bias, geometry.groups * geometry.sizes(role)[2], own[0].dtype)
    return geometry.shape(role), order, []


def _pooled(request: Request, pooling: Pooling, own: Sequence[torch.Tensor], keeps_taps: bool) -> tuple[Any, ...]:
    options = request.options
    geometry = resolve_pool(pooling, [tensor.shape for tensor in own], options)
    extras = [options.index_dtype or torch.int64] * options.return_indices
    extras += [indices.smallest_type(geometry.numbering("window"))] if keeps_taps else []
    sizes = geometry.input_sizes if pooling.backward else geometry.output_sizes
    return geometry.layout.shape(sizes), result_order(options, own[-1]), extras


def _foresee(text: str, tensors: list[torch.Tensor], numbers: list[int]) -> list[torch.Tensor]:
    """The results, without data."""
    spec = Spec.decoded(text, numbers)
    request, script = spec.request(), spec.script or SerializedFusion(0, (), ((0, None),))
    own, others, _ = spec.parted(tensors)
    own = [torch.cat([own[0], *others], spec.joined[0]), *own[1:]] if spec.joined else own
    if isinstance(request.operation, Pooling):
        shape, order, extras = _pooled(request, request.operation, own, spec.keeps_taps)
    else:
        shape, order, extras = _convolved(request, request.operation, own)  # type: ignore[arg-type]

    def result(dtype: torch.dtype, summed: Sequence[int] | None = None, moments: bool = False) -> torch.Tensor:
        if summed:
            kept = [size for axis, size in enumerate(shape) if axis not in summed]
            return own[0].new_empty([2] * moments + kept, dtype=dtype)
        return torch.empty_permuted(shape, order, dtype=dtype, device=own[0].device)

    members = enumerate(zip(spec.types, script.results, strict=True))
    return [*(result(dtype, axes, i in script.moments) for i, (dtype, (_, axes)) in members), *map(result, extras)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    text, tensors, numbers = inputs
    ctx.no_gradient = None if numbers else []  # PyTorch takes an empty list for one of tensors
    ctx.request = request = Spec.decoded(text, numbers).request()
    ctx.orders, ctx.dtype = [tensor.dim_order() for tensor in tensors[:2]], dtypes.default_result(tensors[0].dtype)
    ctx.wanted, options = [tensor.requires_grad for tensor in tensors], request.options
    if isinstance(request.operation, Operation):
        ctx.geometry = resolve_with_order(request.operation, tensors[0], tensors[1], options).geometry
        ctx.save_for_backward(*(tensors[1 - i] if ctx.wanted[i] else None for i in (0, 1)))
    elif isinstance(pooling := request.operation, Pooling):
        ctx.geometry = geometry = resolve_pool(pooling, [tensor.shape for tensor in tensors], options)
        numbering = geometry.numbering(options.index_mode, geometry.layout.to_inner(output[0]).stride())
        ctx.pooled = gradients.Pooled(pooling, numbering, options.count_include_pad, options.divisor_override)
        ctx.save_for_backward((tensors if pooling.backward else output)[-1] if pooling.maximum else None)


def _run_plain(request: Request) -> torch.Tensor:
    return apply(request, request.out_dtype or request.tensors[0].dtype)[0]  # type: ignore[arg-type]


def _differentiate(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
    request, geometry, partners = ctx.request, ctx.geometry, ctx.saved_tensors
    found: list[torch.Tensor | None] = [None] * len(ctx.wanted)
    total = grads[0].to(ctx.dtype)
    if isinstance(request.operation, Pooling):
        found[0] = gradients.of_pool(_run_plain, ctx.pooled, geometry, total, partners[0], ctx.orders[0])
        return None, found, ctx.no_gradient
    direction = request.operation.direction
    for slot in (i for i, wanted in enumerate(ctx.wanted) if wanted):
        if slot < 2:
            resolved = Resolved(geometry, ctx.orders[slot])
            found[slot] = gradients.of_convolution(
                _run_plain, direction, resolved, slot, total, partners[slot], request.precision
            )
        else:
            layout = geometry.layouts[direction.value[2]]
            found[slot] = layout.as_vector(layout.per_channel(grads[0].to(dtypes.accumulator(ctx.dtype))))
    return None, found, ctx.no_gradient


for _name in ("call", "fused"):
    _library.impl(_name, _launch, "CompositeExplicitAutograd")
    torch.library.register_fake(f"convforge::{_name}", _foresee, lib=_library)
_library.impl("fused", torch.library.fallthrough_kernel, "Autograd")
torch.ops.convforge.fused.launch = _launch  # type: ignore[attr-defined]
torch.library.register_autograd("convforge::call", _differentiate, setup_context=_remember, lib=_library)
