"""The parts of Gluon that are private, or whose spelling differs between Triton's releases."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


@builtin
def as_box(buffer: Any, tensor_map: Any, *count: Any, _semantic: Any = None) -> Any:
    """Shared memory seen as one box of a tensor map, or as `count` boxes."""
    return buffer._reinterpret(buffer.dtype, [*count, *tensor_map.block_shape], tensor_map.layout, _semantic=_semantic)
