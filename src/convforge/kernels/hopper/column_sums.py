"""Sum the rows of an accumulator, as batch norm's statistics need.

`gl.sum` passes each of a thread's columns through three shuffles and shared memory. Here every shuffle
also halves the columns that a thread holds, which takes a third of the instructions.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_ADD_IF = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.f32 $0, $1; @p add.f32 $0, $0, $2; }")


@gluon.constexpr_function
def _exchange_text(bit: int) -> str:
    return f"""{{ .reg .pred upper; .reg .b32 lane; .reg .f32 kept, sent;
        mov.u32 lane, %laneid; and.b32 lane, lane, {bit}; setp.ne.b32 upper, lane, 0;
        selp.f32 kept, $2, $1, upper; selp.f32 sent, $1, $2, upper;
        shfl.sync.bfly.b32 sent, sent, {bit}, 31, -1; add.f32 $0, kept, sent; }}"""


@gluon.jit
def _exchange(pairs: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """Two lanes that differ in `BIT` add up their pairs. The lower keeps the first sum, and the upper the second."""
    first, second = pairs.split()
    return gl.inline_asm_elementwise(_exchange_text(BIT), "=f,f,f", [first, second], gl.float32, False, 1)


@gluon.jit
def _halves(value: gl.tensor) -> gl.tensor:
    return value.reshape(value.shape[0], 2, value.shape[1] // 2).permute(0, 2, 1)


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
def column_sums(value: gl.tensor, counted: gl.tensor) -> gl.tensor:
    """[1, columns], over the `counted` rows of an fp32 tile that is 32 or 64 wide."""
    width: gl.constexpr = value.shape[1]
    rows, masks = _own_rows(value), _own_rows(gl.broadcast(counted.to(gl.int32), value)[0])
    total = gl.where(masks[0] != 0, rows[0], 0.0)
    for i in gl.static_range(1, len(rows)):
        total = gl.inline_asm_elementwise(_ADD_IF, "=&f,f,f,r", [total, rows[i], masks[i]], gl.float32, True, 1)
    total = _exchange(_halves(_exchange(_halves(total), 16)), 8)
    total = _exchange(total.reshape(total.shape[0], width // 8, 2), 4)
    # The three bits of a quad's number have become the two highest of its columns, and the lowest.
    total = total.reshape(gl.num_warps(), 4, 2, width // 8).permute(0, 1, 3, 2).reshape(gl.num_warps(), width)
    return gl.sum(total, 0)[None, :]
