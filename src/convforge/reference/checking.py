"""Compare a result with its reference, element by element."""

import math
from typing import Any

import torch

from ..fusion.binding import as_tensor
from ..problem import dtypes

_TF32_ROUNDING = 2.0**-11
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


def _excess(actual: torch.Tensor, expected: torch.Tensor, rtol: float, atol: float) -> torch.Tensor:
    """How far each element is past its bound; negative or zero where it passes."""
    if not actual.is_floating_point() and not expected.is_floating_point() and not rtol and not atol:
        return (actual != expected) * (actual.double() - expected.double()).abs().clamp(min=1)
    got, wanted = actual.double(), expected.double()
    # A finite value that rounds to infinity is right too.
    same = (got == wanted) | (got.isnan() & wanted.isnan()) | (got.isinf() & (got == wanted.to(actual.dtype).double()))
    excess = (got - wanted).abs() - (atol + rtol * wanted.abs())
    return torch.where(same, 0, excess.nan_to_num(math.inf, math.inf))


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

    wrong, worst, position = 0, 0.0, 0
    chunks = zip(actual.reshape(-1).split(_CHUNK), expected.reshape(-1).split(_CHUNK), strict=True)
    for number, (got, wanted) in enumerate(chunks):
        excess = _excess(got, wanted.to(got.device), rtol, atol)
        if count := int((excess > 0).sum()):
            wrong += count
            if (most := excess.max().item()) > worst:
                worst, position = most, number * _CHUNK + int(excess.argmax())
    if wrong:
        index = tuple(int(i) for i in torch.unravel_index(torch.tensor(position), actual.shape))
        got, wanted = actual[index].item(), expected[index].item()
        raise AssertionError(
            f"{wrong} of {actual.numel()} elements are off. The worst is at {index}: {got:.9g}, expected {wanted:.9g}, "
            f"off by {abs(got - wanted):.3g} where {atol + rtol * abs(wanted):.3g} is allowed"
        )
