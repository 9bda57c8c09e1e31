"""Run a fusion once on symbols, and keep what it did as an expression."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ..problem import dtypes
from ..problem.expression import Expression
from ..problem.outputs import Member
from .binding import Fusion
from .capture import Fixed
from .symbols import Leaf, Recorder, Symbol
from .terms import Term, linearise, map_inputs
from .widening import Widening, name_of

# Compiling takes about as long as a function is. Our own, such as a derivative, are bounded by the one they come from.
MAX_OPERATIONS = 1000
MAX_RESULTS = 32
MAX_TENSORS = 32

_FACTORIES = ("tensor", "as_tensor", "scalar_tensor", "zeros", "ones", "full", "arange", "linspace", "eye")
_AUTOGRAD_STATE = ("requires_grad", "grad", "grad_fn", "is_leaf")  # one trace serves calls with and without gradients
_UNDISPATCHED = {  # the recorder would never see these
    "it needs a tensor's data": ("tolist", "numpy", "__array__", "data_ptr"),
    "it asks where a tensor lies in memory": ("stride", "storage_offset", "dim_order", "storage", "untyped_storage"),
    "it changes autograd's graph. Write it with detach()": ("detach_", "register_hook"),
    "copy and pickle cut autograd's graph. Write it with detach()": ("__reduce_ex__", "__deepcopy__"),
}


class Value(NamedTuple):
    """A prologue's or an epilogue's first argument."""

    like: torch.Tensor  # its shape and strides
    wide: torch.dtype  # in which it arrives
    dtype: torch.dtype  # that the function sees
    bias: Callable[[torch.Tensor], torch.Tensor] | None = None  # broadcasts the last operand, which is added first


@dataclass(frozen=True, eq=False)
class Trace:
    """A leaf's source counts through the value, the given tensors, and then `constants`."""

    expression: Expression
    leaves: tuple[Leaf, ...]  # one for each input of the expression; the value's comes first
    scalars: tuple[Term, ...]
    members: tuple[Member, ...]
    shape: tuple[int, ...]  # that every member has, before any sum
    is_tuple: bool
    constants: tuple[torch.Tensor, ...]
    reusable: bool  # False if it read a tensor that `capture` did not foresee, or a captured one's data
    custom_backward: str | None


def _require_traceable(func: Any, args: Any) -> None:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "an attribute")
        if name == "__set__":
            raise ValueError(f"setting {attribute} cannot be fused; write it with detach()")
        if attribute in _AUTOGRAD_STATE:
            raise ValueError(f"{attribute} cannot be fused; read it outside, and pass it as an operand")
    for reason, names in _UNDISPATCHED.items():
        if name in names:
            raise ValueError(f"{name} cannot be fused: {reason}")
    if name in ("tensor", "as_tensor", "new_tensor", "asarray"):
        listed = tree_leaves([arg for arg in args if isinstance(arg, tuple | list)])
        if any(isinstance(item, torch.Tensor) for item in listed):
            raise ValueError(f"{name} cannot be fused on a list of tensors: it needs their data")


class _Tracing(Widening):
    """Replaces each captured tensor by a symbol before any operation can bake its data in."""

    def __init__(self, recorder: Recorder, known: dict[int, Callable[[], Symbol]], device: torch.device) -> None:
        super().__init__()
        self.recorder, self.known, self.device = recorder, known, device

    def widen(self, tensor: torch.Tensor) -> Symbol:
        if isinstance(tensor, Symbol):
            return tensor
        if tensor.device == self.device and id(tensor) in self.known:
            symbol = self.known[id(tensor)]()
        elif tensor.device == self.device:
            self.recorder.reusable, symbol = False, self.recorder.add_source("a captured tensor", tensor)
        elif tensor.is_cpu and tensor.dim() == 0 and not tensor.requires_grad:  # PyTorch's one exception
            self.recorder.reusable, symbol = False, self.recorder.constant(tensor.to(dtypes.widened(tensor.dtype)))
        else:
            raise ValueError(f"the function uses a tensor on {tensor.device}; expected one on {self.device}")
        symbol.aliased = True  # by the user's tensor, which a write would not reach
        return symbol

    def stand_in(self, wide: Any, dtype: torch.dtype) -> Symbol:
        return self.recorder.symbol(wide.term, wide.shape, dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _require_traceable(func, (*args, *(kwargs or {}).values()))
        name = name_of(func)

        def symbolic(*args: Any, **kwargs: Any) -> Any:
            result = func(*args, **kwargs)
            if not isinstance(result, torch.Tensor) or isinstance(result, Symbol):
                return result
            if name.removeprefix("new_") not in _FACTORIES:
                raise ValueError(f"{name} cannot be fused; make that tensor outside, and pass it as an operand")
            return self.recorder.constant(result)

        return self.run(name, symbolic, args, kwargs or {})


def _operand_names(fusion: Fusion, skipped: int) -> list[str]:
    try:
        formals = [p.name for p in inspect.signature(fusion.fn).parameters.values() if p.kind != p.VAR_POSITIONAL]
    except (TypeError, ValueError):  # PyTorch's built-in functions have no signature
        formals = []
    names = dict(enumerate(formals[skipped:]))
    return [f"operand {names.get(i, i)!r}" for i in range(len(fusion.operands))]


def _require_tensors(returned: Any) -> None:
    members = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not members or not all(isinstance(member, torch.Tensor) for member in members):
        raise TypeError(f"the function returns {returned!r}; expected a tensor, or a tuple of tensors")
    if len(members) > MAX_RESULTS:
        raise ValueError(f"the function returns {len(members)} tensors; the limit is {MAX_RESULTS}")


def _member(symbol: Symbol, dtype: torch.dtype) -> Member:
    if symbol.summed is None:
        return Member(tuple(symbol.shape), dtype, None)
    _, axes, kind = symbol.summed
    return Member((2,) * (kind == "moments") + tuple(symbol.shape), symbol.dtype, axes, kind)


def _require_shape(members: Sequence[Symbol], shape: tuple[int, ...], names: Sequence[str]) -> None:
    for member in members:
        found = member.summed.shape if member.summed else tuple(member.shape)
        if found != shape:
            leaves = linearise([member.term])[1]
            larger = [
                leaf
                for leaf in leaves
                if len(leaf.shape) > len(shape)
                or any(n not in (1, m) for n, m in zip(leaf.shape[::-1], shape[::-1], strict=False))
            ]
            cause = f": {names[larger[0].source]} {larger[0].shape} does not broadcast to it" if larger else ""
            raise ValueError(f"a result has shape {found}; expected {shape}, or a sum over that{cause}")


def unchanged(value: Value) -> Trace:
    """What tracing the identity would give."""
    shape = tuple(value.like.shape)
    leaf, member = Leaf(0, shape, value.like.stride()), Member(shape, value.dtype, None)
    return Trace(Expression.identity(value.wide), (leaf,), (), (member,), shape, False, (), True, None)


def trace(
    argument: str,
    fusion: Fusion,
    captured: Sequence[torch.Tensor],
    device: torch.device,
    value: Value | None = None,
    stored: Sequence[Any] = (None,),
) -> Trace:
    """Trace `fusion.fn(value, *operands)`. Its tensors are the operands that are tensors, then `captured`."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return _trace(fusion, captured, device, value, stored)
    except OverflowError as error:
        raise ValueError(f"{argument}: a number does not fit 64 bits ({error})") from None
    except (ValueError, TypeError) as error:
        if type(error) in (ValueError, TypeError):
            error.args = (f"{argument}: {error}",)
        raise


def _trace(
    fusion: Fusion, captured: Sequence[torch.Tensor], device: torch.device, value: Value | None, stored: Sequence[Any]
) -> Trace:
    named = zip(_operand_names(fusion, value is not None), fusion.operands, strict=True)
    names = ["the value", *(name for name, operand in named if isinstance(operand, torch.Tensor))]
    numbers = [operand for operand in fusion.operands if not isinstance(operand, torch.Tensor)]
    ours = isinstance(fusion.fn, Fixed)
    most = math.inf if ours else MAX_OPERATIONS
    recorder = Recorder(names + ["a captured tensor"] * len(captured), numbers, captured, most)
    known = {id(t): (lambda i=i, t=t: recorder.source(i, t)) for i, t in enumerate(captured, len(names))}
    mode = _Tracing(recorder, known, device)  # type: ignore[arg-type]

    wide: list[Any] = [] if value is None else [recorder.source(0, value.like, value.wide)]
    types: list[Any] = [] if value is None else [value.dtype]
    first, sources = [symbol.term.detail for symbol in wide], iter(range(1, len(names)))
    for operand in fusion.operands:
        types.append(getattr(operand, "dtype", None))
        if isinstance(operand, torch.Tensor):
            number = next(sources)
            if operand.device != device and (operand.dim() or not operand.is_cpu):
                raise ValueError(f"{names[number]} is on {operand.device}; expected it on {device}")
            operand = recorder.source(number, operand) if operand.device == device else mode.widen(operand)
        wide.append(operand)
    with recorder:
        if value is not None and value.bias is not None:
            wide[0] = wide[0] + value.bias(wide.pop())
        arguments = [mode.hold(w, t) if t and not ours else w for w, t in zip(wide, types, strict=False)]
        with mode:
            returned = fusion.fn(*arguments)
        _require_tensors(returned)
        members: Any
        members, seen = mode.results(returned, stored)

    shapes = [member.summed.shape if member.summed else tuple(member.shape) for member in members]
    shape = max(shapes, key=lambda s: (np.prod(s), len(s))) if value is None else tuple(value.like.shape)
    _require_shape(members, shape, recorder.names)
    expression, leaves, scalars = linearise([member.term for member in members], first)
    if any(
        leaf.source == 0 and (leaf.offset or leaf.strides_in(shape) != first[0].strides_in(shape)) for leaf in leaves
    ):
        raise ValueError("a view that moves the value's elements cannot be fused; expected element-wise operations")
    if (count := len(leaves) - len(first)) > MAX_TENSORS and not ours:
        raise ValueError(f"the function reads {count} tensors, or views of them; the limit is {MAX_TENSORS}")
    if any(leaf.source == 0 for leaf in leaves[1:]):  # views of the value that cancel out
        terms = [map_inputs(member.term, lambda leaf: first[0] if leaf.source == 0 else leaf) for member in members]
        expression, leaves, scalars = linearise(terms, first)
    return Trace(
        expression,
        tuple(leaves),
        tuple(scalars),
        tuple(_member(symbol, each.dtype) for symbol, each in zip(members, seen, strict=True)),
        shape,
        isinstance(returned, tuple | list),
        tuple(constant.to(device) for constant in recorder.constants),
        recorder.reusable,
        recorder.custom_backward,
    )
