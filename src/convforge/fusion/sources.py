"""Images that nobody makes: `conv` reads a concatenation or an upsampling straight from its sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..problem import dtypes
from ..problem.layout import channels_last_order, looks_channels_last, parse_layouts, spatial_rank
from ..problem.window import MAX_LENGTH, PerAxis, per_axis
from .binding import Fusion, as_tensor
from .capture import Fixed

MAX_SOURCES = 32


class Upsampled(NamedTuple):
    """What `upsample` returns."""

    tensor: torch.Tensor
    factor: Any


class Concatenated(NamedTuple):
    """What `cat` returns."""

    parts: tuple[Upsampled, ...]
    dim: int


def upsample(x: Any, factor: PerAxis) -> Upsampled:
    """For `conv`'s x: each pixel of x repeated `factor` times, which is an int or one for each spatial axis."""
    if factor is None:
        raise TypeError("factor is None; expected an int, or one for each spatial axis")
    return Upsampled(as_tensor("x", x), factor)


def cat(tensors: Sequence[Any], dim: int = 1) -> Concatenated:
    """For `conv`'s x: the tensors joined along their channels or a spatial axis. Any of them may be upsampled."""
    if not isinstance(tensors, tuple | list) or isinstance(tensors, Upsampled | Concatenated):
        raise TypeError(f"tensors is a {type(tensors).__name__}; expected a tuple or a list")
    if not 1 <= len(tensors) <= MAX_SOURCES:
        raise ValueError(f"there are {len(tensors)} tensors; expected 1 to {MAX_SOURCES}")
    if type(dim) is not int:
        raise TypeError(f"dim is {dim!r}; expected an int")
    parts = [each if isinstance(each, Upsampled) else Upsampled(as_tensor("a source", each), None) for each in tensors]
    return Concatenated(tuple(parts), dim)


@dataclass(frozen=True)
class Assembly(Fixed):
    """The index map, as a function of the sources. It takes the place of x's prologue in a request."""

    dim: int
    repeats: tuple[tuple[int, ...], ...]  # for each source, along each of its axes

    def __call__(self, *sources: torch.Tensor) -> torch.Tensor:
        parts = []
        for source, repeats, shape in zip(sources, self.repeats, self.shapes(sources), strict=True):
            spread = [n for pair in zip(source.shape, repeats, strict=True) for n in pair]
            parts.append(source[(slice(None), None) * source.dim()].expand(spread).reshape(shape))
        whole = torch.cat(parts, self.dim) if len(parts) > 1 else parts[0]
        return whole.movedim(1, -1).contiguous().movedim(-1, 1) if _is_channels_last(sources) else whole

    def shapes(self, sources: Sequence[torch.Tensor]) -> list[list[int]]:
        """Of each source, once upsampled. It checks that they go together."""
        for source in sources:
            dtypes.require("the dtype of a source", source.dtype, (sources[0].dtype,))
        pairs = zip(sources, self.repeats, strict=True)
        shapes = [[n * times for n, times in zip(each.shape, repeats, strict=True)] for each, repeats in pairs]
        across = [shape[: self.dim] + shape[self.dim + 1 :] for shape in shapes]
        if any(each != across[0] for each in across):
            raise ValueError(f"the sources have shapes {shapes}; expected them to differ only in axis {self.dim}")
        if any(isinstance(n, int) and n > MAX_LENGTH for shape in shapes for n in shape):
            raise ValueError(f"the sources have shapes {shapes}; the limit of an axis is {MAX_LENGTH}")
        return shapes

    def like(self, sources: Sequence[torch.Tensor]) -> torch.Tensor:
        """A meta tensor with the whole's shape, type and order in memory."""
        shapes, rank = self.shapes(sources), sources[0].dim()
        shape = [*shapes[0][: self.dim], sum(each[self.dim] for each in shapes), *shapes[0][self.dim + 1 :]]
        order = channels_last_order(rank) if _is_channels_last(sources) else tuple(range(rank))
        return torch.empty_permuted(shape, order, dtype=sources[0].dtype, device="meta")


def _is_channels_last(sources: Sequence[torch.Tensor]) -> bool:
    return any(looks_channels_last(each.shape, each.stride()) for each in sources)


def assembly_in(prologue: Fusion | None) -> Assembly | None:
    return prologue.fn if prologue is not None and isinstance(prologue.fn, Assembly) else None


def as_prologue(x: Upsampled | Concatenated, layouts: Any, groups: Any) -> tuple[torch.Tensor, Fusion | None]:
    """The first source, and the assembly bound to the others. A lone tensor needs none."""
    parts, dim = (x.parts, x.dim) if isinstance(x, Concatenated) else ((x,), 1)
    rank = spatial_rank(layouts, "x", parts[0].tensor.shape)
    letters = "NC" + "DHW"[-rank:] if layouts is None else parse_layouts(layouts, rank, False)[0].letters
    if any(part.tensor.dim() != len(letters) for part in parts):
        shapes = [tuple(part.tensor.shape) for part in parts]
        raise ValueError(f"the sources have shapes {shapes}; expected {len(letters)} axes each, {letters}")
    joinable = "DHW" + "C" * (groups == 1 or "G" in letters)
    if not -len(letters) <= dim < len(letters) or (len(parts) > 1 and letters[dim] not in joinable):
        raise ValueError(f"dim is {dim}; expected a spatial axis of {letters}, or the channels of one group")

    def repeats(part: Upsampled) -> tuple[int, ...]:
        if part.factor is None:
            return (1,) * len(letters)
        factors = dict(zip("DHW"[-rank:], per_axis("factor", part.factor, rank, 1), strict=True))
        return tuple([factors.get(letter, 1) for letter in letters])

    kept = [part for part in parts if part.tensor.shape[dim]] or [parts[0]]
    assembly, (first, *others) = Assembly(dim % len(letters), tuple(map(repeats, kept))), [part.tensor for part in kept]
    return first, Fusion(assembly, tuple(others)) if others or max(assembly.repeats[0]) > 1 else None
