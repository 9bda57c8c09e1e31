"""What `tap_gemm` is told of its problem."""

from typing import Any, NamedTuple

from ..common import taps
from ..common.access import Hook


class TapJob(NamedTuple):
    items: Any
    schedule: taps.Schedule
    sources: Any  # tensor maps [N, spatial..., G * depth] or [N, spatial..., G, depth], or if `planar` [depth, pixels]
    lengths: Any  # of all but the last, along the axis on which they follow one another
    seam: Any  # constant: that axis of the maps
    planar: Any  # constant
    prologue: Any  # a hook whose first operand is the box in the ring; or None
    pitch: Any  # channels between its groups
    filters: Any  # for each of the widths, a tensor map [G, tap, width, depth] or [G, tap, depth, width]
    transposed: Any  # constant: whether it is the second
    kept: Any  # whether each slot keeps its first filter, which the program's later tiles need there. None if never
    tap_strides: Any  # along the filter map's tap axis
    depth: Any
    width: Any
    epilogue: Hook
    targets: Any  # None for the results that leave through `outputs`
    outputs: Any  # tensor maps, each with its own set of staging buffers
    in_lines: Any  # constant: how many of the first results leave through `lines` instead
    residuals: Any  # tensor maps for the epilogue's operands that are None; they land in the same sets
    order: Any  # constants: of the axes in the tensor maps, where those with a halo come first
    shift: Any  # constant: slabs between the taps of the inner halo's run
    run: Any  # constant: taps in a step
    run_steps: Any  # along the filter map's tap axis, between the taps of each halo's run
    exact: Any  # `Terms`, where a tile multiplies other groups by zeros; or None
    staged: Any  # constant: slices that a set of staging buffers holds
    sets: Any  # constant
