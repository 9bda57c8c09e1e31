"""The kernel that ATen calls. It keeps the one that it replaced, for whatever is not wanted or is declined."""

import collections
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from ...runtime.launchers import in_host_step
from . import scopes
from .routes import OPERATORS, route_for

lock = threading.RLock()  # over `scopes.active` and the registration

_library: torch.library.Library | None = None
_retired: collections.deque[Any] = collections.deque(maxlen=4096)  # another thread may be on its way into one


def _kernel(name: str, theirs: Any) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any) -> Any:
        if torch._C._has_torch_function(args):  # a subclass has had its turn, above the dispatcher
            with torch._C.DisableTorchFunction():
                return kernel(keys, *args)
        if in_host_step.get() or not ((active := scopes.active) or scopes.in_converted_model()):
            return theirs(keys, *args)
        route = route_for(name, args)
        results: list[Any] = []
        outcome = route.outcome if route.calls is None else route.settle(not active or active[-1].wait)
        try:
            for part in (outcome.reason is None and route.launchers) or ():
                results += [None] if part is None else part[0]([args[place] for place in part[1]])
        except Exception as error:
            results, outcome = [], route.failed(error)
        for scope in active:
            if (usage := scope.usage()) is not None:
                usage._count(outcome)
        if not results:
            return theirs(keys, *args)
        if route.finish is not None:
            results = route.finish(args, results)
        return results[0] if len(results) == 1 else tuple(results)

    # Between a compiled model's graphs, Dynamo would trace it.
    set_code_exec_strategy(kernel.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return kernel


def install() -> None:
    global _library
    if _library is not None:
        return
    _library = torch.library.Library("aten", "IMPL")
    for name in OPERATORS:
        operator = getattr(torch.ops.aten, name).default
        for key in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):  # ROCm's key is CUDA too
            if key == "CPU" and name.startswith(("cudnn", "miopen")):
                continue
            kernel = _kernel(name, torch.library.get_kernel(operator, key).call_boxed)
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                _library.impl(operator, kernel, key, with_keyset=True, allow_override=True)
            _retired.append(torch.library.get_kernel(operator, key))


def remove() -> None:
    global _library
    if _library is not None:
        _library._destroy()
        _library = None
