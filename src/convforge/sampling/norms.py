"""Random norms."""

from typing import Any

import torch

from ..cases import NORMS
from ..fusion.binding import fuse
from ..problem import dtypes
from .samples import ARRANGEMENTS, Dice, Sample, integers, lengths, spoil

CALLS = NORMS


def draw(dice: Dice, device: Any, call: str, arrangement: str, large: bool, spoilt: bool) -> Sample:
    """Statistics are measured without running ones, which a call would write. Half have a residual and a ReLU."""
    kind, layer, image = dice
    dtype, rank = kind.choice(dtypes.REAL), kind.randint(call == "instance_norm", 3)
    groups, width = layer.choice((1, 2, 3, 8)), layer.choice((1, 2, 5, 8, 24))
    n, size = lengths([2] * rank, (30_000 if large else 300) * (kind.random() < 0.5), image) if rank else (9, [])
    x = integers((n, groups * width, *size), dtype, device)
    x = ARRANGEMENTS[arrangement](spoil(x, image) if spoilt else x, kind)
    vector_type = kind.choice((dtype, torch.float32))
    weight, bias, mean, variance = (integers(x.shape[1:2], vector_type, device) for _ in range(4))
    options: dict[str, Any] = {"weight": weight, "bias": bias} if kind.random() < 0.7 else {}
    if kind.random() < 0.5:
        options["epilogue"] = fuse(lambda y, skip: (y + skip).relu(), integers(x.shape, dtype, device))
    options["eps"] = 0.25  # a constant set would otherwise magnify its mean's last bit
    if call == "batch_norm":
        options["training"] = kind.random() < 0.7
        return Sample(call, (x, None, None) if options["training"] else (x, mean, variance.abs()), options)
    options |= {"center": kind.random() < 0.5} if call == "channel_norm" else {}
    return Sample(call, (x, groups) if call == "group_norm" else (x,), options)
