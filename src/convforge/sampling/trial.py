"""Run one case between guard bytes: once against the reference, and twice more on noise for the same bits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .. import signatures
from ..cases import NORMS
from ..ops.lookup import look_up
from ..problem import dtypes
from ..problem.strided import VECTOR_BYTES, extent
from ..reference import check
from .samples import Sample

_NAN = 0xFF  # in every floating type


class _Fenced:
    """A tensor of the same description as `like`, in a buffer whose other bytes are known. They include its gaps."""

    def __init__(self, like: torch.Tensor, device: torch.device, guard: int) -> None:
        self.like, self.start = like, guard + like.data_ptr() % VECTOR_BYTES
        self.end = self.start + extent(like.shape, like.stride()) * like.itemsize
        self.sent = torch.empty(self.end + guard, dtype=torch.uint8)
        self.buffer = torch.empty_like(self.sent, device=device)
        self.tensor = self.buffer[self.start : self.end].view(like.dtype).as_strided(like.shape, like.stride())

    def _bytes_in(self, buffer: torch.Tensor) -> torch.Tensor:
        """Those of each distinct element."""
        size, strides = self.like.itemsize, self.like.stride()
        shape = [length if stride else 1 for length, stride in zip(self.like.shape, strides, strict=True)]
        return buffer.as_strided((*shape, size), (*(stride * size for stride in strides), 1), self.start)

    def send(self, fill: int, values: torch.Tensor | None) -> None:
        own = self._bytes_in(self.sent.fill_(fill))
        if values is not None:
            own.copy_(_as_bytes(values[tuple(map(slice, own.shape[:-1]))]))
        self.buffer.copy_(self.sent)

    def receive(self, written: bool) -> torch.Tensor:
        """The bytes of its elements."""
        found = self.buffer.to("cpu", copy=True)
        if written:
            self._bytes_in(self.sent).copy_(self._bytes_in(found))
        if not torch.equal(found, self.sent):
            first = int((found != self.sent).byte().argmax()) - self.start
            raise AssertionError(f"a stray write, at byte {first} of a tensor of shape {tuple(self.like.shape)}")
        return self._bytes_in(found)


def _as_bytes(values: torch.Tensor) -> torch.Tensor:
    return values.new_empty(*values.shape, 1).copy_(values[..., None]).view(torch.uint8)


def _noise(like: torch.Tensor) -> torch.Tensor:
    """Sums of integers would have the same bits in any order."""
    return torch.randn(like.shape).to(like.dtype) if like.is_floating_point() else like


def _judge(sample: Sample, results: Sequence[torch.Tensor], outs: Sequence[torch.Tensor]) -> None:
    divides = sample.call.startswith("avg") and sample.options["divisor_override"] != 4
    for found, out, wanted in zip(results, outs, tree_leaves(sample.reference()), strict=True):
        dtype = torch.uint8 if out.dtype == torch.bool else out.dtype  # so that a byte which was not written shows
        found = found.contiguous().view(-1).view(dtype).view(out.shape)
        if divides:  # each share is rounded, and they may cancel
            largest = 128 if sample.args[0].dtype == torch.int8 else 4
            check(found, wanted, atol=16 * largest * torch.finfo(dtypes.accumulator(dtype)).eps, precision="ieee")
        elif sample.call in NORMS:  # the terms of a result are up to 100 times larger than 1, and may cancel
            check(found, wanted, atol=256 * torch.finfo(dtypes.accumulator(dtype)).eps, precision="ieee")
        else:
            check(found, wanted.to(dtype), rtol=0, atol=0)


def try_case(sample: Sample, kernel: str | None, device: torch.device, guard: int) -> None:
    """Raises `AssertionError` for a wrong value, a stray write or other bits."""
    outs = tree_leaves(sample.options.get("out", sample.args[0]))
    operands = [t for t in tree_leaves((sample.args, sample.given(out=None).options)) if isinstance(t, torch.Tensor)]
    inputs = {id(t): t for t in operands + outs * ("beta" in sample.options)}
    fences = {id(t): _Fenced(t, device, guard) for t in (*operands, *outs)}
    placed = sample.mapped(lambda tensor: fences[id(tensor)].tensor)

    def run(launch: Any, fill: int, values: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        for key, fence in fences.items():
            fence.send(fill, values.get(key))
        launch()
        found = {key: fence.receive(any(fence.like is out for out in outs)) for key, fence in fences.items()}
        return [found[id(out)] for out in outs]

    _judge(sample, run(placed.plan(kernel=kernel), _NAN, inputs), outs)

    # The public call takes its workspace from PyTorch. Here that is fenced too, and starts with other contents.
    call, tensors, places = look_up(getattr(signatures, sample.call)(*placed.args, **placed.options), kernel)
    program: Any = call.program
    workspace = _Fenced(torch.empty(max(program.workspace_bytes, 1), dtype=torch.uint8, device="meta"), device, guard)
    noise, bits = {key: _noise(tensor) for key, tensor in inputs.items()}, []
    for fill in (_NAN, 0):
        workspace.send(fill, None)
        bits += [
            run(lambda: program.runner([*tensors, *places], call.numbers, call.bits, workspace.tensor), fill, noise)
        ]
        workspace.receive(True)
    if not all(map(torch.equal, *bits)):
        raise AssertionError("a second run on the same inputs gave other bits")
