"""Normalization: its geometry, worked out from a call's arguments, and the problem as kernels see it.

A set is the elements that share a mean and a variance. The four norms differ only in the axes that a set spans.
"""

import math
import numbers
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from . import dtypes
from .expression import Fused, Result, Scalar
from .layout import Layout, channels_last_order, looks_channels_last, parse_image_layout
from .strided import Strided
from .window import integer


@dataclass(frozen=True, eq=False)
class Normalization:
    """One of the four public calls."""

    name: str
    operand: str = "input"  # what it calls x


BATCH_NORM, INSTANCE_NORM, GROUP_NORM = map(Normalization, ("batch_norm", "instance_norm", "group_norm"))
CHANNEL_NORM = Normalization("channel_norm", "x")


class NormOptions(NamedTuple):
    """A call's arguments, not yet checked."""

    given: tuple[str, ...]  # the names of the tensors after x. A backward call may have its forward's "mean" and "rstd"
    layout: Any
    eps: Any
    momentum: Any = 0
    measures: Any = True  # whether the statistics are those of x, and not the running ones
    groups: Any = 1
    center: Any = True
    # Only autograd and `enable` set the rest.
    backward: bool = False
    extras: tuple[tuple[str, torch.dtype], ...] = ()  # more results: "mean" and "rstd", or "dweight" and "dbias"
    order: Any = None  # of the result's axes in memory


@dataclass(frozen=True)
class NormGeometry:
    sizes: tuple[int, ...]  # [G, N, C, spatial...]
    summed: tuple[int, ...]  # the axes that a set spans
    layout: Layout

    @property
    def channels(self) -> int:
        return self.sizes[0] * self.sizes[2]

    @property
    def set_size(self) -> int:
        return math.prod([self.sizes[axis] for axis in self.summed])

    @property
    def sets(self) -> int:
        return math.prod([size for axis, size in enumerate(self.sizes) if axis not in self.summed])

    def inner(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of one that has the shape of x."""
        if "G" in self.layout.letters:
            return self.layout.to_inner(tensor)
        letters = self.layout.letters.replace("C", "GC")
        split = tensor.unflatten(letters.index("G"), (self.sizes[0], self.sizes[2]))
        return split.permute([letters.index(letter) for letter in self.layout.canonical])

    def outer(self, tensor: torch.Tensor) -> torch.Tensor:
        letters = self.layout.letters if "G" in self.layout.letters else self.layout.letters.replace("C", "GC")
        split = tensor.permute([self.layout.canonical.index(letter) for letter in letters])
        return split if "G" in self.layout.letters else split.flatten(letters.index("G"), letters.index("C"))

    def per_channel(self, vector: torch.Tensor) -> torch.Tensor:
        """A view that broadcasts against an inner one."""
        return vector.view(self.sizes[0], 1, self.sizes[2], *[1] * (len(self.sizes) - 3))


def _require_numbers(operation: Normalization, options: NormOptions) -> None:
    flag = "training" if operation is BATCH_NORM else "use_input_stats"
    for name, value in ((flag, options.measures), ("center", options.center)):
        if value not in (True, False):
            raise TypeError(f"{name} is {value!r}; expected True or False")
    for name, value in (("eps", options.eps), ("momentum", options.momentum)):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} is {value!r}; expected a number")
        if not (0 if name == "eps" else -sys.float_info.max) <= float(value) < math.inf:
            raise ValueError(f"{name} is {value}; expected a finite number" + ", 0 or more" * (name == "eps"))
    running = [name for name in options.given if name.startswith("running")]
    if len(running) == 1:
        raise ValueError(f"only {running[0]} is given; expected both running_mean and running_var, or neither")
    if not (running or options.measures or options.backward):
        raise ValueError(f"{flag} is False; expected running_mean and running_var to normalize with")


def resolve_norm(operation: Normalization, tensors: Sequence[torch.Tensor], options: NormOptions) -> NormGeometry:
    """Check a call's tensors: x, and those that `options` names."""
    _require_numbers(operation, options)
    x = tensors[0]
    dtypes.require(f"the dtype of {operation.operand}", x.dtype, dtypes.REAL)
    layout = parse_image_layout(options.layout, operation.operand, x.shape)
    shape = layout.checked(operation.operand, x.shape, batched=True)
    groups = layout.length(shape, "G") if "G" in layout.letters else 1
    if operation is GROUP_NORM:
        groups = integer("num_groups", options.groups, 1)
        if "G" not in layout.letters and (channels := layout.length(shape, "C")) % groups:
            raise ValueError(f"num_groups is {groups}; expected a divisor of {channels}, the number of channels")
    spatial = tuple(range(3, len(layout.canonical)))
    spans = {"instance_norm": spatial, "group_norm": (2, *spatial), "channel_norm": (0, 2)}
    summed = spans[operation.name] if options.measures and operation is not BATCH_NORM else (1, *spatial)
    geometry = NormGeometry(layout.sizes(operation.operand, shape, groups), summed, layout)
    if options.measures and operation in (BATCH_NORM, INSTANCE_NORM) and geometry.set_size == 1:
        raise ValueError(f"{operation.operand} has shape {shape}; expected more than one value to take statistics of")

    for name, tensor in zip(options.given, tensors[1:], strict=True):
        dtypes.require(f"the dtype of {name}", tensor.dtype, (x.dtype, *[torch.float32] * (x.dtype != torch.float32)))
        if name in ("mean", "rstd"):
            if tensor.numel() != geometry.sets or not tensor.is_contiguous():
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {geometry.sets} values in a row")
        elif tensor.shape != (geometry.channels,):
            expected = f"({geometry.channels},), one value for each channel"
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {expected}")
    return geometry


def result_order(options: NormOptions, x: torch.Tensor) -> tuple[int, ...]:
    last = options.layout is None and x.dim() > 2 and looks_channels_last(x.shape, x.stride())
    return options.order or (channels_last_order(x.dim()) if last else tuple(range(x.dim())))


@dataclass(frozen=True)
class NormProblem:
    """Going forward, `results = epilogue((x - mean) * rstd * weight + bias)`.

    Going backward the epilogue takes that same value, and its first output is the value's gradient, from which the
    first result becomes dx. The vectors have one axis. Those of the sets count through N, G, C and the spatial axes.
    """

    backward: bool
    sizes: tuple[int, ...]
    summed: tuple[int, ...]
    x: Strided
    epilogue: Fused
    results: tuple[Result, ...]
    eps: Scalar
    momentum: Scalar
    images: Scalar  # how many there are
    measures: bool
    center: bool
    # A value for each channel.
    weight: Strided | None = None
    bias: Strided | None = None
    running_mean: Strided | None = None  # updated by a forward call that measures, and else read
    running_var: Strided | None = None
    dweight: Strided | None = None
    dbias: Strided | None = None
    # A value for each set: written going forward, and read going backward.
    mean: Strided | None = None
    rstd: Strided | None = None

    @property
    def accumulator(self) -> torch.dtype:
        return dtypes.accumulator(self.x.dtype)

    @property
    def set_size(self) -> int:
        return math.prod(self.sizes[axis] for axis in self.summed)

    @property
    def sets_are_channels(self) -> bool:
        return 1 in self.summed

    @property
    def updates(self) -> bool:
        return self.measures and not self.backward and self.running_mean is not None

    def spread(self, vector: Strided, summed: Sequence[int] | None = None) -> Strided:
        """A vector of the channels, or of the sets that span `summed`, broadcast against x."""
        kept = (0, 2) if summed is None else [a for a in (1, 0, *range(2, len(self.sizes))) if a not in summed]
        strides, step = [0] * len(self.sizes), vector.strides[0]
        for axis in reversed(kept):
            strides[axis], step = step, step * self.sizes[axis]
        return replace(vector, sizes=self.sizes, strides=tuple(strides))

    @property
    def factors(self) -> list[Strided]:
        """The tensors that it reads, beside the epilogue's."""
        vectors = (self.weight, self.bias, self.running_mean, self.running_var, *(self.mean, self.rstd) * self.backward)
        return [self.x, *(each for each in vectors if each is not None)]

    @property
    def written(self) -> list[Strided]:
        extras = (self.dweight, self.dbias) if self.backward else (self.mean, self.rstd)
        return [*(result.tensor for result in self.results), *(each for each in extras if each is not None)]

    @property
    def flops(self) -> int:
        return 0

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in (*self.factors, *self.epilogue.operands, *self.written))
