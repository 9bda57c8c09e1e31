"""The definition of a convolution: for each filter tap, one matrix product between the pixels that it joins."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..problem.geometry import Direction, Geometry, Role
from ..problem.window import Axis, Window

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_ALL = (slice(None),) * 3


def _repeat_edges(x: np.ndarray, window: Window) -> np.ndarray:
    for i, axis in enumerate(window):
        if axis.mode != "zeros":
            pads = [(0, 0)] * x.ndim
            pads[3 + i] = (axis.left, max(axis.reach - axis.left - axis.input, 0))
            x = np.pad(x, pads, _NUMPY_MODES[axis.mode])  # type: ignore[call-overload]
    return x


def _joined(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
    """Each tap, the outputs for which it lies in the input, and those inputs."""
    for tap in range(axis.filter):
        inputs = np.arange(axis.output) * axis.stride + tap * axis.dilation - axis.left
        (outputs,) = np.nonzero((inputs >= 0) & (inputs < axis.input))
        if len(outputs):
            first, last = outputs[0], outputs[-1]
            yield tap, slice(first, last + 1), slice(inputs[first], inputs[last] + 1, axis.stride)


def convolve(direction: Direction, geometry: Geometry, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Operands and result are [G, N, C, ...] or [G, K, C, ...]."""
    total = np.zeros(geometry.sizes(direction.value[2]))
    arrays = dict(zip(direction.value, (a, b, total), strict=True))
    x, w, y = _repeat_edges(arrays[Role.X], geometry.window), arrays[Role.W], arrays[Role.Y]
    for choice in itertools.product(*(list(_joined(axis.padded())) for axis in geometry.window)):
        indices: Any = zip(*choice, strict=True)
        w_tap, y_part, x_part = (array[(*_ALL, *index)] for array, index in zip((w, y, x), indices, strict=True))
        if direction is Direction.FORWARD:
            y_part += _product(w_tap, x_part)
        elif direction is Direction.BACKWARD_DATA:
            x_part += _product(w_tap.swapaxes(1, 2), y_part)
        else:
            w_tap += _by_channel(y_part) @ _by_channel(x_part).swapaxes(1, 2)
    return total


def _by_channel(image: np.ndarray) -> np.ndarray:
    return image.swapaxes(1, 2).reshape(image.shape[0], image.shape[2], -1)


def _product(matrix: np.ndarray, image: np.ndarray) -> np.ndarray:
    groups, batch, _, *spatial = image.shape
    product = np.ascontiguousarray(matrix) @ _by_channel(image)
    return product.reshape(groups, matrix.shape[1], batch, *spatial).swapaxes(1, 2)
