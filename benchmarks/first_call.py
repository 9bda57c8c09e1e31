"""How long the first call of each listed problem takes, with an empty cache, in a process that has made no other."""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from convforge.cli.cases import DEFAULT_LIST, DIRECTIONS
from convforge.cli.layers import Layer
from convforge.cli.reading.listing import read_cases


def first_call(layer: Layer) -> float:
    """Importing Triton and the kernels counts. Importing PyTorch and starting CUDA do not."""
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        factors = layer.factors("cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        layer.ours()(*factors)
        torch.cuda.synchronize()
        return time.perf_counter() - start


def main(file: Annotated[Path, typer.Argument()] = DEFAULT_LIST, processes: int = 8) -> None:
    layers = [Layer(case, direction) for case, direction in itertools.product(read_cases(file), DIRECTIONS)]
    with multiprocessing.get_context("fork").Pool(processes, maxtasksperchild=1) as pool:
        times = pool.map(first_call, layers, chunksize=1)
    for seconds, layer in sorted(zip(times, layers, strict=True), key=lambda pair: -pair[0])[:20]:
        print(f"{seconds:.2f} s  {layer.case.name} {layer.direction}")
    slow = sum(seconds >= 3 for seconds in times)
    print(f"The median is {statistics.median(times):.2f} s; {slow} of {len(times)} take 3 s or more.")


if __name__ == "__main__":
    typer.run(main)
