"""`plan`: a call's life-cycle as one object."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import signatures
from ..fusion.sources import Concatenated, Upsampled
from ..planning.program import Candidate
from ..signatures import Request
from .autocast import under_autocast
from .execute import perform
from .lookup import look_up


def _is_data(arg: Any) -> bool:
    return hasattr(arg, "__dlpack__") or isinstance(arg, Concatenated | Upsampled)


class Plan:
    """How one call will run. Nothing is compiled until it is called."""

    def __init__(
        self, gather: Callable[..., Request], args: tuple[Any, ...], kwargs: dict[str, Any], kernel: str | None
    ) -> None:
        self._gather, self._kernel = gather, kernel
        self._call = look_up(under_autocast(gather(*args, **kwargs)), kernel)[0]
        bound = inspect.signature(gather).bind(*args, **kwargs)
        self._args, self._kwargs, self._names = bound.args, bound.kwargs, list(bound.arguments)

    @property
    def kernel(self) -> str | None:
        """The chosen candidate; None where there is nothing to compute, or for meta tensors with no target."""
        return self._call.program.kernel if self._call.program else None

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        return self._call.program.candidates if self._call.program else ()

    @property
    def _accepted(self) -> list[str]:
        return self._call.program.accepted if self._call.program else []

    @property
    def steps(self) -> tuple[str, ...]:
        """The kernels in order: the main one, with any "prologue", "repack" and "reduce" passes."""
        return tuple(step.label for step in self._call.program.steps) if self._call.program else ()

    @property
    def output_shape(self) -> torch.Size:
        """Of the first result."""
        return torch.Size(self._call.outputs[0].shape)

    @property
    def flops(self) -> int:
        """Twice the multiply-adds, padding included."""
        return self._call.problem.flops

    @property
    def bytes(self) -> int:
        """Every tensor of the call, counted once."""
        return self._call.problem.bytes

    @property
    def workspace_bytes(self) -> int:
        return self._call.program.workspace_bytes if self._call.program else 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run on tensors of the same description. An argument that is left out keeps its planned value."""
        merged = [kwargs.pop(name, arg) for name, arg in zip(self._names, self._args, strict=False)]
        merged += self._args[len(merged) :]
        places = [i for i, arg in enumerate(merged) if _is_data(arg)]
        if len(args) <= len(places) and all(map(_is_data, args)):
            for place, arg in zip(places, args, strict=False):
                merged[place] = arg
        else:
            merged[: len(args)] = args
        request = under_autocast(self._gather(*merged, **self._kwargs | kwargs))
        call, tensors, outs = look_up(request, self._kernel)
        if call is not self._call and (call.problem, call.device) != (self._call.problem, self._call.device):
            raise ValueError(
                "the arguments differ from the plan's in shape, strides, type, alignment, device or fusion; "
                "expected the same description. Make another plan"
            )
        return perform(request, call, tensors, outs, self._kernel)

    def __repr__(self) -> str:
        return f"Plan({self._gather.__name__}, steps={self.steps}, output_shape={tuple(self.output_shape)})"


def plan(call: Callable[..., Any], *args: Any, kernel: str | None = None, **kwargs: Any) -> Plan:
    """Plan `call(*args, **kwargs)` without running it. `kernel` forces a candidate, or a family such as "portable"."""
    gather = getattr(call, "__wrapped__", None)
    if gather is None or gather.__module__ != signatures.__name__ or call.__module__ != __package__:
        raise TypeError(f"call is {call!r}; expected one of convforge's operations, such as convforge.conv")
    if not isinstance(kernel, str | None):
        raise TypeError(f"kernel is {kernel!r}; expected the name of a candidate, or None")
    return Plan(gather, args, kwargs, kernel)
