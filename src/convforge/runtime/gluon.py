"""The parts of Gluon whose spelling differs between Triton's releases."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def reinterpret(buffer: gl.shared_memory_descriptor, shape: gl.constexpr, layout: gl.constexpr) -> gl.shared_memory_descriptor:
    return buffer._reinterpret(buffer.dtype, shape, layout)
