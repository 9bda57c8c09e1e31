"""Run a graph's images channels-last, whatever strides they were traced with."""

import torch
from torch._inductor.inductor_prims import force_stride_order
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ...problem.layout import channels_last_order
from ...problem.strided import dense_strides
from .nodes import aten, insert, is_opaque, value, viewed

LEAST_CHANNELS = 8  # fewer fill no vector

_READS_STRIDES = ("as_strided", "resize", "view_as_", "view.dtype", "sym_stride", "set_")


def _reads_strides(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target.__name__.startswith(_READS_STRIDES)
    return isinstance(node.target, HigherOrderOperator)


def _views_a_whole_tensor(node: Node) -> bool:
    if node.target is not aten.as_strided.default:
        return False
    tensor = value(node.args[0])
    return is_non_overlapping_and_dense_or_false(tensor) and tensor.untyped_storage().nbytes() == tensor.nbytes


def free_strides(graph: Graph) -> bool:
    """Make the graph's meaning independent of the strides inside it, if that can be done.

    Inductor restores those of a whole graph's outputs. It tells the backward graph only of static ones.
    """
    if has_free_symbols([each for each in map(value, graph.nodes) if isinstance(each, torch.Tensor | torch.SymInt)]):
        return False
    readers = list(filter(_reads_strides, graph.nodes))
    if "user_visible_output_idxs" not in graph.output_node().meta or not all(map(_views_a_whole_tensor, readers)):
        return False
    for node in readers:
        if viewed(node).op != "placeholder":
            node.update_arg(0, insert(node, force_stride_order, node.args[0], value(node.args[0]).stride()))
    return True


def write_channels_last(node: Node) -> None:
    """If Inductor computes this factor, have it do so that way, for all of its users."""
    tensor = value(node)
    if not is_opaque(viewed(node)) and tensor.shape[1] >= LEAST_CHANNELS:
        strides = dense_strides(tensor.shape, channels_last_order(tensor.dim()))
        arranged = insert(node.next, force_stride_order, node, strides)
        node.replace_all_uses_with(arranged, lambda user: user is not arranged)
