"""The direct kernels' entry in Gluon. Triton would take seconds to choose a layout for each of their many loads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .kernels import Job


@gluon.jit
def direct(BODY: gl.constexpr, job: Job, args: gl.tuple, LANES: gl.constexpr, VECTOR: gl.constexpr) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32, 1], [gl.num_warps(), 1], [1, 0])
    lanes, vector = gl.arange(0, LANES, gl.SliceLayout(1, layout)), gl.arange(0, VECTOR, gl.SliceLayout(0, layout))
    BODY(job, lanes[:, None], vector[None, :], *args)
