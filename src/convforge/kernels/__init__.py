"""The kernel families. A family is a function from a problem to its offers and refusals."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..problem.conv import ConvProblem
from ..problem.expression import ElementwiseProblem
from ..problem.norm import NormProblem
from ..problem.pool import PoolProblem
from ..runtime.device import Device
from .family import Offer, Refusal

VERSION = 1  # raise it when stored timings would no longer rank the candidates

Family: TypeAlias = Callable[[Any, Device], Sequence[Offer | Refusal]]


def usable(device: Device) -> list[str]:
    """The names of the families that can run on a device."""
    if device.backend == "cpu":
        return ["cpu"]
    from ..runtime.compiler import gluon_fault

    kinds = (ConvProblem, PoolProblem, NormProblem)
    names = [family.__module__.rpartition(".")[2] for kind in kinds for family in families(kind, device)]
    in_gluon = {"hopper": device.hopper and not gluon_fault(device)}
    in_gluon["banded"] = device.backend == "interpreter" or not gluon_fault(device)
    return [name for name in names if in_gluon.get(name, True)]


def switched_off(device: Device) -> list[str]:
    """Why kernels that suit the device cannot run on it."""
    if device.backend != "cuda" or not device.has_tensor_cores:
        return []
    from ..runtime.compiler import gluon_fault

    return [fault] if (fault := gluon_fault(device)) else []


def families(kind: type, device: Device) -> tuple[Family, ...]:
    """Imports are late because the CPU back end must work without Triton."""
    table: dict[type, tuple[Family, ...]]
    if device.backend == "cpu":
        from . import cpu

        table = {
            ConvProblem: (cpu.conv_offers,),
            PoolProblem: (cpu.pool_offers,),
            NormProblem: (cpu.norm_offers,),
            ElementwiseProblem: (cpu.elementwise_offers,),
        }
    else:
        from . import banded, direct, hopper, naive, norm, planar, pool, portable, thin
        from .common import elementwise

        table = {
            ConvProblem: (
                hopper.offers,
                banded.offers,
                direct.offers,
                thin.offers,
                planar.offers,
                portable.offers,
                naive.offers,
            ),
            PoolProblem: (pool.offers,),
            NormProblem: (norm.offers,),
            ElementwiseProblem: (elementwise.offers,),
        }
    return table[kind]


def families_to_ask(problem: ConvProblem, among: Sequence[Family]) -> Sequence[Family]:
    """Those that can be asked about a problem as it is. Only Hopper has a loader for several sources."""
    from . import hopper

    return [hopper.offers] if problem.a.sources else among


def inner_families(problem: ConvProblem, device: Device) -> tuple[Family, ...]:
    """For a rewrite's inner problem. Only the general kernels keep NaN within one of several merged groups, and the
    naive one checks the others, so it takes every problem as given."""
    from . import hopper, naive, portable

    if problem.blocks:
        return hopper.offers, portable.offers
    return tuple(family for family in families(ConvProblem, device) if family is not naive.offers)
