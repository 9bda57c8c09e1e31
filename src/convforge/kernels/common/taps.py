"""The tap loop's geometry, shared by the tiled kernels.

A tile of the result is a box of pixels, a power of two along each axis, and a range of channels.
For one filter tap its operand is the same box, shifted. Backward data is the forward pass with the
filter reversed; a stride splits it into phases, each dense in the taps that reach it. Taps that see
only padding from the whole box are skipped. The batch is one more axis, with a single tap.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .access import Divisor, divide


class TapAxis(NamedTuple):
    length: Any  # of the axis that boxes cover
    source: Any  # length of the operand
    log_box: Any
    low_bit: Any  # of a tile's row number, where its place along this axis begins
    reach: Any  # operand positions from the first that a box reads to the last
    boxes: Divisor  # in one phase
    taps: Any
    step: Any  # operand positions between neighbours in a box
    move: Divisor  # operand positions between taps of a phase
    shift: Any  # the padding, as the loop meets it
    first_tap: Any
    tap_step: Any  # between taps of a phase; negative when the filter is reversed
    phases: Any  # a Divisor, or None when no axis has phases
    period: Any  # likewise: how many phases receive taps


class Schedule(NamedTuple):
    axes: Any
    # A tile's number counts through these, the first fastest, and then through the groups that are left.
    run: Divisor  # boxes
    columns: Divisor  # channel tiles in one group
    groups: Divisor
    runs: Divisor
    per_phase: Any
    wave: Any  # tiles that run at once
    round: Any  # a Divisor: one wave of every phase. None without phases


class Span(NamedTuple):
    """One axis of one tile."""

    first: Any  # coordinate of the box in the result
    pitch: Any  # result positions between neighbours in the box
    source: Any  # coordinate of the box in the operand, under the first tap
    tap: Any
    count: Any  # of taps
    number: Any  # of the box along the axis


class Tile(NamedTuple):
    group: Any
    column: Any  # which channel tile
    spans: Any


@triton.jit
def _taps_to_reach(distance: tl.tensor, axis: TapAxis) -> tl.tensor:
    return divide(tl.maximum(distance, 0) + axis.move.value - 1, axis.move)[0]


@triton.jit
def _span(axis: TapAxis, box: tl.tensor, phase: tl.tensor) -> Span:
    origin = box << axis.log_box
    if axis.phases is None:
        first, pitch, source, tap, count, number = (
            origin,
            1,
            origin * axis.step - axis.shift,
            axis.first_tap,
            axis.taps,
            box,
        )
    else:
        # Phase t < period starts at tap t. The phases past it are the positions that no tap reaches.
        pitch = axis.phases.value
        unreached, start = divide(phase, axis.period)
        dilation = axis.move.value * divide(pitch, axis.period)[0]
        position = axis.shift - start * dilation + unreached
        carry, residue = divide(tl.abs(position), axis.phases)
        borrow = (position < 0) & (residue > 0)
        residue = tl.where(borrow, pitch - residue, residue)
        source = origin + tl.where(position < 0, carry + borrow.to(tl.int32), -carry)
        first, number = origin * pitch + residue, box * pitch + residue
        tap = axis.first_tap - start
        count = tl.where(unreached == 0, divide(axis.taps - start + axis.period.value - 1, axis.period)[0], 0)
    skipped = _taps_to_reach(-source - axis.reach, axis)
    count = tl.maximum(tl.minimum(count, _taps_to_reach(axis.source - source, axis)) - skipped, 0)
    return Span(first, pitch, source + skipped * axis.move.value, tap + skipped * axis.tap_step, count, number)


@triton.jit
def locate(schedule: Schedule, number: tl.tensor) -> Tile:
    phase = 0
    if schedule.round is not None:
        # A wave takes one phase and the next wave the next: every processor gets the same mix of
        # long and short tiles, and the operand is still in L2 when the next phase wants it.
        done, number = divide(number, schedule.round)
        done *= schedule.wave
        width = tl.minimum(schedule.wave, schedule.per_phase - done)
        phase = number // width
        number += done - phase * width
    number, within = divide(number, schedule.run)
    number, column = divide(number, schedule.columns)
    number, near = divide(number, schedule.groups)
    far, number = divide(number, schedule.runs)
    number, group, spans = number * schedule.run.value + within, near + far, ()
    for i in tl.static_range(len(schedule.axes) - 1, 0, -1):
        number, box = divide(number, schedule.axes[i].boxes)
        own = phase
        if schedule.round is not None:
            phase, own = divide(phase, schedule.axes[i].phases)
        spans = (_span(schedule.axes[i], box, own),) + spans
    image = number << schedule.axes[0].log_box
    return Tile(group, column, (Span(image, 1, image, 0, 1, number),) + spans)


@triton.jit
def count_taps(tile: Tile) -> tl.tensor:
    taps = 1
    for i in tl.static_range(1, len(tile.spans)):
        taps *= tile.spans[i].count
    return taps


@triton.jit
def box_offsets(axes: tl.tuple, rows: tl.tensor) -> tl.tuple:
    """Where each row of a tile lies in its box."""
    offsets = ()
    for i in tl.static_range(len(axes)):
        offsets += ((rows >> axes[i].low_bit) & ((1 << axes[i].log_box) - 1),)
    return offsets


@triton.jit
def box_origin(axes: tl.tuple, number: tl.tensor) -> tl.tuple:
    """The first pixel of a box, where there are no phases."""
    origin = ()
    for i in tl.static_range(len(axes) - 1, 0, -1):
        number, box = divide(number, axes[i].boxes)
        origin = (box << axes[i].log_box,) + origin
    return (number << axes[0].log_box,) + origin


@triton.jit
def in_order(corner: tl.tuple, ORDER: tl.tuple) -> tl.tuple:
    """Coordinates as a tensor map takes them, whose axes are those of a tile's rows."""
    return [corner[axis] for axis in ORDER]


@triton.jit
def place(
    axes: tl.tuple, tile: Tile, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, number: tl.tensor
) -> tl.tuple:
    """The `index`, `inside` and `tile` of the result, as the hooks take them. `number` counts the columns' tile."""
    offsets = box_offsets(axes, rows)
    images = tile.spans[0].first + offsets[0]
    index = (tile.group, images, columns)
    inside = (True, images < axes[0].length, columns < width)
    numbers = (tile.group, tile.spans[0].number, number)
    for i in tl.static_range(1, len(axes)):
        at = tile.spans[i].first + offsets[i] * tile.spans[i].pitch
        index, inside, numbers = index + (at,), inside + (at < axes[i].length,), numbers + (tile.spans[i].number,)
    return index, inside, numbers
