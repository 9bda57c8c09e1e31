"""Pickle launches for another process. A Triton function travels as its name, or as the text that it was made from."""

import contextlib
import importlib
import io
import pickle
import pkgutil
import types
from typing import Any

from triton.runtime.jit import JITCallable

from .compiler import define


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if not isinstance(value, JITCallable):
            return NotImplemented
        if hasattr(value, "definition"):
            return define, value.definition
        return pkgutil.resolve_name, (f"{value.__module__}:{value.__qualname__}",)


def dumps(value: Any) -> bytes:
    """What cannot be pickled, such as a kernel with a closure, fails when it is loaded."""
    file = io.BytesIO()
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        _Pickler(file).dump(value)
    return file.getvalue()
