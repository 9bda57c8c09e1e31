"""Autograd for the norms. One backward call takes the gradient through the epilogue and the norm together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import signatures
from ..fusion.binding import Fusion
from ..fusion.capture import Fixed
from ..fusion.derive import Replay
from ..problem import dtypes
from ..problem.norm import Normalization, NormGeometry, NormOptions
from ..signatures import Request
from . import gradients
from .lookup import look_up

_AFFINE = ("weight", "bias")


@dataclass(frozen=True)
class _OnValue(Fixed):
    """A derivative as an epilogue. The kernel makes the normalized value again, so nobody stores it."""

    replay: Replay

    def __call__(self, value: torch.Tensor, *operands: Any) -> Sequence[torch.Tensor]:
        reads = self.replay.derivative.reads
        place = reads.index(0) if 0 in reads else 0
        return self.replay(*operands[:place], *[value] * (0 in reads), *operands[place:])


@dataclass(frozen=True)
class _Unchanged(Fixed):
    def __call__(self, value: torch.Tensor, dy: torch.Tensor) -> Sequence[torch.Tensor]:
        return (dy,)


def plain_backward(operation: Normalization, tensors: Any, dy: torch.Tensor, options: NormOptions) -> Request:
    """Of a forward call that had no epilogue."""
    options = options._replace(backward=True)
    return Request(operation, tensors, (Fusion(_Unchanged(), (dy,)),), options, None, None, None)


def results_of(request: Request) -> list[torch.Tensor]:
    """With its extras."""
    call, tensors, _ = look_up(request)
    return call.launch(tensors)


def _composed(run: gradients.Run, geometry: NormGeometry, options: NormOptions, *tensors: Any) -> torch.Tensor:
    """The epilogue's input again, from element-wise calls, which have derivatives of every order."""
    x, weight, bias, mean, rstd = tensors
    x, axes, eps, wide = geometry.inner(x), geometry.summed, options.eps, dtypes.accumulator(x.dtype)

    def call(function: Callable[..., torch.Tensor], *operands: Any) -> torch.Tensor:
        return run(signatures.elementwise(function, *operands, out_dtype=wide))

    if options.measures:
        mean = call(lambda x: x.to(wide).mean(axes, keepdim=True), x) if options.center else 0.0
        variance = call(lambda x, mean: (x.to(wide) - mean).square().mean(axes, keepdim=True), x, mean)
        rstd = call(lambda variance: (variance + eps).rsqrt(), variance)
    else:
        mean, rstd = geometry.per_channel(mean), geometry.per_channel(rstd)
    affine = (absent if each is None else geometry.per_channel(each) for each, absent in ((weight, 1.0), (bias, 0.0)))
    return geometry.outer(call(lambda x, mean, rstd, w, b: (x.to(wide) - mean) * rstd * w + b, x, mean, rstd, *affine))


class _Normalized(torch.autograd.Function):
    """Takes x, the weight, the bias, and then the leaves of the epilogue."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *inputs: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        ctx.run, request, ctx.call, tensors, reads = state
        ctx.operation, ctx.options = request.operation, request.options
        *results, mean, rstd = ctx.call.launch(tensors)
        x, weight, bias, *leaves = inputs
        ctx.types = [None if each is None else each.dtype for each in inputs]
        read = (leaf if i in reads else None for i, leaf in enumerate(leaves, 1))
        ctx.save_for_backward(x, weight, bias, mean, rstd, *read)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        x, weight, bias, mean, rstd, *leaves = ctx.saved_tensors
        trace, needs = ctx.call.function.trace, ctx.needs_input_grad[1:]
        grads = tuple(None if each is None else gradients.in_memory(each) for each in grads)
        wanted = {0: mean.dtype} | {i: ctx.types[2 + i] for i in range(1, len(trace.leaves)) if needs[2 + i]}
        pulled = gradients.pull_back(trace, (None, *leaves), grads, wanted | {0: x.dtype}, always=0)
        if 0 in pulled.pending and not torch.is_grad_enabled():
            found, own = _in_one_call(ctx, pulled, x, weight, bias, mean, rstd)
        else:
            with torch.enable_grad():  # through views, so that no path from x to a weight counts twice
                inputs = [None if each is None else each.view_as(each) for each in (x, weight, bias)]
                value = _composed(ctx.run, ctx.call.geometry, ctx.options, *inputs, mean, rstd)
            found = gradients.through_function(ctx.run, trace, (value, *leaves), grads, wanted)
            places, own = [i for i in range(3) if needs[i] and 0 in found], {}
            if places:
                sources: Any = [inputs[i] for i in places]
                further = torch.autograd.grad(value, sources, found[0], create_graph=torch.is_grad_enabled())
                own = dict(zip(places, further, strict=True))
        return None, *(own.get(i) if needs[i] else None for i in range(3)), *map(found.get, range(1, len(trace.leaves)))


def _in_one_call(
    ctx: Any, pulled: gradients.PullBack, x: torch.Tensor, *vectors: torch.Tensor | None
) -> tuple[dict[int, torch.Tensor], dict[int, torch.Tensor]]:
    """The gradients of the epilogue's leaves, and those of x, the weight and the bias."""
    given = {name: each for name, each in zip((*_AFFINE, "mean", "rstd"), vectors, strict=True) if each is not None}
    extras: Any = ()
    if any(ctx.needs_input_grad[2:4]):
        extras = tuple((f"d{name}", given.get(name, x).dtype) for name in _AFFINE)
    options = ctx.options._replace(given=tuple(given), backward=True, extras=extras)
    fusion = Fusion(_OnValue(pulled.replay), tuple(each for each in pulled.operands if each is not None))
    request = Request(ctx.operation, (x, *given.values()), (fusion,), options, None, pulled.types, None)
    results = results_of(request)
    return pulled.shaped(results), dict(enumerate((results[0], *results[len(pulled.pending) :])))


def recorded(
    run: gradients.Run, request: Request, leaves: list[torch.Tensor], reads: Sequence[int], kernel: Any
) -> Sequence[torch.Tensor]:
    """`reads` are the inputs of the epilogue that its derivative needs."""
    options, wide = NormOptions(*request.options), dtypes.accumulator(request.tensors[0].dtype)
    given = dict(zip(options.given, request.tensors[1:], strict=True))
    if trained := [name for name, each in given.items() if name not in _AFFINE and each.requires_grad]:
        raise ValueError(f"{trained[0]} requires grad; expected a buffer, since it has no gradient")
    request = request._replace(options=options._replace(extras=(("mean", wide), ("rstd", wide))))
    call, tensors, _ = look_up(request, kernel)
    return _Normalized.apply((run, request, call, tensors, reads), tensors[0], *map(given.get, _AFFINE), *leaves)
