"""Every norm, forward and backward, as two loops over the same tiles: one gathers sums, and one applies them.

A tile's columns follow memory. A program stays on one block of lines, and its steps walk the axes that a line spans.
A line is a whole set, or one channel of it. Where a program walks its sets whole it runs both loops, and the second
reads from the cache. Otherwise each loop is a launch over parts of the steps, and `merge_sets` runs between them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.access import Hook, View, all_inside, await_inputs, divide, evaluate, load, store, unravel
from .statistics import Sets, conclude, fold, get_pair, put_pair, read_given

_UNROLL = tl.constexpr(4)  # a thread has one vector of each tile, and needs several loads in flight


class Walk(NamedTuple):
    rows: tl.constexpr
    columns: tl.constexpr
    sums_rows: tl.constexpr  # whether a line spans that side of the tile
    sums_columns: tl.constexpr
    wide: tl.constexpr
    digit_of: Any  # each axis's place among the digits of a program, and then of a step
    programs: Any  # how many parts there are, and how many tiles along each axis that tells lines apart
    steps: Any  # how many tiles along each other axis
    length: Any  # steps in all
    per_part: Any
    height: Any
    width: Any
    per_set: Any  # lines
    numbering: Any  # of lines: a stride for each axis, or None


class Job(NamedTuple):
    measures: tl.constexpr
    weighs: tl.constexpr  # whether the weight can differ within a set, and so belongs in its sums
    steady: tl.constexpr  # whether every step of a program has the same channels
    x: View
    weight: Any  # of one view, or empty
    bias: Any
    partial: Any  # likewise
    gradients: Any  # the targets of the bias's and the weight's, unless those are the sums of the sets
    targets: Any
    epilogue: Hook


@triton.jit
def _locate(walk: Walk, program: tl.tuple, step: tl.tensor) -> tl.tuple:
    digits = program + unravel(tl.cast(step, tl.int32), walk.steps)
    tile, index, inside = (), (), ()
    for i in tl.static_range(len(walk.digit_of)):
        tile += (digits[walk.digit_of[i]],)
    for i in tl.static_range(len(tile) - 2):
        index, inside = index + (tile[i],), inside + (True,)
    row, column = digits[walk.digit_of[-2]], digits[walk.digit_of[-1]]
    rows = (row.to(tl.int64) if walk.wide else row) * walk.rows + tl.arange(0, walk.rows)[:, None]
    columns = (column.to(tl.int64) if walk.wide else column) * walk.columns + tl.arange(0, walk.columns)[None, :]
    return index + (rows, columns), inside + (rows < walk.height, columns < walk.width), tile


@triton.jit
def _lines(walk: Walk, index: tl.tuple, inside: tl.tuple) -> tl.tuple:
    """The numbers of a tile's lines, and which of them exist."""
    line, valid = tl.zeros([1, 1], tl.int32), tl.full([1, 1], 1, tl.int1)
    for i in tl.static_range(len(index)):
        if walk.numbering[i] is not None:
            line, valid = line + index[i] * walk.numbering[i], valid & inside[i]
    return line, valid


@triton.jit
def _affine(job: Job, sets: Sets, index: tl.tuple, inside: tl.tuple) -> tl.tuple:
    weight, bias = tl.cast(1, sets.accumulator), tl.cast(0, sets.accumulator)
    if len(job.weight) > 0:
        weight = load(job.weight[0], index, inside).to(sets.accumulator)
    if len(job.bias) > 0:
        bias = load(job.bias[0], index, inside).to(sets.accumulator)
    return weight, bias


@triton.jit
def _visit(job: Job, sets: Sets, statistics: tl.tuple, affine: tl.tuple, index: tl.tuple, inside: tl.tuple) -> tl.tuple:
    """A tile of normalized values, its weights, and the epilogue's outputs."""
    weight, bias = affine if job.steady else _affine(job, sets, index, inside)
    unit = (load(job.x, index, inside).to(sets.accumulator) - statistics[0]) * statistics[1]
    return unit, weight, evaluate(job.epilogue, (unit * weight + bias,), index, inside, None)


@triton.jit
def _measure(job: Job, sets: Sets, walk: Walk, program: tl.tuple, first: tl.tensor, end: tl.tensor) -> tl.tuple:
    """Welford's update in each lane. A lane that leaves the tensor never comes back, so all share one divisor."""
    count = tl.zeros([walk.rows, walk.columns], sets.accumulator)
    mean, squares, pivot = count, count, count
    if sets.center and sets.precise != sets.accumulator:  # a large mean would round at every step
        corner = _locate(walk, program, first)
        pivot = load(job.x, corner[0], corner[1])
    for step in tl.range(first, end, loop_unroll_factor=_UNROLL):
        index, inside, _ = _locate(walk, program, step)
        value = load(job.x, index, inside).to(sets.accumulator) - pivot
        if sets.center:
            seen = tl.cast(step - first + 1, sets.accumulator)
            change = tl.where(all_inside(inside), value - mean, 0)
            mean += change * (1.0 / seen)
            squares += change * (value - mean)
            count = tl.where(all_inside(inside), seen, count)
        else:
            squares += value * value
    totals = pivot.to(sets.precise) + mean.to(sets.precise), squares.to(sets.precise)
    return (count.to(sets.precise),) + totals if sets.center else totals


@triton.jit
def _sum_gradients(
    job: Job, sets: Sets, walk: Walk, program: tl.tuple, first: tl.tensor, end: tl.tensor, known: tl.tuple
) -> tl.tuple:
    plain = tl.zeros([walk.rows, walk.columns], sets.accumulator)
    scaled = plain
    for step in tl.range(first, end, loop_unroll_factor=_UNROLL // 2):
        index, inside, _ = _locate(walk, program, step)
        unit, weight, outputs = _visit(job, sets, known[0], known[1], index, inside)
        gradient = outputs[0].to(sets.accumulator)
        gradient = tl.where(all_inside(inside), gradient * weight if job.weighs else gradient, 0)
        plain, scaled = plain + gradient, scaled + gradient * unit
    return plain.to(sets.precise), scaled.to(sets.precise)


@triton.jit
def _input_gradient(
    job: Job, sets: Sets, gradient: tl.tensor, unit: tl.tensor, weight: tl.tensor, rstd: tl.tensor, means: tl.tuple
) -> tl.tensor:
    if job.weighs:
        gradient *= weight
    if job.measures:
        gradient -= unit * means[1] + means[0] if sets.center else unit * means[1]
    return gradient * (rstd if job.weighs else rstd * weight)


@triton.jit
def _store_all(targets: tl.tuple, values: tl.tuple, index: tl.tuple, inside: tl.tuple, tile: tl.tuple) -> None:
    for i in tl.static_range(len(targets)):
        store(targets[i], values[i], index, inside, tile)


@triton.jit
def _apply(
    job: Job, sets: Sets, walk: Walk, program: tl.tuple, first: tl.tensor, end: tl.tensor, known: tl.tuple
) -> None:
    statistics, affine, means = known
    dbias = tl.zeros([walk.rows, walk.columns], sets.accumulator)
    dweight = dbias
    for step in tl.range(first, end, loop_unroll_factor=_UNROLL // 2):
        index, inside, tile = _locate(walk, program, step)
        unit, weight, outputs = _visit(job, sets, statistics, affine, index, inside)
        if sets.backward:
            gradient = tl.where(all_inside(inside), outputs[0].to(sets.accumulator), 0)
            outputs = (_input_gradient(job, sets, gradient, unit, weight, statistics[1], means),) + outputs[1:]
            if job.steady:
                dbias, dweight = dbias + gradient, dweight + gradient * unit
            else:
                _store_all(job.gradients, (gradient, gradient * unit), index, inside, tile)
        _store_all(job.targets, outputs, index, inside, tile)
    if job.steady:
        corner = _locate(walk, program, 0)
        part = (program[0],)
        _store_all(job.gradients, (dbias, dweight), part + corner[0], (True,) + corner[1], part + corner[2])


@triton.jit
def normalize(
    job: Job, sets: Sets, walk: Walk, GATHERS: tl.constexpr, APPLIES: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    # The second of two launches runs backwards, since the first has left its last tiles in L2.
    program = unravel(tl.program_id(0) if GATHERS else tl.num_programs(0) - 1 - tl.program_id(0), walk.programs)
    first = program[0] * walk.per_part
    end = tl.minimum(first + walk.per_part, walk.length)
    corner = _locate(walk, program, first)
    line, valid = _lines(walk, corner[0], corner[1])
    number = line if len(walk.per_set) == 0 else divide(line, walk.per_set[0])[0]
    affine = _affine(job, sets, corner[0], corner[1])
    if len(sets.given) > 0:
        statistics = read_given(sets, number, valid)
        pair = statistics
        if not sets.backward:
            put_pair(sets.saved, statistics, number, valid & (program[0] == 0))

    if GATHERS:
        if sets.backward:
            totals = _sum_gradients(job, sets, walk, program, first, end, (statistics, affine))
        else:
            totals = _measure(job, sets, walk, program, first, end)
        totals = fold(totals, walk.sums_rows, walk.sums_columns)
        if APPLIES:
            pair = conclude(sets, totals, number, valid)
        else:
            for i in tl.static_range(len(totals)):
                offset = i * job.partial[0].strides[0] + program[0] * job.partial[0].strides[1]
                tl.store(job.partial[0].pointer + offset + line, totals[i], valid)
    elif job.measures:
        pair = get_pair(sets.concluded, sets.accumulator, number, valid)

    if APPLIES:
        _apply(job, sets, walk, program, first, end, (statistics if sets.backward else pair, affine, pair))
