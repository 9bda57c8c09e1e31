"""Backward weight: [channels of dy] x [taps and channels of x], summed over the pixels.

A step is one box of pixels. The tile's columns are chunks, each a few channels under one tap, so a
layer with few channels still fills a wide tile and reads dy once for several taps. There is a kernel
for each way of filling a slot:

    chunks      a copy of x for each chunk
    halo        the chunks are a run of taps along the last axis, so x is read once too
    transposed  as chunks, for TF32, whose copies wgmma cannot read as they arrive
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...runtime.gluon import as_box, tma_load, widened
from ..common import taps
from ..common.access import unravel
from ..common.fragments import operand_layout
from . import overhang, pipeline, stream_k, transposing
from .pipeline import Config, Ring, Stages
from .weight_result import PIECE_GAP, Filter, store_piece, store_whole


class WeightJob(NamedTuple):
    result: Filter
    cuts: stream_k.StreamK
    partial: Any  # a pointer to the pieces; None where every tile is whole
    axes: Any
    order: Any  # constants: of the axes in the tensor maps
    overhangs: Any  # whether any box passes the end of dy, where x goes on
    dy: Any  # tensor map [N, spatial..., G * filters] or [N, spatial..., G, filters]
    x: Any  # likewise


class Item(NamedTuple):
    group: Any
    row: Any
    chunk: Any
    first_box: Any
    boxes: Any
    place: Any


@gluon.jit
def _count(job: WeightJob) -> gl.tensor:
    return stream_k.count(job.cuts)


@gluon.jit
def _locate(job: WeightJob, number: gl.tensor, C: Config) -> gl.tuple:
    tile, first, boxes, place = stream_k.locate(job.cuts, number)
    group, row_tile, column_tile = unravel(tile, job.result.counts)
    return Item(group, row_tile * C.m, column_tile * (C.n // C.slice_width), first, boxes, place), boxes


@gluon.jit
def _chunk_offset(job: WeightJob, item: Item, i: gl.constexpr, C: Config) -> gl.tuple:
    """Where a chunk lies in x, for the box at the origin. Those past the last repeat it, and are never stored."""
    digits = unravel(gl.minimum(item.chunk + i, job.result.last_chunk), job.result.chunks)
    offset = ()
    for axis in gl.static_range(1, len(job.axes)):
        offset += (digits[axis] * job.axes[axis].move.value - job.axes[axis].shift,)
    return offset + pipeline.channel_corner(
        job.x, len(job.axes), item.group, job.result.channels, digits[0] * C.slice_width
    )


@gluon.constexpr_function
def _chunks_before(widths: Any, piece: int, width: int) -> int:
    return sum(int(getattr(w, "value", w)) for w in list(widths)[:piece]) // width


@gluon.jit
def _load_x(
    job: WeightJob,
    origin: gl.tuple,
    offset: gl.tuple,
    full: gl.shared_memory_descriptor,
    to: gl.shared_memory_descriptor,
) -> None:
    corner = (origin[0],)
    for axis in gl.static_range(1, len(origin)):
        corner += (origin[axis] * job.axes[axis].step + offset[axis - 1],)
    tma_load(job.x, taps.in_order(corner, job.order) + offset[len(origin) - 1 :], full, to)


@gluon.jit
def _load_dy(job: WeightJob, item: Item, j: gl.tensor, ring: Ring, step: gl.tensor, C: Config) -> gl.tuple:
    """Starts step j. Returns its box, its slot and that slot's barrier."""
    origin = taps.box_origin(job.axes, item.first_box + j)
    slot, full = pipeline.acquire(ring, step + j, C.stage_bytes, C)
    corner = taps.in_order(origin, job.order)
    corner += pipeline.channel_corner(job.dy, len(origin), item.group, job.result.filters, item.row)
    tma_load(job.dy, corner, full, as_box(ring.a.index(slot), job.dy))
    return origin, slot, full


@gluon.jit
def _load_chunks(job: WeightJob, item: Item, ring: Ring, step: gl.tensor, C: Config) -> gl.tensor:
    offsets = ()
    for i in gl.static_range(C.n // C.slice_width):
        offsets += (_chunk_offset(job, item, i, C),)
    for j in range(item.boxes):
        origin, slot, full = _load_dy(job, item, j, ring, step, C)
        for piece in gl.static_range(len(C.widths)):
            chunks = as_box(ring.b[piece].index(slot), job.x, C.widths[piece] // C.slice_width)
            for i in gl.static_range(C.widths[piece] // C.slice_width):
                offset = offsets[_chunks_before(C.widths, piece, C.slice_width) + i]
                _load_x(job, origin, offset, full, chunks.index(i))
    return step + item.boxes


@gluon.jit
def _load_halo(job: WeightJob, item: Item, ring: Ring, step: gl.tensor, C: Config) -> gl.tensor:
    offset = _chunk_offset(job, item, 0, C)
    for j in range(item.boxes):
        origin, slot, full = _load_dy(job, item, j, ring, step, C)
        _load_x(job, origin, offset, full, as_box(ring.b[0].index(slot * C.slabs), job.x))
    return step + item.boxes


@gluon.jit
def _clear(job: WeightJob, item: Item, j: gl.tensor, ring: Ring, slot: gl.tensor, me: gl.constexpr, C: Config) -> None:
    if job.overhangs != 0:
        origin = taps.box_origin(job.axes, item.first_box + j)
        overhang.clear_share(job.axes, origin[:-1] if C.slabs > 1 else origin, ring.b, slot, me + j, C)


@gluon.jit
def _live_slabs(job: WeightJob, item: Item, j: gl.tensor, C: Config) -> gl.tensor:
    """Along a halo other taps need the rows past dy. They are not cleared, and those slabs of dy are not multiplied."""
    live = gl.to_tensor(C.parts)
    if job.overhangs != 0:
        live = job.axes[-1].length - taps.box_origin(job.axes, item.first_box + j)[-1]
    return live


@gluon.jit
def _transpose(
    job: WeightJob, item: Item, j: gl.tensor, ring: Ring, slot: gl.tensor, me: gl.constexpr, C: Config
) -> None:
    kept = gl.to_tensor(-1)
    if job.overhangs != 0:
        rows = gl.arange(0, C.k, gl.BlockedLayout([1], [32], [1], [0]))
        inside = overhang.in_dy(job.axes, taps.box_origin(job.axes, item.first_box + j), rows)
        kept = gl.sum(inside.to(gl.int32) << rows, 0)
    transposing.transpose_share([x.index(slot) for x in ring.b], me, kept, True)


@gluon.jit
def _chunk_operands(job: WeightJob, ring: Ring, slot: gl.tensor, part: gl.constexpr, C: Config) -> gl.tuple:
    return pipeline.sharing(ring.a.index(slot).permute((1, 0)), [x.index(slot) for x in ring.b])


@gluon.jit
def _halo_operands(job: WeightJob, ring: Ring, slot: gl.tensor, slab: gl.constexpr, C: Config) -> gl.tuple:
    """For one slab of dy, the next slab of x is the next tap."""
    x = ()
    for i in gl.static_range(len(C.widths)):
        x += (
            widened(
                ring.b[0], slot, C.slabs, slab + _chunks_before(C.widths, i, C.slice_width), [C.slab_rows, C.widths[i]]
            ),
        )
    return pipeline.sharing(ring.a.index(slot).slice(slab * C.slab_rows, C.slab_rows).permute((1, 0)), x)


@gluon.jit
def _transposed_operands(job: WeightJob, ring: Ring, slot: gl.tensor, part: gl.constexpr, C: Config) -> gl.tuple:
    rows: gl.constexpr = C.k // C.parts
    dy = transposing.first_operand(ring.a.index(slot).slice(part * rows, rows))
    a = [gl.convert_layout(dy, operand_layout(gl.num_warps(), width, 32), assert_trivial=True) for width in C.widths]
    return a, [transposing.second_operand(x.index(slot)).slice(part * rows, rows) for x in ring.b]


@gluon.jit
def _finish(job: WeightJob, item: Item, slices: gl.tuple, own: gl.tuple, lap: gl.tensor, C: Config) -> None:
    if job.result.targets is not None and item.place < 0:
        store_whole(job.result, slices, item.group, item.row, item.chunk, C)
    if job.partial is not None and item.place >= 0:
        store_piece(job.result, slices, job.partial + item.place * (C.m * C.n + PIECE_GAP), item.row, item.chunk, C)


@gluon.jit
def _run(S: Stages, job: WeightJob, x: gl.tuple, C: Config) -> None:
    pipeline.run(S, job, pipeline.matrices(job.dy, C.stages, C.k, C.m), x, ((), ()), C)


@gluon.jit
def weight_gemm_chunks(job: WeightJob, C: Config) -> None:
    x = [pipeline.matrices(job.x, C.stages, C.k, width) for width in C.widths]
    _run(Stages(_count, _locate, _load_chunks, _clear, None, None, _chunk_operands, _finish), job, x, C)


@gluon.jit
def weight_gemm_halo(job: WeightJob, C: Config) -> None:
    x = (pipeline.matrices(job.x, C.ring_slabs, C.slab_rows, C.slice_width),)
    _run(Stages(_count, _locate, _load_halo, _clear, None, _live_slabs, _halo_operands, _finish), job, x, C)


@gluon.jit
def weight_gemm_transposed(job: WeightJob, C: Config) -> None:
    x = [pipeline.matrices(job.x, C.stages, C.k, width) for width in C.widths]
    _run(Stages(_count, _locate, _load_chunks, _transpose, None, None, _transposed_operands, _finish), job, x, C)
