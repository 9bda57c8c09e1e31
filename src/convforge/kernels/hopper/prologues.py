"""A prologue, applied to a box of the image where it lies in the ring. The spare warps take its rows in turns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...runtime.gluon import reshaped
from ..common import taps
from ..common.access import Hook, all_inside, compute, load
from ..common.formats import encode
from .pipeline import TRANSFORMERS, Config

_TURN = gl.constexpr(1024)  # elements: enough for a lone warp to hide the latency of its own instructions


@gluon.constexpr_function
def _vectors(k: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [256 // k, k // 8], [1, 1], [1, 0])


@gluon.jit
def _corner(axes: gl.tuple, tile: taps.Tile, step: gl.tensor) -> gl.tuple:
    """Of a step's box, in the order in which the producer loads them; and the number of its block of channels."""
    rest, corner = step.to(gl.uint32), ()
    for i in gl.static_range(len(axes) - 1, 0, -1):
        count = tile.spans[i].count.to(gl.uint32)
        corner = (tile.spans[i].source + (rest % count).to(gl.int32) * axes[i].move.value,) + corner
        rest //= count
    return (tile.spans[0].source,) + corner, rest.to(gl.int32)


@gluon.jit
def _rows_inside(axes: gl.tuple, corner: gl.tuple, rows: gl.tensor) -> gl.tensor:
    offsets, inside = taps.box_offsets(axes, rows), ()
    for i in gl.static_range(len(axes)):
        inside += ((corner[i] + offsets[i] * axes[i].step).to(gl.uint32) < axes[i].source.to(gl.uint32),)
    return all_inside(inside)


@gluon.jit
def apply_share(
    prologue: Hook,
    axes: gl.tuple,
    tile: taps.Tile,
    depth: gl.tensor,
    step: gl.tensor,
    ring: gl.shared_memory_descriptor,
    slot: gl.tensor,
    me: gl.constexpr,
    C: Config,
) -> None:
    """The other operands vary only with the channel and the image, and a box then lies in one image."""
    height: gl.constexpr = _TURN // C.k
    turns: gl.constexpr = C.m // height
    layout: gl.constexpr = _vectors(C.k)
    pieces = reshaped(ring, [C.stages * turns, height, C.k], ring.layout)
    corner, block = _corner(axes, tile, step)
    channels = block * C.k + gl.arange(0, C.k, gl.SliceLayout(0, layout))[None, :]
    index, inside = (tile.group, corner[0], channels) + corner[1:], (True, True, channels < depth)
    operands, overhangs = (), (block + 1) * C.k > depth
    for i in gl.static_range(len(axes)):
        inside += (True,)
        overhangs |= (corner[i] < 0) | (corner[i] + axes[i].reach >= axes[i].source)
    for i in gl.static_range(1, len(prologue.operands)):
        operands += (load(prologue.operands[i], index, inside),)
    for turn in range((me + step) % TRANSFORMERS, turns, TRANSFORMERS):
        piece = pieces.index(slot * turns + turn)
        value = compute(prologue, (piece.load(layout),) + operands)[0]
        rows = turn * height + gl.arange(0, height, gl.SliceLayout(1, layout))[:, None]
        value = encode(gl.broadcast(value, rows + channels)[0], ring.dtype, ring.dtype)
        if overhangs:  # padding stays zero, whatever the prologue makes of zero
            value = gl.where(_rows_inside(axes, corner, rows) & inside[2], value, 0.0)
        piece.store(value)
    hopper.fence_async_shared()
