"""How kernels reach memory, and the hooks through which a fusion runs.

A kernel says where it is with an `index`, one coordinate for each axis, and `inside`, one mask (or
True) for each. Coordinates are scalars, [rows, 1] or [1, columns], and everything else follows by
broadcasting. These functions create no tensors, so Triton and Gluon kernels both call them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc

from . import maths
from .formats import decode, encode


class View(NamedTuple):
    pointer: Any
    strides: Any  # None along an axis that is broadcast
    dtype: tl.constexpr  # what the bits mean, which the pointer's type may not say
    wide: tl.constexpr  # offsets need 64 bits
    turned: tl.constexpr  # whether its tiles move transposed, which lays Triton's lanes along their rows
    apart: tl.constexpr  # whether they then have a third axis, or Triton would lay them out as the kernel's vectors


class Hook(NamedTuple):
    function: Any  # (inputs, scalars) -> results, or None to pass the first input on
    operands: Any
    scalars: Any


class Target(NamedTuple):
    """Where one result goes. Along a folded side of the tile, only the tile's sum is stored."""

    view: View
    fold_rows: tl.constexpr
    fold_columns: tl.constexpr
    plane: Any  # for moments, the offset from a tile's count to its mean, and on to its centred squares; else None


class Divisor(NamedTuple):
    value: Any
    magic: Any  # None where the dividend needs 64 bits
    shift: Any


class Border(NamedTuple):
    """Padding that repeats the input."""

    left: Any
    length: Any
    mode: tl.constexpr


@triton.jit
def await_inputs(overlap: tl.constexpr) -> None:
    """Call before touching memory: the kernel may have started while the one before it still runs."""
    if overlap:
        gdc.gdc_wait()
        gdc.gdc_launch_dependents()


@triton.jit
def divide(n: tl.tensor, by: Divisor) -> tl.tuple:
    """Quotient and remainder of a non-negative n, by multiplication: the GPU has no integer divider."""
    if by.magic is None:
        quotient = n // by.value
    else:
        unsigned = n.to(tl.uint32)
        quotient = ((tl.umulhi(unsigned, by.magic.to(tl.uint32)) + unsigned) >> by.shift.to(tl.uint32)).to(tl.int32)
    return quotient, n - quotient * by.value


@triton.jit
def unravel(n: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """The digits of n, outermost first. The outermost is not reduced, so it shows when n is too large."""
    digits = ()
    for i in tl.static_range(len(sizes) - 1, 0, -1):
        n, digit = divide(n, sizes[i])
        digits = (digit,) + digits
    return (n,) + digits


@triton.jit
def locate_lanes(job: tl.tuple, lanes: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Each lane's digits, and whether it exists. Spare lanes repeat the last one.

    The job has `lanes` in all. Their numbers unravel by `counts`, and `digit_of` puts the digits in the kernel's order.
    """
    program = tl.program_id(0).to(tl.int64) if job.counts[0].magic is None else tl.program_id(0)
    lane = program * LANES + lanes
    digits = unravel(tl.minimum(lane, job.lanes - 1), job.counts)
    return [digits[position].to(tl.int32) for position in job.digit_of], lane < job.lanes


@triton.jit
def unpad(position: tl.tensor, border: Border) -> tl.tensor:
    """The input position that a position in the padded input repeats."""
    at = position - border.left
    last = border.length - 1
    if border.mode == "reflect":
        at = last - tl.abs(last - tl.abs(at))
    elif border.mode == "circular":
        at = tl.where(at < 0, at + border.length, tl.where(at > last, at - border.length, at))
    else:
        at = tl.minimum(tl.maximum(at, 0), last)
    return at


@triton.constexpr_function
def _is_column(shape: Any) -> bool:
    return len(shape) > 1 and all(size == 1 for size in shape[:-1]) and shape[-1] != 1


@triton.constexpr_function
def _can_turn(pointers: Any) -> bool:
    """Only a whole tile, whose layout is Triton's to choose. In Gluon it would come back with another."""
    shape: Any = getattr(pointers, "shape", ())
    return len(shape) == 2 and shape[0] != 1 and shape[1] != 1 and not hasattr(pointers, "layout")


@triton.jit
def _advance(pointer: tl.tensor, view: View, wide: tl.constexpr, index: tl.tuple, inside: tl.tuple) -> tl.tuple:
    """Rows and columns are gathered apart, so that only the last addition is as large as the tile."""
    rows, columns, row_mask, column_mask = 0, 0, True, True
    for i in tl.static_range(len(index)):
        if view.strides[i] is not None:
            offset = (index[i].to(tl.int64) if wide else index[i]) * view.strides[i]
            if _is_column(index[i].shape):
                columns, column_mask = columns + offset, column_mask & inside[i]
            else:
                rows, row_mask = rows + offset, row_mask & inside[i]
    return pointer + rows + columns, row_mask & column_mask


@triton.jit
def address(view: View, index: tl.tuple, inside: tl.tuple) -> tl.tuple:
    """`index` may be the sum of a pair of indices. Constants in the second become immediate operands."""
    if isinstance(index[0], tl.tensor):
        pointer, mask = _advance(view.pointer, view, view.wide, index, inside)
    else:  # a 32-bit sum could wrap, so the compiler would not take it apart
        origin = _advance(view.pointer, view, view.wide, index[0], inside)[0]
        pointer, mask = _advance(origin, view, True, index[1], inside)
    return pointer, mask


@triton.jit
def all_inside(inside: tl.tuple) -> tl.tensor:
    mask = True
    for i in tl.static_range(len(inside)):
        mask &= inside[i]
    return mask


@triton.jit
def _turn(view: View, tile: tl.tensor, like: tl.tensor) -> tl.tensor:
    turned = tl.broadcast(tile, like)[0].permute(1, 0)
    return turned[None] if view.apart else turned


@triton.jit
def load(view: View, index: tl.tuple, inside: tl.tuple, outside: tl.tensor = 0.0) -> tl.tensor:
    pointer, mask = address(view, index, inside)
    if view.turned and _can_turn(pointer.type):
        bits = tl.load(_turn(view, pointer, pointer), _turn(view, mask, pointer), outside)
        bits = bits.permute(0, 2, 1).reshape(pointer.shape) if view.apart else bits.permute(1, 0)
    else:
        bits = tl.load(pointer, mask, outside)
    return decode(bits, view.dtype)


@triton.jit
def put(view: View, value: tl.tensor, index: tl.tuple, inside: tl.tuple, offset: tl.tensor = 0) -> None:
    pointer, mask = address(view, index, inside)
    pointer, bits = pointer + offset, encode(value, view.dtype, pointer.dtype.element_ty)
    if view.turned and _can_turn(pointer.type):
        tl.store(_turn(view, pointer, pointer), _turn(view, bits, pointer), _turn(view, mask, pointer))
    else:
        tl.store(pointer, bits, mask)


@triton.jit
def read_operands(hook: Hook, index: tl.tuple, inside: tl.tuple, staged: tl.tuple) -> tl.tuple:
    """Those given as None are the tiles `staged`, in order."""
    tiles = ()
    for i in tl.static_range(len(hook.operands)):
        if hook.operands[i] is None:
            tiles, staged = tiles + (staged[0],), staged[1:]
        else:
            tiles += (load(hook.operands[i], index, inside),)
    return tiles


@triton.jit
def compute(hook: Hook, inputs: tl.tuple) -> tl.tuple:
    if hook.function is not None:
        inputs = hook.function(inputs, hook.scalars)
    return inputs


@triton.jit
def evaluate(hook: Hook, inputs: tl.tuple, index: tl.tuple, inside: tl.tuple, staged: tl.tuple) -> tl.tuple:
    """Apply the hook to `inputs` and its operands."""
    return compute(hook, inputs + read_operands(hook, index, inside, staged))


@triton.jit
def read_factor(prologue: Hook, index: tl.tuple, inside: tl.tuple) -> tl.tensor:
    """A tile of one factor of the product: zero outside the tensor, whatever the prologue makes of zero."""
    value = evaluate(prologue, (), index, inside, None)[0]
    if prologue.function is not None:
        dtype: tl.constexpr = prologue.operands[0].dtype
        stored: tl.constexpr = prologue.operands[0].pointer.dtype.element_ty
        value = decode(encode(tl.where(all_inside(inside), value, 0), dtype, stored), dtype)
    return value


@triton.jit
def store_plane(target: Target, value: tl.tensor, index: tl.tuple, inside: tl.tuple, PLANE: tl.constexpr = 0) -> None:
    """Store without folding. Only moments have a plane past the first."""
    put(target.view, value, index, inside, PLANE * target.plane if PLANE > 0 else 0)


@triton.jit
def _fold(target: Target, value: tl.tensor, counted: tl.tensor) -> tl.tensor:
    value = tl.where(counted, value, 0)
    if target.fold_rows and target.fold_columns:
        value = tl.sum(tl.sum(value, 0), 0)
    elif target.fold_rows or target.fold_columns:
        value = tl.sum(value, 0 if target.fold_rows else 1, keep_dims=True)
    return value


@triton.jit
def _count(target: Target, index: tl.tuple, inside: tl.tuple) -> tl.tensor:
    """Of the elements in each of a tile's sums. Its two sides are counted apart, which spares a pass over the tile."""
    count = tl.cast(1, tl.int32)
    for column in tl.static_range(2):
        if target.fold_columns if column else target.fold_rows:
            side = tl.cast(1, tl.int32)
            for i in tl.static_range(len(index)):
                if _is_column(index[i].shape) == column:
                    side = tl.where(inside[i], tl.broadcast(side, index[i])[0], 0)
            for axis in tl.static_range(len(side.shape) - 1, -1, -1):
                side = tl.sum(side, axis)
            count *= side
    return count


@triton.jit
def store(target: Target, value: tl.tensor, index: tl.tuple, inside: tl.tuple, tile: tl.tuple) -> None:
    """`tile` numbers this tile along each axis; it stands in for the coordinates that are folded."""
    if target.fold_rows or target.fold_columns or target.plane is not None:
        at, mask, counted = (), (), all_inside(inside)
        for i in tl.static_range(len(index)):
            if target.fold_columns if _is_column(index[i].shape) else target.fold_rows:
                at, mask = at + (tile[i],), mask + (True,)
            else:
                at, mask = at + (index[i],), mask + (inside[i],)
        total = _fold(target, value, counted)
        if target.plane is None:
            store_plane(target, total, at, mask)
        else:
            count = _count(target, index, inside).to(total.dtype)
            mean = maths.divide(total, tl.maximum(count, 1.0))
            moments = (count, mean, _fold(target, (value - mean) * (value - mean), counted))
            for i in tl.static_range(len(moments)):
                store_plane(target, moments[i], at, mask, i)
    else:
        store_plane(target, value, index, inside)


@triton.jit
def finish(
    epilogue: Hook, targets: tl.tuple, inputs: tl.tuple, index: tl.tuple, inside: tl.tuple, tile: tl.tuple
) -> None:
    results = evaluate(epilogue, inputs, index, inside, None)
    for i in tl.static_range(len(targets)):
        store(targets[i], results[i], index, inside, tile)
