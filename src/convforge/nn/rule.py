"""Which calls `enable`, `convert` and the back end leave to PyTorch: those on which we are not known to win.

The rule is fixed. It looks at the GPU and the kind of layer, and never times anything.
"""

import os
from collections.abc import Sequence

import torch

from ..problem import dtypes
from ..runtime.device import Device, describe

_MAX_PAIRS = 16  # of an input and an output channel, in a group that needs no tensor cores


def switched_off() -> bool:
    return os.environ.get("CONVFORGE_DISABLE", "0") not in ("", "0")


def for_type(device: Device, dtype: torch.dtype) -> str | None:
    """Why PyTorch keeps a pool or a norm, if it does."""
    if device.is_gpu and dtype == torch.float64:
        return "convforge is not known to win in fp64"
    return None


def for_convolution(device: Device, dtype: torch.dtype, tf32: bool, weight: Sequence[int], groups: int) -> str | None:
    """Likewise. `weight` is the filter's shape."""
    if (reason := for_type(device, dtype)) or not device.is_gpu:
        return reason
    if groups > 1 and weight[0] // groups * weight[1] <= _MAX_PAIRS:
        return None
    if dtype not in dtypes.HALF and not tf32:
        return "convforge is not known to win on dense layers in fp32 without TF32"
    if not device.hopper:
        return "convforge is not known to win on dense layers off Hopper"
    from ..runtime.compiler import gluon_fault

    return gluon_fault(device)


def for_kernel(device: Device, kernel: str) -> str | None:
    """Likewise, once it is planned."""
    return "convforge has only its naive kernel for it" if device.is_gpu and kernel == "naive" else None


def for_call(where: torch.device, dtype: torch.dtype, weight: Sequence[int] | None, groups: int = 1) -> str | None:
    """Likewise, under PyTorch's present settings. Without a `weight` it is a pool."""
    try:
        device = describe(where)
    except ValueError as error:
        return str(error)
    if weight is None:
        return for_type(device, dtype)
    return for_convolution(device, dtype, dtypes.resolve_precision(None, where) == "tf32", weight, groups)
