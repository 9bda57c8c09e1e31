"""Where a graph looks for an overflow. Half precision must be rounded on the way there, as eager PyTorch rounds it.

These functions read Dynamo's graphs as well as ATen's.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

_TESTS = ("isinf", "isposinf", "isneginf", "isfinite", "isnan", "nan_to_num", "eq", "ne", "not_equal")
_ORDERS = ("lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal")
_BOUNDS = ("clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "minimum", "maximum")
_NEAR_THE_LIMIT = 2**15  # fp16 ends at 65,504


def _example(arg: Any) -> Any:
    return arg.meta.get("val", arg.meta.get("example_value")) if isinstance(arg, Node) else arg


def _may_be_the_limit(value: Any) -> bool:
    if isinstance(value, int | float):
        return abs(value) >= _NEAR_THE_LIMIT
    return isinstance(value, torch.SymFloat) or (isinstance(value, torch.Tensor) and value.dim() == 0)


def is_guard(node: Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0].strip("_")
    if name not in _TESTS + _ORDERS + _BOUNDS:
        return False
    args = [_example(arg) for arg in (*node.args, *node.kwargs.values())]
    floating = any(isinstance(arg, torch.Tensor) and arg.is_floating_point() for arg in args)
    return floating and (name in _TESTS or any(map(_may_be_the_limit, args)))


def watched(graph: Graph) -> set[Node]:
    """The nodes on which some guard depends."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in found or is_guard(node):
            found.update(node.all_input_nodes)
    return found
