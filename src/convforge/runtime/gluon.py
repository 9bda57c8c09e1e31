"""The parts of Gluon that are private, or whose spelling differs between Triton's releases."""

from typing import Any

import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
HAS_ROWS_FROM = triton.__version__.startswith("3.6")  # later releases refuse a view larger than its source


@builtin
def rows_from(slab: Any, rows: Any, _semantic: Any = None) -> Any:
    """The matrix that starts at a slab of shared memory and runs on through the next ones."""
    return slab._reinterpret(slab.dtype, [rows, slab.shape[1]], slab.layout, _semantic=_semantic)


@builtin
def as_box(buffer: Any, tensor_map: Any, *count: Any, _semantic: Any = None) -> Any:
    """Shared memory seen as one box of a tensor map, or as `count` boxes."""
    return buffer._reinterpret(buffer.dtype, [*count, *tensor_map.block_shape], tensor_map.layout, _semantic=_semantic)
