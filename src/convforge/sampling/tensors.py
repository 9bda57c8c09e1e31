"""Random tensor operations."""

from typing import Any

import torch

from ..fusion.tensor_ops import COMBINE
from ..problem import dtypes
from .samples import ARRANGEMENTS, Dice, Sample, integers, spoil

CALLS = ("tensor_op", "set_tensor", "scale_tensor", "elementwise")


def draw(dice: Dice, device: Any, call: str, arrangement: str, spoilt: bool = False) -> Sample:
    """What is written in place is the sample's `out`, or else its first argument."""
    kind, layer, image = dice
    dtype, rank = kind.choice((*dtypes.FLOATING, *dtypes.INTEGER)), kind.randint(1, 6)
    shape = layer.choices((1, 2, 3, 4, 5, 8), k=rank)
    shape[kind.randrange(rank)] = layer.randint(1, 4096 // 3**rank) + image.choice((*range(9), 16, 32))

    def tensor(shape: list[int], arrangement: str) -> torch.Tensor:
        values = integers(shape, dtype, device)
        return ARRANGEMENTS[arrangement](spoil(values, image) if spoilt else values, kind)

    a = tensor(shape, arrangement)
    b = tensor(
        [size if kind.random() < 0.7 else 1 for size in shape[kind.randrange(rank) :]], kind.choice([*ARRANGEMENTS])
    )
    numbers = [image.choice((-2, -1, 1, 3)) for _ in range(3)]
    if call == "elementwise":
        axes = kind.sample(range(rank), kind.randint(1, rank))

        def function(a: torch.Tensor, b: torch.Tensor, number: int) -> tuple[torch.Tensor, ...]:
            value = torch.where(a > b, a.float() * number, b.float())
            return value, value.sum(axes), a == b

        return Sample(call, (function, a, b, numbers[0]), {})
    if call != "tensor_op":
        return Sample(call, (tensor(shape, "scattered" if arrangement == "expanded" else arrangement), numbers[0]), {})
    options: dict[str, Any] = {"alpha1": numbers[0], "alpha2": numbers[1]}
    if kind.random() < 0.5:
        options |= {"beta": numbers[2], "out": tensor(shape, kind.choice(("first", "last", "scattered")))}
    return Sample(call, (kind.choice([*COMBINE]), a, b), options)
