"""The thin kernels for Hopper. Each thread gathers just the terms that wgmma wants in its own registers.

A warp's load then covers a few neighbouring pixels, so it touches one or two lines of L1, and the gathered operand
never passes through shared memory. Several programs share a processor, and hide each other's latency.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ...runtime.gluon import copy_async, sync_warps
from ..common.access import Hook, address, await_inputs, finish, load, unravel
from ..common.fragments import accumulator_layout, grid, in_vectors, operand_layout, shuffle
from ..common.products import shuffled
from ..common.splits import slice_of
from ..common.taps import box_origin
from .gather import Fold, Gradient, digits, gather, in_wide, is_spare, read_filter, store_gradient

_K = gl.constexpr(16)  # terms in one wgmma


@gluon.jit
def _matrices(dtype: gl.constexpr, COUNT: gl.constexpr, shape: gl.constexpr) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout(min(2 * shape[1], 128), 16, 2)
    return gl.allocate_shared_memory(dtype, [COUNT, shape[0], shape[1]], layout)


@gluon.jit
def _without_spares(terms: gl.tensor, spare: gl.tensor) -> gl.tensor:
    """Their filter is zero, but they may be NaN. One instruction clears a pair."""
    keep = gl.where(spare, 0, -1).to(gl.int16)
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [terms, keep], terms.dtype, True, 2)


@gluon.jit
def _pixels(axes: gl.tuple, box: gl.tensor, rows: gl.tensor) -> gl.tuple:
    """As `pixels_of`, but the compiler sees which are neighbours."""
    origin = box_origin(axes, box)
    run: gl.constexpr = 1 << axes[-1].log_box
    return origin[:-2] + (origin[-2] + rows // run, origin[-1] + rows % run)


@gluon.jit
def _paired(row: gl.tensor) -> gl.tensor:
    """Of 16 rows, a thread's two become neighbours."""
    return row & ~15 | (row & 7) << 1 | (row & 8) >> 3


@gluon.constexpr_function
def _results_layout(rows: int, columns: int) -> gl.DistributedLinearLayout:
    """That of the sums, with their rows `_paired`."""
    further = [[0, 1 << bit] for bit in range(3, columns.bit_length() - 1)] + [[64, 0]] * (rows // 128)
    lanes = [[0, 2], [0, 4], [2, 0], [4, 0], [8, 0]]
    return gl.DistributedLinearLayout([[1, 0], [0, 1], *further], lanes, [[16, 0], [32, 0]], [], [rows, columns])


@gluon.jit
def _in_order(sums: gl.tensor, CHANNELS_LAST: gl.constexpr) -> gl.tensor:
    """Undo `shuffled` or `_paired`. No value leaves its thread."""
    m: gl.constexpr = sums.shape[0]
    n: gl.constexpr = sums.shape[1]
    layout: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 8) if CHANNELS_LAST else _results_layout(m, n)
    ordered = shuffle(sums) if CHANNELS_LAST else sums.reshape(m // 16, 2, 8, n).permute(0, 2, 1, 3).reshape(m, n)
    return gl.convert_layout(ordered, layout, assert_trivial=True)


@gluon.jit
def thin_taps(
    a: Hook,
    b: Hook,
    epilogue: Hook,
    targets: gl.tuple,
    axes: gl.tuple,
    boxes: gl.tensor,
    counts: gl.tuple,
    width: gl.tensor,
    fold: Fold,
    M: gl.constexpr,
    N: gl.constexpr,
    CHANNELS_LAST: gl.constexpr,
) -> None:
    """A program keeps its filter in shared memory. Columns or rows are so ordered that a thread's results are
    neighbours, in a result that is `CHANNELS_LAST` or not."""
    steps: gl.constexpr = (fold.terms + _K - 1) // _K
    filters, pieces = _matrices(b.operands[0].dtype, steps, [N, _K]), ()
    first, group, column = unravel(gl.program_id(0), counts)
    await_inputs(True)
    columns, term = grid(N, _K, in_vectors(_K, 1))
    columns = column * N + (shuffled(columns) if CHANNELS_LAST else columns)
    for i in gl.static_range(steps):
        pieces += (read_filter(b, axes, group, columns, width, term + i * _K, fold),)
    for i in gl.static_range(steps):
        filters.index(i).store(pieces[i])
    hopper.fence_async_shared()
    sync_warps()

    rows, term = grid(M, _K, operand_layout(4, N))
    for box in range(first, boxes, counts[0].value):
        pixel, gathered = _pixels(axes, box, rows if CHANNELS_LAST else _paired(rows)), ()
        for i in gl.static_range(steps):
            terms = gather(a, axes, group, pixel, term + i * _K, fold)[0]
            gathered += (terms if fold.line is None else _without_spares(terms, is_spare(term + i * _K, fold)),)
        sums = gl.full([M, N], 0, gl.float32, accumulator_layout(4, N))
        for i in gl.static_range(steps):
            right = filters.index(i).permute((1, 0))
            sums = hopper.warpgroup_mma(gathered[i], right, sums, use_acc=i > 0, is_async=True)
        value = _in_order(hopper.warpgroup_mma_wait(0, deps=(sums,)), CHANNELS_LAST)
        layout: gl.constexpr = value.type.layout
        down, across = grid(M, N, layout)
        index, inside = in_wide(axes, group, _pixels(axes, box, down), column * N + across, width)
        number = unravel(box, [axis.boxes for axis in axes])
        finish(epilogue, targets, (value,), index, inside, (group, number[0], column) + number[1:])


@gluon.constexpr_function
def _terms_layout(pixels: int) -> gl.DistributedLinearLayout:
    """Of [pixels, 64 terms]: wgmma's first operand, but with a thread's two rows as neighbouring terms."""
    registers = [[0, 1], [1, 0], *([1 << bit, 0] for bit in range(3, pixels.bit_length() - 1))]
    lanes = [[2, 0], [4, 0], [0, 2], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16], [0, 32]], [], [pixels, 64])


@gluon.jit
def _as_rows(terms: gl.tensor, N: gl.constexpr) -> gl.tensor:
    rows = terms.reshape(terms.shape[0], 4, 8, 2).permute(1, 3, 2, 0).reshape(64, terms.shape[0])
    return gl.convert_layout(rows, operand_layout(4, N), assert_trivial=True)


@gluon.jit
def _gather_box(job: Gradient, group: gl.tensor, box: gl.tensor, rows: gl.tensor, term: gl.tensor) -> gl.tensor:
    """As `gather`, for a thread with many pixels and few terms. Those of a run share an address."""
    last: gl.constexpr = len(job.axes) - 1
    channel, taps = digits(term, job.fold)
    pixel, zero = _pixels(job.axes, box, rows), gl.to_tensor(0)
    origin, along = (group, pixel[0], channel), (zero, zero, zero)
    inside = (True, True, term < job.fold.terms)
    for i in gl.static_range(1, last + 1):
        axis, offset = job.axes[i], taps[i - 1] * job.fold.dilations[i - 1] - job.axes[i].shift
        first = box_origin(job.axes, box)[i] if i == last else pixel[i]
        further = rows % (1 << axis.log_box) * axis.step if i == last else zero
        origin, along = origin + (first * axis.step + offset,), along + (further,)
        # One test serves for the padding and for the pixels that do not exist.
        end = gl.maximum(gl.minimum(axis.length * axis.step + offset, axis.source), 0)
        inside += ((origin[-1] + further).to(gl.uint32) < end.to(gl.uint32),)
    if job.fold.line is not None:
        inside = inside[:-1] + (gl.max_constancy(inside[-1], [1, 2]),)
    return load(job.thin.operands[0], (origin, along), inside)


@gluon.jit
def _send(
    job: Gradient, ring: gl.shared_memory_descriptor, program: gl.tuple, step: gl.tensor, CHANNELS_LAST: gl.constexpr
) -> None:
    """For a step's box of the wide operand."""
    rows, channels = grid(ring.shape[1], ring.shape[2], in_vectors(ring.shape[2], 8))
    if not CHANNELS_LAST:
        rows, channels = channels, rows
    channels += program[2] * ring.shape[2 if CHANNELS_LAST else 1]
    first, boxes = slice_of(job.split, program[0])
    zero = gl.to_tensor(0)
    inside = in_wide(job.axes, program[1], _pixels(job.axes, first + step, rows), channels, job.width)[1]
    origin = in_wide(job.axes, program[1], box_origin(job.axes, first + step), zero, job.width)[0]
    offsets = in_wide(job.axes, zero, _pixels(job.axes, zero, rows), channels, job.width)[0]
    pointer, mask = address(job.wide.operands[0], (origin, offsets), (True, step < boxes) + inside[2:])
    copy_async(ring.index(step & (ring.shape[0] - 1)), pointer, mask)
    async_copy.commit_group()


@gluon.jit
def thin_weight(
    job: Gradient, STAGES: gl.constexpr, K: gl.constexpr, N: gl.constexpr, CHANNELS_LAST: gl.constexpr
) -> None:
    """[terms] x [`N` channels], over boxes of `K` pixels. The wide operand comes through a ring, as it lies."""
    ring = _matrices(job.wide.operands[0].dtype, STAGES, [K, N] if CHANNELS_LAST else [N, K])
    program, totals = unravel(gl.program_id(0), job.counts), ()
    first, boxes = slice_of(job.split, program[0])
    await_inputs(True)
    for early in gl.static_range(STAGES - 1):
        _send(job, ring, program, gl.to_tensor(early), CHANNELS_LAST)
    for _ in gl.static_range(0, job.fold.terms, 64):
        totals += (gl.full([64, N], 0, gl.float32, accumulator_layout(4, N)),)
    rows, term = grid(K, 64, _terms_layout(K))
    for step in range(boxes):
        gathered, pending = (), ()
        for i in gl.static_range(len(totals)):
            gathered += (_gather_box(job, program[1], first + step, rows, term + 64 * i),)
        async_copy.wait_group(STAGES - 2)
        hopper.fence_async_shared()
        sync_warps()  # also, every warp has finished with the slot that is filled next
        _send(job, ring, program, step + STAGES - 1, CHANNELS_LAST)
        wide = ring.index(step & (STAGES - 1))
        for i in gl.static_range(len(totals)):
            right = wide if CHANNELS_LAST else wide.permute((1, 0))
            pending += (hopper.warpgroup_mma(_as_rows(gathered[i], N), right, totals[i], is_async=True),)
        done = hopper.warpgroup_mma_wait(0, deps=pending)
        totals = done if len(pending) > 1 else (done,)
    async_copy.wait_group(0)
    row, channels = grid(64, N, accumulator_layout(4, N))
    for i in gl.static_range(len(totals)):
        store_gradient(job, totals[i], program, 64 * i + _paired(row), program[2] * N + channels, K)
