"""`enable`, `disable` and `convert`: run PyTorch's own calls on convforge, everywhere or in one model."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from . import rule
from .eager import override, replay, scopes
from .usage import Usage

Model = TypeVar("Model", bound=torch.nn.Module)

_any_converted = False


def _activate(active: Iterable[scopes.Scope]) -> None:
    """With nothing to do, our kernels leave the dispatcher, and cost a call nothing."""
    replay.collect()
    scopes.active = tuple(active)
    if (scopes.active or _any_converted) and not rule.switched_off():
        override.install()
    else:
        override.remove()


def enable(*, wait: bool = True) -> Usage:
    """From here on, in every thread, PyTorch's convolutions, pools and norms run on convforge. `with` ends it.

    A call that convforge cannot run, or is not known to win, stays PyTorch's; the result says which and why.
    With `wait=False` PyTorch also serves each problem until its kernels are compiled.
    """
    if not isinstance(wait, bool):
        raise TypeError(f"wait is {wait!r}; expected True or False")

    def leave() -> None:
        with override.lock:
            _activate(each for each in scopes.active if each is not scope)

    scope = scopes.Scope(wait, weakref.ref(usage := Usage(leave, replay.collect)))
    with override.lock:
        # A scope whose usage is gone can never end, and so hides the earlier ones of its kind.
        endless = [each for each in scopes.active if each.usage() is None]
        _activate([*(each for each in scopes.active if each not in endless[:-1]), scope])
    return usage


def disable() -> contextlib.AbstractContextManager[Any]:
    """End every `enable`, or with `with` suspend them for a block. Converted models stay converted."""

    def resume() -> None:
        with override.lock:
            _activate((*suspended, *scopes.active))

    with override.lock:
        suspended = scopes.active
        _activate(())
    (block := contextlib.ExitStack()).callback(resume)
    return block


class _Mark(int):
    """Copies and pickles of a module carry it, and it installs our kernels where it arrives. TorchScript keeps ints."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _mark, ()


def _mark() -> _Mark:
    global _any_converted
    with override.lock:
        _any_converted = True
        _activate(scopes.active)
    return _Mark(1)


def convert(model: Model) -> Model:
    """`enable` for one model: all that its modules call, and the gradients of that. Returns the model.

    Each module gains one attribute, and keeps its class, parameters and hooks.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    mark = _mark()
    for module in model.modules():
        vars(module)[scopes.MARK] = mark
    return model
