"""A call of one of ATen's operators, in our terms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...cases import DTYPES, Case, standard_layouts
from ...problem import dtypes
from ...problem.window import Window
from ...signatures import Request

SHORT_NAMES = {getattr(torch, name): short for short, name in DTYPES.items()}
FIRST_MADE = -1  # as a place: the first part's result


class Declined(Exception):
    """PyTorch keeps the call. If it is a faulty one, PyTorch thereby raises its own error."""


class Part(NamedTuple):
    """What makes some of the call's results."""

    direction: str  # empty if only later parts read what it makes
    request: Request
    places: tuple[int, ...]  # of the request's tensors among the call's arguments


class Translation(NamedTuple):
    case: Case | str  # in words, if no list could hold it
    parts: Sequence[Part | None]  # None for a result that is not wanted
    refusal: str | None  # by the fixed rule
    unbatched: bool = False  # the requests have a batch of one, which the results must lose
    # From the arguments and the parts' results, the operator's. A replay repeats only the shapes of what it adds,
    # and a bias's gradient.
    finish: Any = None
    backward: Any = None  # from the results, the operator and the arguments of the call that autograd will make


def require_real(*tensors: torch.Tensor | None) -> None:
    """Of one floating type, and not empty."""
    first, *others = (tensor for tensor in tensors if tensor is not None)
    if first.dtype not in dtypes.REAL:
        raise Declined(f"it is {dtypes.name(first.dtype)}")
    if any((other.dtype, other.device) != (first.dtype, first.device) for other in others):
        raise Declined("its tensors differ in type or device")
    if not all(tensor.numel() for tensor in (first, *others)):
        raise Declined("a tensor is empty")


def per_axis(values: Any, rank: int) -> tuple[Any, ...]:
    """ATen lets one value stand for every axis."""
    values = tuple(values) if isinstance(values, tuple | list) else (values,)
    return values * rank if len(values) == 1 else values


def listed(op: str, x: torch.Tensor, filters: int, groups: int, window: Window, last: bool, **more: Any) -> Case:
    """As a list of problems has it."""
    axes = [(a.filter, a.stride, a.dilation, a.left, max(a.right, a.reach - a.left - a.input)) for a in window]
    if op == "conv_transpose":
        axes = [(a.filter, a.stride, a.dilation, a.left, a.left) for a in window]
    n, c, *lengths = x.shape
    fields: Any = (SHORT_NAMES[x.dtype], n, c, filters, groups, tuple(lengths), *zip(*axes, strict=True))
    return Case(op, "", *fields, op=op, layouts=standard_layouts(op, len(window), last), **more)  # type: ignore[misc]
