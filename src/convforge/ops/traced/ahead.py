"""Compile a graph's kernels side by side, where its first run would wait for one after another."""

from collections.abc import Sequence
from typing import Any

from torch._inductor.async_compile import get_compile_threads
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes

from ...planning.program import Program, program_for
from ...problem import dtypes
from ...runtime.device import Device, describe
from .. import describer
from .nodes import hint, stand_in, value
from .operators import planned
from .spec import Spec


def programs(nodes: Sequence[Node], device: Device) -> list[Program]:
    """Those that the fused `nodes` are likely to run. Inductor may yet give an operand other strides."""
    found = []
    for node in nodes:
        args: Any = node.args
        examples = [value(each) for each in args[1]]
        if free_unbacked_symbols(examples) or not all(map(hint, (each.numel() for each in examples))):
            continue
        spec = Spec.decoded(args[0], [hint(value(number)) for number in args[2]])
        text, _ = spec._replace(precision=dtypes.resolve_precision(spec.precision, examples[0].device)).encoded()
        with _disable_current_modes():
            found.append(program_for(planned(text, [*map(stand_in, examples)], []).problem, device))
    return found


def runs_prologue_inside(node: Node) -> bool:
    plans = programs([node], describer.describe_device(value(node)[0].device))
    return any(all(step.label != "prologue" for step in plan.steps) for plan in plans)


def compile_ahead(nodes: Sequence[Node]) -> None:
    nodes = [node for node in nodes if value(node)[0].is_cuda]
    if not nodes or get_compile_threads() < 2:
        return
    from ...runtime.workers import compile_all

    if (device := describe(value(nodes[0])[0].device)).backend != "interpreter":
        steps = [step for program in programs(nodes, device) for step in program.launches]
        with _disable_current_modes():
            compile_all(steps, device, get_compile_threads())
