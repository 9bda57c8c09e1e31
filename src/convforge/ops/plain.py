"""Autograd for a convolution with no fusion but a bias. A model makes hundreds of these a step, so whatever
does not change between them is worked out once."""

from dataclasses import dataclass
from typing import Any

import torch

from ..fusion.binding import Fusion
from ..fusion.capture import Fixed
from ..problem import dtypes
from ..problem.geometry import Resolved
from ..problem.layout import Layout
from ..problem.strided import memory_order
from ..signatures import Request
from . import gradients
from .call import Call


@dataclass(frozen=True, eq=False)
class _ChannelSums(Fixed):
    layout: Layout

    def __call__(self, total: torch.Tensor) -> torch.Tensor:
        return self.layout.per_channel(total)


class Tape:
    """What the backward pass needs of a call."""

    def __init__(self, call: Call, tensors: list[torch.Tensor], run: gradients.Run) -> None:
        problem: Any = call.problem
        geometry: Any = call.geometry
        self.call, self.run, self.direction = call, run, problem.direction
        self.precision, self.dtype = "tf32" if problem.tf32 else "ieee", dtypes.default_result(tensors[0].dtype)
        self.results = [Resolved(geometry, memory_order(factor.stride())) for factor in tensors[:2]]
        self.layout = geometry.layouts[self.direction.value[2]]
        self.sums = _ChannelSums(self.layout)


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, a: torch.Tensor, b: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
        ctx.tape = tape
        ctx.save_for_backward(b if a.requires_grad else None, a if b.requires_grad else None)
        return tape.call.launch([a, b, *bias])[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tape, (_, *wanted), grad = ctx.tape, ctx.needs_input_grad, gradients.in_memory(grad)
        total = grad if grad.dtype == tape.dtype else grad.to(tape.dtype)
        found: list[torch.Tensor | None] = [None] * len(wanted)
        for slot, partner in enumerate(ctx.saved_tensors):
            if wanted[slot]:
                found[slot] = gradients.of_convolution(
                    tape.run, tape.direction, tape.results[slot], slot, total, partner, tape.precision
                )
        if wanted[2:] == [True]:
            sums = tape.run(Request(None, (), (Fusion(tape.sums, (grad,)),), None, None, None, None))
            found[2] = tape.layout.as_vector(sums)
        return None, *found
