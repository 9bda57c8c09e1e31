"""Compare a result with its reference, element by element."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ..fusion.binding import as_tensor
from ..problem import dtypes

_TF32_ROUNDING = 2.0**-11
_LEAST_ALLOWANCE = 1e-200  # where none is made, errors still rank by size
_CHUNK = 1 << 24  # elements widened to float64 at a time


def tolerance(dtype: torch.dtype, terms: int, tf32: bool) -> tuple[float, float]:
    """The error allowed in a result of `dtype`: relative to the element, and relative to the largest element.

    The first is one unit in the last place. The second is what a sum loses where its terms cancel.
    """
    if not dtype.is_floating_point:
        return 0, 0
    last_place = torch.finfo(dtype).eps
    summing = torch.finfo(dtypes.accumulator(dtype)).eps / 2
    # Rounding errors add like a random walk. Tensor cores truncate, which adds a bias at each step.
    floor = (4 + 4 * math.sqrt(terms) + min(terms / 8, 4096)) * summing
    if tf32 and dtype != torch.float64:
        floor += 4 * _TF32_ROUNDING
    if terms > 1:  # a prologue's result can round the other way than the reference's
        floor += min(last_place, torch.finfo(torch.bfloat16).eps) / 32
    return last_place, floor


def _largest(expected: torch.Tensor) -> float:
    chunks = expected.reshape(-1).split(_CHUNK) if expected.numel() else ()
    return max((chunk.double().nan_to_num(0, 0, 0).abs().max().item() for chunk in chunks), default=0.0)


def _errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    got, wanted = actual.double(), expected.double()
    if not actual.is_floating_point() and not expected.is_floating_point():  # float64 drops the last bits of an int64
        return (actual != expected) * (got - wanted).abs().clamp(min=1)
    # A finite value that rounds to infinity is right too.
    same = (got == wanted) | (got.isnan() & wanted.isnan()) | (got.isinf() & (got == wanted.to(actual.dtype).double()))
    return torch.where(same, 0, (got - wanted).abs().nan_to_num(math.inf, math.inf))


class Comparison(NamedTuple):
    """The element that uses the most of its allowance, and how many pass theirs."""

    wrong: int
    size: int
    position: tuple[int, ...] = ()
    got: float = 0
    wanted: float = 0
    error: float = 0
    allowed: float = 0

    def __str__(self) -> str:
        return (
            f"{self.wrong} of {self.size} elements are off. The worst is at {self.position}: {self.got:.9g}, "
            f"expected {self.wanted:.9g}, off by {self.error:.3g} where {self.allowed:.3g} is allowed"
        )


def compare(
    actual: torch.Tensor,
    expected: torch.Tensor,
    terms: int = 1,
    precision: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    if terms < 1:
        raise ValueError(f"terms is {terms}; expected at least 1")
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {tuple(actual.shape)}; expected {tuple(expected.shape)}")
    tf32 = dtypes.resolve_precision(precision, actual.device) == "tf32"
    # PyTorch's setting says nothing of a narrow result, whose inputs are rarely fp32.
    relative, floor = tolerance(actual.dtype, terms, tf32 and (precision is not None or actual.dtype == torch.float32))
    rtol = relative if rtol is None else rtol
    if atol is None:
        smallest = torch.finfo(actual.dtype).tiny * relative if relative else 0
        atol = floor * _largest(expected) + smallest

    found, wrong, most = Comparison(0, actual.numel()), 0, -1.0
    chunks = zip(actual.reshape(-1).split(_CHUNK), expected.reshape(-1).split(_CHUNK), strict=True)
    for number, (got, wanted) in enumerate(chunks if actual.numel() else ()):
        wanted = wanted.to(got.device)
        errors, allowed = _errors(got, wanted), atol + rtol * wanted.double().abs().nan_to_num(0, 0)
        wrong += int((errors > allowed).sum())
        shares = (errors / allowed.clamp(min=_LEAST_ALLOWANCE)).nan_to_num(0, math.inf)
        if (share := shares[at := int(shares.argmax())].item()) > most:
            index = tuple(map(int, np.unravel_index(number * _CHUNK + at, actual.shape)))
            values = (tensor[at].item() for tensor in (got, wanted, errors, allowed))
            found, most = Comparison(0, actual.numel(), index, *values), share
    return found._replace(wrong=wrong)


def check(
    actual: Any,
    expected: Any,
    *,
    terms: int = 1,
    precision: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise `AssertionError` unless every `|actual - expected| <= atol + rtol * |expected|`.

    The defaults follow from the type of `actual`, the length of the sum (`terms`) and `precision`.
    Integers must be equal. NaN and infinity must be where `expected` has them. Tuples are compared
    member by member.
    """
    if isinstance(actual, tuple | list):
        if not isinstance(expected, tuple | list) or len(actual) != len(expected):
            raise AssertionError(f"there are {len(actual)} results, and expected is not a tuple of as many")
        for pair in zip(actual, expected, strict=True):
            check(*pair, terms=terms, precision=precision, rtol=rtol, atol=atol)
        return
    actual, expected = as_tensor("actual", actual).detach(), as_tensor("expected", expected).detach()
    if (found := compare(actual, expected, terms, precision, rtol, atol)).wrong:
        raise AssertionError(str(found))
