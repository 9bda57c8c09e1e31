"""The blocks of Diffusers' `AutoencoderKLWan` and `AutoencoderKLQwenImage`, in the manner of `images`.

They take a video a few frames at a time. Each causal layer keeps its input's last two frames for the next call.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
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


def _conv(conv: Any, x: Tensor, kept: int, epilogue: Any = None) -> Tensor:
    """The first `kept` frames of `x` stand in for as many of the padding."""
    left, right, top, bottom, before, after = conv._padding
    weight, before = conv.weight, before - kept
    if (x.shape[2], before + 1, after) == (1, weight.shape[2], 0):  # an image, which only the last taps meet
        weight, before = weight[:, :, before:], 0
    padding = (before, after), (top, bottom), (left, right)
    return ops.conv(x, weight, conv.bias, stride=conv.stride, padding=padding, epilogue=epilogue)


def _with_room(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The kept frames and then room for those of `x`, channels-last; and that room."""
    batch, channels, frames, *image = x.shape
    joined = x.new_empty(batch, kept.shape[2] + frames, *image, channels).movedim(-1, 1)
    joined[:, :, :-frames] = kept
    return joined, joined[:, :, -frames:]


def _joined(x: Tensor, kept: Tensor) -> Tensor:
    joined, room = _with_room(x, kept)
    room.copy_(x)
    return joined


def rms_norm(norm: Any, x: Tensor) -> Any:
    return _norm(norm, x) if _is_rms(norm) and norm.gamma.dim() == x.dim() - 1 else NotImplemented


def causal_conv(conv: Any, x: Tensor, cache_x: Tensor | None = None) -> Any:
    kept = cache_x.shape[2] if cache_x is not None and conv._padding[4] else 0
    if not _is_causal(conv) or kept > conv._padding[4]:
        return NotImplemented
    return _conv(conv, _joined(x, cache_x) if cache_x is not None and kept else channels_last(x), kept)


def _half_block(norm: Any, conv: Any, x: Tensor, cache: Any, cursor: Any, epilogue: Any = None) -> Tensor:
    """Norm, SiLU and convolution. The norm writes straight after the kept frames, unless autograd is watching."""
    kept = None if cache is None else cache[cursor[0]]
    if kept is None:
        joined = _norm(norm, x, epilogue=F.silu)
    elif torch.is_grad_enabled():
        joined = _joined(_norm(norm, x, epilogue=F.silu), kept)
    else:
        joined, room = _with_room(x, kept)
        _norm(norm, x, epilogue=F.silu, out=room)
    if cache is not None:
        cache[cursor[0]] = joined[:, :, -_KEPT_FRAMES:].clone()  # a view would keep all the frames alive
        cursor[0] += 1
    return _conv(conv, joined, joined.shape[2] - x.shape[2], epilogue)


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


def resample(layers: Any, x: Tensor) -> Any:
    """The `Sequential` that doubles or halves each frame."""
    if len(layers) != 2:
        return NotImplemented
    first, conv = layers
    if _is(first, "Upsample") and (first.size, first.scale_factor, first.mode) == (None, (2, 2), "nearest-exact"):
        return doubled(conv, x)
    return halved(conv, x) if type(first) is nn.ZeroPad2d and first.padding == (0, 1, 0, 1) else NotImplemented
