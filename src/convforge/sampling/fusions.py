"""Fusions for a random convolution or pool, as more of its arguments. Each keeps its results exact."""

import inspect
from random import Random
from typing import Any

import torch

from .. import signatures
from ..fusion.binding import fuse
from .samples import Sample, integers


def _prologues(sample: Sample) -> list[str]:
    """Their keywords, in the order of the factors."""
    parameters = inspect.signature(getattr(signatures, sample.call)).parameters
    return [name for name in parameters if name.endswith("_op")]


def _like_the_result(sample: Sample) -> torch.Tensor:
    shape, strides, dtype = sample.plan()._call.outputs[0]
    device = sample.args[0].device
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(integers(shape, dtype, device))


def _broadcast(like: torch.Tensor, rng: Random) -> torch.Tensor:
    return integers([rng.choice((1, size)) for size in like.shape], torch.int32, like.device)


def residual(sample: Sample, rng: Random) -> dict[str, Any]:
    """Half of them work in place."""
    skip = _like_the_result(sample)
    epilogue = fuse(lambda total, skip: (total + skip).relu(), skip)
    return {"epilogue": epilogue} | ({"out": skip} if rng.random() < 0.5 else {})


def statistics(sample: Sample, rng: Random) -> dict[str, Any]:
    """Those of batch norm, or of instance norm."""
    axes = [0] * rng.randint(0, 1) + list(range(2, len(sample.plan().output_shape)))

    def epilogue(total: torch.Tensor) -> tuple[torch.Tensor, ...]:
        value = (total.float() + 1).clamp(-2, 2)  # not zero outside the tensor
        return total, value.sum(axes), (value * value).sum(axes)

    return {"epilogue": epilogue}


def converted(sample: Sample, rng: Random) -> dict[str, Any]:
    return {"out_dtype": rng.choice((torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float16, torch.float32))}


def affine(sample: Sample, rng: Random) -> dict[str, Any]:
    """A norm's scale and shift before the image, which make something of zero. Half of them differ between images."""
    image, images = sample.args[0], rng.choice((1, len(sample.args[0])))
    scale, shift = (
        integers([images, image.shape[1], *[1] * (image.dim() - 2)], torch.float32, image.device) for _ in "ab"
    )
    return {_prologues(sample)[0]: fuse(lambda value, a, b: (value * a + b).clamp(-5, 5) + 1, scale, shift)}


def everything(sample: Sample, rng: Random) -> dict[str, Any]:
    """Extra A, B and D tensors, a second result and a sum."""
    skip, (a, b, *_), names = _like_the_result(sample), sample.args, _prologues(sample)
    axes = tuple(rng.sample(range(skip.dim()), rng.randint(1, skip.dim())))

    def epilogue(total: torch.Tensor, vector: torch.Tensor, skip: torch.Tensor) -> tuple[torch.Tensor, ...]:
        value = total * vector + skip
        return value, value.clamp(-3, 3).float().sum(axes), total > 0

    more = {names[0]: fuse(lambda value, extra: (value + extra).clamp(min=-6) + 1, _broadcast(a, rng))}
    for name in names[1:]:
        more[name] = fuse(lambda value, extra: (value * extra).clamp(-4, 4), integers(b.shape, torch.int8, b.device))
    return more | {"epilogue": fuse(epilogue, _broadcast(skip, rng), skip)}


FUSIONS = (residual, statistics, converted, everything)
