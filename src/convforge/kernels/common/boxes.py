"""Choose the box of pixels that a tile covers, and describe it to `taps`."""

import functools
import math
import operator
from dataclasses import dataclass, replace

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.window import Axis
from ..family import cdiv
from .arguments import CHANNELS, divisor
from .sums import Tiling
from .taps import Schedule, TapAxis

_MAX_BOX = 1024  # pixels
_SAMPLED_TAPS = 64  # of a longer filter, this many stand for the rest in the estimate


@dataclass(frozen=True)
class Sweep:
    """One axis as the tap loop walks it; see `taps.TapAxis`."""

    length: int
    source: int
    taps: int = 1
    step: int = 1
    dilation: int = 1
    shift: int = 0
    phases: int = 1
    reversed: bool = False
    seamed: bool = False  # the operand's source or prologue changes along it, so a box is one position long
    least: int = 1  # positions of a box

    @staticmethod
    def along(axis: Axis, backward: bool, seamed: bool = False) -> "Sweep":
        if backward:
            return Sweep(
                axis.input, axis.output, axis.filter, 1, axis.dilation, axis.span - 1 - axis.left, axis.stride, True
            )
        return Sweep(axis.output, axis.input, axis.filter, axis.stride, axis.dilation, axis.left, seamed=seamed)

    @property
    def period(self) -> int:
        return self.phases // math.gcd(self.phases, self.dilation)

    @property
    def move(self) -> int:
        """Operand positions between the taps of a phase."""
        return self.dilation * self.period // self.phases

    def boxes(self, box: int) -> int:
        """In one phase."""
        return cdiv(cdiv(self.length, self.phases), box)

    def most_taps(self, box: int) -> int:
        """That any one box meets."""
        return min(cdiv(self.taps, self.period), cdiv(self.source + (box - 1) * self.step, self.move))

    def visits(self, box: int) -> float:
        """Pairs of a box and a tap that see some of the operand."""
        sample = range(0, self.taps, cdiv(self.taps, _SAMPLED_TAPS))
        total, pitch = 0, box * self.step
        for tap in sample:
            start = -((self.shift - tap * self.dilation) // self.phases)
            first = max(cdiv(self.step - pitch - start, pitch), 0)
            total += max(min(cdiv(self.source - start, pitch), self.boxes(box)) - first, 0)
        return total * self.taps / len(sample)


def sweeps(problem: ConvProblem, backward: bool = False) -> tuple[Sweep, ...]:
    """Over the output, or over the input going `backward`, as backward data always does."""
    backward |= problem.direction is Direction.BACKWARD_DATA
    spatial = (Sweep.along(axis, backward, 3 + i == problem.a.seam) for i, axis in enumerate(problem.window))
    return (Sweep(problem.batch, problem.batch), *spatial)


@dataclass(frozen=True)
class Limits:
    """Of what copies a box, along any axis."""

    extent: int  # in memory
    step: int

    def allow(self, sweep: Sweep, box: int) -> bool:
        """Results whose phases lie further apart than a step are not copied, but stored by the threads."""
        pitch = max(sweep.step, sweep.phases if sweep.phases <= self.step else 1)
        return pitch <= self.step and pitch * box <= self.extent


@dataclass(frozen=True)
class Halo:
    """Along one axis, a box is read once with enough extra slabs for a run of taps.

    That axis lies outermost in the tile, so each tap of the run is the same rows, moved by whole slabs. With a halo
    along an `outer` axis too, that holds for each tier of the tile: its rows at one position of that axis.
    """

    axis: int  # among the sweeps
    run: int
    box: int
    dilation: int
    outer: "Halo | None" = None

    @property
    def slabs(self) -> int:
        """Positions that are read along its own axis."""
        return self.box + (self.run - 1) * self.dilation


def nested(halo: Halo | None) -> tuple[Halo, ...]:
    """The halo along each axis that has one, outermost first."""
    return () if halo is None else (*nested(halo.outer), halo)


@dataclass(frozen=True)
class Cover:
    """Boxes of one shape laid over the pixels."""

    sweeps: tuple[Sweep, ...]
    box: tuple[int, ...]
    visits: float  # pairs of a box and a tap that are multiplied
    halo: Halo | None = None

    @property
    def order(self) -> list[int]:
        """Of the axes in a tile's rows, outermost first."""
        return [*dict.fromkeys((*(each.axis for each in nested(self.halo)), *range(len(self.box))))]

    @property
    def runs(self) -> list[int]:
        """Taps that a step takes along each axis."""
        runs = {each.axis: each.run for each in nested(self.halo)}
        return [runs.get(axis, 1) for axis in range(len(self.box))]

    @property
    def phases(self) -> int:
        return math.prod(sweep.phases for sweep in self.sweeps)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(sweep.boxes(box) * sweep.phases for sweep, box in zip(self.sweeps, self.box, strict=True))

    @property
    def boxes(self) -> int:
        return math.prod(self.counts)

    @functools.cached_property
    def most_taps(self) -> int:
        return math.prod(map(Sweep.most_taps, self.sweeps, self.box))

    @property
    def overhangs(self) -> bool:
        """Whether a box passes the end of the pixels, and some tap finds more of the operand there."""
        axes = zip(self.sweeps, self.box, strict=True)
        return any(sweep.length % box and sweep.length * sweep.step - sweep.shift < sweep.source for sweep, box in axes)

    @property
    def skips(self) -> bool:
        """Whether some box may leave out a step, since that sees only padding."""

        def whole(sweep: Sweep, box: int, run: int) -> bool:
            first = (box - 1) * sweep.step + (run - 1) * sweep.dilation - sweep.shift  # the first step's last position
            last = (sweep.boxes(box) - 1) * box * sweep.step + (sweep.taps - run) * sweep.dilation - sweep.shift
            return sweep.phases == 1 and first >= 0 and last < sweep.source

        return not all(map(whole, self.sweeps, self.box, self.runs))

    def cut(self, rows: int) -> "Cover":
        """With a box of only a tile's first `rows`. Each later run of as many is that box, moved."""
        inner = (math.prod(self.box[i + 1 :]) for i in range(len(self.box)))
        return replace(self, box=tuple(min(box, cdiv(rows, each)) for box, each in zip(self.box, inner, strict=True)))

    def axes(self) -> tuple[TapAxis, ...]:
        phased, order = self.phases > 1, self.order
        return tuple(
            TapAxis(
                length=sweep.length,
                source=sweep.source,
                log_box=box.bit_length() - 1,
                low_bit=sum(self.box[inner].bit_length() - 1 for inner in order[order.index(i) + 1 :]),
                reach=(box - 1) * sweep.step + (run - 1) * sweep.dilation,
                boxes=divisor(sweep.boxes(box)),
                taps=sweep.taps // run,
                step=sweep.step,
                move=divisor(run * sweep.move),
                shift=sweep.shift,
                first_tap=sweep.taps - 1 if sweep.reversed else 0,
                tap_step=run * (-sweep.period if sweep.reversed else 1),
                phases=divisor(sweep.phases) if phased else None,
                period=divisor(sweep.period) if phased else None,
            )
            for i, (sweep, box, run) in enumerate(zip(self.sweeps, self.box, self.runs, strict=True))
        )

    def schedule(self, groups: int, columns: int, wave: int, apart: bool = False, by_filter: bool = False) -> Schedule:
        """Tiles that run together read the same pixels, or `by_filter` the same filter. Groups that lie `apart`
        share no lines of memory, so they run one after another."""
        boxes = self.boxes // self.phases
        per_phase, run = boxes * groups * columns, boxes if by_filter else 1
        wave = min(wave, per_phase)
        one_round = divisor(wave * self.phases) if self.phases > 1 else None
        near = divisor(1 if apart else groups)
        return Schedule(
            self.axes(), divisor(run), divisor(columns), near, divisor(boxes // run), per_phase, wave, one_round
        )

    def tiling(self, groups: int, columns: int) -> Tiling:
        images, *spatial = self.counts
        return Tiling((1, *range(3, 3 + len(spatial))), (CHANNELS,), (groups, images, columns, *spatial))


@functools.lru_cache(maxsize=1024)  # the tiles of a layer share it, and so do the layers of a stage
def _extents(sweep: Sweep, limits: Limits | None) -> dict[int, tuple[float, int]]:
    """The extents that a box may have along a sweep, each with its visits and its boxes."""
    powers = range(sweep.least.bit_length() - 1, 1 if sweep.seamed else _MAX_BOX.bit_length())
    allowed = (1 << n for n in powers if n == 0 or limits is None or limits.allow(sweep, 1 << n))
    return {box: (sweep.visits(box), sweep.boxes(box) * sweep.phases) for box in allowed}


@functools.lru_cache(maxsize=256)
def _best(
    sweeps: tuple[Sweep, ...],
    pixels: int,
    limits: Limits | None,
    skips: bool,
    line: int,
    per_image: bool,
    halo: Halo | None = None,
) -> Cover:
    batch, *spatial = [_extents(sweep, limits) for sweep in sweeps]
    shapes: list[tuple[tuple[int, ...], int, float, int]] = [((), pixels, 1, 1)]  # with the images that fill each
    fixed = {each.axis: each.box for each in nested(halo)}
    for axis, extents in enumerate(spatial, 1):
        shapes = [
            ((*inner, box), images // box, visits * more_visits, boxes * more_boxes)
            for inner, images, visits, boxes in shapes
            for box, (more_visits, more_boxes) in extents.items()
            if box <= images and box == fixed.get(axis, box)
        ]
    taps = math.prod(sweep.taps / sweep.phases for sweep in sweeps)

    def priced(inner: tuple[int, ...], images: int, visits: float, boxes: int) -> tuple[float, tuple[int, ...], float]:
        visits, boxes = visits * batch[images][0], boxes * batch[images][1]
        cost = visits + boxes / 2 if skips else boxes * (taps + 0.5)  # a tile's store costs about half a tap
        cost *= 1 + max(line / inner[-1] - 1, 0) / 16
        # Among near equals, prefer pixels that are neighbours in memory.
        cost *= 1 + 0.002 * math.log2(images) + 0.002 * math.log2(pixels / inner[-1])
        return cost * (4 if per_image and images > 1 else 1), (images, *inner), visits if skips else boxes * taps

    _, box, visits = min((priced(*shape) for shape in shapes if shape[1] in batch), key=operator.itemgetter(0))
    return Cover(sweeps, box, visits, halo)


def row_cover(sweeps: tuple[Sweep, ...], pixels: int) -> Cover:
    """For an operand that is gathered: a warp's pixels should be neighbours."""
    return _best(sweeps, pixels, None, False, 32, False)


def fits_one_image(problem: ConvProblem, pixels: int, limits: Limits) -> bool:
    """Whether a box of `pixels` can."""
    return pixels <= math.prod(max(_extents(sweep, limits)) for sweep in sweeps(problem)[1:])


def sums_each_image(problem: ConvProblem) -> bool:
    """Such a sum can be taken inside the tile only if the box stays in one image."""
    return any(1 not in r.summed and set(range(3, len(problem.sizes))) <= set(r.summed) for r in problem.results)


def cover(
    problem: ConvProblem,
    pixels: int,
    limits: Limits | None = None,
    halo: Halo | None = None,
    one_image: bool = False,
    run: int = 1,
) -> Cover:
    """The box of `pixels` that needs the fewest steps, and has a `run` of them at least along the last axis."""
    if problem.direction is Direction.BACKWARD_WEIGHT:
        return _best(sweeps(problem), pixels, limits, False, 1, False, halo)
    # Channels-first tensors are read and written along the last axis, a 32-byte sector at a time.
    lines = [32 // r.tensor.dtype.itemsize for r in problem.results if not r.summed and r.tensor.strides[-1] == 1]
    batch, *outer, last = sweeps(problem)
    along = (replace(batch, seamed=True) if one_image else batch, *outer, replace(last, least=run) if run > 1 else last)
    return _best(along, pixels, limits, True, max(lines, default=1), sums_each_image(problem), halo)
