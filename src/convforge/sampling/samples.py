"""A random call, and the tensors that it is made of. Data are small integers, so every type sums them exactly."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from .. import ops, reference
from ..ops.plans import Plan, plan
from ..problem import dtypes

TYPES = (*dtypes.HALF, torch.float32, torch.float64, torch.int8, *dtypes.FP8)


class Dice(NamedTuple):
    """Each can be thrown again without moving the others. Only the first two decide which kernels are compiled."""

    kind: Random  # the operation, rank, types, layouts and fusions
    layer: Random  # channels and window
    image: Random  # batch and lengths

    @staticmethod
    def seeded(kind: object, layer: object = 0, image: object = 0) -> "Dice":
        return Dice(Random(f"{kind}"), Random(f"{kind} {layer}"), Random(f"{kind} {layer} {image}"))


@dataclass(frozen=True)
class Sample:
    call: str
    args: tuple[Any, ...]
    options: dict[str, Any]

    def plan(self, **more: Any) -> Plan:
        return plan(getattr(ops, self.call), *self.args, **self.options | more)

    def reference(self, **more: Any) -> Any:
        return getattr(reference, self.call)(*self.args, **self.options | more)

    def accepted(self, family: str = "", **more: Any) -> list[str]:
        return [name for name in self.plan(**more)._accepted if name.startswith(family)]

    def given(self, **more: Any) -> "Sample":
        return replace(self, options=self.options | more)

    def mapped(self, change: Callable[[torch.Tensor], Any]) -> "Sample":
        return Sample(self.call, *tree_map_only(torch.Tensor, change, (self.args, self.options)))

    def __str__(self) -> str:
        shown = self.mapped(
            lambda t: f"<{dtypes.name(t.dtype)} {tuple(t.shape)} by {t.stride()} at {t.storage_offset()}>"
        )
        words = [*map(str, shown.args), *(f"{name}={value}" for name, value in shown.options.items())]
        return f"{self.call}({', '.join(words)})"


def integers(shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> torch.Tensor:
    if torch.device(device).type == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.randint(0 if dtype == torch.uint8 else -3, 4, tuple(shape)).to(device, dtype)


def spoil(tensor: torch.Tensor, rng: Random) -> torch.Tensor:
    """Put a few NaNs and infinities into a dense tensor. A prologue would saturate an infinity in fp8."""
    specials = (math.nan,) if tensor.dtype in dtypes.FP8 else (math.nan, math.inf, -math.inf)
    for _ in range(rng.randint(1, 3) * tensor.is_floating_point()):
        place = [rng.choice((0, size - 1, rng.randrange(size))) for size in tensor.shape]
        tensor[tuple(place)] = rng.choice(specials)
    return tensor


def last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


def scattered(tensor: torch.Tensor, rng: Random) -> torch.Tensor:
    """Axes in a random order in memory, with gaps between them, and an offset."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    cuts = [slice(rng.choice((0, 0, 1)), None, rng.choice((1, 1, 2))) for _ in order]
    room = tensor.new_zeros([tensor.shape[axis] * cut.step + cut.start for axis, cut in zip(order, cuts, strict=True)])
    return room[tuple(cuts)].permute([order.index(axis) for axis in range(tensor.dim())]).copy_(tensor)


def _sliced(tensor: torch.Tensor, rng: Random) -> torch.Tensor:
    """Out of a larger channels-last tensor, as from a concatenation or a crop. It keeps its alignment."""
    margins = [rng.choice((0, 16 if axis == 1 else 1)) for axis in range(tensor.dim())]
    room = last(tensor.new_zeros([size + margin for size, margin in zip(tensor.shape, margins, strict=True)]))
    return room[tuple(slice(margin, None) for margin in margins)].copy_(tensor)


def _misaligned(tensor: torch.Tensor, rng: Random) -> torch.Tensor:
    strides, offset = (last(tensor) if rng.random() < 0.5 else tensor).stride(), rng.choice((1, 2, 4))
    return tensor.new_zeros(tensor.numel() + offset).as_strided(tensor.shape, strides, offset).copy_(tensor)


def _expanded(tensor: torch.Tensor, rng: Random) -> torch.Tensor:
    kept = tuple(slice(rng.choice((1, None, None))) for _ in tensor.shape)
    return last(tensor)[kept].expand(tensor.shape)


# Each gives a tensor of the same shape. All but the last keep its values.
ARRANGEMENTS: dict[str, Callable[[torch.Tensor, Random], torch.Tensor]] = {
    "first": lambda tensor, rng: tensor,
    "last": lambda tensor, rng: last(tensor),
    "scattered": scattered,
    "sliced": _sliced,
    "misaligned": _misaligned,
    "expanded": _expanded,
}


def lengths(least: Sequence[int], pixels: float, rng: Random) -> tuple[int, list[int]]:
    """A batch, and an image of at least the given lengths. With `pixels`, they grow to about so many."""
    rank, batch = len(least), rng.choice((1, 1, 2, 2, 3, 4, 5))
    more = [rng.choice((0, *range(24 // rank**2 + 1))) for _ in least]
    if pixels:
        batch = rng.choice((1, 2, 5, 17))
        more = [round((pixels / batch) ** (1 / rank) * rng.uniform(0.5, 1)) - min(each, 4) for each in least]
    return batch, [each + max(extra, 0) for each, extra in zip(least, more, strict=True)]
