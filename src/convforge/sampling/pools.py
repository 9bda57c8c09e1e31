"""Random pools. On small integers, maxima tie often."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import torch

from .. import ops, reference
from ..problem import dtypes
from ..problem.indices import INDEX_MODES
from .samples import ARRANGEMENTS, Dice, Sample, integers, last, lengths

CALLS = ("max_pool", "avg_pool", "max_pool_backward", "avg_pool_backward")


def data(shape: Sequence[int], dtype: torch.dtype, device: Any, rng: Random) -> torch.Tensor:
    """With NaN, and with the lowest value, which ties with a maximum's padding."""
    values, specials = integers(shape, torch.uint8 if dtype == torch.uint8 else torch.float32, device), []
    if dtype == torch.int8:
        specials = [-128.0]
    elif dtype.is_floating_point and rng.random() < 0.5:
        specials = [math.nan] + [-math.inf] * 2 * (dtype != torch.float8_e4m3fn)
    for special in specials:
        values.masked_fill_(torch.rand(shape, device=device) < rng.choice((0.02, 0.4)), special)
    return values.to(dtype)


def _geometry(dice: Dice, rank: int, wide: bool) -> tuple[list[int], list[int], dict[str, Any]]:
    """The shape of x, that of the window, and the other arguments."""
    layer = dice.layer
    taps = [
        layer.randint(1, 5 - rank) + wide * layer.randint(*((16, 40), (3, 6), (2, 3))[rank - 1]) for _ in range(rank)
    ]
    stride, dilation = layer.choices((1, 1, 2, 2, 3, 5), k=rank), layer.choices((1, 1, 1, 2, 3), k=rank)
    padding = [(layer.choice((0, 1, 1, 3)), layer.choice((0, 1, 3))) for _ in range(rank)]
    least = [max((f - 1) * d + 1 - sum(pad), 1) for f, d, pad in zip(taps, dilation, padding, strict=True)]
    n, size = lengths(least, 0, dice.image)
    for i in range(layer.choice((rank, rank, layer.randrange(rank))), rank):  # these axes are covered whole
        size[i], dilation[i], padding[i] = taps[i], 1, (0, 0)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": layer.random() < 0.3}
    return [n, layer.choice((1, 3, 4, 8, 16)), *size], taps, options


def _indices(x: torch.Tensor, taps: list[int], options: dict[str, Any]) -> torch.Tensor:
    """A tenth of them are off by one, and so may leave their windows."""
    found = (ops if x.is_meta else reference).max_pool(x.contiguous(), taps, **options)[1].to(x.device).contiguous()
    return found.add_(torch.rand(found.shape, device=x.device) < 0.1)


def draw(
    dice: Dice,
    device: Any,
    call: str | None = None,
    dtype: torch.dtype | None = None,
    wide: bool = False,
    arrangement: str | None = None,
) -> Sample:
    """With `wide`, the window has enough taps to share among threads."""
    kind = dice.kind
    call, dtype, rank = call or kind.choice(CALLS), dtype or kind.choice(dtypes.POOLED), kind.randint(1, 3)
    shape, taps, options = _geometry(dice, rank, wide)
    x = data(shape, dtype, device, dice.image)
    arrangement = arrangement or kind.choice(("first", "last", "last", "scattered", "named"))
    if arrangement == "named":
        default, x = ("NC" + "DHW"[-rank:], x) if kind.random() < 0.5 else ("GNC" + "DHW"[-rank:], torch.stack([x, x]))
        options["layout"] = "".join(kind.sample(default, len(default)))
        x = x.permute([default.index(letter) for letter in options["layout"]]).contiguous()
    arrange = ARRANGEMENTS["first" if arrangement == "named" else arrangement]

    if call.startswith("avg"):
        options |= {"count_include_pad": kind.random() < 0.5, "divisor_override": kind.choice((None, None, None, 5))}
    else:
        options["index_mode"] = kind.choice(INDEX_MODES)
    narrow = torch.uint8 if options.get("index_mode") == "window" and math.prod(taps) < 255 else torch.int32
    indexed = {"return_indices": True, "index_dtype": kind.choice((None, narrow))}
    if call == "max_pool":
        options |= {"propagate_nan": kind.random() < 0.7} | (indexed if kind.random() < 0.7 else {})
    if not call.endswith("backward"):
        return Sample(call, (arrange(x, kind), taps), options)

    if call == "avg_pool_backward":
        pooled, indices = ops.avg_pool(x.to("meta"), taps, **options).shape, []
    else:
        found = _indices(x, taps, options | indexed)
        pooled, indices = (
            found.shape,
            [last(found) if arrangement == "last" and options["index_mode"] != "buffer" else found],
        )
    dy = arrange(data(pooled, dtype, device, dice.image), kind)
    return Sample(call, (dy, *indices, x.shape, taps), options)
