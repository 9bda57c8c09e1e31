"""PyTorch's autocast, applied to a request."""

import torch

from ..problem import dtypes
from ..problem.geometry import Operation
from ..signatures import Request

_CAST = (torch.float32, *dtypes.HALF)


def under_autocast(request: Request) -> Request:
    """Only a convolution is cast. Its bias keeps its type, since it is added to the fp32 sum."""
    if not isinstance(request.operation, Operation):
        return request
    if (kind := request.tensors[0].device.type) == "meta" or not torch.is_autocast_enabled(kind):
        return request
    dtype = torch.get_autocast_dtype(kind)
    factors = [t.to(dtype) if t.dtype != dtype and t.dtype in _CAST else t for t in request.tensors[:2]]
    bias = [t.float() if t.dtype in dtypes.HALF and t.dtype != dtype else t for t in request.tensors[2:]]
    return Request(request.operation, (*factors, *bias), *request[2:])
