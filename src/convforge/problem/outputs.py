"""The types of a call's results, from `out_dtype`, `out` and what its function returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import dtypes


class Member(NamedTuple):
    """One of a function's results."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    summed: tuple[int, ...] | None  # None if it is no sum
    kind: str = "sum"  # or "mean"; or "moments", as in `Result`, whose shape starts with 2


def per_member(argument: str, value: Any, count: int) -> Sequence[Any]:
    if value is None:
        return [None] * count
    entries = value if isinstance(value, tuple | list) else [value]
    if len(entries) != count:
        raise ValueError(f"{argument} has {len(entries)} entries; expected {count}, one for each result")
    return entries


def split_off_indices(outs: Sequence[Any], members: int, return_indices: bool) -> tuple[Sequence[Any], Any]:
    """`out` may end with one more entry, for the indices."""
    return (outs[:-1], outs[-1]) if return_indices and len(outs) == members + 1 else (outs, None)


def result_types(
    members: Sequence[Member], defaults: Sequence[torch.dtype], out_dtype: Any, outs: Sequence[torch.Tensor | None]
) -> list[torch.dtype]:
    """A single `out_dtype` is for every member but the sums, which keep the type that they are added in."""
    if out_dtype is not None and not isinstance(out_dtype, tuple | list):
        dtypes.require("out_dtype", out_dtype)
        out_dtype = [out_dtype if member.summed is None else None for member in members]
    types = []
    for member, default, asked, out in zip(
        members, defaults, per_member("out_dtype", out_dtype, len(members)), outs, strict=True
    ):
        if out is not None and asked not in (None, out.dtype):
            raise TypeError(f"out is {dtypes.name(out.dtype)}; expected out_dtype, {asked!r}")
        argument, asked = ("out_dtype", asked) if out is None else ("the dtype of out", out.dtype)
        if member.summed is not None:
            types.append(
                dtypes.require(f"for a sum, {argument}", member.dtype if asked is None else asked, (member.dtype,))
            )
        else:
            types.append(dtypes.require(argument, default if asked is None else asked))
    return types


def epilogue_defaults(members: Sequence[Member], dtype: torch.dtype) -> list[torch.dtype]:
    return [torch.bool if member.dtype == torch.bool else dtype for member in members]


def stored_types(out_dtype: Any, outs: Sequence[Any], default: torch.dtype | None = None) -> list[Any]:
    """As far as they are known before the function has run: one type for all results, or one for each."""
    asked = list(out_dtype) if isinstance(out_dtype, tuple | list) else [out_dtype] * max(len(outs), 1)
    given = [*outs, *[None] * len(asked)]
    return [(dtype or default) if out is None else out.dtype for dtype, out in zip(asked, given, strict=False)] or [
        None
    ]


def value_type(wide: torch.dtype, default: torch.dtype, stored: Sequence[Any]) -> torch.dtype:
    """The type that a function sees on its value: half precision only if it would be stored as that."""
    return default if default in dtypes.HALF and stored[0] in (default, torch.bool) else wide


def require_bias(bias: torch.Tensor, channels: int, dtype: torch.dtype) -> None:
    if bias.shape != (channels,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}; expected ({channels},), one value for each channel")
    accepted = (
        (torch.int32, torch.int8, *dtypes.HALF) if dtype == torch.int8 else dtypes.HALF if dtype in dtypes.FP8 else ()
    )
    dtypes.require("the dtype of bias", bias.dtype, tuple(dict.fromkeys((dtype, *accepted, torch.float32))))
