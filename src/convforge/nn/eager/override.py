"""The kernel that ATen calls. It keeps the one that it replaced, for whatever is not wanted or is declined."""

import collections
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from ...runtime.launchers import in_host_step
from . import replay, scopes
from .routes import OPERATORS, route_for
from .translation import FIRST_MADE

lock = threading.RLock()  # over `scopes.active` and the registration

_library: torch.library.Library | None = None
_replaying = False
_retired: collections.deque[Any] = collections.deque(maxlen=4096)  # another thread may be on its way into one


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Between a compiled model's graphs, Dynamo would trace it."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


# For `replay.cpp`. As an operator, it passes on what is raised in it, such as a KeyboardInterrupt.
_questions = torch.library.Library("convforge", "FRAGMENT")
_questions.define("in_converted_model() -> bool")
_questions.impl("in_converted_model", _untraced(scopes.in_converted_model), "CPU")


def _kernel(name: str, theirs: Any, replayable: bool) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any) -> Any:
        if torch._C._has_torch_function(args):  # a subclass has had its turn, above the dispatcher
            with torch._C.DisableTorchFunction():
                return kernel(keys, *args)
        if in_host_step.get() or not ((active := scopes.active) or scopes.in_converted_model()):
            return theirs(keys, *args)
        route = route_for(name, args)
        made: list[Any] = []
        outcome = route.outcome if route.calls is None else route.settle(not active or active[-1].wait)
        try:
            for part in (outcome.reason is None and route.launchers) or ():
                made += [None] if part is None else part[0]([made[0] if i == FIRST_MADE else args[i] for i in part[1]])
        except Exception as error:
            made, outcome = [], route.failed(error)
        scopes.count(active, outcome)
        results = made if not made or route.finish is None else route.finish(args, made)
        if replayable:
            if _replaying and outcome is route.outcome and route.calls is None:
                replay.learn(route, name, args, made, results)
            elif not _replaying and replay.load():
                with lock:
                    if _library is not None:
                        install()
        if not made:
            return theirs(keys, *args)
        return results[0] if len(results) == 1 else tuple(results)

    return _untraced(kernel)


def _register(library: torch.library.Library, name: str, key: str) -> None:
    operator, covers = getattr(torch.ops.aten, name).default, _replaying and key == replay.KEY
    kernel = _kernel(name, torch.library.get_kernel(operator, key).call_boxed, key == replay.KEY)
    if covers:
        replay.library.keep_theirs(name.encode(), key.encode())
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.impl(operator, kernel, key, with_keyset=True, allow_override=True)
    _retired.append(torch.library.get_kernel(operator, key))
    if covers:
        replay.library.cover(name.encode(), key.encode())


def install() -> None:
    global _library, _replaying
    if replays := replay.library is not None:
        replay.library.serve_everywhere(bool(scopes.active))
    if _library is not None and replays == _replaying:
        return
    remove()
    _library, _replaying = torch.library.Library("aten", "IMPL"), replays
    for name in OPERATORS:
        for key in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):  # ROCm's key is CUDA too
            if key == "CUDA" or not name.startswith(("cudnn", "miopen")):
                _register(_library, name, key)


def remove() -> None:
    global _library, _replaying
    if _replaying:
        replay.library.uncover()
    if _library is not None:
        _library._destroy()
    _library, _replaying = None, False
