"""The banded kernels' entry for the interpreter, which has no Gluon. On a GPU it would be five times slower."""

import triton
import triton.language as tl

from ..common.access import View, load
from .segments import Job, Tools


@triton.jit
def _grid(like: tl.tensor) -> tl.tuple:
    first, second, third = tl.arange(0, like.shape[0]), tl.arange(0, like.shape[1]), tl.arange(0, like.shape[2])
    return first[:, None, None], second[None, :, None], third[None, None, :]


@triton.jit
def _multiply(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return tl.dot(left.to(tl.float32), right.to(tl.float32), sums, input_precision="ieee")


@triton.jit
def _send(ring: None, turn: tl.tensor, view: View, index: tl.tuple, inside: tl.tuple) -> tl.tensor:
    return load(view, index, inside)


@triton.jit
def _receive(ring: None, turn: tl.tensor, held: tl.tensor, like: tl.tensor, LATER: tl.constexpr) -> tl.tensor:
    return held


@triton.jit
def _unchanged(value: tl.tensor, like: tl.tensor = None) -> tl.tensor:
    return value


@triton.jit
def banded(BODY: tl.constexpr, job: Job, args: tl.tuple, SHAPES: tl.constexpr, _: tl.constexpr) -> None:
    sources, results, left, right, sums, filters = (tl.zeros(shape, tl.float32) for shape in SHAPES)
    blanks, same = (sources, results, left, right, sums, filters), _unchanged
    tools = (_grid, same, _multiply, 1, None, None, _send, _receive, None, None, same, same, same)
    BODY(job, Tools(*blanks, *tools), *args)
