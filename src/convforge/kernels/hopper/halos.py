"""Along which axes a tile of `tap_gemm` takes a run of taps from one copy of its box."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ...problem.conv import ConvProblem
from ...runtime.device import Device
from ..common import boxes
from ..common.boxes import Halo
from ..common.staging import into_scratch, scattered
from ..family import PlanBuilder, next_power_of_2
from . import stores
from .tap_tiling import TapTiling
from .tiles import TileConfig

_MAX_RUN = 8
_MAX_STACKED_RUN = 4  # each tap keeps another tier in registers
_SWIZZLE_ROWS = 8  # a matrix must start on a whole swizzle pattern
_LINE_ROWS = 16  # a sector of a channels-first result


def _runs(problem: ConvProblem) -> Iterator[Halo]:
    for axis, sweep in enumerate(boxes.sweeps(problem)):
        for run in range(2, _MAX_RUN + 1) if sweep.step == sweep.phases == 1 and not sweep.seamed else ():
            if sweep.taps % run == 0:
                yield Halo(axis, run, max(next_power_of_2(2 * (run - 1) * sweep.dilation), 8), sweep.dilation)


def _candidates(problem: ConvProblem, tile: TileConfig) -> list[Halo]:
    rank, runs = len(problem.window), [*_runs(problem)]
    keeps_lines = rank > 1 and stores.in_lines(problem)
    rows = tile.m // (tile.tiers if tile.stacked else 1) // (_LINE_ROWS if keeps_lines else _SWIZZLE_ROWS)
    halos = [halo for halo in runs if halo.box <= rows and not (keeps_lines and halo.axis == rank)]
    if not tile.stacked:
        return halos
    if any(map(scattered, problem.results)) and not stores.detours(problem, tile, None):
        return []  # a stack would have to copy a result that other tiles store in place
    outers = [replace(each, box=tile.tiers) for each in runs if each.dilation == 1 and each.run <= _MAX_STACKED_RUN]
    return [replace(halo, outer=outer) for outer, halo in itertools.product(outers, halos) if outer.axis < halo.axis]


def longest(problem: ConvProblem, tile: TileConfig, device: Device) -> Halo | None:
    """The most taps that leave the ring enough stages. Among equals, the last axis stays innermost."""
    found = {}
    for halo in _candidates(problem, tile):
        final = into_scratch(PlanBuilder(device), problem, stores.detours(problem, tile, halo))
        tiling = TapTiling(final, tile, device, halo)
        if tiling.store.bytes <= tiling.slot.spare_bytes(device.shared_bytes):
            found[halo] = tiling.run, halo.axis == len(problem.window) - 1
    return max(found, key=found.__getitem__, default=None)
