"""What becomes of a call of ATen's: our kernels, or PyTorch's and the reason. Calls that are alike share a route."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...ops.call import Call, Launcher, Output
from ...ops.describe import Kept, describe
from ...ops.describer import Gathered
from ...planning.program import new_program, program_for
from ...problem import dtypes
from ...problem.norm import Normalization
from ...problem.strided import VECTOR_BYTES
from ...runtime.device import interpreting
from .. import rule
from ..usage import Outcome
from . import convolutions, norms, pools
from .translation import Declined, Part, Translation

OPERATORS: dict[str, Callable[..., Translation]] = {
    "_convolution": convolutions.forward,
    convolutions.BACKWARD: convolutions.backward,
    **pools.OPERATORS,
    **norms.OPERATORS,
}
MAX_ROUTES = 1 << 17  # a training step of ResNet-50 has 72 for each size of image

_routes: dict[Hashable, "Route"] = {}


@dataclass(slots=True, eq=False)
class Route:
    outcome: Outcome
    # For each part that is wanted: what launches it, and the places of its tensors among the arguments.
    launchers: Sequence[tuple[Launcher, tuple[int, ...]] | None] | None = None
    finish: Callable[[Sequence[Any], list[Any]], list[Any]] | None = None
    # Until it is ready: the parts' calls, the jobs that compile their kernels, and the outcome of a call meanwhile.
    calls: Sequence[tuple[Call, tuple[int, ...]] | None] | None = None
    jobs: Sequence[Any] = ()
    meanwhile: Outcome | None = None

    def failed(self, error: Exception) -> Outcome:
        """Of a call that raised `error`. PyTorch gets the later ones too, unless only memory was short."""
        cause = " ".join([f"{type(error).__name__}:", *str(error).strip().splitlines()[-1:]])
        outcome = replace(self.outcome, kernels=(), reason=f"its kernels failed with {cause}")
        if isinstance(error, torch.OutOfMemoryError):
            return replace(outcome, reason="there was no memory for its workspace")
        self.outcome, self.launchers, self.calls = outcome, None, None
        warnings.warn(f"convforge leaves a call to PyTorch, since {outcome.reason}", stacklevel=1)
        return outcome

    def settle(self, wait: bool) -> Outcome:
        """Make it ready, unless that means waiting for a compile. Returns what becomes of a call now."""
        if (calls := self.calls) is None:
            return self.outcome
        if not all(job.future.done() for job in self.jobs):
            if not wait:
                return self.meanwhile or self.outcome
            from ...runtime import workers

            workers.finish(self.jobs)
        try:
            self.launchers = [each and (each[0].launcher, each[1]) for each in calls]
            self.calls, self.jobs = None, ()
        except Exception as error:
            return self.failed(error)
        return self.outcome


def _call(part: Part, unbatched: bool) -> Call:
    own, (*prologues, epilogue) = part.request.tensors, part.request.fusions
    tensors = [*own, *(epilogue.operands if epilogue else ())]
    outs: Any = () if part.request.out is None else (part.request.out,)  # which only shows how the result must lie
    gathered = Gathered(tensors, [*[len(own)] * (len(prologues) + 1), len(tensors)], outs)
    # Cached steps would make the garbage collector a quarter of a new size's cost. But a norm may come again with only
    # a new momentum, at every step.
    planner = program_for if isinstance(part.request.operation, Normalization) else new_program
    call, _ = describe(part.request, gathered, None, Kept(), planner)
    if call.program and (reason := rule.for_kernel(call.program.device, call.program.kernel)):
        raise Declined(reason)
    if unbatched:
        call = replace(call, outputs=tuple(Output(shape[1:], strides[1:], t) for shape, strides, t in call.outputs))
    return call


def _prepare(route: Route, translation: Translation, device: torch.device) -> None:
    if device.type == "cpu" and not interpreting():
        raise Declined("it is on the CPU")
    if translation.refusal:
        raise Declined(translation.refusal)
    calls = [part and (_call(part, translation.unbatched), part.places) for part in translation.parts]
    programs: Any = [each[0].program for each in calls if each]
    if programs and programs[0].device.is_gpu:
        from ...runtime import workers

        route.jobs = workers.start((launch for each in programs for launch in each.launches), programs[0].device)
        route.meanwhile = replace(route.outcome, reason="its kernels were being compiled") if route.jobs else None
    named = zip(filter(None, translation.parts), programs, strict=True)
    kernels = tuple(program.kernel for part, program in named if part.direction)
    route.outcome, route.calls = replace(route.outcome, kernels=kernels), calls


def _in_words(name: str, args: Sequence[Any]) -> Outcome:
    shapes = " ".join("x".join(map(str, arg.shape)) for arg in args if isinstance(arg, Tensor))
    title = f"{name.strip('_').removesuffix('_backward')} {dtypes.name(args[0].dtype)} {shapes}"
    return Outcome(title, ("backward" if name.endswith("_backward") else "forward",))


def _new_route(name: str, args: Sequence[Any]) -> Route:
    route = Route(_in_words(name, args))
    try:
        translation = OPERATORS[name](*args)
        directions = tuple(part.direction for part in translation.parts if part and part.direction)
        route.outcome = Outcome(translation.case, directions)
        route.finish = translation.finish
        _prepare(route, translation, args[0].device)
    except (Declined, ValueError, TypeError) as error:
        route.outcome = replace(route.outcome, reason=str(error))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a broken Triton, for one
        route.failed(error)
    else:
        _foresee(route, translation, args)
    return route


def _foresee(route: Route, translation: Translation, args: Sequence[Any]) -> None:
    """Start on the gradients' kernels too, for a gradient that lies as the result does."""
    trains = torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    if trains and translation.backward and route.calls and (first := route.calls[0]):
        results = (args[0].new_empty_strided(shape, strides, dtype=t) for shape, strides, t in first[0].outputs)
        route_for(*translation.backward(*results))


def route_for(name: str, args: Sequence[Any]) -> Route:
    """This runs at every call, so it builds little."""
    first = args[0]
    parts = [name, torch._C._get_cudnn_enabled()]
    parts.append(first.dtype is torch.float32 and dtypes.resolve_precision(None, first.device))
    for arg in args:
        if type(arg) is list:
            parts += (len(arg), *arg)
        elif isinstance(arg, Tensor):
            parts += (arg.shape, arg.stride(), arg.dtype, arg.get_device(), arg.data_ptr() % VECTOR_BYTES)
        else:
            parts.append(arg)
    if (route := _routes.get(key := tuple(parts))) is None:
        route = _new_route(name, args)
        if len(_routes) >= MAX_ROUTES:
            _routes.clear()
        _routes[key] = route
    return route


def settle_all() -> None:
    """Wait for the kernels of every route."""
    pending = [route for route in _routes.copy().values() if route.calls is not None]
    if jobs := [job for route in pending for job in route.jobs]:
        from ...runtime import workers

        workers.finish(jobs)
    for route in pending:
        route.settle(True)
