"""The `forward` that takes a block's place, and when it leaves the block to Diffusers' own."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.device import interpreting
from .. import rule
from . import attention, images, videos

_RELEASES = tuple(f"0.{minor}" for minor in range(35, 45))  # whose blocks compute what ours do
FORWARDS: dict[str, Callable[..., Any]] = {
    "GroupNorm": images.group_norm,
    "ResnetBlock2D": images.residual,
    "Attention": attention.attention,
    "Upsample2D": images.upsample,
    "Downsample2D": images.downsample,
    "Sequential": videos.resample,
    "DupUp3D": videos.duplicated,
    **dict.fromkeys(("WanResidualBlock", "QwenImageResidualBlock"), videos.residual),
    **dict.fromkeys(("WanCausalConv3d", "QwenImageCausalConv3d"), videos.causal_conv),
    **dict.fromkeys(("WanRMS_norm", "QwenImageRMS_norm"), videos.rms_norm),
}


def say(what: str, reason: str) -> None:
    warnings.warn(f"convforge does not fuse {what}: {reason}", stacklevel=1)


def is_stock(module: nn.Module, method: str = "forward") -> bool:
    """Programs patch Diffusers' classes too, and `functools.wraps` would hide that in `forward.__module__`."""
    homes = type(module).__module__, getattr(getattr(type(module), method), "__globals__", {}).get("__name__", "")
    return all(home.startswith(("torch.nn.modules.", "diffusers.models.")) for home in homes)


def is_wrapped(module: nn.Module) -> bool:
    return "forward" in vars(module) and type(module.forward) is not Forward


def is_untouched(layer: nn.Module) -> bool:
    """This runs for every layer at every call."""
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    hooked = any(hooks) and any(hook is not contiguous for each in hooks for hook in each.values())
    return not (hooked or is_wrapped(layer)) and is_stock(layer)


def is_eager(x: Any) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    return type(x) is Tensor and x.numel() > 0 and (x.is_cuda or (x.is_cpu and interpreting()))


def _obstacle(block: nn.Module, x: Tensor) -> str | None:
    """Our `forward` calls none of the block's layers, so it would skip whatever has been added to them."""
    if not is_stock(block):
        return "its class has been patched or replaced"
    if not all(map(is_untouched, list(block.modules())[1:])):
        return "one of its layers has a hook, or has been replaced"
    autocast = torch.is_autocast_enabled(x.device.type)
    kinds = (x.dtype, torch.float32) if autocast else (x.dtype,)
    if not all(type(p) is nn.Parameter and p.dtype in kinds and p.device == x.device for p in block.parameters()):
        return "its parameters are quantized, offloaded, or of another type than its input"
    dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
    return rule.for_call(x.device, dtype, weight=())  # with one group, the shape has no say


class Forward:
    """An attribute of the block, so that the block keeps its class, and its copies and pickles stay fused."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        self.owner = next(each for each in type(block).mro() if "forward" in vars(each))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block, kind = self.block, type(self.block)
        if args and is_eager(args[0]) and not rule.switched_off():
            reason = _obstacle(block, args[0]) or other_release()
            if not reason and (y := FORWARDS[kind.__name__](block, *args, **kwargs)) is not NotImplemented:
                return y
            say(f"a {kind.__name__}", reason or "it is a variant that convforge does not know")
        # Diffusers marks `Attention` as opaque to Dynamo, which then cannot follow `kind.forward`.
        forward = kind.__mro__[0].__dict__["forward"] if kind is self.owner else kind.forward
        return forward(block, *args, **kwargs)


def other_release() -> str | None:
    version = sys.modules["diffusers"].__version__
    known = ".".join(version.split(".")[:2]) in _RELEASES and "dev" not in version
    return None if known else f"it knows Diffusers {_RELEASES[0]} to {_RELEASES[-1]}, and this is {version}"


def contiguous(module: nn.Module, inputs: Any, y: Tensor) -> Tensor:
    """Our blocks give channels-last results, and the caller may take a `view`."""
    return y.contiguous()
