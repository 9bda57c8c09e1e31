"""Faults that Triton 3.8 has put right, mended in the releases before it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction
from triton.runtime.jit import DependenciesFinder

_NEEDED = triton.__version__.startswith(("3.6", "3.7"))


@contextlib.contextmanager
def whole_tuples() -> Iterator[None]:
    """Triton refuses None and strings inside a tuple, and `+` drops the field names of nested ones. Worse, the type of
    an argument forgets its nested constants, which a loop then turns into None without a word."""
    if not _NEEDED:
        yield
        return
    core = tl.core
    type_of, add, arguments = core._type_for_tuple_values, core.tuple.__add__, ASTFunction.deserialize

    def lenient_type(values: Sequence[Any], fields: Any = None) -> Any:
        return type_of([tl.constexpr(value) if isinstance(value, str | None) else value for value in values], fields)

    def retyped(value: Any) -> Any:
        if isinstance(value, core.tuple):
            value.type = lenient_type([*map(retyped, value.values)], value.type.fields)
        return value

    ASTFunction.deserialize = lambda self, function: retyped(arguments(self, function))
    core._type_for_tuple_values, core.tuple.__add__ = lenient_type, lambda self, other: core.tuple([*self, *other])
    try:
        yield
    finally:
        core._type_for_tuple_values, core.tuple.__add__, ASTFunction.deserialize = type_of, add, arguments


def _hash_callees_first() -> None:
    """A callee's global constants enter a kernel's cache key only if something has hashed the callee before.

    Two processes that meet the kernels in different orders would then miss each other's binaries.
    """
    update = DependenciesFinder._update_hash

    def update_after_hashing(finder: Any, callee: Any) -> None:
        hash(callee)
        update(finder, callee)

    DependenciesFinder._update_hash = update_after_hashing


if _NEEDED:
    _hash_callees_first()
