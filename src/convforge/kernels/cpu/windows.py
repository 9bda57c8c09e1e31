"""An axis as its windows read it. Padding that no window reads is never made, however much there is."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ...problem.window import Axis


def taps_within(axis: Axis, low: int, high: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each window, its first tap at an input position from `low` to before `high`, and how many there are."""
    starts = torch.arange(axis.output) * axis.stride - axis.left
    first, end = ((-((starts - bound) // axis.dilation)).clamp(0, axis.filter) for bound in (low, high))
    return first, end - first


class Reading(NamedTuple):
    axis: Axis  # the same windows, with no padding, over an image of `positions`
    positions: torch.Tensor  # in the input; those outside it are padding
    length: int  # of the input

    @staticmethod
    def of(axis: Axis, every_tap: bool) -> "Reading":
        """The padded axis, or the windows side by side if that is shorter. A pool may skip taps in the padding."""
        first, count = taps_within(axis, 0, axis.input)
        taps = axis.filter if every_tap else max(int(count.max()), 1)
        if axis.reach <= axis.output * taps:
            return Reading(replace(axis, input=axis.reach, left=0), torch.arange(axis.reach) - axis.left, axis.input)
        numbers = first.clamp(max=axis.filter - taps)[:, None] + torch.arange(taps)
        positions = torch.arange(axis.output)[:, None] * axis.stride + numbers * axis.dilation - axis.left
        return Reading(Axis(axis.output * taps, axis.output, taps, taps), positions.flatten(), axis.input)

    @property
    def inside(self) -> torch.Tensor:
        return (self.positions >= 0) & (self.positions < self.length)

    def gather(self, x: torch.Tensor, dim: int, fill: float = 0) -> torch.Tensor:
        picked = x.index_select(dim, self.positions.clamp(0, self.length - 1))
        return picked.index_fill_(dim, (~self.inside).nonzero().flatten(), fill)

    def scatter(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        """The transpose of `gather`."""
        kept, total = self.inside.nonzero().flatten(), x.new_zeros(*x.shape[:dim], self.length, *x.shape[dim + 1 :])
        return total.index_add_(dim, self.positions[kept], x.index_select(dim, kept))

    def taps(self, image: torch.Tensor, dim: int) -> torch.Tensor:
        """A view of a gathered image, with the windows along `dim` and their taps last."""
        return image.unfold(dim, self.axis.span, self.axis.stride)[..., :: self.axis.dilation]
