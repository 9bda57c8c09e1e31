"""Give the tiny element-wise kernels at either end of a graph one launch, as Inductor does for an optimizer's.

Each batch norm brings five of them, and each filter a cast. A light model's step waits for the host to launch those.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._pytree import tree_leaves

from .nodes import CAST, aten, insert, is_opaque, is_view, value, viewed, writes
from .operators import CALL

_LEAST_KERNELS = 8
_MAX_ELEMENTS = 1 << 14


def _is_computed(node: Node) -> bool:
    return not is_opaque(node) and (node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ()))


def _is_small(node: Node, known: dict[Node, bool]) -> bool:
    """It, and all that must be kept until it is computed."""
    if node not in known:
        tensor = value(node)
        fits = isinstance(tensor, torch.Tensor) and not has_free_symbols(tensor) and 0 < tensor.numel() <= _MAX_ELEMENTS
        reads = node.all_input_nodes if is_view(node) or _is_computed(node) else ()
        known[node] = fits and all(_is_small(each, known) for each in reads)
    return known[node]


def _batch(before: Node, nodes: Sequence[Node], reads: Callable[[Node], bool]) -> None:
    """The users that `reads` accepts get a copy, and one kernel makes them all."""
    copies = insert(before, aten._foreach_mul.Scalar, list(nodes), 1)
    for i, node in enumerate(nodes):
        copy = insert(before, operator.getitem, copies, i)
        node.replace_all_uses_with(copy, lambda user: user is not copies and reads(user))


def _lies_last(tensor: torch.Tensor) -> bool:
    return tensor.movedim(1, -1).is_contiguous()


def batch_casts(graph: Graph) -> None:
    """Of the filters that the backward pass keeps anyway. One that lies channels-first is repacked with its cast."""
    calls: Any = graph.find_nodes(op="call_function", target=CALL)
    filters = dict.fromkeys(each for call in calls for each in call.args[1][1:2] if graph.output_node() in each.users)
    casts = [each for each in filters if each.target is CAST and each.args[0].op == "placeholder"]
    casts = [each for each in casts if not has_free_symbols(value(each)) and _lies_last(value(each))]
    first = next(node for node in graph.nodes if node.op != "placeholder" and node not in casts)
    if len(casts) >= _LEAST_KERNELS:
        for cast in casts:
            first.prepend(cast)
        _batch(first, casts, lambda user: True)


def batch_results(graph: Graph) -> None:
    """Running statistics, what a norm saves for its backward pass, and its parameters' gradients."""
    output, ends = graph.output_node(), [node for node in graph.nodes if writes(node)]
    if "user_visible_output_idxs" not in output.meta or not all(node.target is aten.copy_.default for node in ends):
        return
    returned = tree_leaves(output.args)
    known: dict[Node, bool] = {}
    seen = {returned[i] for i in output.meta["user_visible_output_idxs"]}

    def suits(node: Any) -> bool:
        if not _is_small(node, known) or not _is_computed(viewed(node)):
            return False
        shared = any(each is not node and isinstance(each, Node) and viewed(each) is viewed(node) for each in seen)
        return value(node).dtype != torch.bool and value(node).numel() in (1, *value(node).shape) and not shared

    first = (*ends, output)[0]
    earlier = set(itertools.takewhile(lambda node: node is not first, graph.nodes))
    wanted = dict.fromkeys((*returned, *(node.args[1] for node in ends)))
    if len(nodes := [node for node in wanted if node in earlier and suits(node)]) >= _LEAST_KERNELS:
        _batch(first, nodes, {*ends, output}.__contains__)
