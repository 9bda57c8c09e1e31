"""The pooling family, in Triton: one kernel for small windows and every gradient, and one for large windows."""

from ...problem.pool import PoolProblem
from ...runtime.device import Device
from ..family import Offer, Refusal
from . import patch_plan, wide_plan


def offers(problem: PoolProblem, device: Device) -> list[Offer | Refusal]:
    return [*patch_plan.offers(problem, device), *wide_plan.offers(problem, device)]
