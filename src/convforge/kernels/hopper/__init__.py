"""The Hopper family: Gluon kernels on TMA, wgmma and warp specialisation."""

import functools
import warnings

import torch
import triton

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...runtime.device import Device
from ..common.planes import flattened, is_pointwise
from ..common.staging import with_passes
from ..family import Offer, Refusal
from .maps import MAX_STEP, needs_staging

# Gluon is experimental and we pass its parameters ourselves, so only known releases are trusted.
_TRITON_RELEASES = ("3.6", "3.7", "3.8")


@functools.cache
def _triton_fault() -> str | None:
    if ".".join(triton.__version__.split(".")[:2]) in _TRITON_RELEASES:
        return None
    fault = f"the Hopper kernels need Triton {', '.join(_TRITON_RELEASES)}, and this is {triton.__version__}"
    warnings.warn(f"{fault}; convforge will use its slower portable kernels", stacklevel=1)
    return fault


def device_fault(device: Device) -> str | None:
    return _triton_fault() if device.hopper else "it needs an NVIDIA Hopper GPU"


def _fault(problem: ConvProblem, device: Device) -> str | None:
    if fault := device_fault(device):
        return fault
    if problem.dtype == torch.float64 or (problem.dtype == torch.float32 and not problem.tf32):
        return "wgmma multiplies neither fp64 nor IEEE fp32"
    if any(axis.stride > MAX_STEP for axis in problem.window):
        return f"TMA walks strides of at most {MAX_STEP}"
    return None


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    if fault := _fault(problem, device):
        return [Refusal("hopper", fault)]
    from . import tap_plan, tiles, weight_plan  # Gluon cannot be imported everywhere

    if is_pointwise(problem):  # every box is then a run of neighbours, and only the last is not full
        problem = flattened(problem, batch=True) or flattened(problem) or problem
    if problem.direction is Direction.BACKWARD_WEIGHT:
        replies = [weight_plan.offer(problem, device, shape) for shape in tiles.WEIGHT_SHAPES]
    else:
        replies = [tap_plan.offer(problem, device, shape) for shape in tiles.TAP_SHAPES]
    return with_passes(replies, problem, device, *needs_staging(problem))
