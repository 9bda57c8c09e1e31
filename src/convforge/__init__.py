"""GPU convolution, pooling, normalization and tensor operations, with your own element-wise PyTorch code fused in."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import fusions, nn, reference
    from .fusion.binding import fuse
    from .fusion.sources import cat, upsample
    from .nn import convert, disable, enable, precompile
    from .ops import (
        avg_pool,
        avg_pool_backward,
        batch_norm,
        channel_norm,
        conv,
        conv_backward_data,
        conv_backward_weight,
        conv_transpose,
        elementwise,
        group_norm,
        instance_norm,
        max_pool,
        max_pool_backward,
        scale_tensor,
        set_tensor,
        tensor_op,
    )
    from .ops.plans import Plan, plan
    from .reference import check

__version__ = "0.2.0"

__all__ = [
    "Plan",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "cat",
    "channel_norm",
    "check",
    "conv",
    "conv_backward_data",
    "conv_backward_weight",
    "conv_transpose",
    "convert",
    "disable",
    "elementwise",
    "enable",
    "fuse",
    "fusions",
    "group_norm",
    "instance_norm",
    "max_pool",
    "max_pool_backward",
    "nn",
    "plan",
    "precompile",
    "reference",
    "scale_tensor",
    "set_tensor",
    "tensor_op",
    "upsample",
]

_HOMES = {
    "fuse": ".fusion.binding",
    **dict.fromkeys(("cat", "upsample"), ".fusion.sources"),
    "plan": ".ops.plans",
    "Plan": ".ops.plans",
    "check": ".reference",
    **dict.fromkeys(("convert", "disable", "enable", "precompile"), ".nn"),
}


def __getattr__(name: str) -> Any:
    """Names load at first use, so that `convforge --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'convforge' has no attribute {name!r}")
    if name in ("fusions", "nn", "reference"):
        return importlib.import_module(f".{name}", __name__)
    globals()[name] = getattr(importlib.import_module(_HOMES.get(name, ".ops"), __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
