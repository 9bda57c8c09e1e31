"""Run a request, under autocast and autograd where they are on."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from .. import signatures
from ..fusion.derive import derive
from ..fusion.sources import assembly_in
from ..problem import dtypes
from ..problem.conv import ConvProblem
from ..problem.geometry import Direction
from ..problem.norm import Normalization
from ..problem.pool import MAX_POOL, PoolProblem
from ..problem.strided import memory_order
from ..signatures import Request
from . import gradients, norm_gradients, overlap
from .autocast import master_of, under_autocast
from .call import Bound, Call
from .describe import Kept
from .describer import Outs
from .lookup import look_up


def _without_data() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


def run(request: Request) -> Any:
    if is_dynamo_compiling() or (_len_torch_dispatch_stack() and _without_data()) or _is_tracing():
        from .traced import inline  # late, since it loads Inductor

        return inline.run(request)
    if torch._C._is_any_autocast_enabled():
        given, request = request, under_autocast(request)
        if (master := master_of(given, request)) is not None:
            return perform(request, *look_up(request), master=master)
    call, tensors, outs = look_up(request)
    if outs or not call.is_plain or (torch._C._any_requires_grad(*tensors) and torch.is_grad_enabled()):
        return perform(request, call, tensors, outs)
    return call.launch(tensors)[0]


def _run_as_is(request: Request) -> Any:
    return perform(request, *look_up(request))


def perform(
    request: Request, call: Call, tensors: list[torch.Tensor], outs: Outs, kernel: str | None = None, master: Any = None
) -> Any:
    """The second factor's gradient goes straight to `master`, if it is a cast of that."""
    results: Sequence[torch.Tensor]
    if outs:
        written = [out for out in outs if out is not None]
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors, *written):
            raise ValueError("out is given while a tensor requires grad; expected no out, or torch.no_grad()")
        if call.program is not None:
            overlap.require_apart(call.problem, tensors, outs)
        torch.autograd.graph.increment_version(written)
        results = call.launch(tensors, outs)
    elif torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        results = _recorded(request, call, tensors, kernel, master)
    else:
        results = call.launch(tensors)
    return tuple(results) if call.function.trace.is_tuple or call.returns_indices else results[0]


def _leaves(bound: Bound, tensors: Sequence[torch.Tensor], skip: int) -> list[torch.Tensor]:
    return [leaf.of(tensors[bound.slots[leaf.source]]) for leaf in bound.trace.leaves[skip:]]


def _recorded(
    request: Request, call: Call, tensors: list[torch.Tensor], kernel: str | None, master: torch.Tensor | None
) -> Sequence[torch.Tensor]:
    count = len(call.prologues)  # of factors: two in a convolution, one in a pool, none in an element-wise call
    if any(call.prologues) and tensors[0].is_floating_point():
        # Each factor's gradient needs the other as it was multiplied, so prologues become calls of their own.
        factors = [
            _run_as_is(signatures.elementwise(op.fn, t, *op.operands, out_dtype=t.dtype)) if op and traced else t
            for t, op, traced in zip(request.tensors, request.fusions, call.prologues, strict=False)
        ]
        fusions = tuple(None if traced else op for op, traced in zip_longest(request.fusions, call.prologues))
        request = request._replace(tensors=(*factors, *request.tensors[count:]), fusions=fusions)
        results = perform(request, *look_up(request, kernel), kernel)
        return results if isinstance(results, tuple) else [results]

    trace = call.function.trace
    if trace.custom_backward:
        raise ValueError(f"{trace.custom_backward} cannot be fused under autograd; write it with detach()")
    if isinstance(request.operation, Normalization):
        leaves = _leaves(call.function, tensors, 1)
        wanted = (0, *(i for i, leaf in enumerate(leaves, 1) if leaf.requires_grad))
        reads = derive(trace.expression, len(trace.leaves), wanted, tuple(range(len(trace.members)))).reads
        return norm_gradients.recorded(_run_as_is, request, leaves, reads, kernel)
    factors, leaves = tensors[:count], _leaves(call.function, tensors, min(count, 1))
    assembly = assembly_in(request.fusions[0])
    others = request.fusions[0].operands if request.fusions[0] and assembly else ()
    needs = [any(t.requires_grad for t in (*factors, *others))] * min(count, 1)
    needs += [leaf.requires_grad for leaf in leaves]
    wanted = tuple(i for i, need in enumerate(needs) if need)
    reads = derive(trace.expression, len(needs), wanted, tuple(range(len(trace.members)))).reads
    kept = Kept(request.operation is MAX_POOL and 0 in wanted, count > 0 and 0 in reads)
    if any(kept):
        call, tensors, _ = look_up(request, kernel, kept)
    factors = factors if master is None else [factors[0], master]
    return _Recorded.apply((call, tensors, wanted, reads, kept, assembly), *factors, *leaves, *others)[: call.returned]


def _partners(call: Call, tensors: Sequence[torch.Tensor], results: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    """For each factor, the tensor that its gradient reads: the other factor, or a maximum's indices."""
    problem = call.problem
    if isinstance(problem, ConvProblem):
        return [tensors[1 - i] if needs[i] else None for i in (0, 1)]
    if isinstance(problem, PoolProblem) and problem.pooling.maximum and needs[0]:
        return [tensors[1] if problem.pooling.backward else results[call.returned]]
    return [None] * len(call.prologues)


class _Recorded(torch.autograd.Function):
    """Takes a call's factors, the leaves of its function, and any sources of x after the first."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call, tensors, wanted, reads, kept, ctx.assembly = state
        results = call.launch(tensors)
        factors, others = inputs[: len(call.prologues)], inputs[:0]
        ctx.needs = list(ctx.needs_input_grad[1 : 1 + len(factors)])
        if ctx.assembly:
            end = len(inputs) + 1 - len(ctx.assembly.repeats)
            inputs, others = inputs[:end], inputs[end:]
            ctx.shapes = [source.shape for source in (factors[0], *others)]
            ctx.needs[0] |= any(ctx.needs_input_grad[1 + end :])
        if factors:
            inputs = (results[-1], *inputs[len(factors) :])  # the last result is the value wherever that is read
        ctx.call, ctx.keeps_value, ctx.wanted = call, kept.value, {i: inputs[i].dtype for i in wanted}
        ctx.orders = [memory_order(factor.stride()) for factor in factors]
        ctx.wide = [factor.dtype != tensor.dtype for factor, tensor in zip(factors, tensors, strict=False)]
        if factors and 0 in wanted:
            ctx.wanted[0] = dtypes.default_result(factors[0].dtype)
        read = (value if i in reads else None for i, value in enumerate(inputs))
        sources = others if ctx.assembly and ctx.needs[1] else ()
        ctx.save_for_backward(*read, *_partners(call, tensors, results, ctx.needs), *sources)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, saved = ctx.call, ctx.saved_tensors
        trace, grads = call.function.trace, tuple(None if g is None else gradients.in_memory(g) for g in grads)
        count, members = len(trace.leaves), len(trace.members)
        found = gradients.through_function(_run_as_is, trace, saved[:count], grads[:members], ctx.wanted)
        if not ctx.orders:
            return None, *map(found.get, range(count))

        total = found.get(0)
        if ctx.keeps_value and (kept := grads[-1]) is not None and 0 in ctx.wanted:  # in a second derivative
            total = (kept if total is None else kept + total).to(ctx.wanted[0])
        partners = list(saved[count:])
        if total is not None and ctx.needs == [True, True] and not torch.is_grad_enabled():
            forward = call.problem.direction is not Direction.BACKWARD_WEIGHT
            if forward and (copying := gradients.shared_copy(call.geometry, total)):
                total = _run_as_is(copying)
        if ctx.assembly and ctx.needs[1]:  # backward weight reads one tensor, which lives only that long
            partners[1] = ctx.assembly(*partners[1:])
        factors = [
            gradients.of_factor(_run_as_is, call, i, total, partners[i], order, ctx.wide[i])
            if total is not None and ctx.needs[i]
            else None
            for i, order in enumerate(ctx.orders)
        ]
        others = []
        if ctx.assembly:
            factors[0], *others = gradients.of_sources(_run_as_is, ctx.assembly, ctx.shapes, factors[0])
        return None, *factors, *map(found.get, range(1, count)), *others
