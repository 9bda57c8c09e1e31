"""Say what a compiled graph's kernels have fused."""

from collections.abc import Callable
from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node

from ..fusion.script import SerializedFusion
from ..ops.traced.nodes import value
from ..ops.traced.operators import CALL, FUSED
from ..ops.traced.spec import Spec

_UNSAID = ("to", "tensor", "unsqueeze")


def _names(script: SerializedFusion | None) -> list[str]:
    steps, results = (script.steps, script.results) if script else ((), ())
    names = [step[0].partition(".")[0] for step in steps] + ["sum" for _, axes in results if axes]
    return [name for name in names if name not in _UNSAID]


def _line(node: Node) -> str:
    args: Any = node.args
    spec = Spec.decoded(args[0], args[2])
    before, fused = ", ".join(_names(spec.prologue)), ", ".join(["cat"] * bool(spec.joined) + _names(spec.script))
    shapes = " by ".join(str(tuple(value(each).shape)) for each in args[1][: 2 if "conv" in spec.name else 1])
    return f"{spec.name} {shapes}" + (f" after {before}" if before else "") + (f": {fused}" if fused else "")


class Report(CustomGraphPass):
    def __init__(self, write: Callable[[str], Any]) -> None:
        if not callable(write):
            raise TypeError(f"the option report is {write!r}; expected a function of a line of text, such as print")
        self.write = write

    def __call__(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.target in (CALL, FUSED):
                self.write(_line(node))

    def __deepcopy__(self, memo: Any) -> "Report":
        return self  # Inductor copies its settings, and a copy of `lines.append` would fill another list

    def uuid(self) -> None:
        return None  # a graph from the cache would not come this way
