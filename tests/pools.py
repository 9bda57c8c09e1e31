"""Seeded random pooling problems. Their data are small integers, so maxima tie often."""

import math
import random

import torch
from problems import TYPES, Problem, integers, last, scattered

import convforge as cf

CALLS = ("max_pool", "avg_pool", "max_pool_backward", "avg_pool_backward")


def data(shape, dtype, device, rng):
    values = integers(shape).abs() if dtype == torch.uint8 else integers(shape)
    if dtype.is_floating_point and rng.random() < 0.5:
        specials = [math.nan] if dtype == torch.float8_e4m3fn else [math.nan, -math.inf, -math.inf]
        for special in specials:
            values[torch.rand(values.shape) < rng.choice((0.02, 0.4))] = special
    elif dtype == torch.int8:
        values[torch.rand(values.shape) < 0.3] = -128
    return values.to(device, dtype)


def geometry(rng, rank, large):
    """The image's size, the window's, and the other arguments."""
    taps = [rng.randint(1, 5 - rank) + large * rng.randint(*((16, 40), (3, 6), (2, 3))[rank - 1]) for _ in range(rank)]
    stride = [rng.choice((1, 1, 2, 2, 3, 5)) for _ in range(rank)]
    dilation = [rng.choice((1, 1, 1, 2, 3)) for _ in range(rank)]
    padding = [(rng.choice((0, 1, 1, 3)), rng.choice((0, 1, 3))) for _ in range(rank)]
    spans = [(f - 1) * d + 1 for f, d in zip(taps, dilation, strict=True)]
    size = [max(span - sum(pad), 1) + rng.randint(0, 18 // rank**2) for span, pad in zip(spans, padding, strict=True)]
    for i in range(rng.choice((rank, rank, rng.randrange(rank))), rank):  # these axes are covered whole
        size[i], dilation[i], padding[i] = taps[i], 1, 0
    return size, taps, {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": rng.random() < 0.3}


def draw(seed, device, call=None, dtype=None, large=False):
    rng = random.Random(seed)
    call, dtype, rank = call or rng.choice(CALLS), dtype or rng.choice((*TYPES, torch.uint8)), rng.randint(1, 3)
    size, taps, options = geometry(rng, rank, large)
    x = data((rng.randint(1, 2), rng.choice((1, 3, 4, 8, 16)), *size), dtype, device, rng)
    arrangement = rng.choice(("first", "last", "last", "scattered", "named"))
    if arrangement == "named":
        default, x = ("NC" + "DHW"[-rank:], x) if rng.random() < 0.5 else ("GNC" + "DHW"[-rank:], torch.stack([x, x]))
        options["layout"] = "".join(rng.sample(default, len(default)))
        x = x.permute([default.index(letter) for letter in options["layout"]]).contiguous()
    elif arrangement != "first":
        x = last(x) if arrangement == "last" else scattered(x, rng)

    if call.startswith("avg"):
        options |= {"count_include_pad": rng.random() < 0.5, "divisor_override": rng.choice((None, None, None, 5))}
    else:
        options["index_mode"] = rng.choice(("image", "window", "buffer"))
    narrow = torch.uint8 if options.get("index_mode") == "window" and math.prod(taps) < 255 else torch.int32
    indexed = {"return_indices": True, "index_dtype": rng.choice((None, narrow))}
    if call == "max_pool":
        options |= {"propagate_nan": rng.random() < 0.7} | (indexed if rng.random() < 0.7 else {})
    if not call.endswith("backward"):
        return Problem(call, (x, taps), options)

    if call == "avg_pool_backward":
        shape, indices = cf.plan(cf.avg_pool, x, taps, **options).output_shape, []
    else:
        found = cf.reference.max_pool(x.contiguous(), taps, **options, **indexed)[1]
        found = torch.where(torch.rand(found.shape) < 0.1, found + 1, found).to(device)  # some leave their windows
        shape, indices = (
            found.shape,
            [last(found) if arrangement == "last" and options["index_mode"] != "buffer" else found],
        )
    dy = data(shape, dtype, device, rng)
    return Problem(call, (last(dy) if arrangement == "last" else dy, *indices, x.shape, taps), options)


def hooks(problem, device):
    shape, source = problem.plan().output_shape, problem.args[0]

    def epilogue(value, scale, skip):
        y = (value.clamp(-99, 99) * scale + skip).float()
        return y, y.nan_to_num().sum((0, len(shape) - 1))

    shift = integers([1] * (source.dim() - 1) + [source.shape[-1]], torch.int32, device)
    return {
        "dy_op" if problem.call.endswith("backward") else "x_op": cf.fuse(lambda x, s: (x + s).clamp(-4, 4) + 1, shift),
        "epilogue": cf.fuse(
            epilogue, integers([shape[1]] + [1] * (len(shape) - 2), device=device), integers(shape, device=device)
        ),
        "out_dtype": torch.float32,
    }
