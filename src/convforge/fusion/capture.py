"""Decide whether a function would trace as it did before, without running it.

Its bytecode names every global, closure variable and attribute that it can read. Their present
values make its fingerprint. Tensors among them are only numbered: kernels read those afresh. When a
value's state cannot be seen whole, there is no fingerprint, and the function is traced at each call.
"""

import builtins
import dis
import enum
import functools
import types
from collections.abc import Hashable, Iterator
from typing import Any

import torch

_MAX_DEPTH = 8
_MAX_ITEMS = 64
_PLAIN = frozenset({int, bool, str, bytes, range, types.NoneType, types.EllipsisType, torch.dtype, torch.device})
_CALLABLES = frozenset({types.FunctionType, types.BuiltinFunctionType, type})
_PURE_MODULES = ("torch", "math", "_operator", "builtins")
_READS_STATE = tuple("is_ get_ are_ open input eval exec globals vars locals super __import__".split())
_WRITES_STATE = ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SHARED_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
_BOOKKEEPING = {"__objclass__", *vars(torch.nn.Module())} - {"training"}  # of enums and modules
_WALKED: Any = (torch.Tensor, float, tuple, list, dict, *_PLAIN)  # their attributes add nothing to a fingerprint
_NO_SELF = object()

Chain = tuple[str, Any, tuple[str, ...]]  # the scope, a name or a cell's number in it, and attributes taken from that


class Fixed:
    """A base for our own callables, which are immutable and capture nothing."""


class _Opaque(Exception):
    pass


def _scan(code: types.CodeType, outer: types.CodeType) -> Iterator[Chain]:
    chain: Chain | None = None
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        if op in ("LOAD_ATTR", "LOAD_METHOD") and chain:
            chain = (chain[0], chain[1], (*chain[2], name))
            continue
        if op in _WRITES_STATE or (op == "STORE_DEREF" and name in outer.co_freevars):
            raise _Opaque
        if op == "EXTENDED_ARG":
            continue
        loads = op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF") or "LOAD_FAST" in op
        for loaded in (name if isinstance(name, tuple) else (name,)) if loads else (None,):
            if chain:
                yield chain
            if op in ("LOAD_GLOBAL", "LOAD_NAME"):
                chain = ("global", loaded, ())
            elif loaded in outer.co_freevars:
                chain = ("closure", outer.co_freevars.index(loaded), ())
            else:
                chain = ("self", loaded, ()) if outer.co_argcount and loaded == outer.co_varnames[0] else None
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _scan(constant, outer)


@functools.lru_cache(maxsize=256)
def _is_pure(module: str, name: str) -> bool:
    return module.partition(".")[0] in _PURE_MODULES and not name.startswith(_READS_STATE)


class _Reads:
    """What a code object can read. It stands for the code in a key, since every hash of code goes over all of it."""

    def __init__(self, code: types.CodeType, bound: bool) -> None:
        if bound and not code.co_argcount:  # a decorator's wrapper hands on `self` among its *args
            raise _Opaque
        chains = [chain for chain in dict.fromkeys(_scan(code, code)) if bound or chain[0] != "self"]
        self.chains = list(enumerate(chains))
        self.pure = [object() for _ in chains]  # the pure function that each last led to needs no second look


_reads = functools.lru_cache(maxsize=1024)(_Reads)


def _function(fn: types.FunctionType, owner: Any, tensors: list[torch.Tensor], depth: int) -> Hashable:
    reads = _reads(fn.__code__, owner is not _NO_SELF)
    key: tuple[Hashable, ...] = (reads,)
    for number, (scope, name, attributes) in reads.chains:
        if scope == "global":
            value = fn.__globals__[name] if name in fn.__globals__ else getattr(builtins, name)
        else:
            value = owner if scope == "self" else fn.__closure__[name].cell_contents  # type: ignore[index]
        for attribute in attributes:
            if type(value) is not types.ModuleType and isinstance(value, _WALKED):
                break
            value = getattr(value, attribute)
        if value is reads.pure[number]:
            part = value
        elif (part := _value(value, tensors, depth)) is value:
            reads.pure[number] = value
        key += (part,)
    if fn.__defaults__ or fn.__kwdefaults__ or fn.__dict__:
        key += (_value((fn.__defaults__, fn.__kwdefaults__, fn.__dict__), tensors, depth),)
    return key


def _position(value: torch.Tensor, tensors: list[torch.Tensor]) -> int:
    for position, tensor in enumerate(tensors):
        if tensor is value:
            return position
    tensors.append(value)
    return len(tensors) - 1


def _value(value: Any, tensors: list[torch.Tensor], depth: int) -> Hashable:
    kind: Any = type(value)
    if kind in _CALLABLES:
        if kind is types.FunctionType:  # `functools.wraps` lends a function another's module, and a closure is state
            home = None if value.__closure__ else value.__globals__.get("__name__")
        else:
            home = value.__module__
        if home and _is_pure(home, value.__name__):
            return value
        if kind is not types.FunctionType or depth == _MAX_DEPTH:
            raise _Opaque
        return _function(value, _NO_SELF, tensors, depth + 1)
    if kind is float:
        return value.hex()  # equality would merge the zeros and split NaN
    if kind in _PLAIN:
        return kind, value
    if depth == _MAX_DEPTH:
        raise _Opaque
    if isinstance(value, torch.Tensor):
        state = value.__dict__
        return _position(value, tensors), _value(state, tensors, depth + 1) if state else None
    if isinstance(value, Fixed):
        return kind, value
    if kind is types.MethodDescriptorType and value.__objclass__ is torch._C.TensorBase:
        return value
    if kind is types.MethodType and type(value.__func__) is types.FunctionType:
        return _function(value.__func__, value.__self__, tensors, depth + 1)
    if kind is functools.partial:
        items = [value.func, value.args, value.keywords]
    elif kind in (tuple, list, torch.Size):
        items = value
    else:
        state = value if kind is dict else _state(value)
        items = [*state, *state.values()]
    if len(items) > _MAX_ITEMS:
        raise _Opaque
    return kind, *[_value(item, tensors, depth + 1) for item in items]


def _state(value: Any) -> dict[str, Any]:
    """Of an enum's member or a stock module. Any other object may have code that reads more."""
    if type(value).__module__.startswith("torch.nn.modules.") and _only_runs_forward(value):
        held = {**value._parameters, **value._buffers, **value._modules}
    elif isinstance(value, enum.Enum) and _has_only_members(type(value)):
        held = {}
    else:
        raise _Opaque
    return held | {name: item for name, item in vars(value).items() if name not in _BOOKKEEPING}


@functools.lru_cache(maxsize=256)
def _has_only_members(kind: type) -> bool:
    bases = [base for base in kind.__mro__ if base.__module__ not in ("enum", "builtins")]
    own = (item for base in bases for item in vars(base).values() if hasattr(item, "__get__"))
    return all(getattr(item, "__module__", None) == "enum" for item in own)


def _only_runs_forward(module: torch.nn.Module) -> bool:
    hooked = any(_SHARED_HOOKS) or any(map(vars(module).get, _HOOKS))
    return not hooked and type(module).__call__ is torch.nn.Module.__call__


def fingerprint(fn: Any) -> tuple[Hashable | None, list[torch.Tensor]]:
    """A key that changes whenever `fn` could trace differently, or None; and the tensors that it captures."""
    tensors: list[torch.Tensor] = []
    if type(fn) is not types.FunctionType and isinstance(fn, torch.nn.Module):
        fn = fn.forward if _only_runs_forward(fn) and not type(fn).__module__.startswith("torch.") else fn
    try:
        return _value(fn, tensors, 0), tensors
    except (_Opaque, AttributeError, ValueError):  # the last two: a name that is not bound
        return None, []
