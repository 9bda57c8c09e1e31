"""The Hopper family: Gluon kernels on TMA, wgmma and warp specialisation."""

import torch

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.strided import VECTOR_BYTES
from ...runtime.compiler import gluon_fault
from ...runtime.device import Device
from ..common.planes import flattened, is_pointwise
from ..common.staging import with_passes
from ..family import Offer, Refusal
from .maps import LIMITS, needs_staging, reads_sources, takes_prologue

_FILLED = 0.5  # the likely share of a tile, if its box can take only one position along the last axis


def _fault(problem: ConvProblem, device: Device) -> str | None:
    if not device.hopper:
        return "it needs an NVIDIA Hopper GPU"
    if fault := gluon_fault(device):
        return fault
    if problem.dtype == torch.float64 or (problem.dtype == torch.float32 and not problem.tf32):
        return "wgmma multiplies neither fp64 nor IEEE fp32"
    channels = (problem.depth, *problem.sizes[1:2] * (problem.direction is Direction.BACKWARD_WEIGHT))
    if (
        problem.groups > 1
        and len(problem.window) == 3
        and any(n * problem.dtype.itemsize % VECTOR_BYTES for n in channels)
    ):
        return "in three dimensions, TMA needs each group to start on 16 bytes"
    if problem.a.sources and not reads_sources(problem):
        return "it joins up to 8 channels-last sources of one group, on any axis but the last, with zero padding"
    return None


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    if fault := _fault(problem, device):
        return [Refusal("hopper", fault)]
    from . import tap_plan, tiles, weight_plan  # Gluon cannot be imported everywhere

    # Every box is then a run of neighbours, and only the last is not full.
    if is_pointwise(problem) and not problem.a.sources:
        problem = flattened(problem, batch=True) or flattened(problem) or problem
    if problem.direction is Direction.BACKWARD_WEIGHT:
        replies = [weight_plan.offer(problem, device, tile) for tile in tiles.WEIGHT_TILES]
    else:
        replies = tap_plan.offers(problem, device)
    if problem.direction is not Direction.BACKWARD_DATA and problem.window[-1].stride > LIMITS.step:
        replies = [r._replace(rate=r.rate / _FILLED) if isinstance(r, Offer) else r for r in replies]
    replies = with_passes(replies, problem, device, *needs_staging(problem))
    if takes_prologue(problem):
        replies += with_passes(tap_plan.offers(problem, device, prologue=True), problem, device, False, False)
    return replies
