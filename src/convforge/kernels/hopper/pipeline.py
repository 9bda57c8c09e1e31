"""The persistent, warp-specialised matrix pipeline that every Hopper kernel runs.

One producer warp fills a ring of shared-memory slots with TMA. Consumer warps multiply the slots
with wgmma. With two consumers the tiles alternate between them, so that one's epilogue hides behind
the other's multiplies. A kernel supplies its `Stages` and a `job` that only they read.

Both sides count the steps that they have passed. The count gives the slot, and its lap gives the
parity of the slot's barriers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...runtime.gluon import rows_from, sync_warps
from ..common.access import await_inputs


class Config(NamedTuple):
    """Every member is a constant."""

    m: Any
    widths: Any  # a tile's columns, as a sum of powers of two with an accumulator each
    n: Any
    k: Any
    a_transposed: Any  # the operand lies with k outermost
    b_transposed: Any
    accumulator: Any
    promotes: Any  # wgmma keeps about 14 bits of an fp8 sum, so each step is added into fp32 separately
    stages: Any
    stage_bytes: Any
    consumers: Any
    consumer_registers: Any
    producer_registers: Any
    producers: Any  # warps, which take the steps in turn
    run: Any  # multiplies in one step: each with a `b` of its own, and `a` moved on by `shift` slabs
    shift: Any
    slabs: Any  # of `a` in one slot
    slab_rows: Any
    slice_width: Any  # columns that the epilogue takes at a time


class Stages(NamedTuple):
    locate: Any  # (job, number, config) -> the work item and its steps
    load: Any  # (job, item, ring, step, producer, config) -> step: issue that producer's copies for the item
    begin: Any  # (job, item, own, config), before the multiplies; or None
    inspect: Any  # (job, item, j, ring, slot, config), before multiply j; or None
    finish: Any  # (job, item, slices, own, lap, config)


class Ring(NamedTuple):
    a: Any
    b: Any  # one for each of the widths
    full: Any
    empty: Any


@gluon.constexpr_function
def accumulator_layout(warps: int, width: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    columns = min(width, 128) if bits == 8 else width  # Triton's int8 wgmma stops short of 256
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 256 // bits])


@gluon.jit
def barriers(count: gl.constexpr) -> gl.shared_memory_descriptor:
    bars = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(bars.index(i), count=1)
    return bars


@gluon.jit
def matrices(
    like: tma.tensor_descriptor, count: gl.constexpr, rows: gl.constexpr, columns: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Shared memory for matrices that the tensor map `like` reads or writes."""
    layout: gl.constexpr = gl.NVMMASharedLayout(like.layout.swizzle_byte_width, like.layout.element_bitwidth, 2)
    return gl.allocate_shared_memory(like.dtype, [count, rows, columns], layout)


@gluon.jit
def _slot(step: gl.tensor, C: Config) -> gl.tuple:
    lap = step.to(gl.uint32) // C.stages
    return step - lap.to(gl.int32) * C.stages, lap.to(gl.int32) & 1


@gluon.jit
def acquire(ring: Ring, step: gl.tensor, C: Config) -> gl.tuple:
    """Wait for the step's slot to be free. Returns it and the barrier that its copies must signal."""
    slot, parity = _slot(step, C)
    mbarrier.wait(ring.empty.index(slot), parity ^ 1)
    ready = ring.full.index(slot)
    mbarrier.expect(ready, C.stage_bytes)
    return slot, ready


@gluon.jit
def _release(ring: Ring, step: gl.tensor, used: gl.tensor, C: Config) -> None:
    sync_warps()  # one thread arrives for all
    mbarrier.arrive(ring.empty.index(_slot(step, C)[0]), pred=used)


@gluon.jit
def _position(wave: gl.tensor) -> gl.tensor:
    """Odd waves run backward, so a program that drew a long tile draws a short one next."""
    return gl.where(wave & 1 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))


@gluon.jit
def _waves(items: gl.tensor) -> gl.tensor:
    whole = items // gl.num_programs(0)
    return whole + (whole * gl.num_programs(0) + _position(whole) < items).to(gl.int32)


@gluon.jit
def _produce(S: Stages, job: gl.tuple, ring: Ring, me: gl.constexpr, C: Config) -> None:
    step = 0
    for wave in range(_waves(job.items)):
        item, _ = S.locate(job, wave * gl.num_programs(0) + _position(wave), C)
        step = S.load(job, item, ring, step, me, C)


@gluon.jit
def _zeros(ring: Ring, C: Config) -> gl.tuple:
    sums = ()
    for i in gl.static_range(len(C.widths)):
        sums += (
            gl.full(
                [C.m, C.widths[i]],
                0,
                C.accumulator,
                accumulator_layout(gl.num_warps(), C.widths[i], ring.a.dtype.primitive_bitwidth),
            ),
        )
    return sums


@gluon.jit
def _operands(ring: Ring, slot: gl.tensor, tap: gl.constexpr, piece: gl.constexpr, C: Config) -> gl.tuple:
    a, b = ring.a.index(slot * C.slabs + tap * C.shift), ring.b[piece].index(slot * C.run + tap)
    if C.run > 1:
        a = rows_from(a, C.m)
    return a.permute((1, 0)) if C.a_transposed else a, b if C.b_transposed else b.permute((1, 0))


@gluon.jit
def _settle(pending: gl.tuple, in_flight: gl.constexpr) -> gl.tuple:
    done = hopper.warpgroup_mma_wait(in_flight, deps=pending)
    return done if len(pending) > 1 else (done,)


@gluon.jit
def _pass_turn(turn: gl.shared_memory_descriptor, C: Config) -> None:
    if C.consumers == 2:
        mbarrier.arrive(turn)


@gluon.jit
def _await_step(S: Stages, work: gl.tuple, j: gl.tensor, ring: Ring, step: gl.tensor, C: Config) -> gl.tensor:
    slot, parity = _slot(step, C)
    mbarrier.wait(ring.full.index(slot), parity)
    if S.inspect is not None:
        S.inspect(work[0], work[1], j, ring, slot, C)
    return slot


@gluon.jit
def _issue(ring: Ring, slot: gl.tensor, first: gl.constexpr, taps: gl.constexpr, onto: gl.tuple, C: Config) -> gl.tuple:
    issued = ()
    for i in gl.static_range(len(C.widths)):
        total = onto[i]
        for tap in gl.static_range(first, first + taps):
            a, b = _operands(ring, slot, tap, i, C)
            total = hopper.warpgroup_mma(a, b, total, use_acc=not C.promotes, is_async=True)
        issued += (total,)
    return issued


@gluon.jit
def _multiply(
    S: Stages,
    work: gl.tuple,
    ring: Ring,
    first: gl.tensor,
    steps: gl.tensor,
    next_turn: gl.shared_memory_descriptor,
    C: Config,
) -> gl.tuple:
    sums = _zeros(ring, C)
    if C.promotes:
        parts = sums
        for j in range(steps):
            slot = _await_step(S, work, j, ring, first + j, C)
            for tap in gl.static_range(C.run):
                parts = _settle(_issue(ring, slot, tap, 1, parts, C), 0)
                if tap == C.run - 1:
                    _release(ring, first + j, True, C)
                added = ()
                for i in gl.static_range(len(sums)):
                    added += (sums[i] + parts[i],)
                sums = added
        _pass_turn(next_turn, C)
    elif steps > 0:  # if zeros could reach the last wait past an empty loop, ptxas would serialise every wgmma
        for j in range(steps):
            slot = _await_step(S, work, j, ring, first + j, C)
            sums = _settle(_issue(ring, slot, 0, C.run, sums, C), len(C.widths) * C.run)
            _release(ring, first + j - 1, j > 0, C)
        _pass_turn(next_turn, C)
        sums = _settle(sums, 0)
        _release(ring, first + steps - 1, True, C)
    else:
        _pass_turn(next_turn, C)
    return sums


@gluon.jit
def _slices(value: gl.tensor, width: gl.constexpr) -> gl.tuple:
    """Cut an accumulator into columns of `width`. Each thread keeps its own registers."""
    if value.shape[1] == width:
        parts = (gl.convert_layout(value, accumulator_layout(gl.num_warps(), width), assert_trivial=True),)
    else:
        left, right = value.reshape(value.shape[0], 2, value.shape[1] // 2).permute(0, 2, 1).split()
        parts = _slices(left, width) + _slices(right, width)
    return parts


@gluon.jit
def _consume(
    S: Stages, job: gl.tuple, own: gl.tuple, ring: Ring, turn: gl.shared_memory_descriptor, me: gl.constexpr, C: Config
) -> None:
    step = 0
    for wave in range(_waves(job.items)):
        item, steps = S.locate(job, wave * gl.num_programs(0) + _position(wave), C)
        if wave & (C.consumers - 1) == me:
            lap = (wave >> (C.consumers - 1)) & 1
            if S.begin is not None:
                S.begin(job, item, own, C)
            # Taking turns also keeps a consumer within one lap of the ring, which parities rely on.
            if C.consumers == 2:
                mbarrier.wait(turn.index(me), lap ^ (1 - me))
            sums = _multiply(S, (job, item), ring, step, steps, turn.index(1 - me), C)
            slices = ()
            for i in gl.static_range(len(sums)):
                slices += _slices(sums[i], C.slice_width)
            S.finish(job, item, slices, own, lap, C)
        step += steps
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def run(S: Stages, job: gl.tuple, a: tma.tensor_descriptor, b: gl.tuple, own: gl.tuple, C: Config) -> None:
    """`a` and `b` are tensor maps that show the operands' formats. `own` has an entry for each consumer."""
    a_ring = matrices(a, C.stages * C.slabs, C.k if C.a_transposed else C.slab_rows, C.m if C.a_transposed else C.k)
    b_ring = ()
    for i in gl.static_range(len(C.widths)):
        b_ring += (
            matrices(
                b[i], C.stages * C.run, C.k if C.b_transposed else C.widths[i], C.widths[i] if C.b_transposed else C.k
            ),
        )
    ring = Ring(a_ring, b_ring, barriers(C.stages), barriers(C.stages))
    turn = barriers(2)
    await_inputs(True)
    if C.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (S, job, own[0], ring, turn, gl.constexpr(0), C)),
                (_consume, (S, job, own[1], ring, turn, gl.constexpr(1), C)),
                (_produce, (S, job, ring, gl.constexpr(0), C)),
            ],
            [4, 1],
            [C.consumer_registers, C.producer_registers],
        )
    elif C.producers == 2:
        gl.warp_specialize(
            [
                (_consume, (S, job, own[0], ring, turn, gl.constexpr(0), C)),
                (_produce, (S, job, ring, gl.constexpr(0), C)),
                (_produce, (S, job, ring, gl.constexpr(1), C)),
            ],
            [1, 1],
            [C.producer_registers, C.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (S, job, own[0], ring, turn, gl.constexpr(0), C)),
                (_produce, (S, job, ring, gl.constexpr(0), C)),
            ],
            [1],
            [C.producer_registers],
        )
