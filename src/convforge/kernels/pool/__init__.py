"""The pooling family, in Triton: one kernel for small windows and every gradient, and one for large windows."""

from ...problem.pool import PoolProblem
from ...runtime.device import Device
from ..family import Offer, Refusal
from . import patch_plan, wide_plan


def offers(problem: PoolProblem, device: Device) -> list[Offer | Refusal]:
    """Every way moves the same bytes, so they are ranked by rule, and the rank stands in for an estimate."""
    patch, wide = patch_plan.ways(problem), wide_plan.ways(problem, device)
    ways = wide + patch if wide_plan.suits(problem, device) else patch + wide
    return [way if isinstance(way, Refusal) else Offer(*way, rank, rank) for rank, way in enumerate(ways)]
