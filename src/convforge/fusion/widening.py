"""How a fusion function is called: it sees the types that PyTorch would give it, and computes in wider ones.

The function holds a stand-in of the narrow type, and each operation runs on the stand-in's wide twin. So nothing is
rounded unless the function casts, yet `x.dtype`, the limits of `nan_to_num` and the type of a result are PyTorch's.
The tracer, the reference and compiled graphs all call a function this way. Dynamo reads this file, so it keeps to
plain Python.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..problem import dtypes
from ..problem.outputs import Member

_CASTS = ("float", "double", "half", "bfloat16")
_ASKS_THE_TYPE = ("dtype", "itemsize", "element_size", "result_type")
_KEEPS_THE_TYPE = ("expand_as", "view_as", "reshape_as", "masked_fill")  # of its first argument
_SEES_INFINITY = ("isinf", "isposinf", "isneginf", "isfinite")
_COMPARES = ("eq", "ne", "lt", "le", "gt", "ge", "not_equal", "less", "less_equal", "greater", "greater_equal")


def name_of(func: Any) -> str:
    """Of a function or a method, without an operator's underscores; or of the attribute that is read."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "")
    return name.strip("_") if name.startswith("__") else name


def _overflowed(wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Infinite wherever rounding to `dtype` would make it so. A store to fp8 saturates instead."""
    if dtype == wide.dtype or dtype in dtypes.FP8:
        return wide
    info = torch.finfo(dtype)
    edge = info.max / (2 - info.eps) * (2 - info.eps / 2)  # half a last place past the largest number
    return wide.masked_fill(wide >= edge, math.inf).masked_fill(wide <= -edge, -math.inf)


def _nan_to_num(
    dtype: torch.dtype, input: torch.Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    limits = (largest if posinf is None else posinf, -largest if neginf is None else neginf)
    return torch.nan_to_num(_overflowed(input, dtype), nan, *limits)


def _comparable(dtype: torch.dtype, wide: torch.Tensor, other: Any) -> tuple[torch.Tensor, Any]:
    """PyTorch rounds a number to the tensor's type, so that a stored 0.1 equals 0.1."""
    wide = _overflowed(wide, dtype)
    if isinstance(other, torch.Tensor):
        return wide, other
    number = wide.new_full((), other)
    rounded = number.to(dtype).to(wide.dtype)
    return wide, torch.where(wide == rounded, rounded, number)


class Widening(TorchFunctionMode):
    """One call of one function. A subclass says how a tensor from outside gets its twin."""

    def __init__(self) -> None:
        super().__init__()
        self.twins: list[tuple[torch.Tensor, torch.Tensor]] = []  # what the function holds, and what computes for it
        self.sums: list[torch.Tensor] = []
        self.guarded: list[tuple[torch.Tensor, list[Any], dict[str, Any]]] = []  # by nan_to_num, with its options

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def stand_in(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return wide.to(dtype)

    def hold(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """What the function is given for `wide`."""
        narrower = wide.is_floating_point() and dtype.is_floating_point and dtype.itemsize < wide.dtype.itemsize
        held = self.stand_in(wide, dtype) if narrower else wide
        self.twins.append((held, wide))
        return held

    def twin(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)([self.twin(each) for each in value])
        if not isinstance(value, torch.Tensor):
            return value
        for held, wide in reversed(self.twins):
            if held is value:
                return wide
        wide = self.widen(value)
        self.twins.append((value, wide))
        return wide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(name_of(func), func, args, kwargs or {})

    def run(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in _ASKS_THE_TYPE or (name == "type" and len(args) + len(kwargs) == 1):
            return func(*args, **kwargs)
        if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], torch.Tensor):
            func, args = torch.Tensor.to, (args[0], args[1].dtype, *args[2:])
        given = [*args, *kwargs.values()]
        held = [each for each in given if isinstance(each, torch.Tensor)]
        result = self._computed(name, func, held, self.twin(list(args)), {k: self.twin(v) for k, v in kwargs.items()})

        casts = name in _CASTS or name == "type" or any(isinstance(each, torch.dtype) for each in given)
        if held and result is self.twin(held[0]):  # written in place, or left as it was
            self.guarded = [each for each in self.guarded if each[0] is not held[0]]
            result = self.hold(result.clone(), result.dtype) if casts and result is not held[0] else held[0]
        elif isinstance(result, torch.Tensor) or type(result) in (tuple, list):
            deciding = [] if casts or name in ("sum", "mean") else held[:1] if name in _KEEPS_THE_TYPE else held
            result = self._held(result, _promoted(deciding))
        if name in ("sum", "mean"):
            self.sums.append(result)
        if name in ("nan_to_num", "nan_to_num_"):
            self.guarded.append((result, list(args[1:]), {k: v for k, v in kwargs.items() if k != "input"}))
        return result

    def _computed(self, name: str, func: Any, held: list[torch.Tensor], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Whatever looks for an overflow sees that of the narrow type."""
        if not held or self.twin(held[0]).dtype == held[0].dtype:
            return func(*args, **kwargs)
        dtype, wide = held[0].dtype, self.twin(held[0])
        if name in _SEES_INFINITY:
            return func(_overflowed(wide, dtype))
        if name in ("nan_to_num", "nan_to_num_"):
            finite = _nan_to_num(dtype, *args, **kwargs)
            return wide.copy_(finite) if name.endswith("_") else finite
        if name in _COMPARES and len(args) == 2 and args[0] is wide and dtype not in dtypes.FP8:
            if isinstance(args[1], float) or (isinstance(args[1], torch.Tensor) and args[1].dim() == 0):
                return func(*_comparable(dtype, *args), **kwargs)
        return func(*args, **kwargs)

    def _held(self, result: Any, dtype: torch.dtype | None) -> Any:
        if type(result) in (tuple, list):
            return type(result)([self._held(each, dtype) for each in result])
        return self.hold(result, dtype or result.dtype) if isinstance(result, torch.Tensor) else result

    def results(self, returned: Any, stored: Sequence[Any]) -> tuple[list[torch.Tensor], list[Member]]:
        """What a function returned, still wide. `stored` has the types that were asked for: one, or one for each."""
        values, members = [], []
        for i, held in enumerate(returned if isinstance(returned, tuple | list) else [returned]):
            wide, dtype = self.twin(held), stored[min(i, len(stored) - 1)]
            for guarded, args, kwargs in self.guarded:
                if guarded is held and dtype in dtypes.HALF and dtype != held.dtype:  # the store must not undo it
                    wide = _nan_to_num(dtype, wide, *args, **kwargs)
            values.append(wide)
            members.append(Member(tuple(held.shape), held.dtype, () if any(held is s for s in self.sums) else None))
        return values, members


def _promoted(tensors: list[torch.Tensor]) -> torch.dtype | None:
    """PyTorch's type for a floating result. A tensor without axes counts only among its like."""
    floating = [each for each in tensors if each.is_floating_point()]
    deciding = [each for each in floating if each.dim()] or floating
    return dtypes.promote(*[each.dtype for each in deciding]) if deciding else None
