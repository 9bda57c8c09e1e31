"""Random convolutions."""

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, TypeAlias

import torch

from ..fusion.sources import cat, upsample
from ..problem import dtypes
from ..problem.window import PADDING_MODES
from .samples import ARRANGEMENTS, TYPES, Dice, Sample, integers, last, lengths, spoil

CALLS = ("conv", "conv_transpose", "conv_backward_data", "conv_backward_weight")
# A large sample has several tiles for each processor, and its reference still takes under a second.
_LARGE_ELEMENTS, _LARGE_PRODUCTS = 4e6, 1e9

Window: TypeAlias = Callable[[Random, int], Sequence[list[int]]]  # taps, strides and dilations for a rank


def any_window(rng: Random, rank: int) -> list[list[int]]:
    return [[rng.randint(1, most) for _ in range(rank)] for most in (5 - rank, 3, 3)]


def plain_window(rng: Random, rank: int) -> list[list[int]]:
    return [[rng.randint(2, 9 - 2 * rank) for _ in range(rank)], rng.choices((1, 1, 2, 3), k=rank), [1] * rank]


def unstrided(rng: Random, rank: int) -> list[list[int]]:
    return [rng.choices((2, 3, 3, 4), k=rank), [1] * rank, [1] * rank]


def stem(rng: Random, rank: int) -> list[list[int]]:
    taps = [*(rng.randint(1, 9 - 2 * rank) for _ in range(rank - 1)), rng.randint(3, 7)]
    return [taps, [rng.randint(1, 2)] * rank, [1] * rank]


def long_window(rng: Random, rank: int) -> list[list[int]]:
    taps, strides, dilations = any_window(rng, rank)
    return [[*taps[:-1], rng.choice((13, 33, 37, 48))], strides, dilations]


def wide_window(rng: Random, rank: int) -> list[list[int]]:
    taps = [rng.choice((1, 3)), rng.choice((3, 5, 7, 11)), rng.choice((5, 7, 7, 13, 31))][-rank:]
    return [taps, *(rng.choices((1, 1, 1, 2), k=rank) for _ in range(2))]


def long_stride(rng: Random, rank: int) -> list[list[int]]:
    taps, strides, _ = plain_window(rng, rank)
    long = rng.choice((rank - 1, rank - 1, 0))
    taps[long], strides[long] = rng.choice(((7, 9), (16, 16), (21, 10), (48, 12), (64, 32)))
    return [taps, strides, [1] * rank]


def signal(rng: Random, rank: int) -> list[list[int]]:
    taps, strides, dilations = [1] * rank, [1] * rank, [1] * rank
    along = rng.randrange(rank)
    taps[along], strides[along] = rng.randint(3, 16), rng.choice((3, 4, 5, 8))
    return [taps, strides, dilations]


def one_tap(rng: Random, rank: int) -> list[list[int]]:
    return [[1] * rank] * 3


def patches(rng: Random, rank: int) -> list[list[int]]:
    taps = [rng.choice((1, 2, 3, 9)[: 5 - rank]) for _ in range(rank)]
    return [taps, taps, [1] * rank]


def _named(tensor: torch.Tensor, default: str, letters: str, groups: int, grouped: str) -> torch.Tensor:
    """A tensor with PyTorch's axes, rearranged to `letters`."""
    if "G" in letters:
        tensor = tensor.unflatten(default.index(grouped), (groups, -1))
        default = default.replace(grouped, "G" + grouped)
    return tensor.permute([default.index(letter) for letter in letters]).contiguous()


def _in_layouts(sample: Sample, rng: Random, layouts: Sequence[str] | None) -> Sample:
    """The sample's arguments are still x, w and y."""
    rank, weight = sample.args[0].dim() - 2, "CK" if sample.call == "conv_transpose" else "KC"
    defaults = ("NC" + "DHW"[-rank:], weight + "ZYX"[-rank:], "NK" + "DHW"[-rank:])
    letters = [default + rng.choice(("", "G")) for default in defaults]
    layouts = layouts or tuple("".join(rng.sample(each, len(each))) for each in letters)
    named = zip(sample.args, defaults, layouts, ("C", weight[0], "K"), strict=True)
    tensors = (_named(tensor, default, each, sample.options["groups"], axis) for tensor, default, each, axis in named)
    return Sample(sample.call, tuple(tensors), sample.options | {"layouts": layouts})


def draw(
    dice: Dice,
    device: Any,
    call: str | None = None,
    dtype: torch.dtype | None = None,
    rank: int | None = None,
    channels: Sequence[int] = (1, 2, 3, 5, 8),
    arrangement: str | None = None,
    layouts: Sequence[str] | None = None,
    groups: Sequence[int] = (1, 1, 2, 3),
    window: Window = any_window,
    tiled: bool = False,
    lines: int = 1,
    large: bool = False,
    spoilt: bool = False,
) -> Sample:
    """With `tiled` there is no padding, and the image is a whole number of filters long. The result's last axis is
    a multiple of `lines`."""
    kind, layer, image = dice
    call, dtype, rank = call or kind.choice(CALLS), dtype or kind.choice(TYPES), rank or kind.randint(1, 3)
    count, c, k = layer.choice(groups), layer.choice(channels), layer.choice(channels)
    taps, stride, dilation = window(layer, rank)
    padding = [(0, 0) if tiled else (layer.randint(0, 3), layer.randint(0, 3)) for _ in range(rank)]
    least = [(f - 1) * d + 1 - sum(pad) for f, d, pad in zip(taps, dilation, padding, strict=True)]
    most = min(_LARGE_ELEMENTS / max(c, k), _LARGE_PRODUCTS * math.prod(stride) / (c * k * math.prod(taps))) / count
    n, size = lengths([max(each, 1) for each in least], most * large, image)
    if tiled:  # and its planes mostly end on a vector
        size = [f * max(i // f // 4 * 4, 2) for f, i in zip(taps, size, strict=True)]
    if lines > 1:
        forward = call in ("conv", "conv_backward_weight")
        size[-1] += -((size[-1] - least[-1]) // stride[-1] + 1) % lines * stride[-1] if forward else -size[-1] % lines
    room = [i - each for i, each in zip(size, least, strict=True)]
    output = [r // s + 1 for r, s in zip(room, stride, strict=True)]

    options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": count}
    options["precision"] = kind.choice(("ieee", "tf32"))
    if call == "conv" and kind.random() < 0.4:
        modes = zip(kind.choices(PADDING_MODES, k=rank), padding, size, strict=True)
        options["padding_mode"] = [mode if max(pad) < i else "replicate" for mode, pad, i in modes]
    types = (dtype, kind.choice(dtypes.FP8) if dtype in dtypes.FP8 else dtype, dtype)
    shapes = ((n, count * c, *size), (count * k, c, *taps), (n, count * k, *output))
    tensors = [integers(shape, each, device) for shape, each in zip(shapes, types, strict=True)]
    if spoilt:  # what a NaN in the second factor makes of the padding is left open
        first, second = {"conv": (0, 1), "conv_backward_weight": (0, 2)}.get(call, (2, 2))
        spoil(tensors[image.choice((first, second)) if tiled else first], image)
    if call == "conv_transpose":
        tensors.reverse()
        options["output_padding"] = [r % s for r, s in zip(room, stride, strict=True)]

    arrangement = "named" if layouts else arrangement or kind.choice(("first", "last", "scattered", "named"))
    if arrangement == "named":
        named = _in_layouts(Sample(call, tuple(tensors), options), kind, layouts)
        (x, w, y), options = named.args, named.options
    else:
        x, w, y = (ARRANGEMENTS[arrangement](tensor, kind) for tensor in tensors)
    bias = integers(
        [count * (k if call == "conv" else c)], torch.int32 if dtype == torch.int8 else torch.float32, device
    )
    backward = {"conv_backward_data": (y, w, x.shape), "conv_backward_weight": (x, y, w.shape)}
    return Sample(call, backward.get(call, (x, w, bias)[: kind.randint(2, 3)]), options)


def joined(sample: Sample, dice: Dice, arrangement: str) -> Sample:
    """A sample of `conv` whose x is cut into up to three sources."""
    (x, *rest), (kind, layer, image) = sample.args, dice
    dim = kind.randint(1 if sample.options["groups"] == 1 else 2, x.dim() - 1)
    unit = 64 if dim == 1 and x.shape[1] > 64 else 1  # as a step of the Hopper kernel takes them
    places, rng = range(unit, x.shape[dim], unit), layer if dim == 1 else image
    cuts = sorted(rng.sample(places, min(kind.randint(1, 2), len(places))))
    parts = [ARRANGEMENTS[arrangement](each.clone(), kind) for each in x.tensor_split(cuts, dim)]
    return Sample(sample.call, (cat(parts, dim), *rest), sample.options)


def upsampled(sample: Sample, dice: Dice) -> Sample:
    """Likewise, with x enlarged. Its padding is less than a window, as the rewrite asks."""
    x, w, *bias = sample.args
    factors = [2, *dice.layer.choices((1, 2, 3), k=x.dim() - 3)]
    padding = [tuple(dice.layer.randrange(taps) for _ in range(2)) for taps in w.shape[2:]]
    grown = x.repeat(1, 1, *[1 + taps // length for taps, length in zip(w.shape[2:], x.shape[2:], strict=True)])
    options = sample.options | {"stride": 1, "padding": padding, "padding_mode": "zeros"}
    return Sample(sample.call, (upsample(last(grown) if x.stride(1) == 1 else grown, factors), w, *bias), options)
