"""The definition of pooling: a table of the positions in each window, and one reduction along its rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..problem.pool import PoolOptions
from ..problem.window import Window

_CHUNK = 1 << 22  # table entries gathered at a time


class Windows:
    """Arrays are [planes, positions]; tables are [windows, taps]. Both run in row-major order."""

    def __init__(
        self, window: Window, options: PoolOptions, buffer_strides: Sequence[int], planes: Sequence[int]
    ) -> None:
        rank, self.options = len(window), options
        lines = [np.arange(a.output)[:, None] * a.stride + np.arange(a.filter) * a.dilation - a.left for a in window]
        # The table leaves out the taps that see only padding.
        seen = [np.flatnonzero(((at >= 0) & (at < a.input)).any(0)) for at, a in zip(lines, window, strict=True)]
        grids: Any = np.ix_(
            *(np.arange(axis.output) for axis in window), *(taps if len(taps) else [0] for taps in seen)
        )
        place, in_buffer, taps, inside, in_padded = *(np.zeros(1, int),) * 3, np.ones(1, bool), np.ones((), int)
        for axis, line, output, tap, stride in zip(
            window, lines, grids, grids[rank:], buffer_strides[3:], strict=False
        ):
            at = line[output, tap]
            place, in_buffer, taps = place * axis.input + at, in_buffer + at * stride, taps * axis.filter + tap
            inside = inside & (at >= 0) & (at < axis.input)
            in_padded = np.multiply.outer(in_padded, (line < axis.input + axis.right).sum(1))
        shape = (math.prod(axis.output for axis in window), -1)
        self.area, self.inside = math.prod(axis.input for axis in window), inside.reshape(shape)
        self.places = np.where(self.inside, place.reshape(shape), 0)
        counted = in_padded.ravel() if options.count_include_pad else self.inside.sum(1)
        self.divisors = options.divisor_override or np.maximum(counted, 1)
        taps = np.broadcast_to(taps.ravel(), self.inside.shape)
        self.numbers = {"image": self.places, "window": taps, "buffer": in_buffer.reshape(shape)}[options.index_mode]
        starts = np.asarray(buffer_strides[:3]) @ np.indices(planes).reshape(3, -1)
        self.starts = starts[:, None] * (options.index_mode == "buffer")

    def chunks(self) -> Iterator[slice]:
        step = max(_CHUNK // self.inside.size, 1)
        return (slice(first, first + step) for first in range(0, max(len(self.starts), 1), step))

    def maximum(self, x: np.ndarray, lowest: float) -> tuple[np.ndarray, np.ndarray]:
        values, winners = [], []
        for chunk in self.chunks():
            taps = np.where(self.inside, x[chunk][:, self.places], lowest)
            nans = np.isnan(taps)
            taps = taps if self.options.propagate_nan else np.where(nans, lowest, taps)
            best = taps.max(2)
            first = ((taps == best[..., None]) & self.inside).argmax(2)
            values.append(best)
            winners.append(np.where(np.isnan(best), taps.shape[2] - 1 - nans[..., ::-1].argmax(2), first))
        indices = self.starts + self.numbers[np.arange(len(self.numbers)), np.concatenate(winners)]
        return np.concatenate(values), np.where(self.inside.any(1), indices, -1)

    def average(self, x: np.ndarray) -> np.ndarray:
        sums = [np.where(self.inside, x[chunk][:, self.places], 0).sum(2) for chunk in self.chunks()]
        return np.concatenate(sums) / self.divisors

    def backward(self, dy: np.ndarray, indices: np.ndarray | None) -> np.ndarray:
        """A window gives to the tap that its index names, or a share to each."""
        dx, shares = np.zeros((len(dy), self.area)), dy / self.divisors if indices is None else dy
        for chunk in self.chunks():
            takes = self.inside
            if indices is not None:
                takes = takes & ((indices[chunk] - self.starts[chunk])[..., None] == self.numbers)
            part = dx[chunk]
            places = np.arange(len(part))[:, None, None] * self.area + self.places
            given = np.where(takes, shares[chunk][..., None], 0)
            part[...] = np.bincount(places.ravel(), given.ravel(), part.size).reshape(part.shape)
        return dx
