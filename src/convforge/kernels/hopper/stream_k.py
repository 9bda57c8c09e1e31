"""Stream-K: share backward weight's few, long tiles evenly among the programs.

Tiles that fill whole waves are summed whole. Each of the others is cut into `slices` equal pieces, one for
a program, which run in step and so share their operands in L2. The programs that are left over share what
remains of these tiles, laid end to end. A second kernel adds each tile's pieces in a fixed order.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common import arguments
from ..common.access import Divisor, divide
from ..family import cdiv


class StreamK(NamedTuple):
    """A `Partition`, as the kernels take it."""

    boxes: Any
    whole: Any
    cut: Divisor
    slices: Any
    length: Any
    rests: Any  # boxes that the slices leave, in all tiles
    rest: Divisor
    share: Divisor


@dataclass(frozen=True)
class Partition:
    boxes: int  # of pixels, in a tile's sum
    whole: int  # tiles
    cut: int = 0  # tiles
    slices: int = 0
    length: int = 0  # of a slice, in boxes
    helpers: int = 0  # programs that share the rest

    @property
    def rest(self) -> int:
        return max(self.boxes - self.slices * self.length, 0) if self.cut else 0

    @property
    def share(self) -> int:
        return cdiv(self.cut * self.rest, max(self.helpers, 1))

    @property
    def programs(self) -> int:
        """That have work, on a GPU without limit."""
        return self.whole + self.cut * self.slices + self.helpers

    @property
    def most(self) -> int:
        """Pieces of one tile."""
        return self.slices + (cdiv(self.rest, self.share) + 1 if self.rest else 0)

    @property
    def pieces(self) -> int:
        """How many have a place in the workspace."""
        return self.cut * self.slices + (self.cut + self.helpers if self.rest else 0)

    def argument(self) -> StreamK:
        cut, rest, share = (arguments.divisor(max(n, 1)) for n in (self.cut, self.rest, self.share))
        return StreamK(self.boxes, self.whole, cut, self.slices, self.length, self.cut * self.rest, rest, share)


def evenly(tiles: int, boxes: int, slices: int) -> Partition:
    """Every tile in so many slices, however many waves they make."""
    length = cdiv(boxes, slices)
    return Partition(boxes, 0, tiles, cdiv(boxes, length), length) if length < boxes else Partition(boxes, tiles)


def partitions(tiles: int, boxes: int, programs: int, overhead: float) -> list[Partition]:
    """The ways worth pricing. Leaving a piece costs a program as much as `overhead` boxes."""
    whole, cut = tiles - tiles % programs, tiles % programs
    found = [Partition(boxes, tiles)]
    most = min(programs // cut, boxes) if cut else 0
    for length in sorted({cdiv(boxes, slices) for slices in (most, most // 2, most // 4) if slices > 1}):
        found.append(Partition(boxes, whole, cut, cdiv(boxes, length), length))
    if (helpers := programs - most * cut) >= cut / 4 and 0 < cut * boxes < 2**30:
        extra = overhead * cdiv(cut, helpers)  # a helper leaves that many more pieces, so it takes fewer boxes
        if most * (length := int((cut * boxes + helpers * extra) / programs) + 1) < boxes:
            found.append(Partition(boxes, whole, cut, most, length, helpers))
    return found


@triton.jit
def _whole_tiles(cuts: StreamK) -> tl.tensor:
    return (cuts.whole - tl.program_id(0) + tl.num_programs(0) - 1) // tl.num_programs(0)


@triton.jit
def _stretch(cuts: StreamK) -> tl.tuple:
    """Which helper this program is, if any, and the part of the rests that it takes."""
    helper = tl.program_id(0) - cuts.cut.value * cuts.slices
    start = tl.maximum(helper, 0) * cuts.share.value
    return helper, start, tl.minimum(start + cuts.share.value, cuts.rests)


@triton.jit
def count(cuts: StreamK) -> tl.tensor:
    """Of this program's whole tiles and pieces."""
    helper, start, end = _stretch(cuts)
    touched = divide(tl.maximum(end - 1, 0), cuts.rest)[0] - divide(start, cuts.rest)[0] + 1
    return _whole_tiles(cuts) + tl.where(helper < 0, 1, tl.where(start < end, touched, 0))


@triton.jit
def locate(cuts: StreamK, number: tl.tensor) -> tl.tuple:
    """One of those: its tile, its first box, how many it has, and its place in the workspace or -1."""
    helper, start, end = _stretch(cuts)
    later = number - _whole_tiles(cuts)
    if later < 0:
        tile, first, last, place = number * tl.num_programs(0) + tl.program_id(0), 0, cuts.boxes, -1
    elif helper < 0:
        part, own = divide(tl.program_id(0), cuts.cut)
        tile, first, last, place = cuts.whole + own, part * cuts.length, (part + 1) * cuts.length, tl.program_id(0)
    else:
        own = divide(start, cuts.rest)[0] + later
        shift = cuts.slices * cuts.length - own * cuts.rest.value
        tile, first, last = cuts.whole + own, tl.maximum(start, own * cuts.rest.value) + shift, end + shift
        place = tl.program_id(0) + own
    return tile, first, tl.minimum(last, cuts.boxes) - first, place


@triton.jit
def places(cuts: StreamK, own: tl.tensor, numbers: tl.tensor) -> tl.tuple:
    """Where the pieces of the `own`-th cut tile lie, by their `numbers`, and which of those exist."""
    helper = divide(own * cuts.rest.value, cuts.share)[0] + numbers - cuts.slices
    sliced = numbers < cuts.slices
    helped = helper * cuts.share.value < tl.minimum((own + 1) * cuts.rest.value, cuts.rests)
    return own + tl.where(sliced, numbers * cuts.cut.value, cuts.slices * cuts.cut.value + helper), sliced | helped
