"""How Gluon lays the banded kernels' tiles over the threads."""

import math
from typing import Any, NamedTuple, TypeAlias

from triton.experimental.gluon import language as gl

from ...problem.strided import Strided
from ...runtime.steps import map_leaves
from ..common.arguments import CHANNELS
from .tiling import VECTOR, BandTiling, vector_axis

_RUN_SLOTS = 4  # a power of two, and enough to keep all the bands of a 31x31 filter

Bases: TypeAlias = list[list[int]]  # for each bit of a number, the step that it makes along three axes


class Spread(NamedTuple):
    """Every member is a constant."""

    sources: Any  # None to read straight into the operand's layout
    results: Any
    left: Any
    right: Any
    sums: Any
    filters: Any
    rings: Any  # the layouts of their slots, or None
    run: Any  # the shape of the ring of bands, or None
    wgmma: Any
    ahead: Any
    transposed: Any  # whether the sum runs over the segments
    shuffled: Any  # whether the terms are summed in the order that makes a thread's share one vector


class _Tile(NamedTuple):
    vector: Bases  # of a thread's registers, those that are neighbours in memory
    registers: Bases
    lanes: Bases
    warps: Bases

    def over_threads(self, shape: tuple[int, ...]) -> gl.DistributedLinearLayout:
        return gl.DistributedLinearLayout(self.vector + self.registers, self.lanes, self.warps, [], list(shape))

    def in_ring(self) -> gl.SharedLinearLayout:
        """A thread reads back the vectors that it copied. A warp's lie side by side, and so in different banks."""
        bases = self.vector + self.lanes + self.warps + self.registers
        return gl.SharedLinearLayout([each for each in bases if any(each)])


def _bits(shape: tuple[int, ...]) -> list[Bases]:
    return [
        [[(i == axis) << bit for i in range(3)] for bit in range(n.bit_length() - 1)] for axis, n in enumerate(shape)
    ]


def _take(count: int, *piles: Bases) -> Bases:
    """The bits of `count` threads, from the first piles that have any. Threads that get none repeat others."""
    return [next((pile.pop(0) for pile in piles if pile), [0, 0, 0]) for _ in range(count.bit_length() - 1)]


def _channels_last(tensor: Strided, shape: tuple[int, ...], warps: int, summed: int | None) -> _Tile:
    """Lanes follow memory. Along a `summed` axis without channels a thread takes pairs, as an operand does."""
    segments, positions, columns = bits = _bits(shape)
    own = math.prod(shape) // (32 * warps)
    vector = _take(min(max(own, 2), shape[2], VECTOR), columns)
    paired = summed is not None and own > 2 ** len(vector) and (summed == 0 or tensor.sizes[CHANNELS] == 1)
    pair = _take(2, bits[summed or 0]) if paired else []
    lanes, across = (_take(count, columns, positions, segments) for count in (32, warps))
    return _Tile(vector, pair + columns + positions + segments, lanes, across)


def _channels_first(shape: tuple[int, ...], warps: int) -> _Tile:
    """Lanes never cross the channels, which the warps share out."""
    segments, positions, columns = _bits(shape)
    lanes = _take(32, positions, segments)
    across = _take(warps, columns, segments)
    return _Tile([], columns + positions + segments, lanes, across)


def _padded(shape: tuple[int, ...], warps: int) -> _Tile:
    """Only its registers differ from those of a shuffled operand."""
    segments, positions, _ = _bits(shape)
    vector, lanes, pair = _take(VECTOR, positions), _take(32, positions, segments), _take(2, segments)
    across = _take(warps, segments)
    return _Tile(vector, pair + segments, lanes, across)


def _taps(shape: tuple[int, ...], warps: int) -> _Tile:
    """A thread has all the terms of a tap."""
    pairs, taps, terms = _bits(shape)
    lanes, across = (_take(count, taps, pairs) for count in (32, warps))
    return _Tile([], terms + taps + pairs, lanes, across)


def spread_of(tiling: BandTiling, sources: Strided, results: Strided) -> Spread:
    shapes, warps, weight = tiling.shapes, tiling.tile.warps, tiling.is_weight

    def tile(tensor: Strided, shape: tuple[int, ...], summed: int | None) -> _Tile | None:
        if vector_axis(tensor) is not None and shape[2] > 1:
            return _channels_last(tensor, shape, warps, summed)
        return None if summed is not None and tensor.sizes[CHANNELS] == 1 else _channels_first(shape, warps)

    first = _padded(shapes[0], warps) if tiling.is_padded else tile(sources, shapes[0], 0 if weight else 1)
    tiles = (first, tile(results, shapes[1], 0 if weight else None))
    queued = tiling.is_queued
    rings: list[Any] = [each.in_ring() if each and queued else None for each in (first, tiles[1] if weight else None)]
    run, window, block = shapes[5]
    sums = gl.NVMMADistributedLayout([2, 0], [1, warps, 1] if tiling.tile.groups == 1 else [warps, 1, 1], [1, 16, 8])
    plain = Spread(
        sources=first and first.over_threads(shapes[0]),
        results=tiles[1] and tiles[1].over_threads(shapes[1]),
        left=gl.DotOperandLayout(0, sums, 2),
        right=gl.DotOperandLayout(1, sums, 2),
        sums=sums,
        filters=_taps(shapes[5], warps).over_threads(shapes[5]) if weight else None,
        rings=tuple(rings),
        run=gl.constexpr((_RUN_SLOTS, run * block, window)) if tiling.queues_bands else None,
        wgmma=tiling.device.hopper,
        ahead=tiling.tile.ahead if queued else 1,
        transposed=weight,
        shuffled=tiling.is_padded,
    )
    return map_leaves(gl.constexpr, plain)
