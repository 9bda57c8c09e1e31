"""Backward weight: [channels of dy] x [taps and channels of x], summed over the pixels.

A step is one box of pixels. The tile's columns are chunks, each a few channels under one tap, so a
layer with few channels still fills a wide tile and reads dy once for several taps. With a halo,
they are a run of taps along the last axis, and x is read once too.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...runtime.gluon import as_box, sync_warps, tma_load, widened
from ..common import taps
from ..common.access import unravel
from . import pieces, pipeline
from .pipeline import Config, Ring, Stages
from .weight_result import PIECE_GAP, Filter, store_piece, store_whole


class WeightJob(NamedTuple):
    result: Filter
    cuts: pieces.Cuts
    partial: Any  # a pointer to the pieces; None where every tile is whole
    axes: Any
    halo: Any  # constant: the last axis, which the tensor maps then have first; or None
    overhangs: Any  # whether any box passes the end of dy
    dy: Any  # tensor map [N, spatial..., G * filters]
    x: Any  # tensor map [N, spatial..., G * channels]


class Item(NamedTuple):
    group: Any
    row: Any
    chunk: Any
    first_box: Any
    boxes: Any
    place: Any


@gluon.jit
def _count(job: WeightJob) -> gl.tensor:
    return pieces.count(job.cuts)


@gluon.jit
def _locate(job: WeightJob, number: gl.tensor, C: Config) -> gl.tuple:
    tile, first, boxes, place = pieces.locate(job.cuts, number)
    group, row_tile, column_tile = unravel(tile, job.result.counts)
    return Item(group, row_tile * C.m, column_tile * (C.n // C.slice_width), first, boxes, place), boxes


@gluon.jit
def _chunk_offset(job: WeightJob, item: Item, i: gl.constexpr, C: Config) -> gl.tuple:
    """Where a chunk lies in x, for the box at the origin. Those past the last repeat it, and are never stored."""
    digits = unravel(gl.minimum(item.chunk + i, job.result.last_chunk), job.result.chunks)
    offset = ()
    for axis in gl.static_range(1, len(job.axes)):
        offset += (digits[axis] * job.axes[axis].move.value - job.axes[axis].shift,)
    return offset + (item.group * job.result.channels + digits[0] * C.slice_width,)


@gluon.constexpr_function
def _chunks_before(widths: Any, piece: int, width: int) -> int:
    return sum(int(getattr(w, "value", w)) for w in list(widths)[:piece]) // width


@gluon.jit
def _load_x(
    job: WeightJob,
    origin: gl.tuple,
    offset: gl.tuple,
    ready: gl.shared_memory_descriptor,
    to: gl.shared_memory_descriptor,
) -> None:
    corner = (origin[0],)
    for axis in gl.static_range(1, len(origin)):
        corner += (origin[axis] * job.axes[axis].step + offset[axis - 1],)
    tma_load(job.x, taps.outermost(corner, job.halo) + (offset[-1],), ready, to)


@gluon.jit
def _load(job: WeightJob, item: Item, ring: Ring, step: gl.tensor, C: Config) -> gl.tensor:
    offsets = (_chunk_offset(job, item, 0, C),)
    for i in gl.static_range(1, C.n // C.slice_width if job.halo is None else 1):
        offsets += (_chunk_offset(job, item, i, C),)
    for j in range(item.boxes):
        origin = taps.box_origin(job.axes, item.first_box + j)
        slot, ready = pipeline.acquire(ring, step + j, C)
        corner = taps.outermost(origin, job.halo) + (item.group * job.result.filters + item.row,)
        tma_load(job.dy, corner, ready, as_box(ring.a.index(slot), job.dy))
        if job.halo is not None:
            _load_x(job, origin, offsets[0], ready, as_box(ring.b[0].index(slot * C.slabs), job.x))
        else:
            for piece in gl.static_range(len(C.widths)):
                chunks = as_box(ring.b[piece].index(slot), job.x, C.widths[piece] // C.slice_width)
                for i in gl.static_range(C.widths[piece] // C.slice_width):
                    offset = offsets[_chunks_before(C.widths, piece, C.slice_width) + i]
                    _load_x(job, origin, offset, ready, chunks.index(i))
    return step + item.boxes


@gluon.jit
def _trim(job: WeightJob, item: Item, j: gl.tensor, ring: Ring, slot: gl.tensor, C: Config) -> gl.tensor:
    """Past its end dy is zero but x may not be, and zero times NaN would reach taps that never read it.

    Such rows of x are cleared. Along a halo other taps need them, so those slabs are not multiplied.
    """
    live = gl.to_tensor(C.parts)
    if job.overhangs != 0:
        origin, crosses = taps.box_origin(job.axes, item.first_box + j), False
        for i in gl.static_range(1, len(origin) - (job.halo is not None)):
            crosses |= origin[i] + (1 << job.axes[i].log_box) > job.axes[i].length
        if crosses:
            lanes: gl.constexpr = C.slice_width // 8
            layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 // lanes, lanes], [gl.num_warps(), 1], [1, 0])
            offsets = taps.box_offsets(job.axes, gl.arange(0, C.slab_rows, gl.SliceLayout(1, layout))[:, None])
            inside = True
            for i in gl.static_range(1, len(origin)):
                inside &= origin[i] + offsets[i] < job.axes[i].length
            for slab in range(C.slabs):
                for piece in gl.static_range(len(ring.b)):
                    x = ring.b[piece].index(slot * C.slabs + slab)
                    x.store(gl.where(inside, x.load(layout), 0.0))
            hopper.fence_async_shared()
            sync_warps()
        live = job.axes[-1].length - origin[-1]
    return live


@gluon.jit
def _operands(
    job: WeightJob, ring: Ring, slot: gl.tensor, slab: gl.constexpr, piece: gl.constexpr, C: Config
) -> gl.tuple:
    if job.halo is None:
        dy, x = ring.a.index(slot), ring.b[piece].index(slot)
    else:  # for one slab of dy, the next slab of x is the next tap
        dy = ring.a.index(slot).slice(slab * C.slab_rows, C.slab_rows)
        first = ring.b[0].index(slot * C.slabs + slab + _chunks_before(C.widths, piece, C.slice_width))
        x = widened(first, C.slab_rows, C.widths[piece])
    return dy.permute((1, 0)), x


@gluon.jit
def _finish(job: WeightJob, item: Item, slices: gl.tuple, own: gl.tuple, lap: gl.tensor, C: Config) -> None:
    if job.result.targets is not None and item.place < 0:
        store_whole(job.result, slices, item.group, item.row, item.chunk, C)
    if job.partial is not None and item.place >= 0:
        store_piece(job.result, slices, job.partial + item.place * (C.m * C.n + PIECE_GAP), item.row, item.chunk, C)


@gluon.jit
def weight_gemm(job: WeightJob, C: Config) -> None:
    a = pipeline.matrices(job.dy, C.stages, C.k, C.m)
    if job.halo is None:
        b = [pipeline.matrices(job.x, C.stages, C.k, width) for width in C.widths]
    else:
        b = (pipeline.matrices(job.x, C.stages * C.slabs, C.slab_rows, C.slice_width),)
    pipeline.run(Stages(_count, _locate, _load, None, _trim, _operands, _finish), job, a, b, ((), ()), C)
