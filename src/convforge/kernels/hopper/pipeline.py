"""The persistent, warp-specialised matrix pipeline that every Hopper kernel runs.

One producer warp fills a ring of shared-memory slots with TMA. Consumer warps multiply the slots
with wgmma. With two consumers the tiles alternate between them, so that one's epilogue hides behind
the other's multiplies. A kernel supplies its `Stages` and a `job` that only they read. If those
transform a slot, the three spare warps of the producer's warpgroup do so between the two sides.

All sides count the steps that they have passed. The count gives the slot, and its lap gives the
parity of the slot's barriers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...runtime.gluon import as_box, prefetch_maps, run_roles, sync_warps
from ..common import taps
from ..common.access import await_inputs
from ..common.fragments import accumulator_layout, in_slices

TRANSFORMERS = gl.constexpr(3)
TIER_ROWS = gl.constexpr(64)  # of one wgmma


class Config(NamedTuple):
    """Every member is a constant."""

    m: Any
    widths: Any  # a tile's columns, as a sum of powers of two with an accumulator each
    n: Any
    k: Any
    accumulator: Any
    promotes: Any  # wgmma keeps about 14 bits of an fp8 sum, so each step is added into fp32 separately
    stages: Any
    stage_bytes: Any
    consumers: Any
    consumer_registers: Any
    producer_registers: Any
    parts: Any  # of a step
    products: Any  # in one part
    slabs: Any  # of the operand that has a halo, in one slot; 1 without
    ring_slabs: Any  # in all slots, and any that pad them
    slab_rows: Any
    from_registers: Any  # whether the consumers read the first operand themselves
    drains: Any  # whether a step waits for its own products. ptxas cannot carry a stack's operands into the next
    slice_width: Any  # columns that the epilogue takes at a time


class Stages(NamedTuple):
    count: Any  # (job) -> how many work items this program has
    locate: Any  # (job, number, config) -> one of those, and its steps
    load: Any  # (job, item, ring, step, config) -> step: issue the item's copies
    transform: Any  # (job, item, j, ring, slot, me, config): rewrite one warp's share of step j, and fence; or None
    begin: Any  # (job, item, own, config), before the multiplies; or None
    live: Any  # (job, item, j, config) -> how many parts of step j to multiply; None for all
    operands: Any  # (job, ring, slot, part, config) -> the first matrix of each product, and the second of each
    finish: Any  # (job, item, slices, own, lap, config)


class Ring(NamedTuple):
    a: Any
    b: Any
    full: Any
    ready: Any  # to be multiplied; the same as `full` unless slots are transformed
    empty: Any


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr = 1) -> gl.shared_memory_descriptor:
    """Make none that go unused. Triton would give their memory to another buffer, while the processor still
    holds them in a cache that it writes back whenever another process takes its turn on the GPU."""
    bars = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(bars.index(i), count=arrivals)
    return bars


@gluon.jit
def matrices(
    like: tma.tensor_descriptor, count: gl.constexpr, rows: gl.constexpr, columns: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Shared memory for matrices that the tensor map `like` reads or writes."""
    layout: gl.constexpr = gl.NVMMASharedLayout(like.layout.swizzle_byte_width, like.layout.element_bitwidth, 2)
    return gl.allocate_shared_memory(like.dtype, [count, rows, columns], layout)


@gluon.jit
def channel_corner(
    image: tma.tensor_descriptor, AXES: gl.constexpr, group: gl.tensor, pitch: gl.tensor, channel: gl.tensor
) -> gl.tuple:
    """The coordinates that follow the `AXES` of a pixel. Groups have an axis of their own, or lie `pitch` apart."""
    return (group, channel) if len(image.block_shape) == AXES + 2 else (group * pitch + channel,)


@gluon.jit
def copies(
    image: tma.tensor_descriptor, corner: gl.tuple, buffer: gl.shared_memory_descriptor, axes: gl.tuple, steps: gl.tuple
) -> gl.tuple:
    """The corner and the memory of each copy that moves a box, whose pixels lie `steps` apart."""
    rows: gl.constexpr = image.block_shape[-2]
    count: gl.constexpr = buffer.shape[0] // rows
    if count == 1:
        found = ((corner, as_box(buffer, image)),)
    else:
        found, boxes = (), as_box(buffer, image, count)
        for i in gl.static_range(count):
            offsets, moved = taps.box_offsets(axes, gl.to_tensor(i * rows)), ()
            for axis in gl.static_range(len(axes)):
                moved += (corner[axis] + offsets[axis] * steps[axis],)
            found += ((moved + corner[len(axes) :], boxes.index(i)),)
    return found


@gluon.jit
def _slot(step: gl.tensor, C: Config) -> gl.tuple:
    lap = step.to(gl.uint32) // C.stages
    return step - lap.to(gl.int32) * C.stages, lap.to(gl.int32) & 1


@gluon.jit
def acquire(ring: Ring, step: gl.tensor, BYTES: gl.constexpr, C: Config) -> gl.tuple:
    """Wait for the step's slot to be free. Returns it and the barrier that its copies must signal."""
    slot, parity = _slot(step, C)
    mbarrier.wait(ring.empty.index(slot), parity ^ 1)
    full = ring.full.index(slot)
    mbarrier.expect(full, BYTES)
    return slot, full


@gluon.jit
def _release(ring: Ring, step: gl.tensor, used: gl.tensor, C: Config) -> None:
    sync_warps()  # one thread arrives for all
    mbarrier.arrive(ring.empty.index(_slot(step, C)[0]), pred=used)


@gluon.jit
def _produce(S: Stages, job: gl.tuple, ring: Ring, C: Config, _: gl.constexpr) -> None:
    step = 0
    for wave in range(S.count(job)):
        item, steps = S.locate(job, wave, C)
        if (step == 0) & (steps > 0):  # as late as can be: the first item is found while the last kernel ends
            await_inputs(True)
        step = S.load(job, item, ring, step, C)


@gluon.jit
def _transform(S: Stages, job: gl.tuple, ring: Ring, C: Config, me: gl.constexpr) -> None:
    await_inputs(True)
    step = 0
    for wave in range(S.count(job)):
        item, steps = S.locate(job, wave, C)
        for j in range(steps):
            slot, parity = _slot(step + j, C)
            mbarrier.wait(ring.full.index(slot), parity)
            S.transform(job, item, j, ring, slot, me, C)
            sync_warps()
            mbarrier.arrive(ring.ready.index(slot))
        step += steps


@gluon.jit
def _zeros(ring: Ring, C: Config) -> gl.tuple:
    bits: gl.constexpr = ring.a.dtype.primitive_bitwidth
    sums = ()
    for i in gl.static_range(len(C.widths)):
        sums += (gl.full([C.m, C.widths[i]], 0, C.accumulator, accumulator_layout(gl.num_warps(), C.widths[i], bits)),)
    return sums


@gluon.jit
def _settle(pending: gl.tuple, in_flight: gl.constexpr) -> gl.tuple:
    done = hopper.warpgroup_mma_wait(in_flight, deps=pending)
    return done if len(pending) > 1 else (done,)


@gluon.jit
def _pass_turn(turn: gl.tuple) -> None:
    if len(turn) > 0:
        mbarrier.arrive(turn[0])


@gluon.jit
def _await_step(ring: Ring, step: gl.tensor, C: Config) -> gl.tensor:
    slot, parity = _slot(step, C)
    mbarrier.wait(ring.ready.index(slot), parity)
    return slot


@gluon.jit
def sharing(a: gl.shared_memory_descriptor, b: gl.tuple) -> gl.tuple:
    """The operands of a part whose products differ only in their columns."""
    return [a for _ in b], b


@gluon.jit
def _issue(
    S: Stages, job: gl.tuple, ring: Ring, slot: gl.tensor, part: gl.constexpr, sums: gl.tuple, C: Config
) -> gl.tuple:
    """The products add to the accumulators in turn."""
    a, b = S.operands(job, ring, slot, part, C)
    for i in gl.static_range(C.products):
        sums = sums[1:] + (hopper.warpgroup_mma(a[i], b[i], sums[0], use_acc=not C.promotes, is_async=True),)
    return sums


@gluon.jit
def _multiply(
    S: Stages,
    job: gl.tuple,
    item: gl.tuple,
    ring: Ring,
    first: gl.tensor,
    steps: gl.tensor,
    next_turn: gl.tuple,
    C: Config,
) -> gl.tuple:
    sums = _zeros(ring, C)
    if C.promotes:
        short = sums
        for j in range(steps):
            slot = _await_step(ring, first + j, C)
            for part in gl.static_range(C.parts):
                short = _settle(_issue(S, job, ring, slot, part, short, C), 0)
                if part == C.parts - 1:
                    _release(ring, first + j, True, C)
                added = ()
                for i in gl.static_range(len(sums)):
                    added += (sums[i] + short[i],)
                sums = added
        _pass_turn(next_turn)
    elif C.drains:
        for j in range(steps):
            slot = _await_step(ring, first + j, C)
            if j == steps - 1:  # the other consumer then fills the gaps
                _pass_turn(next_turn)
            for part in gl.static_range(C.parts):
                sums = _settle(_issue(S, job, ring, slot, part, sums, C), C.products if part < C.parts - 1 else 0)
            _release(ring, first + j, True, C)
        if steps == 0:
            _pass_turn(next_turn)
    elif steps > 0:  # if zeros could reach the last wait past an empty loop, ptxas would serialise every wgmma
        for j in range(steps):
            slot = _await_step(ring, first + j, C)
            if C.from_registers:  # a part's registers are free once the next part is in flight
                for part in gl.static_range(C.parts):
                    sums = _settle(_issue(S, job, ring, slot, part, sums, C), C.products)
                    if part == 0:
                        _release(ring, first + j - 1, j > 0, C)
            else:
                live = C.parts if S.live is None else S.live(job, item, j, C)
                pending = _issue(S, job, ring, slot, 0, sums, C)
                for part in gl.static_range(1, C.parts):
                    if S.live is None or part < live:
                        pending = _issue(S, job, ring, slot, part, pending, C)
                sums = _settle(pending, C.products * (C.parts if S.live is None else 1))
                _release(ring, first + j - 1, j > 0, C)
        _pass_turn(next_turn)
        sums = _settle(sums, 0)
        _release(ring, first + steps - 1, True, C)
    else:
        _pass_turn(next_turn)
    return sums


@gluon.jit
def _opaque(sums: gl.tensor) -> gl.tensor:
    """LLVM would move an epilogue's first rounding up beside the last wait, and ptxas then serialises every wgmma."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], sums.dtype, True, 1)


@gluon.jit
def _slices(sums: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = accumulator_layout(gl.num_warps(), WIDTH)
    return [gl.convert_layout(each, layout, assert_trivial=True) for each in in_slices(sums, WIDTH)]


@gluon.jit
def _consume(S: Stages, job: gl.tuple, own: gl.tuple, ring: Ring, turn: gl.tuple, C: Config, me: gl.constexpr) -> None:
    await_inputs(True)
    step = 0
    for wave in range(S.count(job)):
        item, steps = S.locate(job, wave, C)
        if wave & (C.consumers - 1) == me:
            lap = (wave >> (C.consumers - 1)) & 1
            if S.begin is not None:
                S.begin(job, item, own[me], C)
            # Taking turns also keeps a consumer within one lap of the ring, which parities rely on.
            if C.consumers == 2:
                mbarrier.wait(turn[0].index(me), lap ^ (1 - me))
            sums = _multiply(S, job, item, ring, step, steps, [each.index(1 - me) for each in turn], C)
            slices = ()
            for i in gl.static_range(len(sums)):
                slices += _slices(_opaque(sums[i]), C.slice_width)
            S.finish(job, item, slices, own[me], lap, C)
        step += steps
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def run(S: Stages, job: gl.tuple, a: gl.shared_memory_descriptor, b: gl.tuple, own: gl.tuple, C: Config) -> None:
    """`a` and `b` hold the operands of every slot. `own` has an entry for each consumer."""
    prefetch_maps()
    full = barriers(C.stages)
    ring = Ring(a, b, full, full if S.transform is None else barriers(C.stages, TRANSFORMERS), barriers(C.stages))
    turn = (barriers(2),) if C.consumers == 2 else ()
    run_roles(
        (_consume, (S, job, own, ring, turn, C), C.consumers, gl.num_warps(), C.consumer_registers),
        (_produce, (S, job, ring, C), 1, 1, C.producer_registers),
        (_transform, (S, job, ring, C), 0 if S.transform is None else TRANSFORMERS, 1, C.producer_registers),
    )
