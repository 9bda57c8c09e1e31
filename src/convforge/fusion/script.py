"""A fusion function written down as data, since a compiled graph cannot carry a callable."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..problem import dtypes
from .capture import Fixed


class Instruction(NamedTuple):
    """An argument is a constant, or a tuple of one number: that input, or past the inputs that step's result."""

    op: str  # an ATen overload such as "add.Tensor", "to" or "tensor"
    dtype: torch.dtype
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True, eq=False)
class SerializedFusion(Fixed):
    """Narrow floats are carried as fp32, and only "to" rounds to one."""

    operands: int  # inputs after the value
    steps: tuple[Any, ...]
    results: tuple[tuple[int, tuple[int, ...] | None], ...]  # which value, and any axes to sum
    moments: tuple[int, ...] = ()  # the results that are a variance and a mean over their axes, and no sum

    def __call__(self, *inputs: torch.Tensor) -> Any:
        values = list(inputs)

        def argument(value: Any) -> Any:
            return values[value[0]] if isinstance(value, tuple) else value

        for op, dtype, args, keywords in self.steps:
            if op == "to":
                value = argument(*args).to(dtype)
            elif op == "tensor":
                value = torch.tensor(args[0], dtype=dtype, device="cpu")
            else:
                name, overload = op.split(".")
                function = getattr(getattr(torch.ops.aten, name), overload)
                value = function(*map(argument, args), **{key: argument(each) for key, each in keywords})
            values.append(value.to(dtypes.widened(dtype)))
        results: list[Any] = [values[i].sum(axes) if axes else values[i] for i, axes in self.results]
        for i in self.moments:  # a script is only ever traced
            results[i].summed = results[i].summed._replace(kind="moments")
        return results[0] if len(results) == 1 and not self.results[0][1] else tuple(results)
