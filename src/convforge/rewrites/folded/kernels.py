"""The passes before and after a folded layer."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...kernels.common.access import (
    Divisor,
    Hook,
    Target,
    View,
    await_inputs,
    divide,
    finish,
    load,
    locate_lanes,
    read_factor,
    store,
    unravel,
)
from ...kernels.common.terms import Terms, add_terms, is_spoilt


class Fold(NamedTuple):
    """One axis. For a block's result `e`, the folded tap `t` is the layer's `first + e * per_result + t * per_tap`."""

    block: Divisor
    taps: Any
    first: Any
    per_result: Any
    per_tap: Any


@triton.jit
def fold_filter(
    source: Hook,
    target: Target,
    size: tl.tensor,
    sizes: tl.tuple,
    folds: tl.tuple,
    columns: Divisor,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A lane's digits are its column, its taps and its channel. Columns past the block's are zero."""
    await_inputs(OVERLAP)
    lane, zero = tl.program_id(0) * LANES + tl.arange(0, LANES), tl.cast(0, tl.int32)
    digits = unravel(tl.minimum(lane, size - 1), sizes)
    rest, column = divide(digits[0], columns)
    taps, exists = (), ()
    for i in tl.static_range(len(folds) - 1, -1, -1):
        rest, result = divide(rest, folds[i].block)
        tap = folds[i].first + result * folds[i].per_result + digits[1 + i] * folds[i].per_tap
        taps, exists = (tap,) + taps, ((tap >= 0) & (tap < folds[i].taps),) + exists
    index = (zero, column, digits[-1]) + taps
    wanted = rest == 0
    for i in tl.static_range(len(exists)):
        wanted &= exists[i]
    value = tl.where(wanted, read_factor(source, index, [wanted for _ in index]), 0.0)
    store(target, value, (zero, digits[0], digits[-1]) + digits[1:-1], [lane < size for _ in index], None)


class Walk(NamedTuple):
    """Lanes take the results in the order of their memory. Each takes several lines, which share its divisions."""

    lanes: Any  # in all
    counts: Any  # divisors, by which a lane's number unravels
    digit_of: Any  # constants: the digit of each axis
    height: Any  # of the last axis but one, which numbers the lines
    lines: tl.constexpr


@triton.jit
def _results(walk: Walk, lanes: tl.tensor, line: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """The `index` and `inside` of some of a program's `LANES`."""
    index, live = locate_lanes(walk, lanes[:, None], LANES)
    at = index[-2] * walk.lines + line
    inside = [live for _ in index]
    return index[:-2] + [at, index[-1]], inside[:-2] + [live & (at < walk.height), live]


@triton.jit
def unfold(
    sums: View,
    exact: Terms,
    epilogue: Hook,
    targets: tl.tuple,
    walk: Walk,
    BLOCK: tl.tuple,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    index, inside = _results(walk, tl.arange(0, LANES), tl.arange(0, walk.lines)[None, :], LANES)
    place, block = tl.cast(0, tl.uint32), ()
    for i in tl.static_range(len(BLOCK)):
        at = index[3 + i].to(tl.uint32)
        place, block = place * BLOCK[i] + at % BLOCK[i], block + ((at // BLOCK[i]).to(tl.int32),)
    total = load(sums, (index[0], index[1], place.to(tl.int32) * COLUMNS + index[2]) + block, inside)
    if exact is not None and is_spoilt(total.to(tl.float32)):
        for part in range(LANES // 128 * walk.lines):  # a few at a time, or this rare path would set the registers
            number = tl.cast(part, tl.int32)
            few, live = _results(walk, number // walk.lines * 128 + tl.arange(0, 128), number % walk.lines, LANES)
            finish(epilogue, targets, (add_terms(exact, tl.zeros([128, 1], tl.float32), few, live),), few, live, few)
    else:
        finish(epilogue, targets, (total,), index, inside, index)
