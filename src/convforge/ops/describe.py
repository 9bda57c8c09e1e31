"""Check a request and reduce it to a problem. Every error that a call can raise comes from here, before any launch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..fusion.binding import Fusion
from ..fusion.trace import trace
from ..planning.program import program_for
from ..problem import dtypes, outputs
from ..problem.conv import ConvProblem, Operand
from ..problem.expression import ElementwiseProblem, Fused, Result, Scalar
from ..problem.geometry import Direction, Operation, Options, Resolved, resolve
from ..problem.layout import Layout, channels_last_order, looks_channels_last
from ..problem.outputs import Member
from ..problem.strided import VECTOR_BYTES, Strided, dense_strides, memory_order
from ..runtime.device import describe as describe_device
from ..runtime.launchers import scalar_bits
from ..signatures import Request
from . import overlap
from .call import Bound, Call, Output


class Gathered(NamedTuple):
    """A request's tensors in slot order: its own, then each fusion's operands and captured tensors."""

    tensors: list[torch.Tensor]
    ends: list[int]  # of the request's own tensors, and of each fusion's
    outs: Sequence[torch.Tensor | None]  # empty without `out`


class Frame(NamedTuple):
    """How the axes of a caller's shape map to a kernel's."""

    sizes: tuple[int, ...]
    layout: Layout | None = None

    def strides(self, strides: Sequence[int]) -> tuple[int, ...]:
        return self.layout.strides(strides, self.sizes) if self.layout else tuple(strides)

    def axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return self.layout.axes(axes) if self.layout else tuple(axes)


class _Describer:
    def __init__(self, request: Request, gathered: Gathered, device: torch.device) -> None:
        self.request, self.gathered, self.device = request, gathered, device
        self.tensors = list(gathered.tensors)
        self.outputs: list[Output] = []
        self.scalars: list[tuple[Scalar, Any]] = []
        self.reusable = True
        for tensor in (*self.tensors, *gathered.outs):
            if tensor is not None and tensor.is_neg():
                raise ValueError("a tensor is a lazily negated view; expected plain data. Call resolve_neg() on it")

    def require_device(self, argument: str, tensor: torch.Tensor) -> None:
        if tensor.device != self.device:
            raise ValueError(f"{argument} is on {tensor.device}; expected every tensor on {self.device}")

    def trace(
        self, argument: str, number: int, fusion: Fusion, *value: Any, value_slot: int = -1, bias: bool = False
    ) -> Bound:
        """Trace the request's fusion `number`. With `bias`, slot 2 is the last of its operands."""
        slots = list(range(*self.gathered.ends[number : number + 2]))
        given = sum(isinstance(operand, torch.Tensor) for operand in fusion.operands) - bias
        traced = trace(argument, fusion, [self.tensors[slot] for slot in slots[given:]], self.device, *value)
        slots[given:given] = [2] * bias
        slots += range(len(self.tensors), len(self.tensors) + len(traced.constants))
        self.tensors += traced.constants
        self.reusable &= traced.reusable
        return Bound(traced, [value_slot, *slots])

    def strided(self, slot: int, frame: Frame, strides: Sequence[int], offset: int = 0) -> Strided:
        tensor = self.tensors[slot]
        offset *= tensor.itemsize
        alignment = _alignment(tensor, offset)
        return Strided(slot, tensor.dtype, frame.sizes, frame.strides(strides), offset, alignment)

    def results(
        self,
        members: Sequence[Member],
        defaults: Sequence[torch.dtype],
        shape: tuple[int, ...],
        frame: Frame,
        order: Sequence[int],
    ) -> tuple[Result, ...]:
        """Call after every trace, since constants take the slots before the results'."""
        outs = outputs.per_member("out", self.gathered.outs or None, len(members))
        types = outputs.result_types(members, defaults, self.request.out_dtype, outs)
        return tuple(self.result(*each, shape, frame, order) for each in zip(members, types, outs, strict=True))

    def result(
        self,
        member: Member,
        dtype: torch.dtype,
        out: torch.Tensor | None,
        shape: tuple[int, ...],
        frame: Frame,
        order: Sequence[int],
    ) -> Result:
        strides = dense_strides(member.shape, order if member.summed is None else None)
        if out is not None:
            self.require_device("out", out)
            if out.shape != member.shape:
                raise ValueError(f"out has shape {tuple(out.shape)}; expected {member.shape}")
            overlap.require_distinct(out)
            strides = out.stride()
        slot = len(self.tensors) + len(self.outputs)
        self.outputs.append(Output(member.shape, strides, dtype))
        whole = list(strides)
        for axis in member.summed or () if len(whole) < len(shape) else ():
            whole.insert(axis, 0)
        summed = frame.axes(member.summed or ())
        sizes = tuple(1 if axis in summed else size for axis, size in enumerate(frame.sizes))
        alignment = VECTOR_BYTES if out is None else _alignment(out)
        return Result(Strided(slot, dtype, sizes, frame.strides(whole), 0, alignment), summed)

    def fused(self, bound: Bound, frame: Frame, skip: int = 0) -> Fused:
        """Call after `results`, since scalars take the last slots."""
        traced, scalars = bound.trace, []
        for term in traced.scalars:
            scalars.append(Scalar(len(self.tensors) + len(self.outputs) + len(self.scalars), term.dtype))
            self.scalars.append((scalars[-1], term.detail))
        operands = tuple(
            self.strided(bound.slots[leaf.source], frame, leaf.strides_in(traced.shape), leaf.offset)
            for leaf in traced.leaves[skip:]
        )
        return Fused(traced.expression, operands, tuple(scalars))

    def call(self, problem: ConvProblem | ElementwiseProblem, kernel: str | None, *rest: Any) -> tuple[Call, bool]:
        work: ConvProblem | ElementwiseProblem = problem
        if isinstance(problem, ConvProblem) and problem.batch == 0:  # dw is the epilogue of zeros
            zeros = replace(problem.epilogue, expression=problem.epilogue.expression.at_zero())
            work, kernel = ElementwiseProblem(problem.sizes, zeros, problem.results), None
        idle = self.device.type == "meta" or 0 in problem.sizes
        program = None if idle else program_for(work, describe_device(self.device), kernel)
        constants = self.tensors[len(self.gathered.tensors) :]
        numbers = tuple(value for _, value in self.scalars)
        bits = tuple(scalar_bits(*pair) for pair in self.scalars)
        return Call(problem, program, self.device, tuple(self.outputs), constants, numbers, bits, *rest), self.reusable


def _alignment(tensor: torch.Tensor, offset: int = 0) -> int:
    alignment = math.gcd(tensor.data_ptr() + offset, VECTOR_BYTES)
    if alignment < tensor.itemsize:
        raise ValueError(f"a tensor starts at {tensor.data_ptr():#x}; expected a multiple of its element's size")
    return alignment


def _with_bias(epilogue: Fusion | None, bias: torch.Tensor | None, layout: Layout, groups: int) -> Fusion:
    fn: Callable[..., Any]
    fn, operands = epilogue or Fusion(lambda total: total, ())
    if bias is None:
        return Fusion(fn, operands)

    def biased(total: torch.Tensor, *rest: Any) -> Any:
        return fn(total + layout.along_channels(rest[-1], groups), *rest[:-1])

    biased.__wrapped__ = fn  # type: ignore[attr-defined]  # errors name operands by its signature
    return Fusion(biased, (*operands, bias))


def _resolve(operation: Operation, a: torch.Tensor, b: torch.Tensor, options: Any) -> Resolved:
    if isinstance(options, Resolved):
        return options
    options = Options(*options)
    geometry = resolve(operation, a.shape, b.shape, options)
    rank = len(geometry.shape(operation.direction.value[2]))
    deciding = (a, b) if rank > 3 else (b,)  # PyTorch's 1-D convolution looks only at the weight
    if options.layouts is None and any(looks_channels_last(t.shape, t.stride()) for t in deciding):
        return Resolved(geometry, channels_last_order(rank))
    return Resolved(geometry, tuple(range(rank)))


def _factor(describer: _Describer, slot: int, frame: Frame, prologue: Bound | None, transpose: bool) -> Operand:
    order = (0, 2, 1, *range(3, len(frame.sizes))) if transpose else range(len(frame.sizes))
    tensor = describer.strided(slot, frame, describer.tensors[slot].stride()).permuted(order)
    if prologue is None:
        return Operand(tensor)
    fused = describer.fused(prologue, frame)
    return Operand(tensor, replace(fused, operands=tuple(operand.permuted(order) for operand in fused.operands)))


def _prologue(describer: _Describer, argument: str, slot: int) -> Bound | None:
    fusion, factor = describer.request.fusions[slot], describer.tensors[slot]
    if fusion is None:
        return None
    bound = describer.trace(argument, slot, fusion, factor, dtypes.accumulator(factor.dtype), value_slot=slot)
    if bound.trace.is_tuple or bound.trace.members[0].summed is not None:
        raise ValueError(f"{argument} returns a tuple or a sum; expected one tensor of shape {tuple(factor.shape)}")
    return bound


def _convolution(request: Request, gathered: Gathered, kernel: str | None, keep_sum: bool) -> tuple[Call, bool]:
    operation, (a, b, *biases) = request.operation, request.tensors
    assert operation is not None
    describer, bias = _Describer(request, gathered, a.device), next(iter(biases), None)
    dtypes.require_pair(operation.names[:2], a.dtype, b.dtype)
    describer.require_device(operation.names[1], b)
    tf32 = dtypes.resolve_precision(request.precision, a.device) == "tf32" and a.dtype == torch.float32
    geometry, order = _resolve(operation, a, b, request.options)
    direction, accumulator = operation.direction, dtypes.accumulator(a.dtype)
    frames = [Frame(geometry.sizes(role), geometry.layouts[role]) for role in direction.value]
    shape, layout = geometry.shape(direction.value[2]), geometry.layouts[direction.value[2]]
    if bias is not None:
        describer.require_device("bias", bias)
        outputs.require_bias(bias, geometry.groups * frames[2].sizes[2], a.dtype)

    prologues = tuple(_prologue(describer, f"{operation.names[slot]}_op", slot) for slot in (0, 1))
    total = torch.empty(shape, dtype=accumulator, device="meta")
    epilogue = _with_bias(request.fusions[2], bias, layout, geometry.groups)
    bound = describer.trace("epilogue", 2, epilogue, total, bias=bias is not None)
    members = bound.trace.members
    results = describer.results(members, outputs.convolution_defaults(members, a.dtype), shape, frames[2], order)
    if keep_sum:
        results += (describer.result(Member(shape, accumulator, None), accumulator, None, shape, frames[2], order),)

    fused = describer.fused(bound, frames[2], skip=1)
    problem = ConvProblem(
        direction,
        geometry.window,
        _factor(describer, 0, frames[0], prologues[0], False),
        _factor(describer, 1, frames[1], prologues[1], direction is Direction.BACKWARD_DATA),
        frames[2].sizes,
        replace(fused, expression=fused.expression.keeping_input(accumulator)) if keep_sum else fused,
        results,
        tf32,
    )
    return describer.call(problem, kernel, bound, prologues, geometry)


def _elementwise(request: Request, gathered: Gathered, kernel: str | None) -> tuple[Call, bool]:
    fusion, given = request.fusions[0], [t for t in (*gathered.tensors, *gathered.outs) if t is not None]
    if fusion is None or not given:
        raise ValueError("elementwise has no tensor among its operands; expected at least one")
    describer = _Describer(request, gathered, next((t for t in given if t.dim() or not t.is_cpu), given[0]).device)
    bound = describer.trace("elementwise", 0, fusion)
    members, shape = bound.trace.members, bound.trace.shape
    leaves = sorted(bound.trace.leaves, key=lambda leaf: leaf.source)
    whole = (leaf.strides for leaf in leaves if leaf.shape == shape and 0 not in leaf.strides)
    order = memory_order(next(whole, dense_strides(shape)))
    defaults = outputs.elementwise_defaults(members, describer.tensors)
    results = describer.results(members, defaults, shape, Frame(shape), order)
    return describer.call(ElementwiseProblem(shape, describer.fused(bound, Frame(shape)), results), kernel, bound)


def describe(request: Request, gathered: Gathered, kernel: str | None, keep_sum: bool) -> tuple[Call, bool]:
    """The call, and whether it may be kept for later requests with the same key."""
    if request.operation is None:
        return _elementwise(request, gathered, kernel)
    return _convolution(request, gathered, kernel, keep_sum)
