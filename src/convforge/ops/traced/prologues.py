"""Find the element-wise nodes before a call that its prologue can take over."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true, sym_eq

from ...fusion.script import SerializedFusion
from .nodes import aten, in_memory, insert, is_opaque, value, viewed, writes
from .transcript import is_element_wise, traces, transcribe

_MAX_MEMBERS = 32


class Prologue(NamedTuple):
    image: Node
    script: SerializedFusion
    operands: list[Node]


class _Unfit(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _Unfit


def _equal(a: Any, b: Any) -> bool:
    return statically_known_true(sym_eq(a, b))


class _Copy:
    """x, written again without reshapes: from one image in memory, and operands that are alike at every pixel."""

    def __init__(self, call: Node, x: Node, watched: Collection[Node]) -> None:
        self.call, self.like, self.watched = call, value(x), watched
        self.root = viewed(x)  # which would be stored only for the call
        self.image: Node | None = None
        self.leaves: set[Node] = set()
        self.copies: dict[Node, Node] = {}
        self.made: list[Node] = []

    def _insert(self, op: Any, *args: Any, **constants: Any) -> Node:
        self.made.append(insert(self.call, op, *args, **constants))
        return self.made[-1]

    def of(self, node: Node, depth: int = 0) -> Node:
        """Of a node that has as many elements as x."""
        if node not in self.copies:
            _require(depth < _MAX_MEMBERS and len(self.made) < _MAX_MEMBERS)
            self.copies[node] = self._copy(node, depth + 1)
        return self.copies[node]

    def _copy(self, node: Node, depth: int) -> Node:
        tensor = value(node)
        if node.target is aten.reshape.default:
            return self.of(node.all_input_nodes[0], depth)
        if in_memory(node) and node is not self.root:
            _require(self.image is None and tensor.dtype == self.like.dtype and _equal(tensor.shape, self.like.shape))
            self.image = node
            return node
        _require(is_element_wise(node, self.like.device) and node not in self.watched)

        def argument(each: Node) -> Node:
            return self.of(each, depth) if _equal(value(each).shape, tensor.shape) else self._leaf(each, tensor.shape)

        return self._insert(node.target, *map_arg(node.args, argument), **map_arg(node.kwargs, argument))

    def _leaf(self, node: Node, frame: Sequence[Any]) -> Node:
        """Where it is broadcast to `frame`. Group norm's is [image, group, channel, pixel]."""
        shape, spatial = value(node).shape, self.like.shape[2:]
        if _equal(tuple(frame), tuple(self.like.shape)) or not shape:
            _require(all(_equal(size, 1) for size in shape[-len(spatial) :]))
        else:
            channels, sizes = self.like.shape[1], frame[1:-1]
            _require(_equal(frame[-1], math.prod(spatial)) and _equal(shape[-1], 1) and not has_free_symbols(sizes))
            _require(len(shape) == len(frame) and _equal(math.prod(sizes), channels))
            spread = self._insert(aten.expand.default, node, [-1, *sizes, 1])
            node = self._insert(aten.reshape.default, spread, [-1, math.prod(sizes), *[1] * len(spatial)])
        self.leaves.add(node)
        return node


def find(call: Node, x: Node, watched: Collection[Node]) -> Prologue | None:
    """For a call that alone reads x, with PyTorch's axes. The caller must use the operands, or erase them."""
    root = viewed(x)
    if is_opaque(root) or len(x.users) > 1 or len(root.users) > 1:
        return None
    if not value(x).is_floating_point() or _follows_a_write(call):
        return None
    copy, found = _Copy(call, x, watched), None
    try:
        result = copy.of(x)
        if copy.image is not None and result is not copy.image:
            script, operands = transcribe(copy.image, copy.leaves, {result: None}, ())
            usable = traces(script, [value(each) for each in (copy.image, *operands)])
            found = Prologue(copy.image, script, operands) if usable else None
    except _Unfit:
        pass
    for node in reversed(copy.made):
        if not (found and node in found.operands) and not node.users and not node._erased:
            call.graph.erase_node(node)
    return found


def _follows_a_write(call: Node) -> bool:
    """The image would then be read later than the graph read it, and might have changed."""
    node = call.prev
    while node.op != "root" and not writes(node):
        node = node.prev
    return node.op != "root"
