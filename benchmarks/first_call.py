"""How long the first call of each listed problem takes with an empty cache."""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
import typer

import convforge as cf
from convforge.cases import DEFAULT_LIST, DIRECTIONS
from convforge.reading.listing import read_cases
from convforge.workloads.layers import Layer


def _seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def first_call(layer: Layer) -> tuple[float, float]:
    """A process pays once for starting Triton, which a trivial call shows. Then comes the layer's own call."""
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        factors, small = layer.factors("cuda"), torch.empty(8, device="cuda")
        return _seconds(lambda: cf.set_tensor(small, 0)), _seconds(lambda: layer.ours()(*factors))


def main(file: Annotated[Path, typer.Argument()] = DEFAULT_LIST, processes: int = 8) -> None:
    layers = [Layer(case, direction) for case, direction in itertools.product(read_cases(file), DIRECTIONS)]
    with multiprocessing.get_context("fork").Pool(processes, maxtasksperchild=1) as pool:
        starts, times = zip(*pool.map(first_call, layers, chunksize=1), strict=True)
    totals = [start + own for start, own in zip(starts, times, strict=True)]
    for total, layer in sorted(zip(totals, layers, strict=True), key=lambda pair: -pair[0]):
        if total >= 3:
            print(f"{total:.2f} s  {layer.case.name} {layer.direction}")
    for label, each in (("A layer's first call", times), ("With Triton's start, once a process", totals)):
        slow = sum(seconds >= 3 for seconds in each)
        print(f"{label}: median {statistics.median(each):.2f} s, at most {max(each):.2f} s; {slow} take 3 s or more.")


if __name__ == "__main__":
    typer.run(main)
