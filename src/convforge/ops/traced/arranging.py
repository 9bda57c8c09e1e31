"""Run a graph's images channels-last, whatever strides they were traced with."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.inductor_prims import force_stride_order
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_free_symbols
from torch.utils._pytree import tree_leaves

from .nodes import aten, insert, is_opaque, value, viewed

LEAST_CHANNELS = 8  # fewer fill no vector

_READS_STRIDES = ("as_strided", "resize", "view_as_", "view.dtype", "sym_stride", "set_")

# Inductor's own `force_stride_order` takes strides, which with dynamic shapes are not constants.
_library = torch.library.Library("convforge", "FRAGMENT")
_library.define("channels_last(Tensor x) -> Tensor")
_library.impl(
    "channels_last",
    lambda x: x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1),
    "CompositeExplicitAutograd",
)
CHANNELS_LAST = torch.ops.convforge.channels_last.default


def _reads_strides(node: Node) -> bool:
    if node.target is aten.as_strided_scatter.default and node.all_input_nodes[0].target is aten.full.default:
        return value(node).dim() > 1  # a new vector lies only one way. The gradient of an adaptive pool makes one
    if isinstance(node.target, OpOverload):
        return node.target.__name__.startswith(_READS_STRIDES)
    return isinstance(node.target, HigherOrderOperator)


def _views_a_whole_tensor(node: Node) -> bool:
    if node.target is not aten.as_strided.default:
        return False
    tensor = value(node.args[0])
    return is_non_overlapping_and_dense_or_false(tensor) and tensor.untyped_storage().nbytes() == tensor.nbytes


def _saves_for_backward(output: Node) -> bool:
    visible = output.meta["user_visible_output_idxs"]
    saved = [each for i, each in enumerate(tree_leaves(output.args)) if i not in visible and isinstance(each, Node)]
    return any(isinstance(value(each), torch.Tensor) and each.op != "placeholder" for each in saved)


def free_strides(graph: Graph) -> bool:
    """Make the graph's meaning independent of the strides inside it, if that can be done.

    Inductor restores those of a whole graph's outputs. It tells the backward graph only of static ones.
    """
    readers, output = list(filter(_reads_strides, graph.nodes)), graph.output_node()
    if "user_visible_output_idxs" not in output.meta:
        return False
    values = [each for each in map(value, graph.nodes) if isinstance(each, torch.Tensor | torch.SymInt)]
    if has_free_symbols(values) and (readers or free_unbacked_symbols(values) or _saves_for_backward(output)):
        return False
    if not all(map(_views_a_whole_tensor, readers)):
        return False
    for node in readers:
        if viewed(node).op != "placeholder":
            node.update_arg(0, insert(node, force_stride_order, node.args[0], value(node.args[0]).stride()))
    return True


def write_channels_last(node: Node) -> None:
    """If Inductor computes this factor, have it do so that way, for all of its users."""
    tensor = value(node)
    if not is_opaque(viewed(node)) and tensor.shape[1] >= LEAST_CHANNELS:
        arranged = insert(node.next, CHANNELS_LAST, node)
        node.replace_all_uses_with(arranged, lambda user: user is not arranged)


def lower_channels_last(tensor: Any) -> Any:
    """The order ranks each axis by its stride."""
    rank = len(tensor.get_size())
    return ir.ExternKernel.require_stride_order(tensor, [rank - 1, 0, *range(rank - 2, 0, -1)])
