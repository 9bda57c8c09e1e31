"""The steps of a plan, as data. Addresses and scalars are named by slot and filled in at each call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch


@dataclass(frozen=True)
class Pointer:
    slot: int
    offset: int  # bytes
    dtype: torch.dtype
    alignment: int


@dataclass(frozen=True)
class Integer:
    """An argument with more known about it than a plain `int`, which is 32 bits and never specialised."""

    value: int
    multiple_of: int = 1
    wide: bool = False

    def __post_init__(self) -> None:
        assert self.value % self.multiple_of == 0 and (self.wide or -(2**31) <= self.value < 2**31), self


@dataclass(frozen=True)
class Bits:
    """One of the call's scalars, passed as its bit pattern."""

    slot: int
    wide: bool


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, outermost axis first.

    The kernel is compiled for `block` alone. The `box` lives only in the descriptor, so any box runs on
    the same binary, as long as the kernel has room for it and expects its bytes.
    """

    pointer: Pointer
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # elements
    box: tuple[int, ...]
    steps: tuple[int, ...]  # take every n-th element
    block: tuple[int, ...]
    round_to_tf32: bool = False

    @property
    def swizzle_bytes(self) -> int:
        """Longer rows are copied as several columns of this width."""
        return min(self.block[-1] * self.pointer.dtype.itemsize, 128)


@dataclass(frozen=True)
class Launch:
    """One GPU kernel. `args` may nest in tuples; a `tl.constexpr` or None among them is compiled in."""

    label: str
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.programs >= 2**31:
            raise ValueError(f"{self.label} would need {self.programs:,} programs, of at most 2^31 - 1; split the call")


@dataclass(frozen=True)
class HostStep:
    """Python that takes the call's arguments, tensors and then scalars."""

    label: str
    run: Callable[[Sequence[Any]], None]


Step: TypeAlias = Launch | HostStep


def leaves(args: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    for i, arg in enumerate(args):
        if isinstance(arg, tuple):
            yield from leaves(arg, (*path, i))
        else:
            yield (*path, i), arg


def map_leaves(function: Callable[[Any], Any], arg: Any) -> Any:
    if not isinstance(arg, tuple):
        return function(arg)
    members = [map_leaves(function, member) for member in arg]
    return type(arg)(*members) if hasattr(arg, "_fields") else tuple(members)
