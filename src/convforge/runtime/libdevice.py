"""The vendor's maths library, or NumPy in its place in the interpreter, which cannot call one."""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice

from .device import interpreting

_SAME_NAME = ("tan", "sinh", "cosh", "tanh", "expm1", "log1p", "log10", "exp2", "fmod", "trunc", "copysign", "hypot")
_ARC = ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
_NUMPY = {name: name for name in (*_SAME_NAME, "sin", "cos", "log", "log2")}
_NUMPY |= {f"a{name}": f"arc{name}" for name in _ARC} | {"pow": "power", "fast_expf": "exp", "fast_dividef": "divide"}


def _interpreted(function: Callable[..., Any]) -> Callable[..., tl.tensor]:
    from triton.runtime.interpreter import TensorHandle

    def apply(*args: tl.tensor) -> tl.tensor:
        shaped = args[0] if len(args) == 1 else tl.broadcast(*args)[0]
        data = function(*(arg.handle.data for arg in args))
        return tl.tensor(TensorHandle(data, shaped.dtype), shaped.type)

    return apply


@functools.cache
def functions() -> types.ModuleType:
    if not interpreting():
        return libdevice
    module = types.ModuleType("libdevice")
    vars(module).update({name: _interpreted(getattr(np, theirs)) for name, theirs in _NUMPY.items()})
    vars(module)["erfc"] = _interpreted(lambda x: np.vectorize(math.erfc, otypes=[x.dtype])(x))
    return module
