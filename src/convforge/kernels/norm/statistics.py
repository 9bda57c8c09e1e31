"""What is done once for each set: merge its partial sums, and conclude the two numbers that its elements need.

Going forward those are the mean and the reciprocal deviation. Going backward they are the means of the gradient, and
of the gradient times the normalized value.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common import maths, moments
from ..common.access import Divisor, View, await_inputs, divide, load, put


class Sets(NamedTuple):
    """Each pair of vectors is indexed by a set's number. A pair that a call lacks is empty."""

    backward: tl.constexpr
    center: tl.constexpr
    accumulator: tl.constexpr
    precise: tl.constexpr  # in which the lanes' sums are merged
    size: Any  # elements in each
    eps: Any
    momentum: Any
    blends: tl.constexpr  # whether `running` holds the old statistics; else it only receives this call's
    has_variance: tl.constexpr  # whether `given` ends with a variance, and not with its reciprocal root
    given: Any  # the statistics, unless they are measured here
    saved: Any  # receives the mean and the reciprocal deviation, or going backward the two sums
    running: Any
    concluded: Any  # scratch that carries the two numbers from one kernel to the next


@triton.jit
def put_pair(views: tl.tuple, values: tl.tuple, number: tl.tensor, valid: tl.tensor) -> None:
    for i in tl.static_range(len(views)):
        put(views[i], values[i], (number,), (valid,))


@triton.jit
def get_pair(views: tl.tuple, dtype: tl.constexpr, number: tl.tensor, valid: tl.tensor) -> tl.tuple:
    return load(views[0], (number,), (valid,)).to(dtype), load(views[1], (number,), (valid,)).to(dtype)


@triton.jit
def _reciprocal_deviation(sets: Sets, variance: tl.tensor) -> tl.tensor:
    deviation = maths.sqrt(variance + maths.from_bits(sets.eps, sets.accumulator))
    return maths.divide(tl.full([1, 1], 1, variance.dtype), deviation)


@triton.jit
def read_given(sets: Sets, number: tl.tensor, valid: tl.tensor) -> tl.tuple:
    mean, spread = get_pair(sets.given, sets.accumulator, number, valid)
    return mean, _reciprocal_deviation(sets, spread) if sets.has_variance else spread


@triton.jit
def conclude(sets: Sets, totals: tl.tuple, number: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """`totals` ends with the mean and the centred squares, or is the two sums of a gradient."""
    size = tl.cast(sets.size, sets.precise)
    first, second = totals[len(totals) - 2], totals[len(totals) - 1]
    if sets.backward:
        put_pair(sets.saved, (first, second), number, valid)
        pair = maths.divide(first, size), maths.divide(second, size)
    else:
        pair = first, _reciprocal_deviation(sets, maths.divide(second, size))
        put_pair(sets.saved, pair, number, valid)
        if len(sets.running) > 0:
            new = first, maths.divide(second, size - 1)
            if sets.blends:
                share = maths.from_bits(sets.momentum, sets.accumulator).to(sets.precise)
                old = get_pair(sets.running, sets.precise, number, valid)
                new = (1 - share) * old[0] + share * new[0], (1 - share) * old[1] + share * new[1]
            put_pair(sets.running, new, number, valid)
    return pair[0].to(sets.accumulator), pair[1].to(sets.accumulator)


@triton.jit
def _added(totals: tl.tuple, more: tl.tuple) -> tl.tuple:
    return totals[0] + more[0], totals[1] + more[1]


@triton.jit
def merge_sets(
    sets: Sets,
    partial: View,
    count: tl.tensor,
    members: tl.tensor,
    lines: Divisor,
    PLANES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`partial` is [plane, part, line]. Each of `count` sets has so many `lines`, and so `members` partial sums."""
    await_inputs(OVERLAP)
    number, zero = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.cast(0, tl.int32)
    nothing = tl.zeros([ROWS, BLOCK], sets.precise)
    totals = (nothing, nothing, nothing) if PLANES == 3 else (nothing, nothing)
    for first in range(0, members, ROWS):
        member = first + tl.arange(0, ROWS)[:, None]
        part, line = divide(member, lines)
        more = ()
        for i in tl.static_range(PLANES):
            inside = (True, member < members, number < count)
            more += (load(partial, (zero + i, part, number * lines.value + line), inside),)
        totals = moments.absorb(totals, more) if PLANES == 3 else _added(totals, more)
    pair = conclude(sets, fold(totals, True, False), number, number < count)
    put_pair(sets.concluded, pair, number, number < count)


@triton.jit
def fold(totals: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A tile of moments, or of two plain sums, over those of its sides."""
    if len(totals) == 3:
        folded = moments.combine(totals, ROWS, COLUMNS)
    else:
        folded = moments.total(totals[0], ROWS, COLUMNS), moments.total(totals[1], ROWS, COLUMNS)
    return folded
