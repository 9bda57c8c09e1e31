"""How tiles of one configuration cover a problem."""

import math
from dataclasses import dataclass
from functools import cached_property

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.strided import Strided
from ...problem.window import Axis
from ...runtime.device import Device
from ..common import splits
from ..common.arguments import CHANNELS, GROUPS
from ..family import cdiv, next_power_of_2

VECTOR = 8  # elements of 16 bits


@dataclass(frozen=True)
class TileConfig:
    groups: int
    m: int
    window: int
    block: int
    warps: int  # which share out the groups, or in a tile of one group the segments
    longest_run: int
    resident: int  # programs on a processor

    @property
    def name(self) -> str:
        return f"banded_{self.groups}x{self.m}x{self.window}x{self.block}"

    @property
    def ahead(self) -> int:
        """Turns that are on their way. Those of one group bring their bands, and so take more room."""
        return 2 if self.groups == 1 else 3


@dataclass(frozen=True)
class Course:
    """One axis as a forward pass; see `segments.BandAxis`."""

    length: int
    source: int
    filter: int
    stride: int
    dilation: int
    left: int
    spread: int = 1

    @staticmethod
    def along(axis: Axis, backward: bool) -> "Course":
        if not backward:
            return Course(axis.output, axis.input, axis.filter, axis.stride, axis.dilation, axis.left)
        source = (axis.output - 1) * axis.stride + 1
        return Course(axis.input, source, axis.filter, 1, axis.dilation, axis.span - 1 - axis.left, axis.stride)


def widths(problem: ConvProblem) -> tuple[int, int]:
    """Channels of the sources and of the results, in one group. In backward weight those are x and dy."""
    return problem.depth, problem.sizes[1 if problem.direction is Direction.BACKWARD_WEIGHT else 2]


def vector_axis(tensor: Strided) -> int | None:
    """The axis of a tile's columns along which the tensor lies, if it is channels-last."""
    axis = GROUPS if tensor.sizes[CHANNELS] == 1 else CHANNELS
    return axis if tensor.strides[axis] == 1 else None


def _in_words(tensor: Strided) -> bool:
    """Whether an asynchronous copy can take it: that moves at least 4 bytes."""
    axis = vector_axis(tensor)
    return axis is not None and tensor.vector_bytes(axis) >= 4 and tensor.sizes[axis] % 2 == 0


def _even(count: int, most: int) -> int:
    """The size of the fewest equal parts."""
    return cdiv(count, cdiv(count, most))


@dataclass(frozen=True)
class BandTiling:
    problem: ConvProblem
    tile: TileConfig
    device: Device

    @cached_property
    def courses(self) -> list[Course]:
        backward = self.problem.direction is Direction.BACKWARD_DATA
        return [Course.along(axis.padded(), backward) for axis in self.problem.window]

    @property
    def is_weight(self) -> bool:
        return self.problem.direction is Direction.BACKWARD_WEIGHT

    @property
    def is_signal(self) -> bool:
        return len(self.courses) == 1

    @property
    def axis(self) -> int:
        """Down which the segments move."""
        return max(len(self.courses) - 2, 0)

    @property
    def widths(self) -> tuple[int, int]:
        depth, columns = widths(self.problem)
        return next_power_of_2(depth), next_power_of_2(columns)

    @property
    def shapes(self) -> tuple[tuple[int, int, int], ...]:
        """Of the sources and the results in memory, of the two operands and their sums, and of a run of bands or,
        in backward weight, `Tools.filters`."""
        tile, (depth, columns) = self.tile, self.widths
        groups, m, k, n = tile.groups, tile.m, tile.window * depth, tile.block * columns
        in_memory = ((m, tile.window, groups * depth), (m, tile.block, groups * columns))
        filters = (next_power_of_2(self.run), k, n)
        if self.is_weight:
            m, k = k, m
            filters = (groups * depth * columns, min(next_power_of_2(self.chunk[-1]), tile.window), tile.block)
        return *in_memory, (groups, m, k), (groups, k, n), (groups, m, n), filters

    @property
    def is_padded(self) -> bool:
        """Whether the sources are read in vectors, from a copy in which every window starts on one."""
        last = self.courses[-1]
        aligned = self.chunks[-1] == 1 or self.chunk[-1] * last.dilation % VECTOR == 0
        return self.tile.groups == 1 and not self.is_weight and last.spread == 1 and aligned

    @property
    def is_queued(self) -> bool:
        """Whether rows come through a ring in shared memory."""
        images = (self.problem.a, self.problem.b)[: 1 + self.is_weight]
        return self.is_padded if self.tile.groups == 1 else all(_in_words(image.tensor) for image in images)

    @property
    def queues_bands(self) -> bool:
        """Whether bands come through a ring as well, a run at a time."""
        return self.is_padded and math.prod(self.chunks) > 1 and self.device.is_gpu

    @property
    def advance(self) -> int:
        course = self.courses[self.axis]
        return self.tile.block if self.is_signal else course.dilation // math.gcd(course.dilation, course.stride)

    @property
    def phases(self) -> int:
        return 1 if self.is_signal else self.advance

    @property
    def period(self) -> int:
        course = self.courses[self.axis]
        return 1 if self.is_signal else course.stride // math.gcd(course.dilation, course.stride)

    @property
    def slack(self) -> int:
        """Positions of a window past those that one tap reads."""
        return self.tile.window - 1 - (self.tile.block - 1) * self.courses[-1].stride

    @cached_property
    def run(self) -> int:
        course, tile = self.courses[self.axis], self.tile
        if not self.is_signal:
            return _even(cdiv(course.filter, self.period), tile.longest_run)
        further = cdiv(max((course.filter - 1) * course.dilation - self.slack, 0), tile.window)
        return min(1 + further, tile.longest_run) if tile.window == tile.block * course.stride else 1

    @cached_property
    def chunk(self) -> tuple[int, ...]:
        """Taps along each axis. Along the last, each chunk starts on a vector if it can."""
        last = self.courses[-1]
        most = (self.slack + self.is_signal * (self.run - 1) * self.tile.window) // last.dilation + 1
        unit = VECTOR // math.gcd(VECTOR, last.dilation)
        along = last.filter if last.filter <= most else most // unit * unit or most
        return (*(self.run if i == self.axis else 1 for i in range(len(self.courses) - 1)), along)

    @cached_property
    def chunks(self) -> tuple[int, ...]:
        periods = [self.period if i == self.axis else 1 for i in range(len(self.courses))]
        triples = zip(self.courses, self.chunk, periods, strict=True)
        return tuple(cdiv(course.filter, chunk * period) * period for course, chunk, period in triples)

    @property
    def lanes(self) -> int:
        """Tiles over one set of segments."""
        return cdiv(self.problem.groups, self.tile.groups)

    @cached_property
    def _digits(self) -> list[int]:
        """Segments along each axis, if none is cut along the stream."""
        counts = [course.length for course in self.courses]
        counts[-1] = cdiv(counts[-1], self.tile.block)
        counts[self.axis] = self.phases
        return counts

    @cached_property
    def _length(self) -> int:
        return cdiv(self.courses[self.axis].length, self.advance)

    @cached_property
    def parts(self) -> int:
        """Into which the stream is cut, where there would be too few segments to fill the tiles."""
        segments, m = self.problem.batch * math.prod(self._digits), self.tile.m
        options = {*(1 << n for n in range(m.bit_length())), max(m // segments, 1)}
        return min(options, key=lambda n: (cdiv(segments * n, m) * (cdiv(self._length, n) + self.run - 1), n))

    @property
    def steps(self) -> int:
        """Of a segment."""
        return cdiv(self._length, self.parts)

    @property
    def counts(self) -> tuple[int, ...]:
        return self.problem.batch, *(n * (self.parts if i == self.axis else 1) for i, n in enumerate(self._digits))

    @property
    def all_steps(self) -> int:
        return cdiv(math.prod(self.counts), self.tile.m) * self.steps

    @cached_property
    def slices(self) -> int:
        apart = self.lanes * (math.prod(self.chunks) if self.is_weight else 1)
        wanted = max(self.device.processors * self.tile.resident // apart, 1)
        if self.is_weight:
            return splits.choices(self.problem, self.all_steps, wanted)[-1]
        return cdiv(self.all_steps, cdiv(self.all_steps, wanted))

    @property
    def rows(self) -> tuple[int, int]:
        """The first that has a source, and the end of those. Neither skips a row that ends or begins a step."""
        course, most = self.courses[self.axis], self.steps + self.run - 1
        if self.parts > 1 or self.is_signal or self.phases > 1 or self.chunks[self.axis] > 1:
            return 0, most
        first, end = (cdiv(position + course.left, course.stride) for position in (0, course.source))
        return min(max(first, 0), self.run - 1), min(end, most)
