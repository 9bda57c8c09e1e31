"""Split a reduction into sums or moments that an epilogue can take, and the little that remains."""

import functools
import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...problem import dtypes
from .nodes import CAST, VAR_MEAN, aten, elements, insert, replace, value

_SUM, _MEAN = aten.sum.dim_IntList, aten.mean.dim
_LEAST_IMAGE = 512  # pixels; a tile spans several smaller images, and could not add them apart


class Axes(NamedTuple):
    """Of a convolution's result."""

    batch: int
    spatial: tuple[int, ...]


def _product(sizes: Any) -> Any:
    return functools.reduce(operator.mul, sizes, 1)


def _first_axes(source: torch.Tensor, read: torch.Tensor, dims: tuple[int, ...], axes: Axes) -> tuple[int, ...] | None:
    """Those of `source` to sum first, where `dims` of `read`, which may be a reshape of it, are reduced."""
    if read is source and set(dims) == {axes.batch, *axes.spatial}:
        return dims
    if read is source:
        whole = dims == axes.spatial
    else:  # as in group norm: whole images lie in the last axis
        trailing = dims[0] + len(dims) == read.dim() and axes.spatial == tuple(range(2, source.dim()))
        whole = trailing and statically_known_true(read.shape[-1] == _product(source.shape[2:]))
    return axes.spatial if whole and elements(source, axes.spatial) >= _LEAST_IMAGE else None


def _was_half(node: Node) -> bool:
    copied = node.target in (CAST, aten.clone.default)
    return value(node).dtype in dtypes.HALF or (copied and _was_half(node.all_input_nodes[0]))


def split(node: Node, members: Collection[Node], axes: Axes) -> dict[Node, tuple[int, ...]]:
    """If `node` reduces one of `members` over its pixels, rewrite it. Returns the new reduction with its axes."""
    if node.target not in (_SUM, _MEAN, VAR_MEAN) or len(node.args) < 2 or not node.args[1]:
        return {}
    read: Any = node.args[0]
    source = read.args[0] if read.target is aten.reshape.default else read
    if source not in members or not value(source).is_floating_point() or not elements(value(source)):
        return {}
    dims = tuple(sorted(dim % value(read).dim() for dim in node.args[1]))  # type: ignore[union-attr]
    result = value(node)[0] if node.target is VAR_MEAN else value(node)
    first = _first_axes(value(source), value(read), dims, axes)
    if first is None or dtypes.widened(result.dtype) != dtypes.widened(value(source).dtype):
        return {}
    # A tile adds equal halves exactly. Equal fp32 values would miss their mean by a last place, which a norm magnifies.
    if node.target is VAR_MEAN and not (node.kwargs.get("correction") == 0 and _was_half(source)):
        return {}

    new = functools.partial(insert, node)
    sizes = [n if isinstance(n, int) else new(aten.sym_size.int, read, i) for i, n in enumerate(value(read).shape)]
    count = functools.reduce(
        lambda a, b: a * b if isinstance(a, int) and isinstance(b, int) else new(operator.mul, a, b),
        [sizes[dim] for dim in dims],
    )
    kept = [size for dim, size in enumerate(sizes) if dim not in dims]
    shape = [1 if dim in dims else size for dim, size in enumerate(sizes)] if result.dim() == len(sizes) else kept

    def shaped(reduced: Node) -> Node:
        return new(CAST, new(aten.reshape.default, reduced, shape), result.dtype)

    def grouped(per_channel: Node) -> Node:
        return new(aten.reshape.default, per_channel, [*kept, -1])

    wide = new(CAST, source, dtypes.widened(result.dtype))
    if node.target is not VAR_MEAN:
        total = taken = new(_SUM, wide, first)
        total = total if read is source else new(_SUM, grouped(total), [-1])
        replace(node, shaped(total if node.target is _SUM else new(aten.div.Tensor, total, count)))
        return {taken: first}

    taken = new(VAR_MEAN, wide, first, correction=0)
    variance, mean = (new(operator.getitem, taken, i) for i in (0, 1))
    if read is not source:  # the variance within the channels, and that between them
        between = new(VAR_MEAN, grouped(mean), [-1], correction=0)
        within, mean = new(_MEAN, grouped(variance), [-1]), new(operator.getitem, between, 1)
        variance = new(aten.add.Tensor, within, new(operator.getitem, between, 0))
    pair = shaped(variance), shaped(mean)
    for item in list(node.users):
        replace(item, pair[item.args[1]])  # type: ignore[index]
    return {taken: first}
