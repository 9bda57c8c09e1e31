"""The blocks of Diffusers' `AutoencoderKLWan` and `AutoencoderKLQwenImage`, in the manner of `images`.

They take a video a few frames at a time. Each causal layer keeps its input's last two frames for the next call.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ...fusion.sources import cat
from .images import channels_last, doubled, drops_nothing, halved, is_plain_conv

_KEPT_FRAMES = 2
_LEAST_LENGTH = 1e-12  # by which `F.normalize` divides


def _is(module: nn.Module, kind: str) -> bool:
    return type(module).__name__ in (f"Wan{kind}", f"QwenImage{kind}") and module.__module__.startswith("diffusers.")


def _is_causal(conv: Any) -> bool:
    return _is(conv, "CausalConv3d") and is_plain_conv(conv, type(conv)) and not any(conv.padding)


def _is_rms(norm: Any) -> bool:
    return _is(norm, "RMS_norm") and norm.channel_first and norm.scale == len(norm.gamma) ** 0.5 and _lacks_bias(norm)


def _lacks_bias(norm: Any) -> bool:
    return isinstance(norm.bias, float) and norm.bias == 0


def _norm(norm: Any, x: Tensor, **options: Any) -> Tensor:
    return ops.channel_norm(x, norm.gamma.flatten(), eps=_LEAST_LENGTH**2 / x.shape[1], center=False, **options)


def _conv(conv: Any, x: Tensor, kept: Tensor | None, epilogue: Any = None) -> Tensor:
    """The `kept` frames stand in for as many of the padding."""
    left, right, top, bottom, before, after = conv._padding
    weight = conv.weight
    if kept is not None:
        before -= kept.shape[2]
    elif (x.shape[2], before + 1, after) == (1, weight.shape[2], 0):  # an image, which only the last taps meet
        weight, before = weight[:, :, before:], 0
    frames, padding = x if kept is None else cat((kept, x), 2), ((before, after), (top, bottom), (left, right))
    return ops.conv(frames, weight, conv.bias, stride=conv.stride, padding=padding, epilogue=epilogue)


def rms_norm(norm: Any, x: Tensor) -> Any:
    return _norm(norm, x) if _is_rms(norm) and norm.gamma.dim() == x.dim() - 1 else NotImplemented


def causal_conv(conv: Any, x: Tensor, cache_x: Tensor | None = None) -> Any:
    kept = cache_x if conv._padding[4] else None
    if not _is_causal(conv) or (kept is not None and kept.shape[2] > conv._padding[4]):
        return NotImplemented
    return _conv(conv, channels_last(x), kept if kept is None else channels_last(kept.to(x)))


def _half_block(norm: Any, conv: Any, x: Tensor, cache: Any, cursor: Any, epilogue: Any = None) -> Tensor:
    """Norm, SiLU and convolution."""
    x, kept = _norm(norm, x, epilogue=F.silu), None if cache is None else cache[cursor[0]]
    if cache is not None:
        if kept is not None and x.shape[2] < _KEPT_FRAMES:
            cache[cursor[0]] = channels_last(torch.cat((kept[:, :, -1:], x), 2))
        else:  # a view of more frames would keep them all alive
            cache[cursor[0]] = x if x.shape[2] <= _KEPT_FRAMES else x[:, :, -_KEPT_FRAMES:].clone()
        cursor[0] += 1
    return _conv(conv, x, kept if kept is None else kept.to(x), epilogue)


def residual(block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Any:
    if (
        not all(_is_causal(conv) and conv._padding[4] == _KEPT_FRAMES for conv in (block.conv1, block.conv2))
        or not (_is_rms(block.norm1) and _is_rms(block.norm2) and drops_nothing(block.dropout))
        or type(block.nonlinearity) is not nn.SiLU
        or (feat_cache is not None and feat_idx is None)
    ):
        return NotImplemented
    skip = block.conv_shortcut(x := channels_last(x))
    x = _half_block(block.norm1, block.conv1, x, feat_cache, feat_idx)
    return _half_block(block.norm2, block.conv2, x, feat_cache, feat_idx, lambda y: y + skip)


def duplicated(block: Any, x: Tensor, first_chunk: bool = False) -> Tensor:
    """Wan 2.2's shortcut past an upsampling: repeated channels become new frames and pixels, here in one copy."""
    images, _, frames, height, width = x.shape
    time, space = block.factor_t, block.factor_s
    repeated = x.movedim(1, -1)[..., None].expand(-1, -1, -1, -1, -1, block.repeats)
    apart = repeated.reshape(images, frames, height, width, block.out_channels, time, space, space)
    shape = (images, frames * time, height * space, width * space, block.out_channels)
    y = apart.permute(0, 1, 5, 2, 6, 3, 7, 4).contiguous().view(shape).movedim(-1, 1)
    return y[:, :, time - 1 :] if first_chunk else y


def resample(layers: Any, x: Tensor) -> Any:
    """The `Sequential` that doubles or halves each frame."""
    if len(layers) != 2:
        return NotImplemented
    first, conv = layers
    if _is(first, "Upsample") and (first.size, first.scale_factor, first.mode) == (None, (2, 2), "nearest-exact"):
        return doubled(conv, x)
    return halved(conv, x) if type(first) is nn.ZeroPad2d and first.padding == (0, 1, 0, 1) else NotImplemented
