"""An element-wise function over strided tensors of any rank, as a kernel of its own.

A tile spans two axes. Columns follow the result's memory; where an operand lies along another axis,
rows follow that, so a change of layout reads and writes whole lines.
"""

import math
from collections.abc import Mapping

import triton
import triton.language as tl

from ...problem.expression import ElementwiseProblem
from ...problem.strided import Strided, memory_order
from ...problem.window import Axis
from ...runtime.device import Device
from ...runtime.steps import Integer, Launch
from ..family import Offer, PlanBuilder, cdiv, next_power_of_2
from . import arguments, axes
from .access import Border, Hook, View, all_inside, await_inputs, evaluate, store, unpad, unravel
from .sums import Tiling, routed


@triton.jit
def elementwise(
    function: Hook,
    targets: tl.tuple,
    counts: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    borders: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    ZEROS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    tile = unravel(tl.program_id(0), counts)
    index, inside = (), ()
    for i in tl.static_range(len(tile) - 2):
        index, inside = index + (tile[i],), inside + (True,)
    rows = (tile[-2].to(tl.int64) if WIDE else tile[-2]) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tile[-1].to(tl.int64) if WIDE else tile[-1]) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    index, inside = index + (rows, columns), inside + (rows < height, columns < width)

    source, present = (), ()
    for i in tl.static_range(len(index)):
        if borders[i] is None:
            source, present = source + (index[i],), present + (inside[i],)
        elif borders[i].mode == "zeros":
            source += (index[i] - borders[i].left,)
            present += (inside[i] & (source[i] >= 0) & (source[i] < borders[i].length),)
        else:
            source, present = source + (unpad(index[i], borders[i]),), present + (inside[i],)
    results = evaluate(function, (), source, present, None)
    for i in tl.static_range(len(targets)):
        store(targets[i], tl.where(all_inside(present), results[i], 0) if ZEROS else results[i], index, inside, tile)


def block_width(length: int, most: int) -> int:
    """The widest block that wastes little of its last tile."""
    width = max(min(next_power_of_2(length), most), 2)
    while width > 32 and cdiv(length, width) * width > 1.15 * length:
        width //= 2
    return width


def _arrange(problem: ElementwiseProblem, fixed: Mapping[int, Axis]) -> tuple[list[list[int]], bool]:
    """Merged axes with the tile's two last, and whether an operand lies across the result."""
    operands = sorted(problem.function.operands, key=lambda tensor: -tensor.bytes)
    leader = next((r.tensor for r in problem.results if not r.summed), (*operands, problem.results[0].tensor)[0])
    runs = axes.mergeable(problem, memory_order(leader.strides), fixed)
    runs = [[] for _ in range(2 - len(runs))] + runs
    for operand in operands:
        across = [run for run in runs[:-1] if run and operand.strides[run[-1]] == 1]
        if across and operand.strides[runs[-1][-1]] > 1:
            return [*(run for run in runs[:-1] if run is not across[0]), across[0], runs[-1]], True
    lengths = [math.prod(problem.sizes[axis] for axis in run) for run in runs[:-1]]
    if lengths[-1] < 32:  # too short to fill the rows
        runs.insert(-1, runs.pop(lengths.index(max(lengths))))
    return runs, False


def launch(
    builder: PlanBuilder,
    problem: ElementwiseProblem,
    label: str,
    borders: Mapping[int, Axis] | None = None,
    steady: int = -1,
) -> None:
    """Add the kernel to `builder`. With `steady`, vectorise only along that axis, since the alignment
    of the others changes with the image size and would cost compiles."""
    borders, device = borders or {}, builder.device
    runs, transposing = _arrange(problem, borders)
    if steady >= 0:  # so that a batch of one needs no kernel of its own
        runs = [[] for _ in range(3 - len(runs))] + runs
    problem = axes.regroup(problem, runs)
    *_, height, width = problem.sizes
    row_axis, column_axis = len(runs) - 2, len(runs) - 1
    hinted = [axis for axis in (column_axis, row_axis) if steady < 0 or steady in runs[axis]]

    tensors = [*problem.function.operands, *(result.tensor for result in problem.results)]
    summing = any(result.summed for result in problem.results)
    area = 8192 if summing else 4096 if transposing else max(4096 // max(t.dtype.itemsize for t in tensors), 1024)
    if transposing:
        columns = block_width(width, 64 if height > 16 else 256) if column_axis in hinted else 64
    else:
        columns = block_width(width, 256 if summing and height > 1 else area)
    rows = area // columns
    if row_axis in hinted or height <= 16:
        rows = min(rows, next_power_of_2(height))
    counts = (*problem.sizes[:-2], cdiv(height, rows), cdiv(width, columns))

    def operand_view(tensor: Strided) -> View:
        along = next((axis for axis in (column_axis, row_axis) if tensor.strides[axis] == 1), None)
        view = arguments.view(tensor, device, along, broadcast=steady < 0 or len(problem.function.operands) > 1)
        return view if along in hinted else arguments.unaligned(view)

    def length(axis: int) -> Integer:
        vectorised = axis in hinted and any(tensor.strides[axis] == 1 for tensor in tensors)
        size = problem.sizes[axis]
        return arguments.vector_length(size) if vectorised else Integer(size, wide=size >= 2**31)

    padded = [borders.get(run[0]) if run else None for run in runs]
    zeros = any(axis.mode == "zeros" for axis in borders.values())
    tiling = Tiling((row_axis,), (column_axis,), counts)
    with routed(builder, problem.sizes, problem.results, tiling, column_axis) as targets:
        if column_axis not in hinted:  # a thread would own a vector, and store it an element at a time
            targets = tuple(target._replace(view=arguments.unaligned(target.view)) for target in targets)
        args = (
            arguments.hook(problem.function, tuple(map(operand_view, problem.function.operands))),
            targets,
            tuple(map(arguments.divisor, counts)),
            length(row_axis),
            length(column_axis),
            tuple(axis and Border(axis.left, axis.input, tl.constexpr(axis.mode)) for axis in padded),
            *map(tl.constexpr, (rows, columns, max(height, width) >= 2**30, zeros, device.overlaps_launches)),
        )
        warps = min(max(rows * columns // 512, 1), 8)
        builder.steps.append(Launch(label, elementwise, math.prod(counts), args, {"num_warps": warps}))


def offers(problem: ElementwiseProblem, device: Device) -> list[Offer]:
    return [Offer("elementwise", lambda builder: launch(builder, problem, "elementwise"), 0, 0)]
