"""`convert`: change the class of a model's layers, and nothing else about them."""

from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from . import modules

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[Any, type] = {
    kind.__bases__[-1]: kind
    for kind in vars(modules).values()
    if isinstance(kind, type) and issubclass(kind, torch.nn.Module)
}


def convert(model: Model) -> Model:
    """Make the model's convolutions and pools run on convforge, in place. Returns the model.

    Every module, parameter and hook stays the same object. Subclasses of PyTorch's layers are left as they are.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    for module in model.modules():
        kind = type(module)
        if kind in _OURS:
            module.__class__ = _OURS[kind]
        elif parametrize.is_parametrized(module) and kind.__bases__[0] in _OURS:
            # Its class holds the parametrized properties, and copies of the model share it.
            module.__class__ = type(kind.__name__, (_OURS[kind.__bases__[0]],), dict(vars(kind)))
        elif kind.__module__.startswith("torch.nn.") and getattr(kind, "cls_to_become", None) in _OURS:
            module.cls_to_become = _OURS[kind.cls_to_become]  # type: ignore[attr-defined, assignment]
    return model
