"""Write element-wise nodes down as the steps of a `SerializedFusion`."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from ...fusion.binding import Fusion
from ...fusion.lowering import RULES
from ...fusion.script import Instruction, SerializedFusion
from ...fusion.trace import trace
from ...problem import dtypes
from .nodes import CAST, VAR_MEAN, aten, stand_in, value

_CONSTANTS = (aten.full.default, aten.scalar_tensor.default)


def _under(node: Any, leaves: Collection[Node], *ops: Any) -> Any:
    """The innermost first argument, if `node` is these operations applied to one another, and none is a leaf."""
    for op in ops:
        if not isinstance(node, Node) or node in leaves or node.target is not op or node.kwargs:
            return None
        node = node.args[0]
    return node if isinstance(node, Node) else None


def _logistic(node: Any, leaves: Collection[Node]) -> Any:
    """x, if `node` is 1 + exp(-x)."""
    x = _under(node, leaves, aten.add.Tensor, aten.exp.default, aten.neg.default)
    return x if x and node.args[1] == 1 else None


def _call(node: Node, leaves: Collection[Node]) -> tuple[str, Sequence[Any], Mapping[str, Any]]:
    """Inductor spells SiLU and batch norm with exact quotients, which would cost more than the rest of an epilogue."""
    if x := _under(node, leaves, aten.reciprocal.default, aten.sqrt.default):
        return "rsqrt.default", [x], {}
    if x := _logistic(_under(node, leaves, aten.reciprocal.default), leaves):
        return "sigmoid.default", [x], {}
    if (x := _under(node, leaves, aten.div.Tensor)) and _logistic(node.args[1], leaves) is x:
        return "silu.default", [x], {}
    if node.target in (CAST, aten.clone.default):
        return "to", node.args[:1], {}
    if node.target in _CONSTANTS:
        return "tensor", node.args[-1:], {}
    return node.target.__name__, node.args, node.kwargs  # type: ignore[union-attr]


def _is_usable(node: Any, device: torch.device) -> bool:
    tensor = value(node)
    return isinstance(tensor, torch.Tensor) and tensor.device == device and tensor.dtype in dtypes.STORED


def traces(script: SerializedFusion, inputs: Sequence[torch.Tensor]) -> bool:
    """Whether a kernel can take the script, on tensors like these."""
    with _disable_current_modes():
        try:
            trace("", Fusion(script, tuple(map(stand_in, inputs))), [], torch.device("meta"))
        except (ValueError, TypeError, RuntimeError):
            return False
    return True


@functools.lru_cache(maxsize=4096)
def _step_traces(step: Instruction, types: tuple[torch.dtype, ...]) -> bool:
    samples = [torch.empty(2, dtype=dtype, device="meta") for dtype in types]
    return traces(SerializedFusion(len(types), (step,), ((len(types), None),)), samples)


def is_element_wise(node: Node, device: torch.device) -> bool:
    """And such that a fusion may hold it."""
    op = node.target
    if not isinstance(op, OpOverload) or not all(_is_usable(each, device) for each in (node, *node.all_input_nodes)):
        return False
    if op in _CONSTANTS:
        return value(node).dim() == 0
    if op is not CAST and (op.namespace != "aten" or op.overloadpacket.__name__ not in RULES):
        return False
    _, args, keywords = _call(node, node.all_input_nodes)
    if not all(isinstance(arg, Node | int | float | str | None) for arg in (*args, *keywords.values())):
        return False
    inputs = [arg for arg in dict.fromkeys((*args, *keywords.values())) if isinstance(arg, Node)]
    step = _step(node, inputs, {each: i for i, each in enumerate(inputs)})
    return _step_traces(step, tuple(value(each).dtype for each in inputs))


def _step(node: Node, leaves: Collection[Node], numbers: Mapping[Node, int]) -> Instruction:
    op, args, keywords = _call(node, leaves)

    def argument(arg: Any) -> Any:
        return (numbers[arg],) if isinstance(arg, Node) else arg

    dtype = value(node).dtype
    dtype = torch.float32 if op == "to" and dtype in dtypes.HALF else dtype  # Inductor skips these roundings too
    named = tuple((key, argument(arg)) for key, arg in keywords.items())
    return Instruction(op, dtype, tuple(map(argument, args)), named)


def transcribe(
    first: Node, leaves: set[Node], results: Mapping[Node, Any], rounded: Collection[Node]
) -> tuple[SerializedFusion, list[Node]]:
    """A script that makes `results` from the value `first`, and the leaves that it reads.

    `results` maps a stored node to None, and a sum or moments to its axes. Only those that are stored, and the
    `rounded` nodes, are rounded to half precision.
    """
    order: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in order:
            _, args, keywords = ("", (), {}) if node is first or node in leaves else _call(node, leaves)
            for arg in (*args, *keywords.values()):
                if isinstance(arg, Node):
                    visit(arg)
            order[node] = None

    sources = {node: node.all_input_nodes[0] if axes else node for node, axes in results.items()}
    for node in (first, *sources.values()):
        visit(node)
    operands = [node for node in order if node in leaves]
    numbers = {node: i for i, node in enumerate((first, *operands))}
    steps: list[Instruction] = []

    def add(step: Instruction) -> int:
        steps.append(step)
        return len(operands) + len(steps)

    unrounded = {}
    for node in (node for node in order if node not in leaves):
        dtype = value(node).dtype
        step = Instruction("to", dtypes.widened(dtype), ((0,),)) if node is first else _step(node, leaves, numbers)
        numbers[node] = unrounded[node] = add(step)
        if (node in results or node in rounded) and dtype in dtypes.HALF:  # statistics must be those of what is stored
            numbers[node] = add(Instruction("to", dtype, ((numbers[node],),)))
    members = tuple((numbers[sources[node]] if axes else unrounded[node], axes) for node, axes in results.items())
    moments = tuple(i for i, node in enumerate(results) if node.target is VAR_MEAN)
    return SerializedFusion(len(operands), tuple(steps), members, moments), operands
