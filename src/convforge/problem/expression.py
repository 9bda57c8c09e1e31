"""An element-wise function as a list of primitive operations, and its binding to a call's buffers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .strided import Strided


class Node(NamedTuple):
    """`op` applied to earlier nodes. Narrow floats are carried as fp32, so `dtype` is never one."""

    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    detail: Any = None  # "input", "scalar": which; "literal": it; "round_to": the type; "composite": its name


@dataclass(frozen=True)
class Expression:
    """Holds no sizes and none of the user's numbers, so neither can cause a compile."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def identity(dtype: torch.dtype) -> "Expression":
        return Expression((Node("input", dtype, detail=0),), (0,))

    @property
    def is_identity(self) -> bool:
        return self.outputs == (0,) and self.nodes[0].op == "input" and self.nodes[0].detail == 0

    def keeping_input(self, dtype: torch.dtype) -> "Expression":
        """With input 0 as one more output."""
        return Expression((*self.nodes, Node("input", dtype, detail=0)), (*self.outputs, len(self.nodes)))

    def of_sum(self, count: int, dtype: torch.dtype) -> "Expression":
        """With the sum of `count` inputs in place of input 0, and the other inputs after those."""
        nodes = [Node("input", dtype, detail=0)]
        places: list[int] = []
        for i in range(1, count):
            nodes += [Node("input", dtype, detail=i), Node("add", dtype, (2 * i - 2, 2 * i - 1))]
        total = len(nodes) - 1
        for node in self.nodes:
            if node.op != "input":
                nodes.append(node._replace(args=tuple(places[arg] for arg in node.args)))
            elif node.detail:
                nodes.append(node._replace(detail=node.detail + count - 1))
            places.append(total if (node.op, node.detail) == ("input", 0) else len(nodes) - 1)
        return Expression(tuple(nodes), tuple(places[output] for output in self.outputs))

    def at_zero(self) -> "Expression":
        """With zero in place of input 0, and the other inputs moved up."""

        def rewrite(node: Node) -> Node:
            if node.op != "input":
                return node
            return node._replace(detail=node.detail - 1) if node.detail else node._replace(op="literal")

        return Expression(tuple(map(rewrite, self.nodes)), self.outputs)


class Scalar(NamedTuple):
    slot: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Fused:
    """An expression with its operands. In an epilogue, input 0 is the sum and the operands follow."""

    expression: Expression
    operands: tuple[Strided, ...] = ()
    scalars: tuple[Scalar, ...] = ()

    def mapped(self, change: Callable[[Strided], Strided]) -> "Fused":
        return Fused(self.expression, tuple(map(change, self.operands)), self.scalars)


@dataclass(frozen=True)
class Result:
    tensor: Strided  # length 1 on the summed axes
    summed: tuple[int, ...] = ()
    moments: bool = False  # `tensor` gets the variance over those axes, and a like one straight after it the mean
    given: bool = False  # as `out`, which may be exactly an operand of the epilogue

    @property
    def mean(self) -> Strided:
        tensor = self.tensor
        alignment = math.gcd(tensor.alignment, tensor.bytes)
        return replace(tensor, offset=tensor.offset + tensor.bytes, alignment=alignment)


@dataclass(frozen=True)
class ElementwiseProblem:
    sizes: tuple[int, ...]
    function: Fused
    results: tuple[Result, ...]

    @property
    def written(self) -> list[Strided]:
        return [result.tensor for result in self.results]

    @property
    def flops(self) -> int:
        return 0  # by convention only multiply-adds of a convolution count

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in (*self.function.operands, *self.written))
