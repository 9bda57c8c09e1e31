"""A request as an operator's arguments: a Python literal, its tensors, and the ints that may be symbolic."""

import ast
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...fusion.binding import Fusion
from ...fusion.script import SerializedFusion
from ...problem import dtypes, geometry, pool
from ...problem.geometry import Geometry, Operation, Options, Resolved
from ...problem.layout import Layout
from ...problem.pool import PoolOptions
from ...problem.window import Axis
from ...signatures import Request

# Inductor's cache is keyed on the graph before folding. Raise this when the folding changes, or the text gains a field.
_FORMAT = 4

OPERATIONS: dict[str, Any] = {
    "conv": geometry.CONV,
    "conv_transpose": geometry.CONV_TRANSPOSE,
    "conv_backward_data": geometry.CONV_BACKWARD_DATA,
    "conv_backward_weight": geometry.CONV_BACKWARD_WEIGHT,
    "max_pool": pool.MAX_POOL,
    "avg_pool": pool.AVG_POOL,
    "max_pool_backward": pool.MAX_POOL_BACKWARD,
    "avg_pool_backward": pool.AVG_POOL_BACKWARD,
}


class Spec(NamedTuple):
    name: str
    options: Any  # the fields of `Options` or `PoolOptions`, or if `resolved` those of `Geometry`
    resolved: bool
    order: Any  # of the result's axes in memory, unless the options say
    precision: str | None
    types: tuple[torch.dtype, ...]  # of the results
    keeps_taps: bool  # whether the last result says which tap won each maximum
    script: SerializedFusion | None = None  # the epilogue
    joined: tuple[int, int] | None = None  # the axis on which x's sources meet, and how many follow the first
    prologue: SerializedFusion | None = None  # of an x that has one source

    @staticmethod
    def of(request: Request, dtype: torch.dtype) -> "Spec":
        """For a request without fusions."""
        name = next(name for name, operation in OPERATIONS.items() if operation is request.operation)
        resolved = isinstance(request.options, Resolved)
        options, order = request.options if resolved else (request.options, None)
        return Spec(name, options, resolved, order, request.precision, (dtype,), name == "max_pool")

    def encoded(self) -> tuple[str, list[Any]]:
        numbers: list[Any] = []
        return _text((_FORMAT, *self), numbers), numbers

    @staticmethod
    def decoded(text: str, numbers: Sequence[Any]) -> "Spec":
        version, *fields = _filled(_parsed(text), iter(numbers))
        if version > _FORMAT:
            raise ValueError("the graph was made with a later release of convforge; compile or export it again")
        spec: Any = Spec(*fields)
        script, prologue = (each and SerializedFusion(*each) for each in (spec.script, spec.prologue))
        return spec._replace(script=script, prologue=prologue)

    def parted(self, tensors: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The call's own tensors, x's further sources or its prologue's operands, and the epilogue's operands."""
        end = len(tensors) - (self.script.operands if self.script else 0)
        own = end - (self.joined[1] if self.joined else self.prologue.operands if self.prologue else 0)
        return tensors[:own], tensors[own:end], tensors[end:]

    def request(self) -> Request:
        """Without its tensors, and without the operands of its epilogue."""
        operation = OPERATIONS[self.name]
        options: Any
        if self.resolved:
            *sizes, window, layouts = self.options
            parts: Any = (*sizes, tuple(Axis(*each) for each in window), tuple(Layout(*each) for each in layouts))
            options = Resolved(Geometry(*parts), self.order)
        else:
            options = (Options if isinstance(operation, Operation) else PoolOptions)(*self.options)
            options = options._replace(order=self.order or options.order)
        epilogue = Fusion(self.script, ()) if self.script else None
        fusions = (None, None, epilogue) if isinstance(operation, Operation) else (None, epilogue)
        return Request(operation, (), fusions, options, self.precision, self.types, None)


def _text(value: Any, numbers: list[Any]) -> str:
    """A type is written as a set of its name, and a float, which may be no number, as a list of its digits."""
    if value is None or isinstance(value, bool | str):
        return f"{value!r}"
    if isinstance(value, torch.dtype):
        return f"{{'{dtypes.name(value)}'}}"
    if isinstance(value, float):
        return f"['{value}']"
    if isinstance(value, tuple | list):
        return "(" + "".join([_text(entry, numbers) + "," for entry in value]) + ")"
    if isinstance(value, Geometry | Axis | Layout | SerializedFusion):
        return _text([getattr(value, field.name) for field in dataclasses.fields(value)], numbers)
    if not torch.compiler.is_dynamo_compiling() and hasattr(value, "__index__") and type(value) is not torch.SymInt:
        return str(int(value))
    numbers.append(value)  # Dynamo passes a symbolic int off as an int
    return "..."


_parsed = functools.lru_cache(maxsize=4096)(ast.literal_eval)


def _filled(value: Any, numbers: Iterator[Any]) -> Any:
    match value:
        case tuple():
            return tuple(_filled(entry, numbers) for entry in value)
        case set():
            return dtypes.require("a type in the graph", getattr(torch, *value))
        case [digits]:
            return float(digits)
    return next(numbers) if value is ... else value
