"""Seeded random convolutions. Their data are small integers, so every type sums them exactly."""

import math
import random
from dataclasses import dataclass

import torch

import convforge as cf

CALLS = ("conv", "conv_transpose", "conv_backward_data", "conv_backward_weight")
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, *FP8)
MODES = ("zeros", "reflect", "replicate", "circular")


def integers(shape, dtype=torch.float32, device="cpu"):
    return torch.randint(-3, 4, tuple(shape)).to(device, dtype)


def last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def scattered(tensor, rng):
    """The same values with axes in a random order in memory, gaps between them, and an offset."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    steps, starts = [rng.choice((1, 1, 2)) for _ in order], [rng.choice((0, 0, 1)) for _ in order]
    room = tensor.new_zeros(
        [tensor.shape[a] * step + start for a, step, start in zip(order, steps, starts, strict=True)]
    )
    view = room[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return view.permute([order.index(axis) for axis in range(tensor.dim())]).copy_(tensor)


@dataclass
class Problem:
    call: str
    args: tuple
    options: dict

    def plan(self, **more):
        return cf.plan(getattr(cf, self.call), *self.args, **self.options | more)

    def reference(self, **more):
        return getattr(cf.reference, self.call)(*self.args, **self.options | more)

    def accepted(self, family="", **more):
        return [c.name for c in self.plan(**more).candidates if c.refusal is None and c.name.startswith(family)]


def assert_exact(actual, expected):
    for got, wanted in zip(*((r if isinstance(r, tuple) else (r,)) for r in (actual, expected)), strict=True):
        cf.check(got, wanted.to(got.dtype), rtol=0, atol=0)


def _named(tensor, default, letters, groups, grouped):
    """A tensor with PyTorch's axes, rearranged to `letters`."""
    if "G" in letters:
        tensor = tensor.unflatten(default.index(grouped), (groups, -1))
        default = default.replace(grouped, "G" + grouped)
    return tensor.permute([default.index(letter) for letter in letters]).contiguous()


def draw(
    seed,
    device,
    call=None,
    dtype=None,
    rank=None,
    channels=(1, 2, 3, 5, 8),
    arrangement=None,
    layouts=None,
    groups=(1, 1, 2, 3),
    window=None,
    tiled=False,
):
    """`window` may replace the taps, strides and dilations, given the generator and the rank.

    With `tiled`, there is no padding, and the image is a whole number of filters long.
    """
    rng = random.Random(seed)
    call, dtype, rank = call or rng.choice(CALLS), dtype or rng.choice(TYPES), rank or rng.randint(1, 3)
    groups, n, c, k = rng.choice(groups), rng.randint(1, 3), rng.choice(channels), rng.choice(channels)
    taps, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (5 - rank, 3, 3))
    taps, stride, dilation = window(rng, rank) if window else (taps, stride, dilation)
    padding = [(rng.randint(0, 3), rng.randint(0, 3)) for _ in range(rank)]
    padding = [(0, 0)] * rank if tiled else padding
    spans = [(f - 1) * d + 1 for f, d in zip(taps, dilation, strict=True)]
    size = [max(span - sum(pad), 1) + rng.randint(0, 24 // rank**2) for span, pad in zip(spans, padding, strict=True)]
    size = [f * rng.choice((2, 4, 8)[: 4 - rank]) for f in taps] if tiled else size
    room = [i + sum(pad) - span for i, pad, span in zip(size, padding, spans, strict=True)]
    output = [r // s + 1 for r, s in zip(room, stride, strict=True)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options["precision"] = rng.choice(("ieee", "tf32"))
    if call == "conv" and rng.random() < 0.4:
        options["padding_mode"] = [
            rng.choice(MODES) if max(p) < i else "replicate" for p, i in zip(padding, size, strict=True)
        ]

    types = (dtype, rng.choice(FP8) if dtype in FP8 else dtype, dtype)
    shapes = ((n, groups * c, *size), (groups * k, c, *taps), (n, groups * k, *output))
    tensors = [integers(shape, each, device) for shape, each in zip(shapes, types, strict=True)]
    if call == "conv_transpose":
        tensors.reverse()
        options["output_padding"] = [r % s for r, s in zip(room, stride, strict=True)]
    arrangement = "named" if layouts else arrangement or rng.choice(("first", "last", "scattered", "named"))
    if arrangement == "named":
        image, weight = "DHW"[-rank:], ("CK" if call == "conv_transpose" else "KC") + "ZYX"[-rank:]
        defaults = ("NC" + image, weight, "NK" + image)
        letters = [default + rng.choice(("", "G")) for default in defaults]
        options["layouts"] = layouts or tuple("".join(rng.sample(each, len(each))) for each in letters)
        named = zip(tensors, defaults, options["layouts"], ("C", weight[0], "K"), strict=True)
        tensors = [_named(tensor, default, each, groups, grouped) for tensor, default, each, grouped in named]
    elif arrangement != "first":
        tensors = [last(tensor) if arrangement == "last" else scattered(tensor, rng) for tensor in tensors]

    x, w, y = tensors
    bias = [
        integers([groups * (k if call == "conv" else c)], torch.int32 if dtype == torch.int8 else torch.float32, device)
    ]
    args = {"conv_backward_data": (y, w, x.shape), "conv_backward_weight": (x, y, w.shape)}
    return Problem(call, args.get(call, (x, w, *bias[: rng.randint(0, 1)])), options)


def hooks(problem, device, seed):
    """Extra A, B and D tensors, a second result and a sum."""
    rng, shape = random.Random(seed), problem.plan().output_shape
    names = {"conv_backward_data": ("dy_op", "w_op"), "conv_backward_weight": ("x_op", "dy_op")}
    first, second = names.get(problem.call, ("x_op", "w_op"))
    a, b = problem.args[:2]
    axes = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    residual = torch.empty_like(problem.plan()()).copy_(integers(shape))

    def epilogue(total, vector, residual):
        value = total * vector + residual
        return value, value.clamp(-9, 9).float().sum(axes), total > 0

    def partly(shape):
        return integers([rng.choice((1, size)) for size in shape], torch.int32, device)

    return {
        first: cf.fuse(lambda value, extra: value + extra + 1, partly(a.shape)),
        second: cf.fuse(lambda value, extra: (value * extra).clamp(-4, 4), integers(b.shape, torch.int8, device)),
        "epilogue": cf.fuse(epilogue, partly(shape), residual),
    }


def terms(problem):
    """An upper bound on the length of a result's sum."""
    return max(math.prod(problem.args[1].shape), 2)
