"""A function bound to its operands."""

import contextlib
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Fusion(NamedTuple):
    """What `fuse` returns."""

    fn: Callable[..., Any]
    operands: tuple[Any, ...]


def as_tensor(argument: str, value: Any, accepted: str = "a tensor, or an array with DLPack") -> torch.Tensor:
    """Arrays of other libraries share their memory."""
    if isinstance(value, torch.Tensor):
        return value
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{argument} is a {type(value).__name__}; expected {accepted}")
    if any(stride < 0 for stride in getattr(value, "strides", ())):
        raise ValueError(f"{argument} has strides {value.strides}; expected none negative. Pass a copy")
    try:
        return torch.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{argument} cannot be shared through DLPack: {error}") from None


def _is_read_only(array: Any) -> bool:
    """DLPack's oldest protocol has no flag for it, so NumPy refuses that. JAX says so only through other protocols."""
    try:
        array.__dlpack__()
    except BufferError:
        return True
    with contextlib.suppress(TypeError, ValueError, BufferError):
        return memoryview(array).readonly
    return bool(getattr(array, "__cuda_array_interface__", {"data": (0, False)})["data"][1])


def as_writable(argument: str, value: Any) -> torch.Tensor:
    tensor = as_tensor(argument, value)
    if tensor is not value and _is_read_only(value):
        raise ValueError(f"{argument} is a read-only array; expected one that may be written. Pass a copy")
    return tensor


def as_number(argument: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} is {value!r}; expected a real number")
    return value if type(value) is bool else int(value) if isinstance(value, numbers.Integral) else float(value)


def fuse(fn: Callable[..., Any], *operands: Any) -> Fusion:
    """Bind `operands` to a PyTorch function, which a kernel then runs as `fn(value, *operands)`.

    Operands are tensors, which broadcast but never enlarge the value, or numbers, which may change
    without a compile.
    """
    if not callable(fn):
        raise TypeError(f"fn is {fn!r}; expected a function")
    for operand in operands:
        if not isinstance(operand, torch.Tensor) and type(operand) not in (int, float):
            return Fusion(fn, tuple(_operand(f"operand {i}", operand) for i, operand in enumerate(operands)))
    return tuple.__new__(Fusion, (fn, operands))  # in half the time of a named tuple's constructor


def _operand(argument: str, value: Any) -> Any:
    if isinstance(value, numbers.Real):
        return as_number(argument, value)
    return as_tensor(argument, value, "a tensor or a real number")


def as_fusion(argument: str, value: Any) -> Fusion | None:
    if value is None or isinstance(value, Fusion):
        return value
    if not callable(value):
        raise TypeError(f"{argument} is a {type(value).__name__}; expected a function, or what fuse(fn, ...) returns")
    return Fusion(value, ())
