"""Copy the part of a tensor that a graph returns as soon as that tensor is made.

Inductor moves a node down to its first user, and so a result to the graph's end. A video model's frame cache, which is
the last frames of each layer's input, would then keep all of those inputs alive.
"""

from typing import Any

from torch.fx import Graph, Node

from .nodes import aten, elements, is_view, value, viewed


def _copies_a_part(node: Any) -> bool:
    """Of a tensor that the graph makes. Only its inputs can be written to."""
    if node.target is not aten.clone.default or (whole := viewed(node.args[0])).op != "call_function":
        return False
    return elements(value(node)) < elements(value(whole))


def _hoist(node: Node) -> None:
    for view in filter(is_view, node.all_input_nodes):
        _hoist(view)
    max(node.all_input_nodes).append(node)


def hoist_partial_copies(graph: Graph) -> None:
    for node in filter(_copies_a_part, graph.output_node().all_input_nodes):
        _hoist(node)
