"""Stand-ins for tensors, which record what a function does with them and hold no data.

A view never reaches a kernel as an operation. It is pushed down to the leaves of the term, where it
is only other strides.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..problem import dtypes
from .lowering import PREDICATES, RULES, convert
from .terms import Term, apply, literal, map_inputs

MAX_RANK = 32  # NumPy's, which broadcasts the shapes

_FILLS = {"zeros_like": 0, "ones_like": 1, "empty_like": 0, "new_zeros": 0, "new_ones": 1}
_VIEWS = (
    *("view", "_unsafe_view", "expand", "squeeze", "unsqueeze", "permute", "transpose", "t", "alias"),
    *("select", "slice", "split", "split_with_sizes", "unbind"),
)


@dataclass(frozen=True)
class Leaf:
    """A view of one of the function's tensors."""

    source: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # elements past the source's first
    path: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = field(default=(), compare=False)

    def viewed(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "Leaf":
        meta = view(
            torch.empty(2**60, dtype=torch.uint8, device="meta").as_strided(self.shape, self.strides, self.offset)
        )
        return Leaf(self.source, tuple(meta.shape), meta.stride(), int(meta.storage_offset()), (*self.path, view))

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Take the same view of the real tensor, so that autograd can undo it."""
        for view in self.path:
            tensor = view(tensor)
        return tensor

    def strides_in(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Broadcast to `shape`."""
        own = tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return (0,) * (len(shape) - len(own)) + own


class Sum(NamedTuple):
    shape: tuple[int, ...]  # before summing
    axes: tuple[int, ...]
    kind: str  # as in `Member`


class Symbol(torch.Tensor):
    """It claims to be on the CPU, so that the constants which a function makes never touch a GPU."""

    term: Term
    summed: Sum | None = None
    aliased = False

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a fused value of shape {tuple(self.shape)}, {dtypes.name(self.dtype)}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TypeError("a value from inside a fusion function was kept; it has no data outside that function")


def _sample(symbol: Symbol) -> torch.Tensor:
    """One element that promotes as the symbol does, from which PyTorch derives a result's type."""
    return torch.ones((1,) * min(symbol.dim(), 1), dtype=symbol.dtype, device="cpu")


def _in_grad_mode(term: Term) -> Term:
    return term if torch.is_grad_enabled() else apply("detach", term)


class Recorder(TorchDispatchMode):
    """Turns each ATen operation on symbols into terms.

    It is a mode because the first dispatch to a tensor subclass spends a second importing DTensor.
    """

    def __init__(
        self, names: list[str], numbers: Sequence[float], captured: Sequence[torch.Tensor], most: float
    ) -> None:
        super().__init__()
        self.captured, self.reusable = set(map(id, captured)), True
        self.most, self.recorded = most, 0  # operations
        self.names = names  # of the sources, for errors
        self.numbers = numbers  # that the caller may change
        self.constants: list[torch.Tensor] = []  # sources that the function made or captured, after the given ones
        self.custom_backward: str | None = None  # what would make eager autograd depart from the terms' derivative

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def __enter__(self) -> "Recorder":
        # The base class also saves and restores flags that all threads share. Two at once would leave them set.
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # `from_numpy` and its like arrive with the tracer's other mode still on
            # One that gets here unreplaced is read for its data, as the bound of a slice is.
            self.reusable &= self.captured.isdisjoint(map(id, args))
            if Symbol not in types:
                return func(*args, **kwargs or {})
            self.recorded += 1
            if self.recorded > self.most:
                raise ValueError(f"the function has more than {self.most} operations, which is the limit")
            return self._record(func, *tree_map_only(torch.Tensor, self.constant, (args, kwargs or {})))

    def symbol(self, term: Term, shape: Sequence[int], dtype: torch.dtype | None = None) -> Symbol:
        if len(shape) > MAX_RANK:
            raise ValueError(f"a tensor has {len(shape)} axes; the limit is {MAX_RANK}")
        symbol = torch.Tensor._make_wrapper_subclass(
            Symbol, shape, dtype=dtype or term.dtype, device=torch.device("cpu")
        )
        symbol.term = term
        return symbol

    def source(self, number: int, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Symbol:
        dtypes.require(f"the dtype of {self.names[number]}", tensor.dtype)
        leaf = Leaf(number, tuple(tensor.shape), tensor.stride())
        return self.symbol(Term("input", dtype or dtypes.widened(tensor.dtype), detail=leaf), tensor.shape)

    def add_source(self, name: str, tensor: torch.Tensor) -> Symbol:
        self.names.append(name)
        self.constants.append(tensor)
        return self.source(len(self.names) - 1, tensor)

    def constant(self, tensor: torch.Tensor) -> Symbol:
        if isinstance(tensor, Symbol):
            return tensor
        if tensor.dim() == 0:
            return self.symbol(_scalar(tensor.item(), dtypes.widened(tensor.dtype)), (), tensor.dtype)
        return self.add_source("a constant", tensor.contiguous())

    def name_of(self, symbol: Symbol) -> str:
        return self.names[symbol.term.detail.source] if symbol.term.op == "input" else "a value"

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        in_place = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if in_place else name
        if any(isinstance(arg, Symbol) and arg.summed for arg in (*args, *kwargs.values())):
            raise ValueError(f"{name} cannot be fused after a sum, which must be the last operation of its result")
        if torch.is_inference_mode_enabled():
            self.custom_backward = "inference_mode"
        elif not torch._C._is_fwd_grad_enabled():  # otherwise off only inside a Function
            self.custom_backward = "a torch.autograd.Function"
        elif in_place and not torch.is_grad_enabled() and args[0].term.op != "detach":
            self.custom_backward = f"{name}_ in a no_grad block"
        if name in _VIEWS and not in_place and func._overloadname != "dtype":
            return self._view(name, args[0], lambda tensor: func(tensor, *args[1:], **kwargs))
        if name in ("sum", "mean"):
            return self._sum(
                name == "mean", func(_sample(args[0]).expand([1] * args[0].dim()), *args[1:], **kwargs).dtype, *args
            )
        if name in _FILLS or name in ("full_like", "new_full", "_to_copy"):
            dtype = dtypes.require("a type inside the function", kwargs.get("dtype") or args[0].dtype)
            term = args[0].term if name == "_to_copy" else _scalar(_FILLS.get(name, args[-1]), dtypes.widened(dtype))
            return self._result(term, args[1] if name.startswith("new_") else args[0].shape, dtype)
        if name == "_local_scalar_dense":
            raise ValueError("item, and an `if` on a tensor, cannot be fused: they need its data. Use torch.where")
        if name not in RULES or "out" in kwargs:
            raise ValueError(f"{name} cannot be fused; expected element-wise operations, views of operands, and sums")
        result = self._element_wise(name, func, args, kwargs)
        if in_place:
            if args[0].aliased:
                raise ValueError(f"{name}_ cannot be fused here: it writes to a view, or to a captured tensor")
            if result.shape != args[0].shape:
                raise ValueError(f"{name}_ would enlarge its target from {tuple(args[0].shape)}")
            args[0].term = result.term
            return args[0]
        if name == "detach":  # as `.data`, it shares its source's memory
            result.aliased = args[0].aliased = True
        return (result, result) if name == "log_sigmoid_forward" else result

    def _broadcast(self, name: str, symbols: Sequence[Symbol]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(*(symbol.shape for symbol in symbols))
        except ValueError:
            shapes = " and ".join(f"{self.name_of(symbol)} {tuple(symbol.shape)}" for symbol in symbols)
            raise ValueError(f"in {name}, {shapes} do not broadcast") from None

    def _result(self, term: Term, shape: Sequence[int], dtype: torch.dtype) -> Symbol:
        return self.symbol(_in_grad_mode(convert(term, dtype)), shape, dtype)

    def _element_wise(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Symbol:
        shape = self._broadcast(name, [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Symbol)])
        samples, keywords = tree_map_only(Symbol, _sample, (args, kwargs))
        try:
            sample = func(*samples, **keywords)
        except (RuntimeError, TypeError) as error:
            raise TypeError(f"{name} fails inside the function: {error}") from None
        result = (sample[0] if isinstance(sample, tuple) else sample).dtype
        common = torch.result_type(samples[0], samples[-1]) if name in PREDICATES else result
        if common == torch.bool and name == "bitwise_not":
            name = "logical_not"
        dtype = torch.int32 if common == torch.bool else dtypes.widened(common)

        def argument(position: int, formal: Any) -> Any:
            value = args[position] if position < len(args) else kwargs.get(formal.name, formal.default_value)
            if isinstance(value, Symbol):
                keep = formal.name in ("condition", "mask") or value.dtype == common
                term = value.term if keep else convert(value.term, common)
                return term if formal.name in ("condition", "mask") else term.to(dtype)
            if value is None or not any(kind in str(formal.type) for kind in ("Tensor", "number", "float")):
                return value
            if formal.name == "alpha" and name in ("add", "sub", "rsub") and value == 1:
                return None
            if formal.name == "exponent" and value not in self.numbers:
                return literal(value, dtype)
            return convert(_scalar(value, dtype), common).to(dtype) if name in PREDICATES else _scalar(value, dtype)

        rule = RULES.get(f"{name}.{func._overloadname}", RULES[name])
        return self._result(rule(*(argument(*pair) for pair in enumerate(func._schema.arguments))), shape, result)

    def _view(self, name: str, symbol: Symbol, view: Callable[[torch.Tensor], Any]) -> Any:
        shape = tuple(symbol.shape)

        def one(pick: Callable[[torch.Tensor], torch.Tensor]) -> Symbol:
            def push(leaf: Leaf) -> Leaf:
                whole = leaf if leaf.shape == shape else leaf.viewed(lambda tensor: tensor.expand(shape))
                try:
                    return whole.viewed(pick)
                except RuntimeError:
                    raise ValueError(f"{name} cannot be fused: it would copy {self.names[leaf.source]}") from None

            result = self.symbol(_in_grad_mode(map_inputs(symbol.term, push)), pick(meta).shape, symbol.dtype)
            result.aliased = symbol.aliased = True
            return result

        meta = torch.empty(shape, device="meta")
        try:
            parts = view(meta)
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"{name} fails on {self.name_of(symbol)} {shape}: {error}") from None
        if isinstance(parts, torch.Tensor):
            return one(view)
        return [one(lambda tensor, i=i: view(tensor)[i]) for i in range(len(parts))]  # type: ignore[misc]

    def _sum(self, mean: bool, dtype: torch.dtype, symbol: Symbol, dims: Any = None, keep: bool = False) -> Symbol:
        shape = tuple(symbol.shape)
        axes = tuple(sorted(dim % len(shape) for dim in dims or range(len(shape)))) if shape else ()
        term = symbol.term.to(dtypes.widened(dtype))
        if mean:
            term = term / _scalar(np.prod([shape[axis] for axis in axes]), term.dtype)
        kept = [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]
        result = self._result(term, kept, term.dtype)
        result.summed = Sum(shape, axes, "mean" if mean else "sum")
        return result


def _scalar(value: Any, dtype: torch.dtype) -> Term:
    """A number that the kernel takes as an argument, so that another costs no compile."""
    if isinstance(value, complex):
        raise TypeError(f"the function uses {value}; expected real numbers")
    if dtype.is_floating_point or dtype == torch.bool:
        return Term("scalar", dtype, detail=float(value) if dtype.is_floating_point else int(bool(value)))
    low, count = torch.iinfo(dtype).min, 256**dtype.itemsize
    return Term("scalar", dtype, detail=(int(value) - low) % count + low)  # it wraps, as in PyTorch
