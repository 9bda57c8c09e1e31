"""Backward passes, made of the same differentiable calls as forward ones."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F

from .. import signatures
from ..fusion.derive import Replay, derive
from ..fusion.sources import Assembly
from ..fusion.trace import Trace
from ..problem import dtypes
from ..problem.conv import ConvProblem
from ..problem.geometry import (
    CONV,
    CONV_BACKWARD_DATA,
    CONV_BACKWARD_WEIGHT,
    Direction,
    Geometry,
    Operation,
    Resolved,
    Role,
)
from ..problem.indices import positions
from ..problem.layout import channels_last_order
from ..problem.pool import AVG_POOL, AVG_POOL_BACKWARD, MAX_POOL, MAX_POOL_BACKWARD, PoolGeometry, Pooling, PoolProblem
from ..problem.window import Axis
from ..runtime.device import interpreting
from ..signatures import Request
from .call import Call

Run: TypeAlias = Callable[[Request], Any]

_DENSE_CHANNELS = 16
_TRANSPOSES = {MAX_POOL: MAX_POOL_BACKWARD, AVG_POOL: AVG_POOL_BACKWARD, AVG_POOL_BACKWARD: AVG_POOL}
_PRODUCING = {Role.Y: CONV, Role.X: CONV_BACKWARD_DATA, Role.W: CONV_BACKWARD_WEIGHT}


class Pooled(NamedTuple):
    """What a pool's gradient depends on, beside its geometry."""

    pooling: Pooling
    numbering: Any  # of the indices that a backward maximum read
    count_include_pad: bool
    divisor_override: int | None


def in_memory(grad: torch.Tensor) -> torch.Tensor:
    """Some of PyTorch's derivatives, such as that of `sgn`, give zeros that have none."""
    return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device) if grad._is_zerotensor() else grad


class PullBack(NamedTuple):
    """Gradients of a traced function's inputs: those that are given ones, and the function that makes the others."""

    trace: Trace
    passed: dict[int, torch.Tensor]
    pending: tuple[int, ...]
    replay: Replay
    operands: list[Any]
    types: tuple[torch.dtype | None, ...]

    def shaped(self, results: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """All of them, from the function's results."""
        found, leaves = self.passed | dict(zip(self.pending, results, strict=False)), self.trace.leaves
        return {i: g if g.shape == leaves[i].shape else g.reshape(leaves[i].shape) for i, g in found.items()}


def pull_back(
    trace: Trace,
    inputs: Sequence[torch.Tensor | None],
    grads: Sequence[torch.Tensor | None],
    wanted: dict[int, torch.dtype],
    always: int | None = None,
) -> PullBack:
    """For the `wanted` inputs, but those whose gradients are zero. That of input `always` is never just passed on."""
    count, shape = len(trace.leaves), trace.shape
    given = tuple(i for i, grad in enumerate(grads) if grad is not None)
    derivative = derive(trace.expression, count, tuple(wanted), given)
    sources: list[Any] = [*inputs, *grads]
    for i in given:
        if summed := trace.members[i].summed:
            sources[count + i] = sources[count + i].reshape([1 if a in summed else n for a, n in enumerate(shape)])

    found, pending = {}, {}
    for output, i in enumerate(derivative.inputs):
        own = (1,) * (len(shape) - len(trace.leaves[i].shape)) + trace.leaves[i].shape
        axes = tuple(axis for axis, size in enumerate(shape) if own[axis] != size)
        node = derivative.expression.nodes[derivative.expression.outputs[output]]
        passed = sources[derivative.reads[node.detail]] if node.op == "input" and not axes and i != always else None
        if passed is not None and passed.shape == shape and passed.dtype == wanted[i]:
            found[i] = passed
        else:
            pending[i] = (output, axes)
    operands = [sources[i] for i in derivative.reads] + [trace.scalars[i].detail for i in derivative.scalars]
    types = tuple(None if axes else wanted[i] for i, (_, axes) in pending.items())
    return PullBack(trace, found, tuple(pending), Replay(derivative, tuple(pending.values()), shape), operands, types)


def through_function(run: Run, *arguments: Any) -> dict[int, torch.Tensor]:
    """The gradients of `pull_back(*arguments)`, in one pass."""
    pulled = pull_back(*arguments)
    request = signatures.elementwise(pulled.replay, *pulled.operands, out_dtype=pulled.types)
    return pulled.shaped(run(request) if pulled.pending else ())


def _fold(padded: torch.Tensor, dim: int, axis: Axis) -> torch.Tensor:
    """Add the gradient of the padding to the positions that it repeats. `index_add` is not deterministic."""
    padded = padded.movedim(dim, -1)
    padded = F.pad(padded, (0, max(axis.left + axis.input - axis.reach, 0)))
    before, body, after = padded.tensor_split((axis.left, axis.left + axis.input), -1)
    if axis.mode == "replicate":
        parts = [(before.sum(-1, keepdim=True), 0), (after.sum(-1, keepdim=True), axis.input - 1)]
    elif axis.mode == "reflect":
        parts = [(before.flip(-1), 1), (after.flip(-1), axis.input - 1 - after.shape[-1])]
    else:
        parts = [(before, axis.input - axis.left), (after, 0)]
    body = body.clone()
    for part, start in parts:
        body.narrow(-1, start, part.shape[-1]).add_(part)
    return body.movedim(-1, dim)


def producing(direction: Direction, slot: int, total: Any, partner: Any) -> tuple[Operation, tuple[Any, Any]]:
    """The call that gives a factor's gradient, and its factors in order.

    The three directions are one trilinear form, so each role's gradient is the convolution of the other two.
    """
    operation = _PRODUCING[direction.value[slot]]
    return operation, (total, partner) if operation.direction.value[0] == direction.value[2] else (partner, total)


def shared_copy(geometry: Geometry, total: torch.Tensor) -> Request | None:
    """A dense layer's two gradients would each copy a channels-first `total`. This call does so once for both."""
    layouts, pointwise = geometry.layouts, all(axis.filter == axis.stride == 1 for axis in geometry.window)
    dense = geometry.groups == 1 and min(geometry.channels, geometry.filters) >= _DENSE_CHANNELS and not pointwise
    plain = all(layout.letters == layout.canonical[1:] for layout in layouts) and total.dtype != torch.float64
    if not (dense and plain and total.numel() and total.stride(1) != 1 and (total.is_cuda or interpreting())):
        return None
    out = torch.empty_permuted(total.shape, channels_last_order(total.dim()), dtype=total.dtype, device=total.device)
    return signatures.elementwise(torch.clone, total, out=out)


def of_convolution(
    run: Run,
    direction: Direction,
    wanted: Resolved,
    slot: int,
    total: torch.Tensor,
    partner: Any,
    precision: Any,
    wide: bool = False,
) -> torch.Tensor:
    """With `wide`, it has the accumulator's type."""
    (geometry, order), role = wanted, direction.value[slot]
    partner = partner.bfloat16() if partner.dtype in dtypes.FP8 else partner
    operation, factors = producing(direction, slot, total, partner)
    repeated = {i: axis for i, axis in enumerate(geometry.window) if axis.mode != "zeros" and role == Role.X}
    if repeated:
        geometry = replace(geometry, window=tuple(axis.padded() for axis in geometry.window))
    out_dtype = dtypes.accumulator(factors[0].dtype) if repeated or wide else None
    result = run(Request(operation, factors, (None, None, None), Resolved(geometry, order), precision, out_dtype, None))
    layout = geometry.layouts[role]
    for i, axis in repeated.items():
        result = _fold(result, layout.letters.index(layout.canonical[3 + i]), axis)
    return result


def of_sources(run: Run, assembly: Assembly, shapes: Sequence[Sequence[int]], whole: torch.Tensor | None) -> list[Any]:
    """Each one's part of the whole's gradient, summed over the copies of a pixel."""
    if whole is None:
        return [None] * len(shapes)
    pairs, dim, found = list(zip(shapes, assembly.repeats, strict=True)), assembly.dim, []
    parts = whole.split([shape[dim] * repeats[dim] for shape, repeats in pairs], dim)
    for part, (shape, repeats) in zip(parts, pairs, strict=True):
        if max(repeats) > 1:
            copies = part.view([n for pair in zip(shape, repeats, strict=True) for n in pair])
            summing = functools.partial(torch.sum, dim=tuple(range(1, copies.dim(), 2)))
            part = run(signatures.elementwise(summing, copies))
        found.append(part)
    return found


def of_pool(
    run: Run, pool: Pooled, geometry: PoolGeometry, total: torch.Tensor, indices: Any, order: tuple[int, ...]
) -> torch.Tensor:
    """Once a maximum's indices are fixed, forward and backward are linear, and each is the other's transpose."""
    layout = geometry.layout
    if pool.pooling is MAX_POOL_BACKWARD:
        places, valid = positions(layout.to_inner(indices), pool.numbering, geometry.window)
        picked = layout.to_inner(total).flatten(3).gather(3, places.flatten(3)).view(places.shape)
        return layout.from_inner(torch.where(valid, picked, 0))
    options = geometry.options()._replace(
        input_shape=layout.shape(geometry.input_sizes),
        index_mode="window",
        count_include_pad=pool.count_include_pad,
        divisor_override=pool.divisor_override,
        order=order,
    )
    tensors = (total,) if indices is None else (total, indices)
    return run(Request(_TRANSPOSES[pool.pooling], tensors, (None, None), options, None, None, None))


def of_factor(
    run: Run, call: Call, slot: int, total: torch.Tensor, partner: Any, order: tuple[int, ...], wide: bool
) -> Any:
    """From `total`, the gradient of the epilogue's input. `partner` is the other factor, or a maximum's indices."""
    match call.problem, call.geometry:
        case ConvProblem() as conv, Geometry() as geometry:
            precision = "tf32" if conv.tf32 else "ieee"
            return of_convolution(run, conv.direction, Resolved(geometry, order), slot, total, partner, precision, wide)
        case PoolProblem() as pool, PoolGeometry() as windows:
            numbering = pool.indices[0].numbering if pool.indices else None
            pooled = Pooled(pool.pooling, numbering, pool.count_include_pad, pool.divisor_override)
            return of_pool(run, pooled, windows, total, partner, order)
