"""Find the element-wise nodes that a call's epilogue can take over, and which of them to store."""

import itertools
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true, sym_eq

from ...problem import dtypes
from . import reductions
from .nodes import CAST, aten, elements, in_memory, is_view, reads_memory, value, viewed, writes
from .transcript import is_element_wise

_MAX_IMAGES = 3  # operands, and likewise results, of the value's size: the staging buffers hold no more
_MAX_LEAVES = 12
_MAX_MEMBERS = 96
_MAX_DEPTH = 24


class Region:
    """`members` depend on the value, element by element. `leaves` are the other tensors that they need."""

    def __init__(self, call: Node, first: Node, keeps_strides: bool) -> None:
        self.call, self.first, self.keeps_strides = call, first, keeps_strides
        self.members: dict[Node, None] = {first: None}
        self.leaves: set[Node] = set()
        self.repeating: set[Node] = set()  # members for which an image is read to work out an operand
        self.sums: dict[Node, tuple[int, ...]] = {}
        self.earlier = set(itertools.takewhile(lambda node: node is not call, call.graph.nodes))
        self._found: dict[Node, set[Node] | None] = {}
        self._movable: set[Node] = set()

    def grow(self, axes: reductions.Axes | None) -> None:
        """With `axes`, sums over them are taken too."""
        for node in list(itertools.dropwhile(lambda node: node is not self.first, self.call.graph.nodes)):
            if writes(node) or len(self.members) >= _MAX_MEMBERS:
                break
            if node._erased:
                continue
            if axes and (split := reductions.split(node, self.members, axes)):
                for total, summed in split.items():
                    self._add_sum(total, summed)
            elif any(each in self.members for each in node.all_input_nodes):
                self._admit(node)

    def _add_sum(self, total: Node, axes: tuple[int, ...]) -> None:
        terms = total.all_input_nodes[0]
        self.members[terms] = None
        for other, summed in self.sums.items():
            alike = summed == axes and other.target is total.target
            if alike and _uncast(other.all_input_nodes[0]) is _uncast(terms):  # two norms of one gradient
                total.replace_all_uses_with(other)
                total.graph.erase_node(total)
                return
        self.sums[total] = axes

    def _admit(self, node: Node) -> None:
        tensor, like = value(node), value(self.first)
        if not is_element_wise(node, like.device) or not statically_known_true(sym_eq(tensor.shape, like.shape)):
            return
        if self.keeps_strides and not _lie_alike(tensor, like):
            return
        sides = [each for each in node.all_input_nodes if each not in self.members]
        if (own := self._leaves_of(sides, _MAX_DEPTH)) is None:
            return
        if len(leaves := self.leaves | own) <= _MAX_LEAVES and sum(map(self._is_image, leaves)) <= _MAX_IMAGES:
            self.members[node], self.leaves = None, leaves
            if any(map(self._is_image, own.difference(sides))) or self.repeating.intersection(node.all_input_nodes):
                self.repeating.add(node)

    def _is_image(self, node: Node) -> bool:
        return 2 * elements(value(viewed(node))) > elements(value(self.first))

    def _find_leaves(self, node: Node, depth: int) -> set[Node] | None:
        """What an operand is made from, if that can be had. A large one is worked out again, not stored for us."""
        stored = in_memory(node)
        if node.target is aten.unsqueeze.default or (not stored and is_element_wise(node, value(self.first).device)):
            return self._leaves_of(node.all_input_nodes, depth - 1)
        return {node} if (stored or not self._is_image(node)) and self._can_precede(node, depth) else None

    def _leaves_of(self, nodes: list[Node], depth: int) -> set[Node] | None:
        leaves: set[Node] = set()
        for node in nodes:
            if node not in self._found:
                self._found[node] = self._find_leaves(node, depth) if depth else None
            if (own := self._found[node]) is None:
                return None
            leaves |= own
        return leaves

    def _can_precede(self, node: Node, depth: int) -> bool:
        if node not in self.earlier and node not in self._movable:
            cheap = node.op == "get_attr" or node.target is operator.getitem or is_view(node)
            cheap |= isinstance(value(node), torch.SymInt) or is_element_wise(node, value(self.first).device)
            if not (cheap and depth and all(self._can_precede(each, depth - 1) for each in node.all_input_nodes)):
                return False
            self._movable.add(node)
        return True

    def hoist(self, node: Node) -> None:
        """Move a leaf ahead of the call."""
        if node not in self.earlier:
            for each in node.all_input_nodes:
                self.hoist(each)
            self.call.prepend(node)
            self.earlier.add(node)

    def results(self) -> dict[Node, Any]:
        """The members to store, then the sums. From these Inductor works out any other that it needs.

        What must lie in memory is stored. For all the rest, one more is: the narrowest that they all follow from.
        """
        stored: set[Node] = set()
        gates: dict[Node, set[Node]] = {}  # what every path to a member passes, of the paths that pass nothing stored
        wanted = []
        for node in self.members:
            paths = [gates[each] for each in node.all_input_nodes if each in gates]
            outside = [user for user in node.users if user not in self.members and user not in self.sums]
            if any(map(reads_memory, outside)):
                stored.add(node)
            elif paths or node is self.first:
                gates[node] = {node} | (set.intersection(*paths) if paths else set())
                wanted += [gates[node]] if outside else []
        if wanted:
            idle = set() if self.sums else self.repeating  # Inductor's kernel would read the same images again
            common = [node for node in reversed(self.members) if all(node in each - idle for each in wanted)]
            stored.add(min(common, key=lambda node: value(node).itemsize))
        if len(stored) > _MAX_IMAGES or not (stored or self.sums):
            stored = {self.first}
        return {node: None for node in self.members if node in stored} | self.sums


def _uncast(node: Node) -> Node:
    """What a node only widens."""
    widens = node.target is CAST and value(node).dtype == dtypes.widened(value(node.args[0]).dtype)
    return _uncast(node.all_input_nodes[0]) if widens else node


def _lie_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A backward graph is told only of static strides, so beside a symbolic one even an idle one must match."""
    if has_free_symbols(b.stride()):
        return statically_known_true(sym_eq(a.stride(), b.stride()))
    pairs = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(statically_known_true(size == 1) or statically_known_true(s == t) for size, s, t in pairs)
