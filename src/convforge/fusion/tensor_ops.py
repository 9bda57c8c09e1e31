"""MIOpen's tensor operations, as fusion functions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .capture import Fixed

COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


def _roomy(t: torch.Tensor, factor: float) -> torch.Tensor:
    """Integers are widened, so that a result saturates at the store and does not wrap before it."""
    if t.is_floating_point():
        return t
    return t.long() if isinstance(factor, int) else t.double()


def scale(t: torch.Tensor, value: float) -> torch.Tensor:
    return _roomy(t, value) * value


def fill(t: torch.Tensor, value: float) -> torch.Tensor:
    return torch.full_like(_roomy(t, value), value)


@dataclass(frozen=True)
class Combine(Fixed):
    op: str
    accumulate: bool = False

    def __call__(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        alpha1: float,
        alpha2: float,
        out: torch.Tensor | None = None,
        beta: float = 0,
    ) -> torch.Tensor:
        result = COMBINE[self.op](scale(a, alpha1), scale(b, alpha2))
        if out is None:
            return result
        return result + scale(out, beta) if self.accumulate else result.expand(out.shape)


# Made ahead, since Dynamo cannot call one that it saw being made.
COMBINERS = {(op, accumulate): Combine(op, accumulate) for op in COMBINE for accumulate in (False, True)}
