"""The banded kernels' entry in Gluon. A warp multiplies its own groups, and a tile changes layout on its way there."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ...runtime.gluon import copy_async
from ..common.access import View, address, load
from ..common.fragments import shuffle
from . import runs
from .layouts import Spread
from .segments import Job, Tools, by_segment


@gluon.constexpr_function
def _along(layout: Any, axis: int) -> gl.SliceLayout:
    inner, outer = (other for other in range(3) if other != axis)
    return gl.SliceLayout(inner, gl.SliceLayout(outer, layout))


@gluon.jit
def _grid(like: gl.tensor) -> gl.tuple:
    layout: gl.constexpr = like.type.layout
    first = gl.arange(0, like.shape[0], _along(layout, 0))[:, None][:, :, None]
    second = gl.arange(0, like.shape[1], _along(layout, 1))[None, :][:, :, None]
    return first, second, gl.arange(0, like.shape[2], _along(layout, 2))[None, :][:, None, :]


@gluon.jit
def _convert(value: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(value, like.type.layout)


@gluon.jit
def _innermost(value: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return value if AXIS == 2 else value.permute(0, 2, 1)


@gluon.jit
def _shuffle(operand: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """Along its 32 terms."""
    terms = _innermost(operand, AXIS)
    return _innermost(shuffle(terms.reshape(terms.shape[1], terms.shape[2])).reshape(terms.shape), AXIS)


@gluon.jit
def _multiply(left: gl.tensor, right: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return mma_v2(left, right, sums)


@gluon.jit
def _multiply_shuffled(left: gl.tensor, right: gl.tensor, sums: gl.tensor) -> gl.tensor:
    left = gl.convert_layout(_shuffle(left, 2), gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)
    right = gl.convert_layout(_shuffle(right, 1), gl.DotOperandLayout(1, sums.type.layout, 2), assert_trivial=True)
    return mma_v2(left, right, sums)


@gluon.jit
def _pack(right: gl.tensor) -> gl.tensor:
    halves = right.permute(0, 2, 1).to(gl.uint16, bitcast=True)
    low, high = halves.reshape(halves.shape[0], halves.shape[1], halves.shape[2] // 2, 2).split()
    return low.to(gl.uint32) | (high.to(gl.uint32) << 16)


@gluon.jit
def _unpack(words: gl.tensor, like: gl.tensor) -> gl.tensor:
    halves = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16))
    halves = halves.reshape(words.shape[0], words.shape[1], 2 * words.shape[2])
    return _convert(halves.permute(0, 2, 1).to(like.dtype, bitcast=True), like)


@gluon.jit
def _slot(ring: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.index((turn.to(gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def _send(
    ring: gl.shared_memory_descriptor, turn: gl.tensor, view: View, index: gl.tuple, inside: gl.tuple
) -> gl.tensor:
    if ring is None:
        held = load(view, index, inside)
    else:
        pointer, mask = address(view, index, inside)
        copy_async(_slot(ring, turn), pointer, mask)
        async_copy.commit_group()
        held = 0
    return held


@gluon.jit
def _receive(
    ring: gl.shared_memory_descriptor, turn: gl.tensor, held: gl.tensor, like: gl.tensor, LATER: gl.constexpr
) -> gl.tensor:
    if ring is not None and LATER is not None:
        async_copy.wait_group(LATER)
    return held if ring is None else _slot(ring, turn).load(like.type.layout)


@gluon.jit
def _settle(ring: gl.shared_memory_descriptor) -> None:
    if ring is not None:
        async_copy.wait_group(0)


@gluon.jit
def _ring(like: gl.tensor, SLOTS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(like.dtype, [SLOTS, like.shape[0], like.shape[1], like.shape[2]], LAYOUT)


@gluon.jit
def banded(BODY: gl.constexpr, job: Job, args: gl.tuple, SHAPES: gl.constexpr, spread: Spread) -> None:
    left, right = gl.full(SHAPES[2], 0, job.a.dtype, spread.left), gl.full(SHAPES[3], 0, job.a.dtype, spread.right)
    if spread.shuffled:
        left, right = _shuffle(left, 2), _shuffle(right, 1)
    if spread.sources is None:
        sources = by_segment(left.permute(0, 2, 1) if spread.transposed else left, job.shape.window)
    else:
        sources = gl.full(SHAPES[0], 0, job.a.dtype, spread.sources)
    if spread.results is None:
        results = by_segment(right, job.shape.block)
    else:
        results = gl.full(SHAPES[1], 0, job.a.dtype, spread.results)
    sums = gl.full(SHAPES[4], 0, gl.float32, spread.sums)
    filters = None if spread.filters is None else gl.full(SHAPES[5], 0, job.a.dtype, spread.filters)
    multiply: gl.constexpr = _multiply_shuffled if spread.shuffled else _multiply
    first = None if spread.rings[0] is None else _ring(sources, spread.ahead + 1, spread.rings[0])
    if spread.run is not None:
        second = gl.allocate_shared_memory(job.a.dtype, spread.run, gl.NVMMASharedLayout(64, 16, 2))
    else:
        second = None if spread.rings[1] is None else _ring(results, spread.ahead + 1, spread.rings[1])
    multiply_run: gl.constexpr = runs.multiply_all if spread.wgmma else runs.multiply_each
    BODY(
        job,
        Tools(
            *(sources, results, left, right, sums),
            filters,
            *(_grid, _convert, multiply),
            spread.ahead,
            first,
            second,
            *(_send, _receive, runs.send, multiply_run, _settle, _pack, _unpack),
        ),
        *args,
    )
