"""The indices of max pooling: their three meanings, their types, and the way from one back to its place."""

from typing import NamedTuple

import torch

from . import dtypes
from .window import Window

INDEX_MODES = ("image", "window", "buffer")
INDEX_TYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)


class Numbering(NamedTuple):
    """An index, in each of its meanings, is linear in the window's place and in the tap."""

    mode: str
    offset: int
    per_window: tuple[int, ...]  # along [G, N, C, o...]
    per_tap: tuple[int, ...]
    largest: int


def no_winner(dtype: torch.dtype) -> int:
    """The index of a window that lies wholly in the padding."""
    return 255 if dtype == torch.uint8 else -1


def _fits(numbering: Numbering, dtype: torch.dtype) -> bool:
    return numbering.largest <= torch.iinfo(dtype).max - (dtype == torch.uint8)


def smallest_type(numbering: Numbering) -> torch.dtype:
    return next(dtype for dtype in INDEX_TYPES if _fits(numbering, dtype))


def require_type(argument: str, dtype: torch.dtype, numbering: Numbering) -> torch.dtype:
    if not _fits(numbering, dtypes.require(argument, dtype, INDEX_TYPES)):
        raise ValueError(f"{argument} is {dtypes.name(dtype)}; expected one that holds indices to {numbering.largest}")
    return dtype


def result_type(asked: torch.dtype | None, out: torch.Tensor | None, numbering: Numbering) -> torch.dtype:
    if out is None:
        return require_type("index_dtype", asked or torch.int64, numbering)
    if asked not in (None, out.dtype):
        raise TypeError(f"the last out is {dtypes.name(out.dtype)}; expected index_dtype, {asked!r}")
    return require_type("the dtype of the last out", out.dtype, numbering)


def coordinates(like: torch.Tensor) -> list[torch.Tensor]:
    """For each axis, its positions, shaped to broadcast."""
    return [torch.arange(n, device=like.device).view(n, *[1] * (like.dim() - 1 - i)) for i, n in enumerate(like.shape)]


def positions(indices: torch.Tensor, numbering: Numbering, window: Window) -> tuple[torch.Tensor, torch.Tensor]:
    """For indices [G, N, C, o...]: their row-major places in the image, and which of them lie in their windows."""
    where, relative = coordinates(indices), numbering.mode == "window"
    rest = indices.long() - sum(at * step for at, step in zip(where[:3], numbering.per_window, strict=False))
    units = [step // (1 if relative else axis.dilation) for step, axis in zip(numbering.per_tap, window, strict=True)]
    digits = {}
    for i in sorted(range(len(window)), key=lambda i: -units[i]):
        digits[i], rest = (rest // units[i], rest % units[i]) if units[i] else (torch.zeros_like(rest), rest)
    place, valid = torch.zeros_like(rest), rest == 0
    for i, axis in enumerate(window):
        start = where[3 + i] * axis.stride - axis.left
        at = start + digits[i] * axis.dilation if relative else digits[i]
        valid &= (at >= start.clamp(min=0)) & (at < (start + axis.span).clamp(max=axis.input))
        valid &= (at - start) % axis.dilation == 0
        place = place * axis.input + at
    return place * valid, valid
