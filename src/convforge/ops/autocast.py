"""PyTorch's autocast, applied to a request."""

import torch

from ..fusion.binding import Fusion
from ..fusion.sources import assembly_in
from ..problem import dtypes
from ..problem.geometry import Operation
from ..signatures import Request

_CAST = (torch.float32, *dtypes.HALF)


def master_of(given: Request, cast: Request) -> torch.Tensor | None:
    """The fp32 parameter that a convolution trains. Autograd need not go through its cast: the kernel writes fp32."""
    if not (torch.is_grad_enabled() and isinstance(given.operation, Operation)):
        return None
    w = given.tensors[1]
    return w if w.dtype is torch.float32 and w.requires_grad and w.is_leaf and cast.tensors[1] is not w else None


def under_autocast(request: Request) -> Request:
    """Only a convolution is cast. Its bias keeps its type, since it is added to the fp32 sum."""
    if not isinstance(request.operation, Operation):
        return request
    (a, b, *bias), fusions = request.tensors, request.fusions
    kind = "cuda" if a.is_cuda else a.device.type  # the first builds no objects
    if kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        assembly = assembly_in(fusions[0])
        factors = (a, b, *fusions[0].operands) if fusions[0] and assembly else (a, b)
        a, b, *others = [t.to(dtype=dtype) if t.dtype is not dtype and t.dtype in _CAST else t for t in factors]
        fusions = (Fusion(assembly, tuple(others)), *fusions[1:]) if assembly else fusions
        bias = [t.float() if t.dtype in dtypes.HALF and t.dtype is not dtype else t for t in bias]
    return Request(request.operation, (a, b, *bias), fusions, *request[3:])
