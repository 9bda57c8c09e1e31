"""The first half of every call: gather its tensors, and find its `Call` with one dictionary lookup."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_any_only

from ..fusion.binding import Fusion, as_writable
from ..fusion.capture import fingerprint
from ..problem import dtypes
from ..problem.strided import VECTOR_BYTES
from ..signatures import Request
from .call import Call
from .describe import Kept, describe
from .describer import Gathered, Outs

MAX_CALLS = 4096
_NOTHING = Kept()

_calls: dict[Hashable, Call] = {}
_in_graphs: set[Call] = set()


def _outs(out: Any) -> Outs:
    if isinstance(out, tuple | list):
        return [None if entry is None else as_writable("out", entry) for entry in out]
    return [as_writable("out", out)]


def _frozen(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else object()  # never found, so `describe` reports it


def _spelled_alike(a: Any, b: Any) -> bool:
    """Of equal options. 1.0 and True are equal to 1, and so find its call, though they are refused."""
    if isinstance(a, tuple | list):
        return all(map(operator.is_, a, b)) or all(map(_spelled_alike, a, b))
    return type(a) is type(b)


def _gather(fusions: Sequence[Fusion | None], tensors: list[torch.Tensor], ends: list[int], key: list[Any]) -> bool:
    """Add the fusions to the three lists. False where a function must be traced at each call."""
    known = True
    for fusion in fusions:
        if fusion is not None:
            fn, operands = fusion
            for operand in operands:
                if isinstance(operand, torch.Tensor):
                    tensors.append(operand)
                else:
                    key += (len(tensors), operand.hex() if type(operand) is float else (operand, type(operand)))
            code, captured = fingerprint(fn)
            known = known and code is not None
            key += (len(ends), len(operands), code, torch.get_default_dtype())  # in which an integer meets a float
            tensors += captured
        ends.append(len(tensors))
    return known


def _keep_constants(call: Call) -> None:
    """The cache may drop a call while another stream, or a CUDA graph, has yet to read its constants."""
    if torch.cuda.is_current_stream_capturing():
        _in_graphs.add(call)
    else:
        for constant in call.constants:
            constant.record_stream(torch.cuda.current_stream(call.device))


def key_of(tensors: Sequence[torch.Tensor | None], parts: list[Any]) -> Hashable:
    """`parts`, to which it adds all that a call depends on in each tensor."""
    try:
        for t in tensors:
            if t is None:
                parts.append(None)
            else:
                start = t.data_ptr()
                parts += (t.shape, t.stride(), t.dtype, t.device, start % VECTOR_BYTES if start else None, t.is_neg())
    except RuntimeError as error:
        raise TypeError(f"a tensor is sparse, nested or under torch.func; expected strided memory ({error})") from None
    if forward_ad._current_level >= 0:
        if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
            raise ValueError("a tensor has a tangent; expected none, since only reverse-mode autograd is supported")
    return tuple(parts)


def look_up(
    request: Request, kernel: str | None = None, kept: Kept = _NOTHING
) -> tuple[Call, list[torch.Tensor], Outs]:
    """The call, its tensors up to the results, and its `out`. This runs at every call, so it builds little."""
    operation, own, fusions, options, precision, out_dtype, out = request
    if precision is None and own and own[0].dtype is torch.float32:
        precision = dtypes.resolve_precision(None, own[0].device)
    tensors, outs = list(own), () if out is None else _outs(out)
    parts: list[Any] = [operation, options, precision, out_dtype, kernel, kept, len(own)]
    named = len(parts)
    ends = [len(own)] if any(fusions) else None
    known = ends is None or _gather(fusions, tensors, ends, parts)
    key = key_of((*tensors, *outs) if outs else tensors, parts)
    try:
        call = _calls.get(key)
    except TypeError:  # an option holds a list
        key = (_frozen(parts[:named]), *parts[named:])
        call = _calls.get(key)
    if call is None or not (call.options is options or _spelled_alike(options, call.options)):
        gathered = Gathered(tensors, ends or [len(own)] * (len(fusions) + 1), outs)
        call, reusable = describe(request, gathered, kernel, kept)
        # An int that is held in a tensor can change under the same key.
        if known and reusable and not tree_any_only(torch.Tensor, lambda _: True, options):
            if len(_calls) >= MAX_CALLS:  # programs and binaries have caches of their own
                _calls.clear()
            _calls[key] = call
    if call.constants:
        tensors += call.constants
        if call.device.type == "cuda":
            _keep_constants(call)
    return call, tensors, outs
