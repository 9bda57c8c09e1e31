"""The parts of Gluon that are private, or whose spelling differs between Triton's releases."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language._semantic import GluonCallerContext
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from .compiler import RELEASE, TESTED_RELEASES

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
_RELEASE = gl.constexpr(RELEASE if RELEASE in TESTED_RELEASES else TESTED_RELEASES[-1])  # whose spelling is used


@builtin
def reshaped(buffer: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    """The same shared memory in another shape and layout."""
    return _reinterpret(buffer, buffer.dtype, shape, layout, _semantic=_semantic)


@builtin
def as_words(matrix: Any, _semantic: Any = None) -> Any:
    """A matrix of 16-bit elements, in pairs."""
    layout = gl.NVMMASharedLayout(matrix.layout.swizzle_byte_width, 32, 2)
    return _reinterpret(matrix, gl.int32, [matrix.shape[0], matrix.shape[1] // 2], layout, _semantic=_semantic)


def slab_multiple(in_matrix: int) -> int:
    """What a ring's number of slabs must be a multiple of, for `widened` to make matrices of so many."""
    return in_matrix if RELEASE == "3.8" else 1


@gluon.constexpr_function
def _inflated(rows: int, columns: int, times: int) -> gl.SharedLinearLayout:
    """A slab's layout with unused bases, which Triton 3.8 counts in a view's size but not in the step of `index`."""
    bases = [[0, 1 << i] for i in range(columns.bit_length() - 1)] + [[1 << i, 0] for i in range(rows.bit_length() - 1)]
    return gl.SharedLinearLayout(bases + [[0, 0]] * (times.bit_length() - 1), alignment=1024)


@gluon.jit
def widened(
    ring: gl.shared_memory_descriptor, slot: gl.tensor, SLABS: gl.constexpr, FIRST: gl.constexpr, SHAPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The matrix that starts at the `FIRST` of a slot's `SLABS`, with the next ones below it or beside it."""
    times: gl.constexpr = SHAPE[0] * SHAPE[1] // (ring.shape[1] * ring.shape[2])
    if times == 1 or _RELEASE < "3.8":
        start = ring.index(slot * SLABS + FIRST)
    elif _RELEASE == "3.8":  # a view may no longer be larger than its source
        layout: gl.constexpr = _inflated(ring.shape[1], ring.shape[2], times)
        slabs = reshaped(ring, [ring.shape[0] // times, ring.shape[1], ring.shape[2]], layout)
        start = slabs.index(slot * SLABS + FIRST)
    else:  # a slice may be reinterpreted, but only constants say where it starts
        own = ring.slice(0, SLABS).reinterpret()
        for other in gl.static_range(1, ring.shape[0] // SLABS):
            if slot == other:
                own = ring.slice(other * SLABS, SLABS).reinterpret()
        start = own.slice(FIRST, times)
    return reshaped(start, SHAPE, ring.layout)


@builtin
def as_box(buffer: Any, tensor_map: Any, *count: Any, _semantic: Any = None) -> Any:
    """Shared memory seen as one box of a tensor map, or as `count` boxes."""
    return _reinterpret(buffer, buffer.dtype, [*count, *tensor_map.block_shape], tensor_map.layout, _semantic=_semantic)


@builtin
def prefetch_maps(_semantic: Any = None, _generator: Any = None) -> None:
    """Send for all of the kernel's tensor maps, or TMA would wait for each at its first use.

    Gluon has no such call, and gives no address of a map. PTX names a parameter by its number.
    """
    name = _generator.module.get_entry_func_name()
    entry = _generator.module.get_function(name)
    maps = (i for i in range(entry.get_num_args()) if "tensordesc" in str(entry.args(i).get_type()))
    fetches = "".join(f"@first prefetch.param.tensormap [{name}_param_{i}];" for i in maps)
    code = "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;" + fetches + "}"
    gl.inline_asm_elementwise(code, "=r", [], gl.int32, False, 1, _semantic=_semantic)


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
