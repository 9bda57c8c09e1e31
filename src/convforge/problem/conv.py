"""A convolution as kernels see it: `results = epilogue(sum(a * b))`."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from . import dtypes
from .expression import Fused, Result
from .geometry import Direction
from .strided import Strided
from .window import Window


@dataclass(frozen=True)
class Source:
    tensor: Strided
    repeats: tuple[int, ...]  # of each element, along each axis

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(operator.mul, self.tensor.sizes, self.repeats))


@dataclass(frozen=True)
class Operand:
    """A factor of the product. A prologue has `tensor` as its first operand, and rounds back to its type.

    A forward problem's image may instead have sources, one after another along the axis `seam`. Then `tensor` only
    describes a channels-last copy that nobody has made, and only Hopper and `rewrites.assembled` are asked.
    """

    tensor: Strided
    prologue: Fused | None = None
    sources: tuple[Source, ...] = ()
    seam: int | None = None

    @property
    def tensors(self) -> tuple[Strided, ...]:
        if self.sources:
            return tuple(source.tensor for source in self.sources)
        return self.prologue.operands if self.prologue else (self.tensor,)

    def mapped(self, change: Callable[[Strided], Strided]) -> "Operand":
        return Operand(change(self.tensor), self.prologue and self.prologue.mapped(change))


@dataclass(frozen=True)
class ConvProblem:
    """The axes of the three tensors, by direction:

                       a                b                results
    forward            x  [G, N, C, i]  w  [G, K, C, f]  y  [G, N, K, o]
    backward data      dy [G, N, K, o]  w  [G, C, K, f]  dx [G, N, C, i]
    backward weight    x  [G, N, C, i]  dy [G, N, K, o]  dw [G, K, C, f]

    Backward data sees the filter transposed, so the first two both sum over axis 2 of `a` and `b`.
    """

    direction: Direction
    window: Window
    a: Operand
    b: Operand
    sizes: tuple[int, ...]  # of the sum
    epilogue: Fused
    results: tuple[Result, ...]
    tf32: bool
    slices: int = 0  # into which backward weight must cut its sum; 0 leaves that to the family
    # Of merged groups: the channels of `a` and of the other image in each. Sums across groups are not wanted, and a
    # filter holds zeros there.
    blocks: tuple[int, int] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.a.tensor.dtype

    @property
    def accumulator(self) -> torch.dtype:
        return dtypes.accumulator(self.dtype)

    @property
    def groups(self) -> int:
        return self.sizes[0]

    @property
    def batch(self) -> int:
        return self.a.tensor.sizes[1]

    @property
    def columns(self) -> int:
        """Channels of the result, in one group."""
        return self.sizes[2]

    @property
    def depth(self) -> int:
        """Channels of `a`, in one group."""
        return self.a.tensor.sizes[2]

    @cached_property
    def taps(self) -> int:
        return math.prod(axis.filter for axis in self.window)

    @cached_property
    def pixels(self) -> int:
        """Window positions in the whole batch."""
        return self.batch * math.prod(axis.output for axis in self.window)

    @property
    def flops_per_pixel(self) -> int:
        others = self.sizes[1] if self.direction is Direction.BACKWARD_WEIGHT else self.columns
        return 2 * self.groups * self.depth * others * self.taps

    @property
    def flops(self) -> int:
        return self.flops_per_pixel * self.pixels

    @property
    def factors(self) -> list[Strided]:
        """The tensors that the sum reads."""
        return [*self.a.tensors, *self.b.tensors]

    @property
    def written(self) -> list[Strided]:
        return [result.tensor for result in self.results]

    @property
    def images(self) -> list[Strided]:
        """The tensors that have a batch axis; the rest have the filter's axes."""
        if self.direction is Direction.BACKWARD_WEIGHT:
            return self.factors
        return [*self.a.tensors, *self.epilogue.operands, *self.written]

    @cached_property
    def bytes(self) -> int:
        """Every tensor of the call, counted once."""
        return sum(t.bytes for t in (*self.factors, *self.epilogue.operands, *self.written))
