"""Run a file of Composable Kernel's test problems on every candidate, with small integers, and demand equality.

A line is `NDim G N K C filter.. input.. strides.. dilations.. left.. right..`, with K and C per group.
With --pooling it is `NDim N C window.. input..` and the rest, and the judge is the float64 reference.
"""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer
from precompile import accepted, on_h100, precompile

from convforge import reference
from convforge.cases import DIRECTIONS, POOLS, Case
from convforge.cli.options import parse_shard
from convforge.reading.table import as_pool
from convforge.workloads.layers import Layer
from convforge.workloads.pools import Pool


def read(file: Path, dtype: str, pooling: bool) -> Iterator[Case]:
    for line in file.read_text().splitlines():
        if line.strip() and not line.startswith("#"):
            rank, *numbers = map(int, line.split())
            groups, n, k, c, *rest = (1, numbers[0], numbers[1], *numbers[1:]) if pooling else numbers
            taps, size, *window = (tuple(rest[i : i + rank]) for i in range(0, len(rest), rank))
            yield Case("ck", line, dtype, n, c * groups, k * groups, groups, size, taps, *window)


def expect(layer: Layer | Pool, factors: list[torch.Tensor]) -> torch.Tensor:
    if isinstance(layer, Pool):
        return layer.bound(getattr(reference, layer.call_name))(*factors).cuda()
    return layer.expected(*factors, torch.float64)


def main(
    file: Path,
    dtype: str = "fp16",
    pooling: bool = False,
    shard: Annotated[str, typer.Option(help="Such as 0/4: every fourth problem, from the first.")] = "0/1",
    compile_only: bool = False,
) -> None:
    first, step = parse_shard(shard)
    cases = list(read(file, dtype, pooling))[first::step]
    layers = [Layer(case, d, precision="tf32") for case in cases for d in DIRECTIONS]
    if pooling:
        layers = [Pool(as_pool(case, op), d) for case in cases for op in POOLS for d in DIRECTIONS[:2]]
    plans = {layer: layer.plan(*layer.factors("meta")) for layer in layers}
    print(precompile(on_h100(plan, name) for plan in plans.values() for name in accepted(plan)), "kernels", flush=True)
    if compile_only:
        return
    torch.backends.cudnn.enabled = False  # some of its algorithms are not exact on integers
    runs, wrong = collections.Counter(), 0
    for layer, plan in plans.items():
        factors = [
            t if t.dtype == torch.int64 else torch.empty_like(t, dtype=torch.int8).random_(-2, 3).to(t.dtype)
            for t in layer.factors("cuda")
        ]
        expected, out = expect(layer, factors), layer.ours()(*factors)
        for name in accepted(plan):
            layer.plan(*factors, kernel=name, out=out.fill_(torch.nan if out.is_floating_point() else -99))()
            runs[name.partition("_")[0]] += 1
            if not torch.equal(out, expected.to(out.dtype)):
                wrong += 1
                print(f"WRONG {name} {layer.call_name}: {layer.case.name}", flush=True)
    print(f"{len(cases)} problems, {dict(runs)} runs, {wrong} wrong")
    raise typer.Exit(bool(wrong))


if __name__ == "__main__":
    typer.run(main)
