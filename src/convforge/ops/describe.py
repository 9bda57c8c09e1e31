"""Check a request and reduce it to a problem. Every error that a call can raise comes from here, before any launch."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..fusion.sources import assembly_in
from ..planning.program import program_for
from ..problem import dtypes, indices, norm, outputs
from ..problem.conv import ConvProblem
from ..problem.expression import ElementwiseProblem, Fused
from ..problem.geometry import Direction, Operation, resolve_with_order
from ..problem.norm import Normalization, NormOptions, NormProblem
from ..problem.pool import Adaptive, Indices, Pooling, PoolOptions, PoolProblem, resolve_pool, result_order
from ..problem.strided import dense_strides, memory_order
from ..signatures import Request
from .call import Call
from .describer import Describer, Frame, Gathered, Planner, Space


class Kept(NamedTuple):
    """What autograd needs of a call, as more results after the caller's."""

    indices: bool = False
    value: bool = False  # the epilogue's input, which comes last


def _keeping_input(epilogue: Fused, dtype: torch.dtype) -> Fused:
    return replace(epilogue, expression=epilogue.expression.keeping_input(dtype))


def _convolution(describer: Describer, operation: Operation, kept: Kept) -> tuple[Call, bool]:
    request = describer.request
    a, b, *biases = request.tensors
    bias = next(iter(biases), None)
    dtypes.require_pair(operation.names[:2], a.dtype, b.dtype)
    describer.require_device(operation.names[1], b)
    tf32 = dtypes.resolve_precision(request.precision, a.device) == "tf32" and a.dtype == torch.float32
    assembly = assembly_in(request.fusions[0])
    whole = assembly.like([describer.tensors[slot] for slot in describer.source_slots()]) if assembly else a
    geometry, order = resolve_with_order(operation, whole, b, request.options)
    direction, accumulator = operation.direction, dtypes.accumulator(a.dtype)
    frames = [Frame(geometry.sizes(role), geometry.layouts[role]) for role in direction.value]
    shape, layout = geometry.shape(direction.value[2]), geometry.layouts[direction.value[2]]
    if bias is not None:
        describer.require_device("bias", bias)
        outputs.require_bias(bias, geometry.groups * frames[2].sizes[2], a.dtype)

    prologues = tuple(describer.prologue(f"{operation.names[slot]}_op", slot) for slot in (0, 1))
    default, spread = dtypes.default_result(a.dtype), functools.partial(layout.along_channels, groups=geometry.groups)
    bound = describer.epilogue(shape, accumulator, default, None if bias is None else spread)
    members, space = bound.trace.members, Space(shape, frames[2], order)
    defaults = outputs.epilogue_defaults(members, default)
    results = describer.results(members, defaults, describer.gathered.outs, space)
    if kept.value:
        results += (describer.result(space, accumulator),)

    fused = describer.fused(bound, frames[2], skip=1)
    problem = ConvProblem(
        direction,
        geometry.window,
        describer.assembled(assembly, frames[0]) if assembly else describer.operand(0, frames[0], prologues[0]),
        describer.operand(1, frames[1], prologues[1], transpose=direction is Direction.BACKWARD_DATA),
        frames[2].sizes,
        _keeping_input(fused, accumulator) if kept.value else fused,
        results,
        tf32,
    )
    return describer.call(problem, bound, prologues, geometry)


def _pooling(describer: Describer, pooling: Pooling, kept: Kept) -> tuple[Call, bool]:
    request, outs = describer.request, describer.gathered.outs
    (source, *given), options = request.tensors, PoolOptions(*request.options)
    dtypes.require(f"the dtype of {pooling.operand}", source.dtype, dtypes.POOLED)
    geometry = resolve_pool(pooling, [tensor.shape for tensor in request.tensors], options)
    image, pooled = Frame(geometry.input_sizes, geometry.layout), Frame(geometry.output_sizes, geometry.layout)
    read, made = (pooled, image) if pooling.backward else (image, pooled)
    space = Space(geometry.layout.shape(made.sizes), made, result_order(options, request.tensors[-1]))
    accumulator = pooling.accumulator(source.dtype)

    prologue = describer.prologue(f"{pooling.operand}_op", 0)
    bound = describer.epilogue(space.shape, accumulator, source.dtype)
    members = bound.trace.members
    outs, index_out = outputs.split_off_indices(outs, len(members), options.return_indices)
    results = describer.results(members, outputs.epilogue_defaults(members, source.dtype), outs, space)

    # "buffer" counts in the memory of x, or going backward in that of dx.
    buffer = describer.strided(0, read, source.stride())
    if pooling.backward:
        dx = outs[0].stride() if outs and outs[0] is not None and not results[0].summed else None
        buffer = describer.strided(0, made, dx or dense_strides(space.shape, space.order))
    numbering, places = geometry.numbering(options.index_mode, buffer.strides), []
    for tensor in given:
        describer.require_device("indices", tensor)
        indices.require_type("the dtype of indices", tensor.dtype, numbering)
        places.append(Indices(describer.strided(1, read, tensor.stride()), numbering))
    if options.return_indices:
        dtype = indices.result_type(options.index_dtype, index_out, numbering)
        places.append(Indices(describer.result(space, dtype, out=index_out).tensor, numbering))
    if kept.indices:
        taps = geometry.numbering("window")
        places.append(Indices(describer.result(space, indices.smallest_type(taps)).tensor, taps))
    if kept.value:
        results += (describer.result(space, accumulator),)

    fused = describer.fused(bound, made, skip=1)
    problem = PoolProblem(
        pooling,
        geometry.window,
        describer.operand(0, read, prologue),
        made.sizes,
        _keeping_input(fused, accumulator) if kept.value else fused,
        results,
        tuple(places),
        bool(options.propagate_nan),
        bool(options.count_include_pad),
        options.divisor_override and int(options.divisor_override),
        isinstance(options.kernel_size, Adaptive),
    )
    return describer.call(problem, bound, (prologue,), geometry, bool(options.return_indices))


def _normalization(describer: Describer, operation: Normalization) -> tuple[Call, bool]:
    (x, *given), options = describer.request.tensors, NormOptions(*describer.request.options)
    geometry, wide = norm.resolve_norm(operation, [x, *given], options), dtypes.accumulator(x.dtype)
    frame, vectors = Frame(geometry.sizes, geometry.layout), {}
    for slot, (name, tensor) in enumerate(zip(options.given, given, strict=True), 1):
        describer.require_device(name, tensor)
        strides = tensor.stride() if tensor.dim() == 1 else (1,)
        vectors[name] = describer.strided(slot, Frame((tensor.numel(),)), strides)
        if name.startswith("running") and options.measures and 0 in tensor.stride() and len(tensor) > 1:
            raise ValueError(f"{name} is expanded; expected a tensor that can be updated")

    space = Space(tuple(x.shape), frame, norm.result_order(options, x))
    bound = describer.epilogue(space.shape, wide, x.dtype)
    members = bound.trace.members
    results = describer.results(members, outputs.epilogue_defaults(members, x.dtype), describer.gathered.outs, space)
    for name, dtype in options.extras:
        shape = (geometry.channels if options.backward else geometry.sets,)
        vectors[name] = describer.result(Space(shape, Frame(shape), (0,)), dtype).tensor
    problem = NormProblem(
        options.backward,
        geometry.sizes,
        geometry.summed,
        describer.strided(0, frame, x.stride()),
        describer.fused(bound, frame, skip=1),
        results,
        describer.scalar(float(options.eps), wide),
        describer.scalar(float(options.momentum), wide),
        describer.scalar(float(geometry.sizes[1]), wide),
        bool(options.measures),
        bool(options.center),
        **vectors,
    )
    return describer.call(problem, bound, (), geometry)


def _elementwise(describer: Describer) -> tuple[Call, bool]:
    request, gathered = describer.request, describer.gathered
    fusion: Any = request.fusions[0]
    bound = describer.trace("elementwise", 0, fusion, None, outputs.stored_types(request.out_dtype, gathered.outs))
    members, shape = bound.trace.members, bound.trace.shape
    leaves = sorted(bound.trace.leaves, key=lambda leaf: leaf.source)
    whole = (leaf.strides for leaf in leaves if leaf.shape == shape and 0 not in leaf.strides)
    order = memory_order(next(whole, dense_strides(shape)))
    defaults = [member.dtype for member in members]
    results = describer.results(members, defaults, gathered.outs, Space(shape, Frame(shape), order))
    return describer.call(ElementwiseProblem(shape, describer.fused(bound, Frame(shape)), results), bound)


def describe(
    request: Request, gathered: Gathered, kernel: str | None, kept: Kept, planner: Planner = program_for
) -> tuple[Call, bool]:
    """The call, and whether it may be kept for later requests with the same key."""
    describer = Describer(request, gathered, kernel, planner)
    if request.operation is None:
        return _elementwise(describer)
    if isinstance(request.operation, Normalization):
        return _normalization(describer, request.operation)
    if isinstance(request.operation, Pooling):
        return _pooling(describer, request.operation, kept)
    return _convolution(describer, request.operation, kept)
