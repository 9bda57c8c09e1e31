"""Forward and backward data: [pixels] x [channels of the result], summed over taps and channels.

A step is one TMA load of the tile's box, shifted for a tap, and one of that tap's filter. What lies
outside a tensor arrives as zeros, and that is the padding.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...runtime.gluon import as_box, tma_load, widened
from ..common import taps
from ..common.fragments import joined, operand_layout
from . import lines, pipeline, prologues, transposing
from .pipeline import TIER_ROWS, Config, Ring, Stages
from .tap_job import TapJob
from .tap_result import Staging, begin, finish


@gluon.jit
def _number(job: TapJob, wave: gl.tensor) -> gl.tensor:
    """Odd waves run backward, so a program that drew a long tile draws a short one next."""
    forward = wave & 1 == 0 if job.kept is None else (wave & 1 == 0) | (job.kept != 0)
    return wave * gl.num_programs(0) + gl.where(forward, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))


@gluon.jit
def _count(job: TapJob) -> gl.tensor:
    whole = job.items // gl.num_programs(0)
    return whole + (_number(job, whole) < job.items).to(gl.int32)


@gluon.jit
def _locate(job: TapJob, wave: gl.tensor, C: Config) -> gl.tuple:
    tile = taps.locate(job.schedule, _number(job, wave))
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
def _load_image(job: TapJob, corner: gl.tuple, ring: Ring, step: gl.tensor, BYTES: gl.constexpr, C: Config) -> gl.tuple:
    slot, full = pipeline.acquire(ring, step, BYTES, C)
    axes, corner = job.schedule.axes, (corner[2], corner[1]) if job.planar else corner
    copies = pipeline.copies(job.sources[0], corner, ring.a.index(slot * C.slabs), axes, [axis.step for axis in axes])
    for i in gl.static_range(len(copies)):
        _load_box(job, 0, copies[i][0], full, copies[i][1])
    return slot, full


@gluon.jit
def _load_step(
    job: TapJob,
    tile: taps.Tile,
    corner: gl.tuple,
    tap: gl.tensor,
    channel: gl.tensor,
    ring: Ring,
    step: gl.tensor,
    C: Config,
) -> None:
    if job.kept is not None and (job.kept != 0) & (step >= C.stages):
        filter_bytes: gl.constexpr = job.run * C.n * C.k * ring.a.dtype.primitive_bitwidth // 8
        _load_image(job, corner, ring, step, C.stage_bytes - filter_bytes, C)
    else:
        slot, full = _load_image(job, corner, ring, step, C.stage_bytes, C)
        for j in gl.static_range(job.run):
            column, own = tile.column * C.n, tap + j // C.parts * job.run_steps[0] + j % C.parts * job.run_steps[-1]
            for piece in gl.static_range(len(C.widths)):
                where = (tile.group, own, channel, column) if job.transposed else (tile.group, own, column, channel)
                buffer = as_box(ring.b[piece].index(slot * job.run + j), job.filters[piece])
                tma_load(job.filters[piece], where, full, buffer)
                column += C.widths[piece]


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
        channels = pipeline.channel_corner(job.sources[0], i, tile.group, job.pitch, channel)
        _load_step(job, tile, taps.in_order(corner, job.order) + channels, tap, channel, ring, step, C)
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
def _filters(job: TapJob, ring: Ring, slot: gl.tensor, tap: gl.constexpr) -> gl.tuple:
    b = [filters.index(slot * job.run + tap) for filters in ring.b]
    if not job.transposed:
        b = [matrix.permute((1, 0)) for matrix in b]
    elif ring.a.dtype == gl.float32:
        b = [transposing.second_operand(matrix) for matrix in b]
    return b


@gluon.jit
def _operands(job: TapJob, ring: Ring, slot: gl.tensor, tap: gl.constexpr, C: Config) -> gl.tuple:
    b = _filters(job, ring, slot, tap)
    if job.planar:
        a = ring.a.index(slot).permute((1, 0))
    else:
        a = widened(ring.a, slot, C.slabs, tap * job.shift, [C.m, C.k])
    return pipeline.sharing(a, b)


@gluon.jit
def _stacked_operands(job: TapJob, ring: Ring, slot: gl.tensor, tap: gl.constexpr, C: Config) -> gl.tuple:
    """Under the outer halo's next tap, a tier reads what the next tier read. So each is read once, into registers."""
    count: gl.constexpr = C.m // TIER_ROWS
    pitch: gl.constexpr = C.slabs // (count + C.products - 1)
    layout: gl.constexpr = operand_layout(gl.num_warps(), C.n, ring.a.dtype.primitive_bitwidth)
    tiers, a, b = (), (), ()
    for i in gl.static_range(count + C.products - 1):
        tiers += (widened(ring.a, slot, C.slabs, i * pitch + tap * job.shift, [TIER_ROWS, C.k]).load(layout),)
    for j in gl.static_range(C.products):
        a += (gl.convert_layout(joined(tiers[j : j + count], 0), layout, assert_trivial=True),)
        b += _filters(job, ring, slot, j * C.parts + tap)
    return a, b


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
            b += (pipeline.matrices(job.filters[i], C.stages * job.run, C.k, C.widths[i]),)
        else:
            b += (pipeline.matrices(job.filters[i], C.stages * job.run, C.widths[i], C.k),)
    transposes: gl.constexpr = job.transposed and job.sources[0].dtype == gl.float32
    transform: gl.constexpr = _transpose if transposes else None if job.prologue is None else _apply_prologue
    operands: gl.constexpr = _operands if job.run == C.parts else _stacked_operands
    pipeline.run(Stages(_count, _locate, _load, transform, begin, None, operands, finish), job, a, b, own, C)
