"""Autograd for a convolution with no fusion but a bias. A model makes hundreds of these a step, so whatever
does not change between them is worked out once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..fusion.binding import Fusion
from ..fusion.capture import Fixed
from ..problem import dtypes
from ..problem.geometry import Operation, Resolved
from ..problem.layout import Layout
from ..problem.strided import memory_order
from ..signatures import Request
from . import gradients
from .call import Call
from .lookup import key_of, look_up

_MAX_ROUTINES = 16

Gradients = list[torch.Tensor | None]


def suits(request: Request) -> bool:
    return type(request.operation) is Operation and not any(request.fusions) and request.out is None


@dataclass(frozen=True, eq=False)
class _ChannelSums(Fixed):
    layout: Layout

    def __call__(self, total: torch.Tensor) -> torch.Tensor:
        return self.layout.per_channel(total)


class _Tape:
    """What the backward pass needs of a call."""

    def __init__(self, call: Call, tensors: list[torch.Tensor], run: gradients.Run) -> None:
        problem: Any = call.problem
        geometry: Any = call.geometry
        self.run, self.direction = run, problem.direction
        self.precision, self.dtype = "tf32" if problem.tf32 else "ieee", dtypes.default_result(tensors[0].dtype)
        self.results = [Resolved(geometry, memory_order(factor.stride())) for factor in tensors[:2]]
        self.layout = geometry.layouts[self.direction.value[2]]
        self.sums = _ChannelSums(self.layout)
        # For each gradient that is wanted, its call and which of the given tensors that reads.
        self.routines: dict[Hashable, list[tuple[Call, list[int]] | None]] = {}

    def derive(self, run: gradients.Run, given: Sequence[Any], wanted: Sequence[bool], wide: bool) -> Gradients:
        """`given` is the result's gradient and each factor's partner. With `wide`, the second factor's is fp32."""
        grad, *partners = given
        total = grad if grad.dtype == self.dtype else grad.to(self.dtype)
        found: Gradients = [None] * len(wanted)
        for slot, partner in enumerate(partners):
            if wanted[slot]:
                found[slot] = gradients.of_convolution(
                    run, self.direction, self.results[slot], slot, total, partner, self.precision, wide and slot == 1
                )
        if any(wanted[2:]):
            sums = run(Request(None, (), (Fusion(self.sums, (grad,)),), None, None, None, None))
            found[2] = self.layout.as_vector(sums)
        return found

    def replay(self, given: Sequence[Any], wanted: Sequence[bool], wide: bool) -> Gradients:
        """`derive` without a graph. If each gradient was one call on the given tensors, it just repeats those."""
        key = key_of(given, [wanted, wide])
        if routine := self.routines.get(key):
            return [step and step[0].launch([given[i] for i in step[1]])[0] for step in routine]

        given = [None if each is None else each.detach() for each in given]  # two may have been one object
        places, steps = {tensor: i for i, tensor in enumerate(given)}, {}

        def run(request: Request) -> torch.Tensor:
            call, tensors, _ = look_up(request)
            (result,) = call.launch(tensors)
            if all(tensor in places for tensor in tensors):
                steps[result] = call, [places[tensor] for tensor in tensors]
            return result

        found = self.derive(run, given, wanted, wide)
        if len(self.routines) < _MAX_ROUTINES and all(each is None or each in steps for each in found):
            self.routines[key] = [None if each is None else steps[each] for each in found]
        return found


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *inputs: torch.Tensor) -> torch.Tensor:
        call, ctx.tape, tensors, ctx.master = state
        ctx.save_for_backward(
            tensors[1] if inputs[0].requires_grad else None, tensors[0] if inputs[1].requires_grad else None
        )
        return call.launch(tensors)[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tape, master, wanted = ctx.tape, ctx.master, ctx.needs_input_grad[1:]
        given = [gradients.in_memory(grad), *ctx.saved_tensors]
        if not torch.is_grad_enabled():
            return None, *tape.replay(given, wanted, master is not None)
        if master is not None and (saved := given[1]) is not None:  # a second derivative must reach the master
            given[1] = master.to(saved.dtype, copy=True)
            given[1].detach().copy_(saved)
        return None, *tape.derive(tape.run, given, wanted, master is not None)


# What `Function.apply` comes to outside torch.func, less 3 us of Python.
_apply = super(torch.autograd.Function, _Plain).apply


def record(call: Call, tensors: list[torch.Tensor], run: gradients.Run, master: torch.Tensor | None = None) -> Any:
    """Launch under autograd. The second factor's gradient goes to `master`, if it is a detached cast of that."""
    if (tape := call.notes.get("tape")) is None:
        tape = call.notes["tape"] = _Tape(call, tensors, run)
    inputs = tensors if master is None else (tensors[0], master, *tensors[2:])
    apply = _Plain.apply if torch._C._are_functorch_transforms_active() else _apply
    return apply((call, tape, tensors, master), *inputs)
