"""Run a file of Composable Kernel's test problems on every candidate, with small integers, and demand equality.

A line is `NDim G N K C filter.. input.. strides.. dilations.. left.. right..`, with K and C per group.
"""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer
from precompile import accepted, on_h100, precompile

from convforge.cli.cases import DIRECTIONS, Case
from convforge.cli.layers import Layer


def read(file: Path, dtype: str) -> Iterator[Case]:
    for line in file.read_text().splitlines():
        if line.strip() and not line.startswith("#"):
            rank, groups, n, k, c, *rest = map(int, line.split())
            taps, size, *window = (tuple(rest[i : i + rank]) for i in range(0, len(rest), rank))
            yield Case("ck", line, dtype, n, c * groups, k * groups, groups, size, taps, *window)


def main(
    file: Path,
    dtype: str = "fp16",
    shard: Annotated[str, typer.Option(help="Such as 0/4: every fourth problem, from the first.")] = "0/1",
    compile_only: bool = False,
) -> None:
    first, step = map(int, shard.split("/"))
    layers = [Layer(case, d, precision="tf32") for case in list(read(file, dtype))[first::step] for d in DIRECTIONS]
    plans = {layer: layer.plan(*layer.factors("meta")) for layer in layers}
    print(precompile(on_h100(plan, name) for plan in plans.values() for name in accepted(plan)), "kernels", flush=True)
    if compile_only:
        return
    torch.backends.cudnn.enabled = False  # some of its algorithms are not exact on integers
    runs, wrong = collections.Counter(), 0
    for layer, plan in plans.items():
        factors = [torch.empty_like(t, dtype=torch.int8).random_(-2, 3).to(t.dtype) for t in layer.factors("cuda")]
        expected = layer.expected(*factors, torch.float64)
        out = layer.ours()(*factors)
        for name in accepted(plan):
            layer.plan(*factors, kernel=name, out=out.fill_(torch.nan if out.is_floating_point() else -99))()
            runs[name.partition("_")[0]] += 1
            if not torch.equal(out, expected.to(out.dtype)):
                wrong += 1
                print(f"WRONG {name} {layer.direction}: {layer.case.name}", flush=True)
    print(f"{len(layers) // 3} problems, {dict(runs)} runs, {wrong} wrong")
    raise typer.Exit(bool(wrong))


if __name__ == "__main__":
    typer.run(main)
