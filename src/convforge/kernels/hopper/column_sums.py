"""Sum the rows of an accumulator, as batch norm's statistics need.

`gl.sum` passes each of a thread's columns through three shuffles and shared memory. Here every shuffle
also halves the columns that a thread holds, which takes a third of the instructions.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.moments import absorb, combine

_ADD_IF = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.f32 $0, $1; @p add.f32 $0, $0, $2; }")
_ADD_SQUARE_IF = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.f32 $0, $1; @p fma.rn.f32 $0, $2, $2, $0; }")


@gluon.constexpr_function
def _shuffle_text(bit: int) -> str:
    return f"shfl.sync.bfly.b32 $0, $1, {bit}, 31, -1;"


@gluon.constexpr_function
def _exchange_text(bit: int) -> str:
    return f"""{{ .reg .pred upper; .reg .b32 lane; .reg .f32 sent;
        mov.u32 lane, %laneid; and.b32 lane, lane, {bit}; setp.ne.b32 upper, lane, 0;
        selp.f32 sent, $2, $3, upper; selp.f32 $0, $3, $2, upper; shfl.sync.bfly.b32 $1, sent, {bit}, 31, -1; }}"""


@gluon.jit
def _exchange(value: gl.tensor, BIT: gl.constexpr) -> gl.tuple:
    """Two lanes that differ in `BIT` share out their columns. Each gets its half twice: its own, and the other's."""
    rows: gl.constexpr = value.shape[0]
    half: gl.constexpr = value.shape[1] // 2
    pairs = value.reshape(rows, half, 2) if BIT == 4 else value.reshape(rows, 2, half).permute(0, 2, 1)
    return gl.inline_asm_elementwise(_exchange_text(BIT), "=f,=f,f,f", pairs.split(), (gl.float32,) * 2, False, 1)


@gluon.jit
def _own_rows(value: gl.tensor) -> gl.tuple:
    """Cut a tile into parts with a row for each quad of lanes. A warp has 16 rows in turn, and a quad two of those."""
    quads: gl.constexpr = 8 * gl.num_warps()
    if value.shape[0] > 2 * quads:
        upper, lower = value.reshape(2, value.shape[0] // 2, value.shape[1]).permute(1, 2, 0).split()
        parts = _own_rows(upper) + _own_rows(lower)
    else:
        pairs = value.reshape(gl.num_warps(), 2, 8, value.shape[1]).permute(0, 2, 3, 1)
        parts = pairs.reshape(quads, value.shape[1], 2).split()
    return parts


@gluon.jit
def _accumulate(ADD: gl.constexpr, total: gl.tensor, rows: gl.tuple, masks: gl.tuple) -> gl.tensor:
    """A predicate costs no instruction, where `gl.where` would take one."""
    total = gl.where(masks[0] != 0, total, 0.0)
    for i in gl.static_range(1, len(rows)):
        total = gl.inline_asm_elementwise(ADD, "=&f,f,f,r", [total, rows[i], masks[i]], gl.float32, True, 1)
    return total


@gluon.jit
def _by_warp(value: gl.tensor) -> gl.tensor:
    """A row for each warp, and all the rows of a column in one thread."""
    warps: gl.constexpr = gl.num_warps()
    # The exchanges have made the three bits of a quad's number the two highest of its columns, and the lowest.
    rows = value.reshape(warps, 4, 2, value.shape[1]).permute(0, 1, 3, 2).reshape(warps, 8 * value.shape[1])
    return gl.convert_layout(rows, gl.BlockedLayout([warps, 1], [1, 32], [1, warps], [1, 0]))


@gluon.jit
def column_sums(value: gl.tensor, counted: gl.tensor) -> gl.tensor:
    """[1, columns], over the `counted` rows of an fp32 tile that is 32 or 64 wide."""
    rows, masks = _own_rows(value), _own_rows(gl.broadcast(counted.to(gl.int32), value)[0])
    total = _accumulate(_ADD_IF, rows[0], rows, masks)
    for i in gl.static_range(3):
        own, other = _exchange(total, 16 >> i)
        total = own + other
    return gl.sum(_by_warp(total), 0)[None, :]


@gluon.jit
def column_moments(value: gl.tensor, counted: gl.tensor) -> gl.tuple:
    """Likewise their count, mean and centred squares. A thread centres its own rows, so nothing waits for the mean."""
    rows, masks = _own_rows(value), _own_rows(gl.broadcast(counted.to(gl.int32), value)[0])
    count = masks[0]
    for i in gl.static_range(1, len(masks)):
        count += masks[i]
    count = gl.max(count, 1, keep_dims=True).to(gl.float32)  # every column has the same
    mean = _accumulate(_ADD_IF, rows[0], rows, masks) * (1.0 / gl.maximum(count, 1.0))
    centred = [row - mean for row in rows]
    squares = _accumulate(_ADD_SQUARE_IF, centred[0] * centred[0], centred, masks)
    for i in gl.static_range(3):
        means, sums = _exchange(mean, 16 >> i), _exchange(squares, 16 >> i)
        count = gl.convert_layout(count, means[0].type.layout, assert_trivial=True)
        other = gl.inline_asm_elementwise(_shuffle_text(16 >> i), "=f,f", [count], gl.float32, False, 1)
        count, mean, squares = absorb((count, means[0], sums[0]), (other, means[1], sums[1]))
    return combine((_by_warp(gl.broadcast(count, mean)[0]), _by_warp(mean), _by_warp(squares)), True, False)
