"""`precompile`: run a model once on PyTorch's kernels while ours compile, and then undo the run."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .eager import routes
from .enabling import enable
from .rehearsal import rehearsal


def _tensors(value: Any) -> list[torch.Tensor]:
    """Models also return dataclasses and distributions."""
    leaves = tree_leaves(value)
    held = [vars(leaf) for leaf in leaves if hasattr(leaf, "__dict__") and not isinstance(leaf, torch.Tensor)]
    return [each for each in (*leaves, *tree_leaves(held)) if isinstance(each, torch.Tensor)]


def _differentiate(results: list[torch.Tensor], leaves: list[torch.Tensor]) -> None:
    """Each layer has foreseen a gradient that lies as its result does. Only a real pass shows the others."""
    results = [result for result in results if result.grad_fn is not None]
    if results and leaves:
        with contextlib.suppress(RuntimeError):  # the callable has used its graph up, or checkpoints reentrantly
            torch.autograd.grad(results, leaves, [*map(torch.ones_like, results)], allow_unused=True)


def precompile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Compile, on every core, the kernels that `function(*args, **kwargs)` and its gradients will need under `enable`.

    Call it in the modes of the real step: autocast, `no_grad`, `train` or `eval`. The function runs once, and then
    tensors, gradients, modules, optimizers and random generators are put back as they were.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; expected a model, or any other callable")
    with enable(wait=False), rehearsal(getattr(function, "__self__", function), *args, *kwargs.values()) as leaves:
        _differentiate(_tensors(function(*args, **kwargs)), leaves())
    routes.settle_all()
