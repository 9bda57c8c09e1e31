"""Check and time every candidate on a list of pooling layers, to calibrate and to score the choice among them."""

import itertools
import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer
from precompile import accepted, on_h100, precompile

from convforge.cases import DIRECTIONS, POOL_LIST
from convforge.reading.listing import read_cases
from convforge.runtime.timing import Timed, seconds
from convforge.workloads.pools import Pool


def time_candidates(pool: Pool, names: list[str]) -> dict[str, float]:
    tensors = pool.factors("cuda")
    plans = [pool.plan(*tensors, kernel=name) for name in names]
    expected = plans[0]() if pool.index_dtype else pool.expected(*tensors)
    for name, plan in zip(names, plans, strict=True):
        try:
            pool.verify(plan(), expected)
        except AssertionError as error:
            print(f"WRONG {pool} {name}: {error}")
    return dict(zip(names, seconds([Timed(plan, tensors) for plan in plans], 3), strict=True))


def main(
    file: Annotated[Path, typer.Argument()] = POOL_LIST,
    output: Annotated[Path | None, typer.Option(help="Append one JSON line for each case.")] = None,
    compile_only: bool = False,
) -> None:
    plans, losses = {}, []
    for case, direction, last in itertools.product(read_cases(file), DIRECTIONS[:2], (True, False)):
        kept = torch.int16 if case.family == "global" else torch.uint8  # as under autograd
        saved = Pool(replace(case, index_mode="window"), direction, last, index_dtype=kept)
        for pool in (Pool(case, direction, last), *[saved] * (case.op == "max_pool")):
            plans[pool] = pool.plan(*pool.factors("meta"))
    print(precompile(on_h100(plan, name) for plan in plans.values() for name in accepted(plan)), "kernels", flush=True)
    if compile_only:
        return
    for pool, plan in plans.items():
        times, chosen = time_candidates(pool, accepted(plan)), on_h100(plan).kernel
        losses.append(times[chosen] / min(times.values()))
        record = {"name": pool.case.name, "call": pool.call_name, "last": pool.channels_last}
        record |= {"kept": bool(pool.index_dtype), "bytes": plan.bytes, "chosen": chosen, "seconds": times}
        if output:
            with output.open("a") as lines:
                print(json.dumps(record), file=lines)
    print(f"The choice takes {statistics.geometric_mean(losses):.3f} times the best candidate's time.")


if __name__ == "__main__":
    typer.run(main)
