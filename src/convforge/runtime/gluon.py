"""The parts of Gluon that are private, or whose spelling differs between Triton's releases."""

from typing import Any

import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language._semantic import GluonCallerContext
from triton.experimental.gluon.language.nvidia.hopper import tma

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
CAN_WIDEN = triton.__version__.startswith("3.6")  # later releases refuse a view larger than its source


@builtin
def widened(slab: Any, rows: Any, columns: Any, _semantic: Any = None) -> Any:
    """The matrix that starts at a slab of shared memory, with the next ones below it or beside it."""
    return _reinterpret(slab, slab.dtype, [rows, columns], slab.layout, _semantic=_semantic)


@builtin
def as_box(buffer: Any, tensor_map: Any, *count: Any, _semantic: Any = None) -> Any:
    """Shared memory seen as one box of a tensor map, or as `count` boxes."""
    return _reinterpret(buffer, buffer.dtype, [*count, *tensor_map.block_shape], tensor_map.layout, _semantic=_semantic)


@builtin
def run_roles(*roles: Any, _semantic: Any = None, _generator: Any = None) -> None:
    """A role is (function, arguments, copies, warps, registers). Each copy gets its number as a last argument.

    The first runs on the kernel's own warps, with the registers that are left.
    """
    parts = [
        ((function, (*args, gl.constexpr(number))), int(warps), int(registers))
        for function, args, copies, warps, registers in roles
        for number in range(copies)
    ]
    calls, warps, registers = zip(*parts, strict=True)
    # In a worker's context, the first copy shares its generated functions with the second, which compiles sooner.
    outer, _generator.caller_context = _generator.caller_context, GluonCallerContext(warps[0])
    _semantic.warp_specialize(calls, warps[1:], registers[1:], _generator)
    _generator.caller_context = outer
