"""When a call of ATen's is wanted: in every thread under `enable`, or else inside a converted model."""

import collections
import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

import torch

from ..usage import Outcome, Usage

MARK = "_convforge"  # the attribute of a converted module
_MAX_NODES = 1 << 16

_MODULE_CALL = torch.nn.Module.__call__.__code__


@dataclass(eq=False)
class Scope:
    wait: bool
    usage: weakref.ref[Usage]  # nothing is counted once nobody can ask


active: tuple[Scope, ...] = ()  # the innermost last
_nodes: collections.OrderedDict[int, None] = collections.OrderedDict()  # autograd's, that converted models have made


def count(scopes: Iterable[Scope], outcome: Outcome, calls: int = 1) -> None:
    for scope in scopes:
        if (usage := scope.usage()) is not None:
            usage._count(outcome, calls)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _called_by_a_converted_module() -> bool:
    """The stack says. Hooks or a wrapped `forward` would show to TorchScript, to copies of a model, and to tracers."""
    called = False
    for frame in _frames():
        if frame.f_code is _MODULE_CALL:
            if hasattr(frame.f_locals["self"], MARK):
                return True
            called = True
    # As in `vae.decode(z)`. Reading a frame's locals prolongs their lives, so this comes last.
    methods = () if called else (frame for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    owners = (frame.f_locals.get("self") for frame in methods)
    return any(isinstance(owner, torch.nn.Module) and hasattr(owner, MARK) for owner in owners)


def _may_have_a_node() -> bool:
    """Whether autograd's newest node may be this call's, or that of a custom function, which turns off both modes."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_converted_model() -> bool:
    """Its backward pass runs in no module's frame, so the nodes of its forward pass are remembered by their numbers."""
    node = torch._C._current_autograd_node()
    if not ((node is not None and node._sequence_nr() in _nodes) or _called_by_a_converted_module()):
        return False
    if _may_have_a_node():
        _nodes[torch.autograd._get_sequence_nr() - 1] = None
        if len(_nodes) > _MAX_NODES:
            _nodes.popitem(last=False)
    return True
