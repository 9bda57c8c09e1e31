"""Rearrangements of a tensor core's operands and sums, in Gluon, under which each thread keeps its own registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def in_vectors(columns: int, vector: int) -> gl.BlockedLayout:
    """Of four warps, whose lanes follow the rows of a matrix."""
    return gl.BlockedLayout([1, vector], [32 * vector // columns, columns // vector], [4, 1], [1, 0])


@gluon.jit
def grid(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def shuffle(matrix: gl.tensor) -> gl.tensor:
    """Of 32 columns, a thread's four pairs become neighbours, and so one vector. It is its own inverse."""
    pairs = matrix.reshape(matrix.shape[0], matrix.shape[1] // 32, 4, 4, 2)
    return pairs.permute(0, 1, 3, 2, 4).reshape(matrix.shape)


@gluon.jit
def in_slices(matrix: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    if matrix.shape[1] == WIDTH:
        parts = (matrix,)
    else:
        left, right = matrix.reshape(matrix.shape[0], 2, matrix.shape[1] // 2).permute(0, 2, 1).split()
        parts = in_slices(left, WIDTH) + in_slices(right, WIDTH)
    return parts


@gluon.jit
def beside(parts: gl.tuple) -> gl.tensor:
    """The inverse."""
    if len(parts) == 1:
        matrix = parts[0]
    else:
        left, right = beside(parts[: len(parts) // 2]), beside(parts[len(parts) // 2 :])
        matrix = gl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
    return matrix
