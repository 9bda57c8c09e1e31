"""Backward weight: [channels of dy] x [taps and channels of x], summed over one slice of the pixels.

A step is one box of pixels. The tile's columns are chunks, each a few channels under one tap, so a
layer with few channels still fills a wide tile and reads dy once for several taps.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...runtime.gluon import as_box, sync_warps
from ..common import taps
from ..common.access import Hook, divide, finish, unravel
from ..common.splits import Split, slice_of
from . import pipeline
from .pipeline import Config, Ring, Stages


class WeightJob(NamedTuple):
    items: Any
    counts: Any  # divisors: slices, groups, row tiles, column tiles
    chunks: Any  # divisors: chunks of one tap's channels, then taps along each axis
    axes: Any
    split: Split
    overhangs: Any  # whether any box passes the end of dy
    dy: Any  # tensor map [N, spatial..., G * filters]
    x: Any  # tensor map [N, spatial..., G * channels]
    last_chunk: Any
    filters: Any
    channels: Any
    blocks: Any  # divisors: the filters and the channels of one of the merged groups; or None
    groups: Any  # before merging
    epilogue: Hook
    targets: Any


class Item(NamedTuple):
    part: Any
    group: Any
    row: Any
    chunk: Any
    first_box: Any
    boxes: Any


@gluon.jit
def _locate(job: WeightJob, number: gl.tensor, C: Config) -> gl.tuple:
    part, group, row_tile, column_tile = unravel(number, job.counts)
    first, boxes = slice_of(job.split, part)
    return Item(part, group, row_tile * C.m, column_tile * (C.n // C.slice_width), first, boxes), boxes


@gluon.jit
def _chunk_offset(job: WeightJob, item: Item, i: gl.constexpr, C: Config) -> gl.tuple:
    """Where a chunk lies in x, for the box at the origin. Those past the last repeat it, and are never stored."""
    digits = unravel(gl.minimum(item.chunk + i, job.last_chunk), job.chunks)
    offset = ()
    for axis in gl.static_range(1, len(job.axes)):
        offset += (digits[axis] * job.axes[axis].move.value - job.axes[axis].shift,)
    return offset + (item.group * job.channels + digits[0] * C.slice_width,)


@gluon.constexpr_function
def _chunks_before(widths: Any, piece: int, width: int) -> int:
    return sum(int(getattr(w, "value", w)) for w in list(widths)[:piece]) // width


@gluon.jit
def _load(job: WeightJob, item: Item, ring: Ring, step: gl.tensor, me: gl.constexpr, C: Config) -> gl.tensor:
    offsets = ()
    for i in gl.static_range(C.n // C.slice_width):
        offsets += (_chunk_offset(job, item, i, C),)
    for j in range((me - step) & (C.producers - 1), item.boxes, C.producers):
        origin = taps.box_origin(job.axes, item.first_box + j)
        slot, ready = pipeline.acquire(ring, step + j, C)
        corner = origin + (item.group * job.filters + item.row,)
        tma.async_copy_global_to_shared(job.dy, corner, ready, as_box(ring.a.index(slot), job.dy))
        for piece in gl.static_range(len(C.widths)):
            chunks = as_box(ring.b[piece].index(slot), job.x, C.widths[piece] // C.slice_width)
            for i in gl.static_range(C.widths[piece] // C.slice_width):
                offset = offsets[_chunks_before(C.widths, piece, C.slice_width) + i]
                at = (origin[0],)
                for axis in gl.static_range(1, len(origin)):
                    at += (origin[axis] * job.axes[axis].step + offset[axis - 1],)
                tma.async_copy_global_to_shared(job.x, at + (offset[-1],), ready, chunks.index(i))
    return step + item.boxes


@gluon.jit
def _clear_overhang(job: WeightJob, item: Item, j: gl.tensor, ring: Ring, slot: gl.tensor, C: Config) -> None:
    """Past its end dy is zero but x may not be, and zero times NaN would reach taps that never read it."""
    if job.overhangs != 0:
        origin = taps.box_origin(job.axes, item.first_box + j)
        crosses = False
        for i in gl.static_range(1, len(origin)):
            crosses |= origin[i] + (1 << job.axes[i].log_box) > job.axes[i].length
        if crosses:
            lanes: gl.constexpr = C.slice_width // 8
            layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 // lanes, lanes], [gl.num_warps(), 1], [1, 0])
            offsets = taps.box_offsets(job.axes, gl.arange(0, C.k, gl.SliceLayout(1, layout))[:, None])
            inside = True
            for i in gl.static_range(1, len(origin)):
                inside &= origin[i] + offsets[i] < job.axes[i].length
            for piece in gl.static_range(len(C.widths)):
                x = ring.b[piece].index(slot)
                x.store(gl.where(inside, x.load(layout), 0.0))
            hopper.fence_async_shared()
            sync_warps()


@gluon.jit
def _finish(job: WeightJob, item: Item, slices: gl.tuple, own: gl.tuple, lap: gl.tensor, C: Config) -> None:
    layout: gl.constexpr = slices[0].type.layout
    rows = item.row + gl.arange(0, C.m, gl.SliceLayout(1, layout))[:, None]
    for i in gl.static_range(len(slices)):
        digits = unravel(item.chunk + i, job.chunks)
        columns = digits[0] * C.slice_width + gl.arange(0, C.slice_width, gl.SliceLayout(0, layout))[None, :]
        first, inside = item.part * job.groups, (True, rows < job.filters, columns < job.channels)
        if job.blocks is None:
            index = (first + item.group, rows, columns)
        else:  # only the blocks on the diagonal are wanted
            own, row = divide(rows, job.blocks[0])
            other, column = divide(columns, job.blocks[1])
            index = (first + item.group * divide(job.filters, job.blocks[0])[0] + own, row, column)
            inside = (True, inside[1], inside[2] & (own == other))
        for axis in gl.static_range(1, len(digits)):
            index, inside = index + (digits[axis],), inside + (True,)
        finish(job.epilogue, job.targets, (slices[i],), index, inside, index)


@gluon.jit
def weight_gemm(job: WeightJob, C: Config) -> None:
    like = [job.x for _ in C.widths]
    pipeline.run(Stages(_locate, _load, None, _clear_overhang, _finish), job, job.dy, like, ((), ()), C)
