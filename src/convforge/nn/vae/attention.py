"""The attention in the middle of `AutoencoderKL`. Its one head is too wide for PyTorch's flash kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ...fusion.binding import fuse
from ...problem import dtypes
from .images import channels_last, drops_nothing, group_norm

_FLASH_WIDTH = 256
_LEAST_PIXELS = 2048  # with fewer, the launches take longer than PyTorch's one kernel
_QUERIES = 4096  # at a time. Their scores then take half the memory of the largest image in a decoder


def _weights(scores: Tensor, top: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    weights = ((scores - top) * scale).exp()
    return weights, weights.sum(1, keepdim=True)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Of [images, channels, pixels]. The keys are the filters of a pointwise layer, and so are the values."""
    width, pixels = q.shape[1:]
    recorded = any(each.requires_grad for each in (q, k, v))
    if width <= _FLASH_WIDTH or pixels < _LEAST_PIXELS or q.dtype not in dtypes.HALF or recorded:
        return F.scaled_dot_product_attention(q.mT[:, None], k.mT[:, None], v.mT[:, None])[:, 0].mT
    mixed = torch.empty_like(q)
    for image, keys, values, results in zip(q.split(1), k.mT[..., None], v[..., None], mixed.split(1), strict=True):
        for queries, out in zip(image.split(_QUERIES, 2), results.split(_QUERIES, 2), strict=True):
            scores = ops.conv(queries, keys, out_dtype=torch.float32)
            top, types = scores.amax(1, keepdim=True), (q.dtype, torch.float32)
            weights, total = ops.elementwise(_weights, scores, top, width**-0.5, out_dtype=types)
            ops.conv(weights, values, epilogue=fuse(torch.mul, total.reciprocal()), out=out)
    return mixed


def _project(layer: Any, x: Tensor, epilogue: Any = None) -> Tensor:
    return ops.conv(x, layer.weight[..., None], layer.bias, epilogue=epilogue)


def attention(block: Any, x: Tensor, *others: Any, temb: Tensor | None = None, **more: Any) -> Any:
    processor = type(block.processor)
    if (
        (processor.__module__, processor.__name__) != ("diffusers.models.attention_processor", "AttnProcessor2_0")
        or any(each is not None for each in (temb, block.spatial_norm, block.norm_q, block.norm_k))
        or (others, more, x.dim(), block.heads, block.rescale_output_factor) != ((), {}, 4, 1, 1)
        or not (block.residual_connection and type(block.group_norm) is nn.GroupNorm and drops_nothing(block.to_out[1]))
        or not all(type(layer) is nn.Linear for layer in (block.to_q, block.to_k, block.to_v, block.to_out[0]))
    ):
        return NotImplemented
    pixels = channels_last(x).flatten(2)
    normed = group_norm(block.group_norm, pixels)
    mixed = _attend(*(_project(layer, normed) for layer in (block.to_q, block.to_k, block.to_v)))
    return _project(block.to_out[0], channels_last(mixed), lambda y: y + pixels).unflatten(2, x.shape[2:])
