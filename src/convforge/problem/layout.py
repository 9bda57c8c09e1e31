"""Axis letters. Inside, every tensor is [G, N, C, spatial...]; a layout only says where those axes lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .window import integer


@dataclass(frozen=True)
class Layout:
    letters: str  # as the caller holds them, such as "NHWC"
    canonical: str  # the inner order, such as "GNCHW"
    grouped: str  # the letter whose axis holds all groups when there is no G

    def length(self, shape: Sequence[int], letter: str) -> int:
        return shape[self.letters.index(letter)]

    def checked(self, argument: str, shape: Any, batched: bool) -> tuple[int, ...]:
        if not isinstance(shape, Sequence) or isinstance(shape, str):
            raise TypeError(f"{argument} is {shape!r}; expected a sequence of ints, the axes {self.letters}")
        lengths = tuple(integer(f"the shape of {argument}", length, 0) for length in shape)
        if len(lengths) != len(self.letters):
            raise ValueError(f"{argument} has shape {lengths}; expected {len(self.letters)} axes, {self.letters}")
        for letter, length in zip(self.letters, lengths, strict=True):
            if not (batched and letter == "N") and length == 0:
                raise ValueError(f"{argument} has shape {lengths}; axis {letter} is empty, and only the batch may be")
        return lengths

    def sizes(self, argument: str, shape: Sequence[int], groups: int) -> tuple[int, ...]:
        """The inner sizes of a caller's shape."""
        size = dict(zip(self.letters, shape, strict=True))
        if "G" not in size:
            if size[self.grouped] % groups:
                raise ValueError(
                    f"groups is {groups}; expected a divisor of {size[self.grouped]}, "
                    f"axis {self.grouped} of {argument} ({self.letters} {tuple(shape)})"
                )
            size |= {"G": groups, self.grouped: size[self.grouped] // groups}
        elif size["G"] != groups:
            raise ValueError(f"axis G of {argument} ({self.letters} {tuple(shape)}) is {size['G']}; expected {groups}")
        return tuple(size[letter] for letter in self.canonical)

    def shape(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The caller's shape for inner sizes."""
        size = dict(zip(self.canonical, sizes, strict=True))
        if "G" not in self.letters:
            size[self.grouped] *= size["G"]
        return tuple(size[letter] for letter in self.letters)

    def strides(self, strides: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
        """The inner strides of a caller's strides."""
        stride = dict(zip(self.letters, strides, strict=True))
        stride.setdefault("G", stride[self.grouped] * sizes[self.canonical.index(self.grouped)])
        return tuple(stride[letter] for letter in self.canonical)

    def axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        """The inner axes that make up some of the caller's."""
        letters = {self.letters[axis] for axis in axes}
        if "G" not in self.letters and self.grouped in letters:
            letters.add("G")
        return tuple(sorted(map(self.canonical.index, letters)))

    def to_inner(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view with the inner axes. Without a G axis there is one group."""
        letters, tensor = (self.letters, tensor) if "G" in self.letters else ("G" + self.letters, tensor[None])
        return tensor.permute([letters.index(letter) for letter in self.canonical])

    def from_inner(self, tensor: torch.Tensor) -> torch.Tensor:
        letters, tensor = (self.canonical, tensor) if "G" in self.letters else (self.canonical[1:], tensor[0])
        return tensor.permute([letters.index(letter) for letter in self.letters])

    def per_channel(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums over all axes but those of the groups and channels."""
        return tensor.sum([axis for axis, letter in enumerate(self.letters) if letter not in ("G", self.grouped)])

    def as_vector(self, sums: torch.Tensor) -> torch.Tensor:
        """What `per_channel` gives, flat as a bias is."""
        if "G" not in self.letters:
            return sums
        return (sums.t() if self.letters.index("G") > self.letters.index(self.grouped) else sums).flatten()

    def along_channels(self, vector: torch.Tensor, groups: int) -> torch.Tensor:
        """A flat vector of all groups' channels, viewed to broadcast against this layout."""
        letters = [letter for letter in self.letters if letter in ("G", self.grouped)]
        split = vector if len(letters) == 1 else vector.view(groups, -1)
        split = split.t() if letters[-1] == "G" else split
        return split[tuple(slice(None) if letter in letters else None for letter in self.letters)]


def _require_three(layouts: Any) -> None:
    if not (isinstance(layouts, tuple | list) and len(layouts) == 3 and all(isinstance(s, str) for s in layouts)):
        raise TypeError(f"layouts is {layouts!r}; expected three strings for x, w and y, as ('NHWC', 'KYXC', 'NHWK')")


def _parse(subject: str, letters: str, default: str, grouped: str) -> Layout:
    letters = letters.replace("_", "")  # Composable Kernel writes its strided layouts as G_NHW_C
    if sorted(letters) not in (sorted(default), sorted("G" + default)):
        raise ValueError(f"{subject} {letters!r}; expected the letters {default} in any order, with or without G")
    return Layout(letters, "G" + default, grouped)


def parse_layouts(layouts: Any, rank: int, transposed: bool) -> tuple[Layout, Layout, Layout]:
    """The layouts of x, w and y. The weight of a transposed convolution has x's channels first."""
    if layouts is not None:
        _require_three(layouts)
    image, taps = "DHW"[-rank:], "ZYX"[-rank:]
    defaults = ("NC" + image, ("CK" if transposed else "KC") + taps, "NK" + image)
    x, w, y = (
        _parse(f"layouts names {role}", letters, default, default[0] if role == "w" else default[1])
        for role, letters, default in zip("xwy", layouts or defaults, defaults, strict=True)
    )
    return x, w, y


def parse_pool_layout(layout: Any, argument: str, shape: Sequence[int]) -> Layout:
    if not isinstance(layout, str | None):
        raise TypeError(f"layout is {layout!r}; expected one string, such as 'NHWC'")
    default = "NC" + "DHW"[-spatial_rank([layout] * 3 if layout else None, argument, shape) :]
    return _parse("layout is", default if layout is None else layout, default, "C")


def parse_image_layout(layout: Any, argument: str, shape: Sequence[int]) -> Layout:
    """As a pool's, but there may be no spatial axis."""
    if layout is None and not 2 <= len(shape) <= 5:
        raise ValueError(f"{argument} has shape {tuple(shape)}; expected batch, channels and at most 3 spatial axes")
    if len(shape) == 2 if layout is None else isinstance(layout, str) and len(layout.replace("G", "")) < 3:
        return _parse("layout is", "NC" if layout is None else layout, "NC", "C")
    return parse_pool_layout(layout, argument, shape)


def spatial_rank(layouts: Any, argument: str, shape: Sequence[int]) -> int:
    if layouts is None:
        if not 3 <= len(shape) <= 5:
            raise ValueError(f"{argument} has shape {tuple(shape)}; expected batch, channels and 1 to 3 spatial axes")
        return len(shape) - 2
    _require_three(layouts)
    return min(3, max(1, len(layouts[0].replace("_", "").replace("G", "")) - 2))


def channels_last_order(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1)


def looks_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """PyTorch's test for choosing a result's memory format. Ambiguous strides count as channels-first."""
    if len(shape) == 3:  # as an image of one row
        shape, strides = (*shape[:2], 1, shape[2]), (*strides[:2], strides[2] * shape[2], strides[2])
    if strides[1] == 0:
        return False
    least = 0
    for axis in reversed(channels_last_order(len(shape))):
        empty = isinstance(shape[axis], int) and shape[axis] == 0  # a symbolic size may have no value to compare
        if empty or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True
