"""Pooling: its geometry, worked out from a call's arguments, and the problem as kernels see it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from . import dtypes
from .conv import Operand
from .expression import Fused, Result
from .indices import INDEX_MODES, INDEX_TYPES, Numbering
from .layout import Layout, channels_last_order, looks_channels_last, parse_pool_layout
from .strided import Strided, dense_strides, extent
from .window import MAX_LENGTH, Axis, Window, integer, per_axis, slide


@dataclass(frozen=True, eq=False)
class Pooling:
    """One of the four public calls."""

    maximum: bool
    backward: bool

    @property
    def operand(self) -> str:
        return "dy" if self.backward else "x"

    def accumulator(self, dtype: torch.dtype) -> torch.dtype:
        """An average is a float whatever it averages."""
        return dtypes.accumulator(dtype if self.maximum or dtype.is_floating_point else torch.float32)


MAX_POOL, MAX_POOL_BACKWARD = Pooling(True, False), Pooling(True, True)
AVG_POOL, AVG_POOL_BACKWARD = Pooling(False, False), Pooling(False, True)


class Adaptive(NamedTuple):
    """Stands in for `kernel_size`. Of n windows, number i spans floor(i * length / n) to ceil((i + 1) * length / n)."""

    counts: tuple[int, ...]

    def window(self, lengths: Sequence[int]) -> Window:
        """Each axis has the size of its largest window."""
        axes = zip(lengths, self.counts, strict=True)
        return tuple(Axis(size, n, (size + 2 * n - 1 - math.gcd(size, n)) // n) for size, n in axes)


class PoolOptions(NamedTuple):
    """A call's arguments, not yet checked."""

    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: Any
    layout: Any
    input_shape: Any = None
    index_mode: Any = "image"
    index_dtype: Any = None
    return_indices: Any = False
    propagate_nan: Any = True
    count_include_pad: Any = True
    divisor_override: Any = None
    order: Any = None  # of the result's axes in memory; only autograd and compiled graphs set it


@dataclass(frozen=True)
class PoolGeometry:
    planes: tuple[int, ...]  # G, N and C
    window: Window
    layout: Layout

    @property
    def input_sizes(self) -> tuple[int, ...]:
        return (*self.planes, *(axis.input for axis in self.window))

    @property
    def output_sizes(self) -> tuple[int, ...]:
        return (*self.planes, *(axis.output for axis in self.window))

    def options(self) -> PoolOptions:
        """Arguments that give this geometry."""
        axes = ((axis.filter, axis.stride, (axis.left, axis.right), axis.dilation) for axis in self.window)
        taps, stride, padding, dilation = zip(*axes, strict=True)
        overhangs = any(axis.reach > axis.left + axis.input + axis.right for axis in self.window)
        return PoolOptions(taps, stride, padding, dilation, overhangs, self.layout.letters)

    def numbering(self, mode: str, input_strides: Sequence[int] = ()) -> Numbering:
        if mode == "window":
            taps = [axis.filter for axis in self.window]
            return Numbering(mode, 0, (0,) * len(self.input_sizes), dense_strides(taps), math.prod(taps) - 1)
        strides = input_strides if mode == "buffer" else (0, 0, 0, *dense_strides(self.input_sizes[3:]))
        spatial = list(zip(self.window, strides[3:], strict=True))
        return Numbering(
            mode,
            -sum(axis.left * stride for axis, stride in spatial),
            (*strides[:3], *(axis.stride * stride for axis, stride in spatial)),
            tuple(axis.dilation * stride for axis, stride in spatial),
            extent(self.input_sizes, strides) - 1,
        )


def _require_choices(options: PoolOptions) -> None:
    for name in ("ceil_mode", "return_indices", "propagate_nan", "count_include_pad"):
        if getattr(options, name) not in (True, False):
            raise TypeError(f"{name} is {getattr(options, name)!r}; expected True or False")
    if not isinstance(options.index_mode, str) or options.index_mode not in INDEX_MODES:
        raise ValueError(f"index_mode is {options.index_mode!r}; expected one of {', '.join(INDEX_MODES)}")
    if options.index_dtype is not None:
        dtypes.require("index_dtype", options.index_dtype, INDEX_TYPES)
    if options.divisor_override is not None and not integer("divisor_override", options.divisor_override, -MAX_LENGTH):
        raise ValueError("divisor_override is 0; expected another int, or None")


def _window(lengths: Sequence[int], options: PoolOptions) -> Window:
    if isinstance(options.kernel_size, Adaptive):
        return options.kernel_size.window(lengths)
    taps = per_axis("kernel_size", options.kernel_size, len(lengths), 1)
    if math.prod(taps) > MAX_LENGTH:
        raise ValueError(f"kernel_size is {taps}; expected at most {MAX_LENGTH} taps in all")
    stride = taps if options.stride is None else options.stride
    return slide(lengths, taps, stride, options.padding, options.dilation, ceil_mode=bool(options.ceil_mode))


def resolve_pool(pooling: Pooling, shapes: Sequence[Sequence[int]], options: PoolOptions) -> PoolGeometry:
    """`shapes` are those of x, or of dy and any indices."""
    _require_choices(options)
    layout = parse_pool_layout(options.layout, pooling.operand, shapes[0])
    argument, shape = ("input_shape", options.input_shape) if pooling.backward else ("x", shapes[0])
    shape = layout.checked(argument, shape, batched=True)
    groups, batch, channels, *lengths = layout.sizes(
        argument, shape, layout.length(shape, "G") if "G" in layout.letters else 1
    )
    geometry = PoolGeometry((groups, batch, channels), _window(lengths, options), layout)
    for name, given in zip(("dy", "indices"), shapes if pooling.backward else (), strict=False):
        if tuple(given) != (pooled := layout.shape(geometry.output_sizes)):
            raise ValueError(f"{name} has shape {tuple(given)}; expected {pooled}, to match input_shape {shape}")
    return geometry


def result_order(options: PoolOptions, like: torch.Tensor) -> tuple[int, ...]:
    """The result's axes in memory. `like` is x, or going backward the indices or else dy."""
    last = options.layout is None and looks_channels_last(like.shape, like.stride())
    return options.order or (channels_last_order(like.dim()) if last else tuple(range(like.dim())))


class Indices(NamedTuple):
    tensor: Strided
    numbering: Numbering


@dataclass(frozen=True)
class PoolProblem:
    """Every tensor is [G, N, C, spatial...]. Indices are written going forward, and read going backward."""

    pooling: Pooling
    window: Window
    source: Operand
    sizes: tuple[int, ...]  # of the result
    epilogue: Fused
    results: tuple[Result, ...]
    indices: tuple[Indices, ...] = ()
    propagate_nan: bool = True
    count_include_pad: bool = True
    divisor_override: int | None = None
    adaptive: bool = False  # the windows lie as `Adaptive` says

    @property
    def dtype(self) -> torch.dtype:
        return self.source.tensor.dtype

    @property
    def accumulator(self) -> torch.dtype:
        return self.pooling.accumulator(self.dtype)

    @property
    def taps(self) -> int:
        return math.prod(axis.filter for axis in self.window)

    def counted(self, axis: Axis) -> tuple[int, int]:
        """The range of input positions whose taps an average counts."""
        return (-axis.left, axis.input + axis.right) if self.count_include_pad else (0, axis.input)

    @property
    def divisor(self) -> int | None:
        """Of an average, if every window has the same."""
        bounds = ((axis, *self.counted(axis)) for axis in self.window)
        whole = all(low <= -axis.left and axis.reach - axis.left <= high for axis, low, high in bounds)
        return self.divisor_override or (self.taps if whole and not self.adaptive else None)

    @property
    def factors(self) -> list[Strided]:
        """The tensors that the windows read."""
        return [*self.source.tensors, *(each.tensor for each in self.indices if self.pooling.backward)]

    @property
    def written(self) -> list[Strided]:
        indices = [each.tensor for each in self.indices if not self.pooling.backward]
        return [result.tensor for result in self.results] + indices

    @property
    def flops(self) -> int:
        return 0

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in (*self.factors, *self.epilogue.operands, *self.written))
