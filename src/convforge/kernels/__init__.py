"""The kernel families. A family is a function from a problem to its offers and refusals."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..problem.conv import ConvProblem
from ..problem.expression import ElementwiseProblem
from ..runtime.device import Device
from .family import Offer, Refusal

Family: TypeAlias = Callable[[Any, Device], Sequence[Offer | Refusal]]


def families(kind: type, device: Device) -> tuple[Family, ...]:
    """Imports are late because the CPU back end must work without Triton."""
    table: dict[type, tuple[Family, ...]]
    if device.backend == "cpu":
        from . import cpu

        table = {ConvProblem: (cpu.conv_offers,), ElementwiseProblem: (cpu.elementwise_offers,)}
    else:
        from . import hopper, naive, portable
        from .common import elementwise

        table = {ConvProblem: (hopper.offers, portable.offers, naive.offers), ElementwiseProblem: (elementwise.offers,)}
    return table[kind]
