"""Every norm, forward and backward, as two loops over the same tiles: one gathers sums, and one applies them.

A tile's columns follow memory. A program stays on one block of lines, and its steps walk the axes that a line spans.
A line is a whole set, or one channel of it. Where a program walks its sets whole it runs both loops, and the second
reads from registers or the cache. Otherwise each loop is a launch over parts of the steps, and `merge_sets` runs
between them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common import maths, moments
from ..common.access import Hook, View, all_inside, await_inputs, compute, divide, load, read_operands, store, unravel
from .statistics import Sets, conclude, fold, get_pair, put_pair, read_given

_SHRINK = tl.constexpr(2.0**-16)  # scales exactly, and keeps the sum of a batch of tiles finite


class Walk(NamedTuple):
    rows: tl.constexpr
    columns: tl.constexpr
    sums_rows: tl.constexpr  # whether a line spans that side of the tile
    sums_columns: tl.constexpr
    wide: tl.constexpr
    batch: tl.constexpr  # steps whose loads are in flight together, since a thread has only one vector of a tile
    resident: tl.constexpr  # whether one batch is all, and stays in registers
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


class Span(NamedTuple):
    """A program's steps."""

    first: Any
    stop: Any  # of its loops. For a resident batch both are constants, and the loops vanish
    end: Any


class Tile(NamedTuple):
    """What one step has read."""

    index: Any
    inside: Any
    numbers: Any  # of the tile along each axis
    live: Any  # false for a step past the end, which repeats the last one
    x: Any
    operands: Any  # the epilogue's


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
def _fetch(job: Job, walk: Walk, program: tl.tuple, first: tl.tensor, end: tl.tensor, STEPS: tl.constexpr) -> tl.tuple:
    """The compiler moves no load above a store, so those of a batch are all issued here."""
    tiles = ()
    for i in tl.static_range(STEPS):
        index, inside, numbers = _locate(walk, program, tl.minimum(first + i, end - 1))
        x, operands = load(job.x, index, inside), read_operands(job.epilogue, index, inside, None)
        tiles += (Tile(index, inside, numbers, first + i < end, x, operands),)
    return tiles


@triton.jit
def _counted(tile: Tile, value: tl.tensor) -> tl.tensor:
    return tl.where(all_inside(tile.inside) & tile.live, value, 0)


@triton.jit
def _visit(job: Job, sets: Sets, statistics: tl.tuple, affine: tl.tuple, tile: Tile) -> tl.tuple:
    """A tile of normalized values, its weights, and the epilogue's outputs."""
    weight, bias = affine if job.steady else _affine(job, sets, tile.index, tile.inside)
    unit = (tile.x.to(sets.accumulator) - statistics[0]) * statistics[1]
    return unit, weight, compute(job.epilogue, (unit * weight + bias,) + tile.operands)


@triton.jit
def _in_a_line(walk: Walk, tiles: tl.tuple) -> tl.tensor:
    """How many elements of each line those tiles hold."""
    count = tl.cast(0, tl.int32)
    for i in tl.static_range(len(tiles)):
        own = tiles[i].live.to(tl.int32)
        if walk.sums_rows:
            own *= tl.minimum(walk.height - tiles[i].numbers[-2].to(walk.height.dtype) * walk.rows, walk.rows)
        if walk.sums_columns:
            own *= tl.minimum(walk.width - tiles[i].numbers[-1].to(walk.width.dtype) * walk.columns, walk.columns)
        count += own.to(tl.int32)
    return count


@triton.jit
def _pivot(sets: Sets, walk: Walk, tiles: tl.tuple) -> tl.tensor:
    """The mean of each line in those tiles. Only 16 bits add up exactly; a second round makes that of a constant so."""
    pivot, count = tl.cast(0, sets.accumulator), _in_a_line(walk, tiles).to(sets.accumulator)
    for _ in tl.static_range(1 if tiles[0].x.dtype.primitive_bitwidth <= 16 else 2):
        rest = tl.cast(0, sets.accumulator)
        for i in tl.static_range(len(tiles)):
            rest += _counted(tiles[i], tiles[i].x.to(sets.accumulator) - pivot) * _SHRINK
        pivot += maths.divide(moments.total(rest, walk.sums_rows, walk.sums_columns), count * _SHRINK)
    return pivot


@triton.jit
def _measure(job: Job, sets: Sets, walk: Walk, program: tl.tuple, span: Span, held: tl.tuple) -> tl.tuple:
    """Sums about the mean of the `held` tiles. If that is far from the whole mean, those tiles make the spread large
    too, so the squares cancel by no more than the number of steps."""
    pivot = _pivot(sets, walk, held) if sets.center else tl.cast(0, sets.accumulator)
    plain, count = tl.zeros([walk.rows, walk.columns], sets.accumulator), tl.cast(0, tl.int64)
    squares = plain
    for step in range(span.first, span.stop, walk.batch):
        tiles = held if walk.resident else _fetch(job, walk, program, step, span.end, walk.batch)
        for i in tl.static_range(walk.batch):
            value = _counted(tiles[i], tiles[i].x.to(sets.accumulator) - pivot)
            plain, squares = plain + value, squares + value * value
        count += _in_a_line(walk, tiles)
    plain, squares = fold((plain.to(sets.precise), squares.to(sets.precise)), walk.sums_rows, walk.sums_columns)
    if sets.center:
        size = count.to(sets.precise)
        shift = maths.divide(plain, size)
        totals = size, pivot.to(sets.precise) + shift, maths.relu(squares - plain * shift)
    else:
        totals = tl.zeros_like(squares), squares
    return totals


@triton.jit
def _sum_gradients(
    job: Job, sets: Sets, walk: Walk, program: tl.tuple, span: Span, held: tl.tuple, known: tl.tuple
) -> tl.tuple:
    plain = tl.zeros([walk.rows, walk.columns], sets.accumulator)
    scaled = plain
    for step in range(span.first, span.stop, walk.batch):
        tiles = held if walk.resident else _fetch(job, walk, program, step, span.end, walk.batch)
        for i in tl.static_range(walk.batch):
            unit, weight, outputs = _visit(job, sets, known[0], known[1], tiles[i])
            gradient = outputs[0].to(sets.accumulator)
            gradient = _counted(tiles[i], gradient * weight if job.weighs else gradient)
            plain, scaled = plain + gradient, scaled + gradient * unit
    return fold((plain.to(sets.precise), scaled.to(sets.precise)), walk.sums_rows, walk.sums_columns)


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
def _apply(job: Job, sets: Sets, walk: Walk, program: tl.tuple, span: Span, held: tl.tuple, known: tl.tuple) -> None:
    statistics, affine, means = known
    dbias = tl.zeros([walk.rows, walk.columns], sets.accumulator)
    dweight = dbias
    for step in range(span.first, span.stop, walk.batch):
        tiles = held if walk.resident else _fetch(job, walk, program, step, span.end, walk.batch)
        for i in tl.static_range(walk.batch):
            tile = tiles[i]
            if tile.live:
                unit, weight, outputs = _visit(job, sets, statistics, affine, tile)
                if sets.backward:
                    gradient = _counted(tile, outputs[0].to(sets.accumulator))
                    outputs = (_input_gradient(job, sets, gradient, unit, weight, statistics[1], means),) + outputs[1:]
                    if job.steady:
                        dbias, dweight = dbias + gradient, dweight + gradient * unit
                    else:
                        _store_all(job.gradients, (gradient, gradient * unit), tile.index, tile.inside, tile.numbers)
                _store_all(job.targets, outputs, tile.index, tile.inside, tile.numbers)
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
    span = Span(0, 1, end) if walk.resident else Span(first, end, end)
    held = _fetch(job, walk, program, first, end, walk.batch if walk.resident else 1)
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
            totals = _sum_gradients(job, sets, walk, program, span, held, (statistics, affine))
        else:
            totals = _measure(job, sets, walk, program, span, held)
        if APPLIES:
            pair = conclude(sets, totals, number, valid)
        else:
            for i in tl.static_range(len(totals)):
                offset = i * job.partial[0].strides[0] + program[0] * job.partial[0].strides[1]
                tl.store(job.partial[0].pointer + offset + line, totals[i], valid)
    elif job.measures:
        pair = get_pair(sets.concluded, sets.accumulator, number, valid)

    if APPLIES:
        _apply(job, sets, walk, program, span, held, (statistics if sets.backward else pair, affine, pair))
