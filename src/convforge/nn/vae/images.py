"""The blocks of Diffusers' `AutoencoderKL`, on convforge's calls.

Each function is a block's `forward`. It returns NotImplemented, having changed nothing, for a variant that it lacks.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ..absorbing import upsampled_conv


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def is_plain_conv(conv: Any, kind: Any = nn.Conv2d) -> bool:
    return type(conv) is kind and (conv.padding_mode, conv.groups, max(conv.dilation)) == ("zeros", 1, 1)


def drops_nothing(dropout: Any) -> bool:
    return type(dropout) is nn.Dropout and not (dropout.training and dropout.p)


def _conv(conv: Any, x: Tensor, epilogue: Any = None) -> Tensor:
    return ops.conv(x, conv.weight, conv.bias, stride=conv.stride, padding=conv.padding, epilogue=epilogue)


def _norm(norm: Any, x: Tensor, epilogue: Any = None) -> Tensor:
    return ops.group_norm(x, norm.num_groups, norm.weight, norm.bias, norm.eps, epilogue=epilogue)


def group_norm(norm: Any, x: Tensor) -> Any:
    return _norm(norm, x)


def residual(block: Any, x: Tensor, temb: Tensor | None) -> Any:
    convs = [each for each in (block.conv1, block.conv2, block.conv_shortcut) if each is not None]
    if (
        any(each is not None for each in (temb, block.time_emb_proj, block.upsample, block.downsample))
        or (type(block.norm1), type(block.norm2), type(block.nonlinearity)) != (nn.GroupNorm, nn.GroupNorm, nn.SiLU)
        or block.time_embedding_norm == "scale_shift"
        or block.output_scale_factor != 1
        or not (drops_nothing(block.dropout) and all(map(is_plain_conv, convs)))
    ):
        return NotImplemented
    x = channels_last(x)
    skip = x if block.conv_shortcut is None else _conv(block.conv_shortcut, x)
    x = _conv(block.conv1, _norm(block.norm1, x, F.silu))
    return _conv(block.conv2, _norm(block.norm2, x, F.silu), lambda y: y + skip)


def doubled(conv: Any, x: Tensor) -> Any:
    """Nearest upsampling by 2, and then `conv`."""
    if not is_plain_conv(conv) or (conv.kernel_size, conv.stride, conv.padding) != ((3, 3), (1, 1), (1, 1)):
        return NotImplemented
    return upsampled_conv(channels_last(x), conv.weight, conv.bias)


def halved(conv: Any, x: Tensor) -> Any:
    """A row and a column of zeros after the image, and then `conv`."""
    if not is_plain_conv(conv) or conv.padding != (0, 0):
        return NotImplemented
    return ops.conv(channels_last(x), conv.weight, conv.bias, stride=conv.stride, padding=((0, 1), (0, 1)))


def upsample(block: Any, x: Tensor, output_size: Any = None) -> Any:
    known = block.use_conv and block.interpolate and block.name == "conv" and block.norm is None and output_size is None
    return doubled(block.conv, x) if known else NotImplemented


def downsample(block: Any, x: Tensor) -> Any:
    return halved(block.conv, x) if block.use_conv and block.padding == 0 and block.norm is None else NotImplemented
