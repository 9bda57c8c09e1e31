"""The Hopper family: Gluon kernels on TMA, wgmma and warp specialisation."""

import torch

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...runtime.compiler import gluon_fault
from ...runtime.device import Device
from ..common.planes import flattened, is_pointwise
from ..common.staging import with_passes
from ..family import Offer, Refusal
from .maps import MAX_STEP, needs_staging


def _fault(problem: ConvProblem, device: Device) -> str | None:
    if fault := gluon_fault(device):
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
