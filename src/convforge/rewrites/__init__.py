"""Rewrites: a problem as another that the families run better, with the passes before and after it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..kernels.family import Refusal
from ..problem.conv import ConvProblem
from ..runtime.device import Device
from . import banded, folded, groups, patches, pixels, split, swapped, unrolled
from .rewrite import Rewrite

Rewriter: TypeAlias = Callable[[ConvProblem, Device], Sequence[Rewrite | Refusal]]

REWRITERS: tuple[Rewriter, ...] = (
    groups.rewrites,
    pixels.rewrites,
    banded.rewrites,
    patches.rewrites,
    folded.rewrites,
    unrolled.rewrites,
    swapped.rewrites,
    split.rewrites,
)
# Those that may rewrite an inner problem again.
INNER: tuple[Rewriter, ...] = (split.rewrites,)
