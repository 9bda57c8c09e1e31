"""How a tile of `tap_gemm` passes through the epilogue, and leaves."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...runtime.gluon import sync_warps, tma_load, tma_store
from ..common import taps
from ..common.access import Target, all_inside, evaluate, store, store_plane
from ..common.formats import encode
from ..common.fragments import grid
from ..common.terms import repaired
from . import lines, pipeline
from .column_sums import column_moments, column_sums
from .pipeline import Config
from .tap_job import TapJob


class Staging(NamedTuple):
    buffers: Any
    fetched: Any  # None without residuals


@gluon.jit
def _copies(
    job: TapJob, image: tma.tensor_descriptor, tile: taps.Tile, column: gl.tensor, buffer: gl.shared_memory_descriptor
) -> gl.tuple:
    pixel = taps.in_order([span.first for span in tile.spans], job.order)
    corner = pixel + pipeline.channel_corner(image, len(pixel), tile.group, job.width, column)
    return pipeline.copies(image, corner, buffer, job.schedule.axes, [span.pitch for span in tile.spans])


@gluon.jit
def begin(job: TapJob, tile: taps.Tile, own: Staging, C: Config) -> None:
    """Send for the residuals, which then travel during the multiplies."""
    if len(job.residuals) > 0:
        tma.store_wait(0)
        sync_warps()
        ready = own.fetched.index(0)
        slice_bytes: gl.constexpr = C.m * C.slice_width * own.buffers.dtype.primitive_bitwidth // 8
        mbarrier.expect(ready, job.staged * len(job.residuals) * slice_bytes)
        for i in gl.static_range(job.staged):
            for r in gl.static_range(len(job.residuals)):
                column, buffer = tile.column * C.n + i * C.slice_width, own.buffers.index(r * job.staged + i)
                copies = _copies(job, job.residuals[r], tile, column, buffer)
                for j in gl.static_range(len(copies)):
                    tma_load(job.residuals[r], copies[j][0], ready, copies[j][1])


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
def finish(job: TapJob, tile: taps.Tile, slices: gl.tuple, own: Staging, lap: gl.tensor, C: Config) -> None:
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
                        buffer = own.buffers.index(r * job.staged + i - first)
                        copies = _copies(job, job.outputs[r], tile, column, buffer)
                        for j in gl.static_range(len(copies)):
                            tma_store(job.outputs[r], *copies[j])
