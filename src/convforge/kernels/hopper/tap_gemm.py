"""Forward and backward data: [pixels] x [channels of the result], summed over taps and channels.

A step is one TMA load of the tile's box, shifted for a tap, and one of that tap's filter. What lies
outside a tensor arrives as zeros, and that is the padding.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...runtime.gluon import as_box, sync_warps, tma_load, tma_store, widened
from ..common import taps
from ..common.access import Hook, Target, all_inside, evaluate, store, store_plane
from ..common.formats import encode
from ..common.fragments import grid
from ..common.terms import repaired
from . import lines, pipeline, prologues, transposing
from .column_sums import column_moments, column_sums
from .pipeline import Config, Ring, Stages


class TapJob(NamedTuple):
    items: Any
    schedule: taps.Schedule
    sources: Any  # tensor maps [N, spatial..., G * depth] or [N, spatial..., G, depth], or if `planar` [depth, pixels]
    lengths: Any  # of all but the last, along the axis on which they follow one another
    seam: Any  # constant: that axis of the maps
    planar: Any  # constant
    prologue: Any  # a hook whose first operand is the box in the ring; or None
    pitch: Any  # channels between its groups
    filters: Any  # for each of the widths, a tensor map [G, tap, width, depth] or [G, tap, depth, width]
    transposed: Any  # constant: whether it is the second
    tap_strides: Any  # along the filter map's tap axis
    depth: Any
    width: Any
    epilogue: Hook
    targets: Any  # None for the results that leave through `outputs`
    outputs: Any  # tensor maps, each with its own set of staging buffers
    in_lines: Any  # constant: how many of the first results leave through `lines` instead
    residuals: Any  # tensor maps for the epilogue's operands that are None; they land in the same sets
    outermost: Any  # constant: the axis that the tensor maps have first, which is that of the halo if there is one
    shift: Any  # constant: slabs between the taps of a run
    run_step: Any  # along the filter map's tap axis, between the taps of a run
    exact: Any  # `Terms`, where a tile multiplies other groups by zeros; or None
    staged: Any  # constant: slices that a set of staging buffers holds
    sets: Any  # constant


class Staging(NamedTuple):
    buffers: Any
    fetched: Any  # None without residuals


@gluon.jit
def _number(wave: gl.tensor) -> gl.tensor:
    """Odd waves run backward, so a program that drew a long tile draws a short one next."""
    position = gl.where(wave & 1 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    return wave * gl.num_programs(0) + position


@gluon.jit
def _count(job: TapJob) -> gl.tensor:
    whole = job.items // gl.num_programs(0)
    return whole + (_number(whole) < job.items).to(gl.int32)


@gluon.jit
def _locate(job: TapJob, wave: gl.tensor, C: Config) -> gl.tuple:
    tile = taps.locate(job.schedule, _number(wave))
    return tile, taps.count_taps(tile) * ((job.depth + C.k - 1) // C.k)


@gluon.jit
def _load_box(
    job: TapJob,
    first: gl.constexpr,
    corner: gl.tuple,
    full: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """From the source that holds it, of those from `first` on. Padding lies before the first and after the last."""
    if first == len(job.lengths):
        tma_load(job.sources[first], corner, full, buffer)
    elif corner[job.seam] < job.lengths[first]:
        tma_load(job.sources[first], corner, full, buffer)
    else:
        further = corner[: job.seam] + (corner[job.seam] - job.lengths[first],) + corner[job.seam + 1 :]
        _load_box(job, first + 1, further, full, buffer)


@gluon.jit
def _load_taps(
    job: TapJob,
    tile: taps.Tile,
    corner: gl.tuple,
    tap: gl.tensor,
    channel: gl.tensor,
    ring: Ring,
    step: gl.tensor,
    C: Config,
) -> gl.tensor:
    """One loop for each spatial axis that `corner` does not yet fix."""
    i: gl.constexpr = len(corner)
    if i < len(tile.spans):
        for j in range(tile.spans[i].count):
            at = tile.spans[i].source + j * job.schedule.axes[i].move.value
            own = (tile.spans[i].tap + j * job.schedule.axes[i].tap_step) * job.tap_strides[i - 1]
            step = _load_taps(job, tile, corner + (at,), tap + own, channel, ring, step, C)
    else:
        slot, full = pipeline.acquire(ring, step, C)
        corner = taps.outermost(corner, job.outermost)
        corner += pipeline.channel_corner(job.sources[0], i, tile.group, job.pitch, channel)
        buffer = as_box(ring.a.index(slot * C.slabs), job.sources[0])
        _load_box(job, 0, (corner[2], corner[1]) if job.planar else corner, full, buffer)
        for j in gl.static_range(C.parts):
            column, own = tile.column * C.n, tap + j * job.run_step
            for piece in gl.static_range(len(C.widths)):
                where = (tile.group, own, channel, column) if job.transposed else (tile.group, own, column, channel)
                buffer = as_box(ring.b[piece].index(slot * C.parts + j), job.filters[piece])
                tma_load(job.filters[piece], where, full, buffer)
                column += C.widths[piece]
        step += 1
    return step


@gluon.jit
def _load(job: TapJob, tile: taps.Tile, ring: Ring, step: gl.tensor, C: Config) -> gl.tensor:
    # Channels outermost: all taps then read a block of channels while it is still in L2.
    for channel in range(0, job.depth, C.k):
        step = _load_taps(job, tile, (tile.spans[0].source,), gl.to_tensor(0), channel, ring, step, C)
    return step


@gluon.jit
def _transpose(
    job: TapJob, tile: taps.Tile, j: gl.tensor, ring: Ring, slot: gl.tensor, me: gl.constexpr, C: Config
) -> None:
    transposing.transpose_share([filters.index(slot) for filters in ring.b], me, None, False)


@gluon.jit
def _apply_prologue(
    job: TapJob, tile: taps.Tile, j: gl.tensor, ring: Ring, slot: gl.tensor, me: gl.constexpr, C: Config
) -> None:
    prologues.apply_share(job.prologue, job.schedule.axes, tile, job.depth, j, ring.a, slot, me, C)


@gluon.jit
def _operands(job: TapJob, ring: Ring, slot: gl.tensor, tap: gl.constexpr, C: Config) -> gl.tuple:
    b = [filters.index(slot * C.parts + tap) for filters in ring.b]
    if not job.transposed:
        b = [matrix.permute((1, 0)) for matrix in b]
    elif ring.a.dtype == gl.float32:
        b = [transposing.second_operand(matrix) for matrix in b]
    if job.planar:
        a = ring.a.index(slot).permute((1, 0))
    else:
        a = widened(ring.a, slot, C.slabs, tap * job.shift, [C.m, C.k])
    return a, b


@gluon.jit
def _corner(job: TapJob, image: tma.tensor_descriptor, tile: taps.Tile, column: gl.tensor) -> gl.tuple:
    pixel = taps.outermost([span.first for span in tile.spans], job.outermost)
    return pixel + pipeline.channel_corner(image, len(pixel), tile.group, job.width, column)


@gluon.jit
def _begin(job: TapJob, tile: taps.Tile, own: Staging, C: Config) -> None:
    """Send for the residuals, which then travel during the multiplies."""
    if len(job.residuals) > 0:
        tma.store_wait(0)
        sync_warps()
        ready = own.fetched.index(0)
        mbarrier.expect(ready, job.staged * len(job.residuals) * job.residuals[0].block_type.nbytes)
        for i in gl.static_range(job.staged):
            for r in gl.static_range(len(job.residuals)):
                corner = _corner(job, job.residuals[r], tile, tile.column * C.n + i * C.slice_width)
                buffer = as_box(own.buffers.index(r * job.staged + i), job.residuals[r])
                tma_load(job.residuals[r], corner, ready, buffer)


@gluon.jit
def _store_sums(
    job: TapJob, target: Target, value: gl.tensor, counted: gl.tensor, numbers: gl.tuple, C: Config
) -> None:
    """Of each column: its sum, or its moments."""
    rows = (column_sums(value, counted),) if target.plane is None else column_moments(value, counted)
    columns = numbers[2] * C.slice_width + gl.arange(0, C.slice_width, gl.SliceLayout(0, rows[0].type.layout))[None, :]
    inside = (True, True, columns < job.width) + [True for _ in numbers[3:]]
    for i in gl.static_range(len(rows)):
        store_plane(target, rows[i], numbers[:2] + (columns,) + numbers[3:], inside, i)


@gluon.jit
def _finish_slice(job: TapJob, tile: taps.Tile, value: gl.tensor, i: gl.constexpr, own: Staging, C: Config) -> None:
    layout: gl.constexpr = value.type.layout
    number = tile.column * (C.n // C.slice_width) + i
    rows, columns = grid(C.m, C.slice_width, layout)
    first = number * C.slice_width
    index, inside, numbers = taps.place(job.schedule.axes, tile, rows, first + columns, job.width, number)
    if job.exact is not None:
        value = repaired(job.exact, value, index, inside)
    residuals, leaving = (), ()
    for r in gl.static_range(len(job.residuals)):
        residuals += (own.buffers.index(r * job.staged + i).load(layout),)
    results = evaluate(job.epilogue, (value,), index, inside, residuals)
    for r in gl.static_range(len(job.targets)):
        if job.targets[r] is None:
            whole = encode(gl.broadcast(results[r], value)[0], own.buffers.dtype, own.buffers.dtype)
            own.buffers.index(len(leaving) * job.staged + i % job.staged).store(whole)
            leaving += (whole,)
        elif r < job.in_lines:
            whole = gl.broadcast(results[r], value)[0]
            lines.store(job.targets[r].view, whole, own.buffers, job.schedule.axes, tile, first, job.width)
        elif job.targets[r].fold_rows and not job.targets[r].fold_columns and results[r].dtype == gl.float32:
            counted = all_inside(inside[:2] + inside[3:])
            _store_sums(job, job.targets[r], gl.broadcast(results[r], value)[0], counted, numbers, C)
        else:
            store(job.targets[r], results[r], index, inside, numbers)


@gluon.jit
def _finish(job: TapJob, tile: taps.Tile, slices: gl.tuple, own: Staging, lap: gl.tensor, C: Config) -> None:
    for first in gl.static_range(0, len(slices), job.staged):
        if len(job.residuals) > 0:
            mbarrier.wait(own.fetched.index(0), lap)
        elif len(job.outputs) > 0:
            tma.store_wait(0)
            sync_warps()
        for i in gl.static_range(first, min(first + job.staged, len(slices))):
            _finish_slice(job, tile, slices[i], i, own, C)
        if len(job.outputs) > 0:
            hopper.fence_async_shared()
            sync_warps()
            for i in gl.static_range(first, min(first + job.staged, len(slices))):
                column = tile.column * C.n + i * C.slice_width
                if column < job.width:  # past it lies the next group
                    for r in gl.static_range(len(job.outputs)):
                        buffer = as_box(own.buffers.index(r * job.staged + i - first), job.outputs[r])
                        tma_store(job.outputs[r], _corner(job, job.outputs[r], tile, column), buffer)


@gluon.jit
def tap_gemm(job: TapJob, C: Config) -> None:
    own = ()
    for _ in gl.static_range(C.consumers):
        if job.in_lines > 0:
            own += (Staging(lines.buffer_for(job.targets[0].view, C.m, C.slice_width), None),)
        elif len(job.outputs) == 0:
            own += ((),)
        else:
            buffers = pipeline.matrices(job.outputs[0], job.sets * job.staged, C.m, C.slice_width)
            own += (Staging(buffers, pipeline.barriers(1) if len(job.residuals) > 0 else None),)
    if job.planar:
        a = pipeline.matrices(job.sources[0], C.stages, C.k, C.m)
    else:
        a = pipeline.matrices(job.sources[0], C.ring_slabs, C.slab_rows, C.k)
    b = ()
    for i in gl.static_range(len(C.widths)):
        if job.transposed:
            b += (pipeline.matrices(job.filters[i], C.stages * C.parts, C.k, C.widths[i]),)
        else:
            b += (pipeline.matrices(job.filters[i], C.stages * C.parts, C.widths[i], C.k),)
    transposes: gl.constexpr = job.transposed and job.sources[0].dtype == gl.float32
    transform: gl.constexpr = _transpose if transposes else None if job.prologue is None else _apply_prologue
    pipeline.run(Stages(_count, _locate, _load, transform, _begin, None, _operands, _finish), job, a, b, own, C)
