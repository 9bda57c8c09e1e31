"""Run a request, under autocast and autograd where they are on."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import signatures
from ..fusion.derive import derive
from ..problem import dtypes
from ..problem.conv import ConvProblem
from ..problem.strided import memory_order
from ..signatures import Request
from . import gradients, overlap
from .call import Bound, Call
from .describe import Gathered
from .lookup import look_up


def under_autocast(request: Request) -> Request:
    """The bias keeps its type, since it is added to the fp32 sum."""
    if not request.tensors or (kind := request.tensors[0].device.type) == "meta" or not torch.is_autocast_enabled(kind):
        return request
    dtype = torch.get_autocast_dtype(kind)
    factors = [t.to(dtype) if t.dtype in (torch.float32, *dtypes.HALF) else t for t in request.tensors[:2]]
    bias = [t.float() if t.dtype in dtypes.HALF and t.dtype != dtype else t for t in request.tensors[2:]]
    return request._replace(tensors=(*factors, *bias))


def run(request: Request) -> Any:
    if torch._C._is_any_autocast_enabled():
        request = under_autocast(request)
    return perform(request, *look_up(request))


def _run_as_is(request: Request) -> Any:
    return perform(request, *look_up(request))


def perform(request: Request, call: Call, gathered: Gathered, kernel: str | None = None) -> Any:
    tensors, outs = gathered.tensors + call.constants, gathered.outs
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
        results = _recorded(request, call, tensors, kernel)
    else:
        results = call.launch(tensors)
    return tuple(results) if call.function.trace.is_tuple else results[0]


def _leaves(bound: Bound, tensors: Sequence[torch.Tensor], skip: int) -> list[torch.Tensor]:
    return [leaf.of(tensors[bound.slots[leaf.source]]) for leaf in bound.trace.leaves[skip:]]


def _recorded(request: Request, call: Call, tensors: list[torch.Tensor], kernel: str | None) -> Sequence[torch.Tensor]:
    if any(call.prologues) and tensors[0].is_floating_point():
        # Each factor's gradient needs the other as it was multiplied, so prologues become calls of their own.
        factors = [
            t if op is None else _run_as_is(signatures.elementwise(op.fn, t, *op.operands, out_dtype=t.dtype))
            for t, op in zip(request.tensors[:2], request.fusions, strict=False)
        ]
        request = request._replace(tensors=(*factors, *request.tensors[2:]), fusions=(None, None, request.fusions[2]))
        results = perform(request, *look_up(request, kernel), kernel)
        return results if call.function.trace.is_tuple else [results]

    trace, convolves = call.function.trace, request.operation is not None
    if trace.custom_backward:
        raise ValueError("a torch.autograd.Function cannot be fused under autograd; write it with detach()")
    factors, leaves = tensors[:2] if convolves else [], _leaves(call.function, tensors, convolves)
    needs = [any(t.requires_grad for t in factors)] * convolves + [leaf.requires_grad for leaf in leaves]
    wanted = tuple(i for i, need in enumerate(needs) if need)
    reads = derive(trace.expression, len(needs), wanted, tuple(range(len(trace.members)))).reads
    if convolves and 0 in reads:
        call, gathered = look_up(request, kernel, keep_sum=True)
        tensors = gathered.tensors + call.constants
    return _Recorded.apply((call, tensors, wanted, reads), *factors, *leaves)[: len(trace.members)]


class _Recorded(torch.autograd.Function):
    """Takes a convolution's two factors, if it is one, and then the leaves of the call's function."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call, tensors, wanted, reads = state
        results = call.launch(tensors)
        factors: list[torch.Tensor | None] = []
        if call.geometry is not None:
            a, b = inputs[:2]
            factors = [a if b.requires_grad else None, b if a.requires_grad else None]
            ctx.orders = [memory_order(a.stride()), memory_order(b.stride())]
            inputs = (results[-1], *inputs[2:])  # the last result is the sum wherever that is read
        ctx.call, ctx.wanted = call, {i: inputs[i].dtype for i in wanted}
        if call.geometry is not None and 0 in wanted:
            ctx.wanted[0] = dtypes.default_result(a.dtype)
        ctx.save_for_backward(*(value if i in reads else None for i, value in enumerate(inputs)), *factors)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, saved = ctx.call, ctx.saved_tensors
        trace, problem = call.function.trace, call.problem
        count, members = len(trace.leaves), len(trace.members)
        found = gradients.through_function(_run_as_is, trace, saved[:count], grads[:members], ctx.wanted)
        if not isinstance(problem, ConvProblem):
            return None, *map(found.get, range(count))

        total = found.get(0)
        if grads[members:] and (kept := grads[members]) is not None and 0 in ctx.wanted:  # in a second derivative
            total = (kept if total is None else kept + total).to(ctx.wanted[0])
        *roles, result = problem.direction.value
        factors: list[torch.Tensor | None] = [None, None]
        for i, role in enumerate(roles):
            if total is not None and ctx.needs_input_grad[1 + i]:
                known = {result: total, roles[1 - i]: saved[count + 1 - i]}
                factors[i] = gradients.of_factor(_run_as_is, call.geometry, role, known, ctx.orders[i], problem.tf32)
        return None, *factors, *map(found.get, range(1, count))
