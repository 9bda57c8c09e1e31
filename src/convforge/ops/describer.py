"""What every kind of request needs on its way to a problem: slots for its tensors, its traces, and its results."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch

from ..fusion.binding import Fusion
from ..fusion.sources import Assembly, assembly_in
from ..fusion.trace import Value, trace, unchanged
from ..planning.program import Program
from ..problem import Problem, dtypes, outputs
from ..problem.conv import ConvProblem, Operand, Source
from ..problem.expression import ElementwiseProblem, Fused, Result, Scalar
from ..problem.geometry import Resolved
from ..problem.layout import Layout
from ..problem.outputs import Member
from ..problem.strided import VECTOR_BYTES, WORKSPACE, Strided, dense_strides
from ..runtime.device import Device, target
from ..runtime.device import describe as describe_device
from ..runtime.launchers import scalar_bits
from ..signatures import Request
from . import overlap
from .call import Bound, Call, Output

Outs: TypeAlias = Sequence[torch.Tensor | None]
Planner: TypeAlias = Callable[[Problem, Device, str | None], Program]

_UNCHANGED = Fusion(lambda value: value, ())


class Gathered(NamedTuple):
    """A request's tensors in slot order: its own, then each fusion's operands and captured tensors."""

    tensors: list[torch.Tensor]
    ends: list[int]  # of the request's own tensors, and of each fusion's
    outs: Outs  # empty without `out`


class Frame(NamedTuple):
    """How the axes of a caller's shape map to a kernel's."""

    sizes: tuple[int, ...]
    layout: Layout | None = None

    def strides(self, strides: Sequence[int]) -> tuple[int, ...]:
        return self.layout.strides(strides, self.sizes) if self.layout else tuple(strides)

    def axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return self.layout.axes(axes) if self.layout else tuple(axes)


class Space(NamedTuple):
    """What a call's results span, before any sum."""

    shape: tuple[int, ...]
    frame: Frame
    order: Sequence[int]  # of the axes in memory, where there is no `out`


class Describer:
    def __init__(self, request: Request, gathered: Gathered, kernel: str | None, planner: Planner) -> None:
        self.request, self.gathered, self.kernel, self.planner = request, gathered, kernel, planner
        self.device = request.tensors[0].device if request.operation else _device_of_operands(gathered)
        self.tensors = list(gathered.tensors)
        self.outputs: list[Output] = []
        self.scalars: list[tuple[Scalar, Any]] = []
        self.reusable = True
        for tensor in (*self.tensors, *gathered.outs):
            if tensor is not None:
                _require_plain(tensor)

    def require_device(self, argument: str, tensor: torch.Tensor) -> None:
        if tensor.device != self.device:
            raise ValueError(f"{argument} is on {tensor.device}; expected every tensor on {self.device}")

    def trace(
        self,
        argument: str,
        number: int,
        fusion: Fusion,
        value: Value | None,
        stored: Sequence[Any],
        value_slot: int = -1,
    ) -> Bound:
        """Trace the request's fusion `number`. If the value has a bias, slot 2 is the last of its operands."""
        slots, bias = list(range(*self.gathered.ends[number : number + 2])), bool(value and value.bias)
        given = sum(isinstance(operand, torch.Tensor) for operand in fusion.operands) - bias
        traced = trace(argument, fusion, [self.tensors[slot] for slot in slots[given:]], self.device, value, stored)
        slots[given:given] = [2] * bias
        slots += range(len(self.tensors), len(self.tensors) + len(traced.constants))
        self.tensors += traced.constants
        self.reusable &= traced.reusable
        return Bound(traced, [value_slot, *slots])

    def prologue(self, argument: str, slot: int) -> Bound | None:
        fusion, factor = self.request.fusions[slot], self.tensors[slot]
        if fusion is None or assembly_in(fusion):
            return None
        wide, stored = dtypes.accumulator(factor.dtype), [factor.dtype]
        value = Value(factor, wide, outputs.value_type(wide, factor.dtype, stored))
        bound = self.trace(argument, slot, fusion, value, stored, value_slot=slot)
        if bound.trace.is_tuple or bound.trace.members[0].summed is not None:
            raise ValueError(f"{argument} returns a tuple or a sum; expected one tensor of shape {tuple(factor.shape)}")
        return bound

    def epilogue(
        self, shape: Sequence[int], wide: torch.dtype, default: torch.dtype, bias: Callable[..., Any] | None = None
    ) -> Bound:
        """On a value of `shape`, whose result has the type `default` unless another is asked for."""
        *prologues, epilogue = self.request.fusions
        stored = outputs.stored_types(self.request.out_dtype, self.gathered.outs, default)
        like = torch.empty(shape, dtype=wide, device="meta")
        value = Value(like, wide, outputs.value_type(wide, default, stored), bias)
        if epilogue is None and bias is None:
            return Bound(unchanged(value), [-1])
        fn, operands = epilogue or _UNCHANGED
        fusion = Fusion(fn, operands if bias is None else (*operands, self.tensors[2]))
        return self.trace("epilogue", len(prologues), fusion, value, stored)

    def strided(self, slot: int, frame: Frame, strides: Sequence[int], offset: int = 0) -> Strided:
        tensor = self.tensors[slot]
        offset *= tensor.itemsize
        alignment = _alignment(tensor, offset)
        return Strided(slot, tensor.dtype, frame.sizes, frame.strides(strides), offset, alignment)

    def results(
        self, members: Sequence[Member], defaults: Sequence[torch.dtype], outs: Outs, space: Space
    ) -> tuple[Result, ...]:
        """Call after every trace, since constants take the slots before the results'."""
        outs = outputs.per_member("out", outs or None, len(members))
        types = outputs.result_types(members, defaults, self.request.out_dtype, outs)
        return tuple(self.result(space, t, m, out) for m, t, out in zip(members, types, outs, strict=True))

    def result(
        self, space: Space, dtype: torch.dtype, member: Member | None = None, out: torch.Tensor | None = None
    ) -> Result:
        shape, frame, order = space
        member = member or Member(shape, dtype, None)
        strides = dense_strides(member.shape, order if member.summed is None else None)
        if out is not None:
            self.require_device("out", out)
            if out.shape != member.shape:
                raise ValueError(f"out has shape {tuple(out.shape)}; expected {member.shape}")
            overlap.require_distinct(out)
            strides = out.stride()
        slot = len(self.tensors) + len(self.outputs)
        self.outputs.append(Output(member.shape, strides, dtype))
        moments = member.kind == "moments"
        whole = list(strides[moments:])
        for axis in member.summed or () if len(whole) < len(shape) else ():
            whole.insert(axis, 0)
        summed = frame.axes(member.summed or ())
        sizes = tuple(1 if axis in summed else size for axis, size in enumerate(frame.sizes))
        alignment = VECTOR_BYTES if out is None else _alignment(out)
        return Result(Strided(slot, dtype, sizes, frame.strides(whole), 0, alignment), summed, moments, out is not None)

    def scalar(self, value: Any, dtype: torch.dtype) -> Scalar:
        """Call after `results`, since scalars take the last slots."""
        self.scalars.append((Scalar(len(self.tensors) + len(self.outputs) + len(self.scalars), dtype), value))
        return self.scalars[-1][0]

    def fused(self, bound: Bound, frame: Frame, skip: int = 0) -> Fused:
        """Likewise."""
        traced = bound.trace
        scalars = [self.scalar(term.detail, term.dtype) for term in traced.scalars]
        operands = tuple(
            self.strided(bound.slots[leaf.source], frame, leaf.strides_in(traced.shape), leaf.offset)
            for leaf in traced.leaves[skip:]
        )
        return Fused(traced.expression, operands, tuple(scalars))

    def operand(self, slot: int, frame: Frame, prologue: Bound | None, transpose: bool = False) -> Operand:
        order = (0, 2, 1, *range(3, len(frame.sizes))) if transpose else range(len(frame.sizes))
        operand = Operand(
            self.strided(slot, frame, self.tensors[slot].stride()), prologue and self.fused(prologue, frame)
        )
        return operand.mapped(lambda tensor: tensor.permuted(order))

    def source_slots(self) -> list[int]:
        return [0, *range(*self.gathered.ends[:2])]

    def assembled(self, assembly: Assembly, frame: Frame) -> Operand:
        layout: Any = frame.layout
        dtype, sources = self.tensors[0].dtype, []
        for slot, repeats in zip(self.source_slots(), assembly.repeats, strict=True):
            self.require_device("a source", tensor := self.tensors[slot])
            own = Frame(layout.sizes("a source", tensor.shape, frame.sizes[0]), layout)
            times = dict(zip(layout.letters, repeats, strict=True))
            inner = tuple(times.get(letter, 1) for letter in layout.canonical)
            sources.append(Source(self.strided(slot, own, tensor.stride()), inner))
        strides = dense_strides(frame.sizes, (1, *range(3, len(frame.sizes)), 0, 2))
        seam = layout.canonical.index(layout.letters[assembly.dim])
        return Operand(Strided(WORKSPACE, dtype, frame.sizes, strides), None, tuple(sources), seam)

    def call(self, problem: Problem, *rest: Any) -> tuple[Call, bool]:
        """The call, and whether it may be kept for later requests with the same key."""
        work, kernel = problem, self.kernel
        if isinstance(problem, ConvProblem) and problem.batch == 0:  # dw is the epilogue of zeros
            zeros = replace(problem.epilogue, expression=problem.epilogue.expression.at_zero())
            work, kernel = ElementwiseProblem(problem.sizes, zeros, problem.results), None
        meta = self.device.type == "meta"
        device = None if 0 in problem.sizes else target() if meta else describe_device(self.device)
        program = None if device is None else self.planner(work, device, kernel)
        constants = self.tensors[len(self.gathered.tensors) :]
        numbers = tuple(value for _, value in self.scalars)
        bits = tuple(scalar_bits(*pair) for pair in self.scalars)
        options = self.request.options
        options = options if isinstance(options, Resolved) else copy.deepcopy(options)  # the caller may change a list
        call = Call(problem, program, self.device, tuple(self.outputs), constants, numbers, bits, options, *rest)
        return call, self.reusable and not meta  # the target may change


def _device_of_operands(gathered: Gathered) -> torch.device:
    """As in PyTorch, a CPU tensor without axes goes with any device."""
    given = [tensor for tensor in (*gathered.tensors, *gathered.outs) if tensor is not None]
    if not given:
        raise ValueError("elementwise has no tensor among its operands; expected at least one")
    return next((tensor for tensor in given if tensor.dim() or not tensor.is_cpu), given[0]).device


def _require_plain(tensor: torch.Tensor) -> None:
    """Kernels read a tensor's memory, and know nothing else about it."""
    if tensor.is_neg():
        raise ValueError("a tensor is a lazily negated view; expected plain data. Call resolve_neg() on it")
    if not tensor.data_ptr() and tensor.numel() and not tensor.is_meta:
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own; expected a plain tensor with data")


def _alignment(tensor: torch.Tensor, offset: int = 0) -> int:
    alignment = math.gcd(tensor.data_ptr() + offset, VECTOR_BYTES)
    if alignment < tensor.itemsize and not tensor.is_cpu:  # a CPU reads it, as from a mapped safetensors file
        raise ValueError(f"a tensor starts at {tensor.data_ptr():#x}; expected a multiple of its element's size")
    return alignment
