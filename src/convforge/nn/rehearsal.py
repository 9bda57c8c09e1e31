"""Run a model, or a whole training step, and leave no trace of it."""

import collections
import contextlib
import copy
import operator
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

_UNDECLARED = ("running_mean", "running_var")  # batch norm writes them, though its schemas do not say so
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set)  # a subclass may forbid changes
_DEPTH = 3  # of containers in an object: an optimizer's attributes hold its state, which holds each parameter's


def _storages(value: Any) -> set[int]:
    tensors = (each for each in tree_leaves(value) if isinstance(each, torch.Tensor) and each.layout is torch.strided)
    return {each.untyped_storage().data_ptr() for each in tensors}


def _refill(held: Any, saved: Any) -> None:
    now, before = ([*each, *each.values()] if isinstance(each, dict) else [*each] for each in (held, saved))
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        held.clear()
        (held.extend if isinstance(held, list) else held.update)(saved)


def _rewrite(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)


class _Journal(TorchDispatchMode):
    """Notes how to undo each change to what was there before."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self.undo, self.thread = undo, threading.get_ident()
        self.seen: dict[int, Any] = {}
        self.storages: set[int] = set()  # that are new, or saved already
        self.leaves: list[torch.Tensor] = []

    def _is_new(self, value: Any) -> bool:
        new = id(value) not in self.seen
        self.seen[id(value)] = value
        return new

    def keep_container(self, held: Any, depth: int) -> None:
        if depth and type(held) in _CONTAINERS and self._is_new(held):
            self.undo.callback(_refill, held, copy.copy(held))
            for each in held.values() if isinstance(held, dict) else held:
                self.keep_container(each, depth - 1)

    def keep(self, owner: Any, *unused: Any) -> None:
        """The attributes of a module and of those inside it, or of an optimizer."""
        if threading.get_ident() != self.thread or id(vars(owner)) in self.seen:
            return
        if isinstance(owner, torch.nn.Module):
            for module in owner.modules():
                if getattr(module, "has_uninitialized_params", bool)():
                    raise ValueError(f"{type(module).__name__} is lazy, and a run would change it; call it once first")
                self.keep_container(vars(module), _DEPTH)
                for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                    self._keep_gradient(tensor)
                    if type(tensor.data) is torch.Tensor:  # it may be resized, or be given other data
                        self.undo.callback(setattr, tensor, "data", tensor.data)
        else:
            self.keep_container(vars(owner), _DEPTH)

    def _keep_gradient(self, tensor: torch.Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and self._is_new(tensor):
            self.leaves.append(tensor)
            self.undo.callback(setattr, tensor, "grad", tensor.grad)

    def _keep_data(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()).data_ptr() not in self.storages and storage.nbytes():
            self.storages.add(storage.data_ptr())
            self.undo.callback(_rewrite, storage, storage.clone())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # such as a DTensor, whose own calls then come here
        kwargs, schema = kwargs or {}, func._schema
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        for argument in schema.arguments:
            for each in tree_leaves(given.get(argument.name)):
                if isinstance(each, torch.Generator) and self._is_new(each):
                    self.undo.callback(each.set_state, each.get_state())
                elif isinstance(each, torch.Tensor):
                    self._keep_gradient(each)
                    if (argument.is_write or argument.name in _UNDECLARED) and each.layout is torch.strided:
                        self._keep_data(each)
        result = func(*args, **kwargs)
        self.storages |= _storages(result) - _storages(given)
        return result


def is_rehearsing() -> bool:
    return any(isinstance(mode, _Journal) for mode in _get_current_dispatch_mode_stack())


@contextlib.contextmanager
def rehearsal(*given: Any) -> Iterator[Callable[[], list[torch.Tensor]]]:
    """Undo the block's changes to tensors, gradients, random generators, and the modules and optimizers that it calls.

    `given` are objects that it may change without calling them. It yields a function for the leaves of autograd so far.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.clear_autocast_cache)  # its casts are part of this run's graph
        journal = _Journal(undo)
        for each in given:
            if isinstance(each, torch.nn.Module | torch.optim.Optimizer):
                journal.keep(each)
            journal.keep_container(each, _DEPTH)
        with register_module_forward_pre_hook(journal.keep), register_optimizer_step_pre_hook(journal.keep), journal:
            yield journal.leaves.copy
