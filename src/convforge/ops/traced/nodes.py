"""What folding needs to know about the nodes of an ATen graph, and how it edits them."""

import math
import operator
from typing import Any

import torch
from torch._inductor.inductor_prims import force_stride_order
from torch._ops import OpOverload
from torch.fx import Node, map_arg

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
VAR_MEAN = aten.var_mean.correction

_LIBRARY_CALLS = ("mm", "addmm", "bmm", "baddbmm", "_scaled_", "_flash_", "_efficient_", "convolution")


def value(node: Any) -> Any:
    """The tensor without data, or the number, that a node stands for."""
    return node.meta.get("val") if isinstance(node, Node) else node


def hint(size: Any) -> int:
    """In the example that was traced. It adds no guard, so only speed may depend on it."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def elements(tensor: torch.Tensor, axes: Any = None) -> int:
    return math.prod(map(hint, tensor.shape if axes is None else [tensor.shape[axis] for axis in axes]))


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor like the example."""
    shape, strides = ([*map(hint, each)] for each in (tensor.shape, tensor.stride()))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")


def is_view(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view


def viewed(node: Node) -> Node:
    return viewed(node.all_input_nodes[0]) if is_view(node) else node


def writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_opaque(node: Node) -> bool:
    """Whether Inductor generates no code for it, so that its inputs and results lie in memory."""
    if node.target is operator.getitem:
        return is_opaque(node.all_input_nodes[0])
    if not isinstance(node.target, OpOverload) or node.target is force_stride_order:
        return True
    return node.target.namespace not in ("aten", "prims") or node.target.__name__.startswith(_LIBRARY_CALLS)


def reads_memory(user: Node) -> bool:
    return any(map(reads_memory, user.users)) if is_view(user) else is_opaque(user)


def in_memory(node: Node) -> bool:
    """Whether it will be stored whatever is folded."""
    node = viewed(node)
    return is_opaque(node) or any(map(reads_memory, node.users))


def insert(before: Node, op: Any, *args: Any, **constants: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, constants)
    node.meta["val"] = op(*map_arg(args, value), **constants)
    return node


def erase_unused(node: Node) -> None:
    """And the inputs that only it used."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not (node._erased or node.users or node.is_impure()):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused(old)
