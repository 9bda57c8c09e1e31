"""What the pooling kernels share: reading a tap, joining it to a running result, and delivering that.

A place is an `origin`, which differs between lanes, plus `offsets`, which mostly do not. Keeping them
apart turns the offsets into immediate operands; pooling has only about 20 instructions for each element.
A running result is a pair: the value, and the row-major number of the tap that it came from.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common import maths
from ..common.access import Hook, View, all_inside, finish, load, put, read_factor


class Slide(NamedTuple):
    """One axis of the window. Any field may be a constant."""

    input: Any
    output: Any
    filter: Any
    stride: Any
    dilation: Any
    left: Any
    low: Any  # the positions that an average counts
    high: Any
    adaptive: tl.constexpr  # then `filter` is the largest window, and `stride` is 1


class Numbers(NamedTuple):
    """A tensor of indices, and its `Numbering`."""

    view: View
    offset: Any  # None where an index is the tap's number
    per_window: Any  # None where zero
    per_tap: Any
    no_winner: tl.constexpr


class Job(NamedTuple):
    source: Hook
    epilogue: Hook
    targets: Any
    indices: Any
    window: Any
    divisor: Any  # None where windows differ in it
    lanes: Any
    counts: Any  # of lanes along each axis, in memory order
    digit_of: Any  # each axis's place among `counts`
    maximum: tl.constexpr
    backward: tl.constexpr
    propagate_nan: tl.constexpr
    divides_exactly: tl.constexpr
    accumulator: tl.constexpr
    empty: tl.constexpr  # the result of no taps, and so the value of padding
    overlap: tl.constexpr


@triton.jit
def _tap(job: Job, view: View, place: tl.tuple, inside: tl.tuple) -> tl.tensor:
    # Not for bytes: in a vector load, Triton spreads the sign of a negative integer filler over its neighbours.
    if job.source.function is None and view.pointer.dtype.element_ty == view.dtype and view.dtype.itemsize > 1:
        value = load(view, place, inside, job.empty).to(job.accumulator)
    else:
        value = tl.where(all_inside(inside), read_factor(job.source, place, inside).to(job.accumulator), job.empty)
    return value


@triton.jit
def read(job: Job, origin: tl.tuple, offsets: tl.tuple, inside: tl.tuple) -> tl.tensor:
    value = _tap(job, job.source.operands[0], (origin, offsets), inside)
    if not job.propagate_nan:
        value = tl.where(value == value, value, job.empty)
    return value


@triton.jit
def start(job: Job, like: tl.tensor) -> tl.tuple:
    return tl.full(like.shape, job.empty, job.accumulator), tl.zeros(like.shape, tl.int32)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def join(job: Job, running: tl.tuple, value: tl.tensor, number: tl.tensor, joined: tl.tensor) -> tl.tuple:
    """Taps must come in row-major order: the first maximum wins, or the last NaN."""
    best, winner = running
    if not job.maximum:
        best = tl.where(joined, best + value, best)
    elif len(job.indices) == 0:
        best = tl.where(joined, larger(best, value), best)
    else:
        better = ((value > best) | (value != value)) & joined
        best, winner = tl.where(better, value, best), tl.where(better, number, winner)
    return best, winner


@triton.jit
def spanned(position: tl.tensor, count: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The start and end of one of `count` adaptive windows. With the last two swapped, of those over a position."""
    return position * length // count, ((position + 1) * length + count - 1) // count


@triton.jit
def _taps_between(axis: Slide, output: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """The first tap of a window that lies in [low, high), and how many do."""
    begin = output * axis.stride - axis.left
    if axis.adaptive:
        begin, high = spanned(output, axis.output, axis.input)
    first = (tl.maximum(low - begin, 0) + (axis.dilation - 1)) // axis.dilation
    end = tl.minimum((tl.maximum(high - begin, 0) + (axis.dilation - 1)) // axis.dilation, axis.filter)
    return first, end - first


@triton.jit
def share(job: Job, value: tl.tensor, origin: tl.tuple, offsets: tl.tuple) -> tl.tensor:
    """`value` over the divisor of the window at that place."""
    if job.divisor is None:
        count = tl.cast(1, tl.int32)
        for i in tl.static_range(len(job.window)):
            at = origin[3 + i] + offsets[3 + i]
            count *= tl.maximum(_taps_between(job.window[i], at, job.window[i].low, job.window[i].high)[1], 1)
    else:
        count = job.divisor
    divisor = count.to(job.accumulator)
    return maths.divide(value, divisor) if job.divides_exactly else value * (1.0 / divisor)


@triton.jit
def window_number(numbers: Numbers, window: tl.tuple, origin: tl.tuple, offsets: tl.tuple) -> tl.tensor:
    """The index of the first tap of the window at that place."""
    number = numbers.offset
    for i in tl.static_range(len(origin)):
        if numbers.per_window[i] is not None:
            at = origin[i] + offsets[i]
            if i >= 3 and window[i - 3].adaptive:
                at = spanned(at, window[i - 3].output, window[i - 3].input)[0]
            number += at * numbers.per_window[i]
    return number


@triton.jit
def _store_index(
    numbers: Numbers, window: tl.tuple, winner: tl.tensor, touches: tl.tensor, place: tl.tuple, inside: tl.tuple
) -> None:
    index = winner
    if numbers.offset is not None:
        index = window_number(numbers, window, place[0], place[1])
        for i in tl.static_range(len(window) - 1, 0, -1):
            index += winner % window[i].filter * numbers.per_tap[i]
            winner //= window[i].filter
        index += winner * numbers.per_tap[0]
    put(numbers.view, tl.where(touches, index, numbers.no_winner).to(numbers.view.dtype), place, inside)


@triton.jit
def deliver(job: Job, running: tl.tuple, origin: tl.tuple, offsets: tl.tuple, inside: tl.tuple) -> None:
    value = running[0]
    if not job.maximum and (job.divisor is not None or not job.backward):
        value = share(job, value, origin, offsets)
    finish(job.epilogue, job.targets, (value,), (origin, offsets), inside, None)
    if not job.backward and len(job.indices) > 0:
        first, touches = 0, True
        for i in tl.static_range(len(job.window)):
            tap, count = _taps_between(job.window[i], origin[3 + i] + offsets[3 + i], 0, job.window[i].input)
            first, touches = first * job.window[i].filter + tap, touches & (count > 0)
        winner = tl.where(value == job.empty, first, running[1])  # a tie with the padding
        for i in tl.static_range(len(job.indices)):
            _store_index(job.indices[i], job.window, winner, touches, (origin, offsets), inside)
