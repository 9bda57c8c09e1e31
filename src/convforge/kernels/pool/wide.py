"""Forward pooling in which many threads share each window: for global and other large windows.

A tile is [lanes, taps, channels]. No size is compiled in, since a global window changes with the image.
"""

import triton
import triton.language as tl

from ..common.access import await_inputs, locate_lanes, unravel
from .windows import Job, deliver, join, larger, read, spanned, start


@triton.jit
def _across_taps(job: Job, running: tl.tuple) -> tl.tuple:
    value, number = running
    if not job.maximum:
        best, winner = tl.sum(value, 1, keep_dims=True), 0
    else:
        best = tl.reduce(value, 1, larger, keep_dims=True)
        # One minimum finds the first maximum, or else the last NaN.
        rank = tl.min(tl.where(value != value, -1 - number, tl.where(value == best, number, 2**30)), 1, keep_dims=True)
        winner = tl.where(rank < 0, -1 - rank, rank)
    return best, winner


@triton.jit
def wide_pool(
    job: Job,
    walked: tl.tuple,
    lengths: tl.tuple,
    taps: tl.tensor,
    LANES: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """`walked` is the window's leading axes. It covers the others whole, and they are read as one: the last."""
    await_inputs(job.overlap)
    digits, live = locate_lanes(job, tl.arange(0, LANES)[:, None, None], LANES)
    zero = tl.cast(0, tl.int32)
    place = (digits[0], digits[1], digits[2] * CHANNELS + tl.arange(0, CHANNELS)[None, None, :])
    origin, ends = place, ()
    for i in tl.static_range(len(job.window)):
        place += (digits[3 + i],)
        if i >= len(walked):
            origin += (zero,)
        elif walked[i].adaptive:
            span = spanned(digits[3 + i], walked[i].output, walked[i].input)
            origin, ends = origin + (span[0],), ends + (span[1],)
        else:
            origin, ends = origin + (digits[3 + i] * walked[i].stride - walked[i].left,), ends + (walked[i].input,)

    running = start(job, tl.zeros([LANES, TAPS, CHANNELS], tl.int32))
    for step in tl.range(tl.cdiv(taps, TAPS), loop_unroll_factor=UNROLL):
        number = step * TAPS + tl.arange(0, TAPS)[None, :, None]
        tap, offsets, inside = unravel(number, lengths), (zero, zero, zero), (number < taps, True, True)
        for i in tl.static_range(len(job.window)):
            if i < len(walked):
                offset = tap[i] * walked[i].dilation
                exists = (origin[3 + i] + offset).to(tl.uint32) < ends[i].to(tl.uint32)
                offsets, inside = offsets + (offset,), inside + (exists,)
            else:
                offsets += (tap[len(walked)] if i == len(job.window) - 1 else zero,)
                inside += (number < taps,)
        running = join(job, running, read(job, origin, offsets, inside), number, True)
    deliver(job, _across_taps(job, running), place, [zero for _ in place], [live for _ in place])
