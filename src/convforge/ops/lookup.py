"""The first half of every call: gather its tensors, and find its `Call` with one dictionary lookup."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..fusion.binding import as_tensor
from ..fusion.capture import fingerprint
from ..problem import dtypes
from ..problem.strided import VECTOR_BYTES
from ..signatures import Request
from .call import Call
from .describe import Kept, describe
from .describer import Gathered

MAX_CALLS = 4096
_NOTHING = Kept()

_calls: dict[Hashable, Call] = {}


def _outs(out: Any) -> Sequence[torch.Tensor | None]:
    if isinstance(out, tuple | list):
        return [None if entry is None else as_tensor("out", entry) for entry in out]
    return [as_tensor("out", out)]


def _frozen(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else object()  # never found, so `describe` reports it


def _key(request: Request, tensors: list[torch.Tensor], ends: list[int]) -> list[Any] | None:
    """Also adds the fusions' tensors. None where a function must be traced at each call."""
    key: list[Any] = [request.operation, request.options, request.precision, request.out_dtype]
    known = True
    for fusion in request.fusions:
        if fusion is not None:
            code, captured = fingerprint(fusion.fn)
            known &= code is not None
            key.append(code)
            for operand in fusion.operands:
                if isinstance(operand, torch.Tensor):
                    tensors.append(operand)
                    key.append(None)
                else:
                    key.append(operand.hex() if type(operand) is float else (operand, type(operand)))
            tensors += captured
        key.append(len(tensors))
        ends.append(len(tensors))
    return key if known else None


def look_up(request: Request, kernel: str | None = None, kept: Kept = _NOTHING) -> tuple[Call, Gathered]:
    tensors = list(request.tensors)
    gathered = Gathered(tensors, [len(tensors)], () if request.out is None else _outs(request.out))
    parts = _key(request, tensors, gathered.ends)
    try:
        descriptions = [
            t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES, t.is_neg())
            for t in (*tensors, *gathered.outs)
        ]
    except RuntimeError as error:
        raise TypeError(f"a tensor has no plain strided memory, which is expected: {error}") from None
    if parts is None:
        return describe(request, gathered, kernel, kept)[0], gathered
    if request.precision is None and request.tensors and tensors[0].dtype is torch.float32:
        parts.append(dtypes.resolve_precision(None, tensors[0].device))
    key: Hashable = (kernel, kept, gathered.ends[0], *parts, *descriptions)
    try:
        call = _calls.get(key)
    except TypeError:  # an option holds a list
        key = (kernel, kept, gathered.ends[0], *map(_frozen, parts), *descriptions)
        call = _calls.get(key)
    if call is None:
        call, reusable = describe(request, gathered, kernel, kept)
        if reusable:
            if len(_calls) >= MAX_CALLS:  # programs and binaries have caches of their own
                _calls.clear()
            _calls[key] = call
    return call, gathered
