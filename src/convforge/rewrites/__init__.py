"""Rewrites: a problem as another that the families run better, with the passes before and after it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..kernels.family import Refusal
from ..problem.conv import ConvProblem
from ..runtime.device import Device
from . import assembled, folded, groups, packed, patches, pixels, split, swapped, unrolled
from .rewrite import Rewrite

Rewriter: TypeAlias = Callable[[ConvProblem, Device], Sequence[Rewrite | Refusal]]

_REWRITERS: tuple[Rewriter, ...] = (
    groups.rewrites,
    pixels.rewrites,
    packed.rewrites,
    patches.rewrites,
    folded.rewrites,
    unrolled.rewrites,
    swapped.rewrites,
    split.rewrites,
)


def rewriters_for(problem: ConvProblem) -> tuple[Rewriter, ...]:
    return (assembled.rewrites,) if problem.a.sources else _REWRITERS


def again_after(rewriter: Rewriter) -> tuple[Rewriter, ...]:
    """Those that may rewrite its inner problem."""
    return _REWRITERS if rewriter is assembled.rewrites else () if rewriter is split.rewrites else (split.rewrites,)
