"""A norm as a tracer sees it: plain PyTorch code."""

import torch

from ...problem import dtypes
from ...problem.norm import Normalization, NormOptions, resolve_norm
from ...signatures import Request


def normalized(request: Request, operation: Normalization) -> torch.Tensor:
    """The epilogue's input. It also updates any running statistics."""
    options = NormOptions(*request.options)
    geometry, wide = resolve_norm(operation, request.tensors, options), dtypes.accumulator(request.tensors[0].dtype)
    given = {name: geometry.per_channel(each) for name, each in zip(options.given, request.tensors[1:], strict=True)}
    x = geometry.inner(request.tensors[0]).to(wide)
    if not options.measures:
        mean, variance = given["running_mean"].to(wide), given["running_var"].to(wide)
    elif options.center:
        variance, mean = torch.var_mean(x, geometry.summed, correction=0, keepdim=True)
    else:
        mean, variance = x.new_zeros(()), x.square().mean(geometry.summed, keepdim=True)
    if options.measures and "running_mean" in given and x.numel():
        unbiased = variance * geometry.set_size / (geometry.set_size - 1)
        for running, new in ((given["running_mean"], mean), (given["running_var"], unbiased)):
            running.copy_(torch.lerp(running.to(wide), new.detach().mean(1, keepdim=True), options.momentum))
    value = (x - mean) * (variance + options.eps).rsqrt()
    value = value * given["weight"] if "weight" in given else value
    return geometry.outer(value + given["bias"] if "bias" in given else value)
