"""The shapes of one convolution, worked out and checked from a call's arguments."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .layout import Layout, channels_last_order, looks_channels_last, parse_layouts, spatial_rank
from .window import MAX_LENGTH, Window, integer, slide, spread


class Role(enum.IntEnum):
    X = 0
    W = 1
    Y = 2


class Direction(enum.Enum):
    """The roles of the first operand, the second operand and the result."""

    FORWARD = (Role.X, Role.W, Role.Y)
    BACKWARD_DATA = (Role.Y, Role.W, Role.X)
    BACKWARD_WEIGHT = (Role.X, Role.Y, Role.W)


@dataclass(frozen=True, eq=False)
class Operation:
    """One of the four public calls. A transposed convolution is backward data under other names."""

    direction: Direction
    names: tuple[str, str, str]  # what the caller calls the two operands and the result
    transposed: bool = False


CONV = Operation(Direction.FORWARD, ("x", "w", "y"))
CONV_TRANSPOSE = Operation(Direction.BACKWARD_DATA, ("x", "w", "y"), transposed=True)
CONV_BACKWARD_DATA = Operation(Direction.BACKWARD_DATA, ("dy", "w", "input_shape"))
CONV_BACKWARD_WEIGHT = Operation(Direction.BACKWARD_WEIGHT, ("x", "dy", "weight_shape"))


class Options(NamedTuple):
    """A call's geometric arguments, not yet checked."""

    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    layouts: Any
    padding_mode: Any = "zeros"
    output_padding: Any = 0
    result_shape: Any = None
    order: Any = None  # of the result's axes in memory; only compiled graphs set it


@dataclass(frozen=True)
class Geometry:
    groups: int
    batch: int
    channels: int  # of x, in one group
    filters: int  # channels of y, in one group
    window: Window
    layouts: tuple[Layout, Layout, Layout]  # by role

    def __hash__(self) -> int:
        return hash((self.batch, self.channels, self.filters, self.window[0].input))  # every backward call takes it

    def sizes(self, role: Role) -> tuple[int, ...]:
        if role == Role.W:
            return (self.groups, self.filters, self.channels, *(axis.filter for axis in self.window))
        if role == Role.X:
            return (self.groups, self.batch, self.channels, *(axis.input for axis in self.window))
        return (self.groups, self.batch, self.filters, *(axis.output for axis in self.window))

    def shape(self, role: Role) -> tuple[int, ...]:
        return self.layouts[role].shape(self.sizes(role))


class Resolved(NamedTuple):
    """Stands in for `Options` in the calls that autograd makes."""

    geometry: Geometry
    order: tuple[int, ...]  # of the result's axes in memory


def resolve_with_order(operation: Operation, a: torch.Tensor, b: torch.Tensor, options: Any) -> Resolved:
    """`options` holds the fields of `Options`, unless it is resolved already."""
    if isinstance(options, Resolved):
        return options
    options = Options(*options)
    geometry = resolve(operation, a.shape, b.shape, options)
    rank = len(geometry.shape(operation.direction.value[2]))
    deciding = (a, b) if rank > 3 else (b,)  # PyTorch's 1-D convolution looks only at the weight
    last = options.layouts is None and any(looks_channels_last(t.shape, t.stride()) for t in deciding)
    return Resolved(geometry, options.order or (channels_last_order(rank) if last else tuple(range(rank))))


def resolve(operation: Operation, a_shape: Sequence[int], b_shape: Sequence[int], options: Options) -> Geometry:
    """Check that the shapes and options describe one convolution, and return it."""
    rank = spatial_rank(options.layouts, operation.names[0], a_shape)
    x, w, y = parse_layouts(options.layouts, rank, operation.transposed)
    layouts = (y, w, x) if operation.transposed else (x, w, y)
    names = dict(zip(operation.direction.value, operation.names, strict=True))
    given = [a_shape, b_shape]
    if operation in (CONV_BACKWARD_DATA, CONV_BACKWARD_WEIGHT):
        given.append(options.result_shape)
    shapes = {
        role: layouts[role].checked(names[role], shape, role != Role.W)
        for role, shape in zip(operation.direction.value, given, strict=False)
    }

    groups = integer("groups", options.groups, 1)
    if groups == 1:
        groups = next((layouts[r].length(shapes[r], "G") for r in shapes if "G" in layouts[r].letters), 1)
    sizes = {role: layouts[role].sizes(names[role], shape, groups) for role, shape in shapes.items()}
    _, filters, channels, *taps = sizes[Role.W]
    if groups * max(filters, channels) > MAX_LENGTH:
        raise ValueError(f"there are {groups * max(filters, channels)} channels; the limit is {MAX_LENGTH}")

    _, batch, _, *lengths = sizes[Role.Y if operation.transposed else Role.X]
    if operation.transposed:
        window = spread(lengths, taps, options.stride, options.padding, options.dilation, options.output_padding)
    else:
        window = slide(lengths, taps, options.stride, options.padding, options.dilation, options.padding_mode)
    geometry = Geometry(groups, batch, channels, filters, window, layouts)
    for role, shape in sorted(shapes.items()):
        if shape != geometry.shape(role):
            others = " and ".join(f"{names[other]} {shapes[other]}" for other in shapes if other != role)
            raise ValueError(
                f"{names[role]} has shape {shape}; expected {geometry.shape(role)} ({layouts[role].letters}) "
                f"to match {others} with groups={groups}"
            )
    return geometry
