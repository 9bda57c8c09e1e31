"""Write an expression as one Triton function, which every kernel family takes as a constant.

The text is made of templates, node numbers and our own literals. Nothing that the user wrote, not a
name nor a number, appears in it.
"""

import functools
import hashlib
from typing import Any

import torch
import triton.language as tl

from ...fusion.primitives import PRIMITIVES
from ...problem.expression import Expression, Node
from ...runtime import libdevice
from ...runtime.compiler import define
from . import formats, maths

_NAMES = {
    torch.float64: "float64",
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "float8e4nv",
    torch.float8_e5m2: "float8e5",
    torch.int64: "int64",
    torch.int32: "int32",
    torch.int16: "int16",
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.bool: "int1",
}
TRITON_TYPES = {dtype: getattr(tl, name) for dtype, name in _NAMES.items()}


def _code(node: Node) -> str:
    dtype, args = f"tl.{_NAMES[node.dtype]}", [f"v{arg}" for arg in node.args]
    if node.op == "input":
        return f"inputs[{node.detail}].to({dtype})"
    if node.op == "scalar":
        return f"maths.from_bits(scalars[{node.detail}], {dtype})"
    if node.op == "literal":
        if node.dtype.is_floating_point:  # a number keeps all its digits only beside a tensor of its type
            return f"tl.cast(0, {dtype}) + float('{float(node.detail)}')"
        return f"tl.cast({int(node.detail)}, {dtype})"
    if node.op == "cast":
        return f"tl.where({args[0]} != 0, True, False)" if node.dtype == torch.bool else f"{args[0]}.to({dtype})"
    if node.op == "round_to":
        return f"formats.round_to_grid({args[0]}, tl.{_NAMES[node.detail]})"
    code = PRIMITIVES[node.op].triton.format(*args)
    # The interpreter labels a comparison with its arguments' type, and then broadcasts a scalar one as floats.
    return f"tl.where({code}, True, False)" if node.dtype == torch.bool else code


def source(expression: Expression) -> str:
    lines = [f"    v{i} = {_code(node)}\n" for i, node in enumerate(expression.nodes)]
    return "".join(lines) + f"    return ({''.join(f'v{output}, ' for output in expression.outputs)})\n"


@functools.lru_cache(maxsize=1024)
def emit(expression: Expression) -> Any:
    body = source(expression)
    name = "fused_" + hashlib.sha256(body.encode()).hexdigest()[:16]  # Triton tells callees apart by name
    scope = {"formats": formats, "maths": maths, "libdevice": libdevice.functions()}
    return define(name, f"def {name}(inputs, scalars):\n{body}", scope)
