"""The sliding window: one `Axis` for each spatial axis, outermost first."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast

from torch import SymInt

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
# Kernels hold coordinates in 32 bits, and a tile may overhang its axis.
MAX_LENGTH = 2**30


@dataclass(frozen=True)
class Axis:
    """Output position `o` reads input position `o * stride + tap * dilation - left`."""

    input: int
    output: int
    filter: int
    stride: int = 1
    dilation: int = 1
    left: int = 0
    mode: str = "zeros"
    right: int = 0  # only an average needs it; `output` already says how far the windows go

    @property
    def span(self) -> int:
        return (self.filter - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """Length of the padded input that the windows cover."""
        return (self.output - 1) * self.stride + self.span

    def padded(self) -> "Axis":
        """The same axis over an input that already holds any padding other than zeros."""
        return self if self.mode == "zeros" else replace(self, input=self.reach, left=0, right=0, mode="zeros")


Window: TypeAlias = tuple[Axis, ...]


def integer(argument: str, value: Any, least: int) -> int:
    if isinstance(value, SymInt):  # under torch.compile; its value is checked when the call runs
        return cast(int, value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} holds {value!r}; expected an int")
    number = operator.index(value)
    if not least <= number <= MAX_LENGTH:
        raise ValueError(f"{argument} holds {number}; expected a value from {least} to {MAX_LENGTH}")
    return number


def _entries(argument: str, value: Any, rank: int, hint: str = "") -> Sequence[Any]:
    if not isinstance(value, tuple | list):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{argument} is {value!r}; expected one value, or one for each of {rank} spatial axes{hint}")
    return value


def per_axis(argument: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    return tuple(integer(argument, entry, least) for entry in _entries(argument, value, rank))


def _pads(padding: Any, rank: int) -> list[tuple[int, int] | None]:
    """A (left, right) pair for each axis, or None for "same"."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"padding is {padding!r}; expected 'same', 'valid', an int, or one entry for each axis")
        return [None if padding == "same" else (0, 0)] * rank
    flat_pair = rank == 1 and isinstance(padding, tuple | list) and len(padding) == 2
    hint = f". For left and right padding write [{tuple(padding)!r}]" if flat_pair else ""
    pads: list[tuple[int, int] | None] = []
    for entry in _entries("padding", padding, rank, hint):
        pair = entry if isinstance(entry, tuple | list) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(f"padding holds {entry!r}; expected an int or a (left, right) pair")
        pads.append((integer("padding", pair[0], 0), integer("padding", pair[1], 0)))
    return pads


def _same(axis: Axis) -> tuple[int, int]:
    total = max(axis.reach - axis.input, 0)
    return total // 2, total - total // 2


def _require_fits(length: int) -> None:
    if isinstance(length, int) and length > MAX_LENGTH:
        raise ValueError(f"a spatial axis is {length} long with its padding; the limit is {MAX_LENGTH}")


def _require_mode(mode: str, size: int, pad: tuple[int, int]) -> None:
    if mode not in PADDING_MODES:
        raise ValueError(f"padding_mode holds {mode!r}; expected one of {', '.join(PADDING_MODES)}")
    most = {"reflect": size - 1, "circular": size}.get(mode, MAX_LENGTH)
    if max(pad) > most:
        raise ValueError(f"padding holds {max(pad)}; padding_mode {mode!r} takes at most {most} on a length of {size}")


def slide(
    inputs: Sequence[int],
    filters: Sequence[int],
    stride: Any,
    padding: Any,
    dilation: Any,
    padding_mode: Any = "zeros",
    ceil_mode: bool = False,
) -> Window:
    """The window that slides over an input of the given lengths.

    `ceil_mode` adds a last window that overhangs the padding, unless it would start past the input.
    """
    rank = len(inputs)
    axes: list[Axis] = []
    steps, gaps = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    modes = _entries("padding_mode", padding_mode, rank)
    for size, taps, step, gap, pad, mode in zip(inputs, filters, steps, gaps, _pads(padding, rank), modes, strict=True):
        axis = Axis(size, -(-size // step), taps, step, gap)
        left, right = pad or _same(axis)
        _require_mode(mode, size, (left, right))
        _require_fits(padded := size + left + right)
        output = (padded - axis.span) // step + 1
        if ceil_mode and (padded - axis.span) % step and output * step < size + left:
            output += 1
        if output < 1:
            raise ValueError(
                f"the window spans {axis.span} (size {taps}, dilation {gap}) on spatial axis {len(axes)}; "
                f"expected at most the padded input, {padded}"
            )
        axes.append(replace(axis, output=output, left=left, right=right, mode=mode if left or right else "zeros"))
        _require_fits(axes[-1].reach)
    return tuple(axes)


def spread(
    outputs: Sequence[int], filters: Sequence[int], stride: Any, padding: Any, dilation: Any, output_padding: Any
) -> Window:
    """The window of a transposed convolution, which is given the outputs and derives the input."""
    rank, axes = len(outputs), []
    steps, gaps = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    extras, pads = per_axis("output_padding", output_padding, rank, 0), _pads(padding, rank)
    for size, taps, step, gap, pad, extra in zip(outputs, filters, steps, gaps, pads, extras, strict=True):
        axis = Axis(size * step, size, taps, step, gap)
        if extra >= max(step, gap):
            raise ValueError(f"output_padding holds {extra}; expected less than stride ({step}) or dilation ({gap})")
        if extra and pad is None:
            raise ValueError(f"output_padding holds {extra}; expected 0, since padding='same' fixes the size")
        length = axis.input if pad is None else axis.reach - sum(pad) + extra
        if length < 1:
            raise ValueError(f"padding holds {pad}; expected less than {axis.reach + extra} in all, the full result")
        _require_fits(max(length, axis.reach))
        axes.append(replace(axis, input=length, left=(pad or _same(axis))[0]))
    return tuple(axes)
