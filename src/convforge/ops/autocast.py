"""PyTorch's autocast, applied to a request."""

import torch

from ..problem import dtypes
from ..problem.geometry import Operation
from ..signatures import Request
from . import plain

_CAST = (torch.float32, *dtypes.HALF)


def master_of(request: Request) -> torch.Tensor | None:
    """The fp32 parameter that a plain convolution trains. Autograd need not see its cast: the kernel writes fp32."""
    if not (torch.is_grad_enabled() and plain.suits(request)):
        return None
    w = request.tensors[1]
    trained = w.dtype is torch.float32 and w.requires_grad and w.is_leaf
    return w if trained and request.out_dtype is None else None


def under_autocast(request: Request, detach: bool = False) -> Request:
    """Only a convolution is cast. Its bias keeps its type, since it is added to the fp32 sum.

    With `detach`, autograd does not follow the second factor.
    """
    if not isinstance(request.operation, Operation):
        return request
    a, b, *bias = request.tensors
    if detach:
        b = b.detach()
    kind = "cuda" if a.is_cuda else a.device.type  # the first builds no objects
    if kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        a, b = [t.to(dtype=dtype) if t.dtype is not dtype and t.dtype in _CAST else t for t in (a, b)]
        bias = [t.float() if t.dtype in dtypes.HALF and t.dtype is not dtype else t for t in bias]
    return Request(request.operation, (a, b, *bias), *request[2:])
