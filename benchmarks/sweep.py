"""Check and time every candidate on a list of layers, to calibrate and to score the cost model."""

import json
import statistics
from pathlib import Path
from typing import Annotated

import typer
from precompile import accepted, on_h100, precompile

import convforge as cf
from convforge.cli.cases import DEFAULT_LIST, DIRECTIONS, read_cases
from convforge.cli.layers import Layer
from convforge.runtime.timing import Timed, seconds


def main(
    file: Annotated[Path, typer.Argument()] = DEFAULT_LIST,
    families: str = "dense,pointwise,volume,sequence",
    kernels: Annotated[str, typer.Option(help="Only candidates whose name starts so.")] = "hopper",
    output: Annotated[Path | None, typer.Option(help="Append one JSON line for each layer.")] = None,
    compile_only: bool = False,
) -> None:
    cases = [case for case in read_cases(file) if case.family in families.split(",")]
    plans = {layer: layer.plan(*layer.factors("meta")) for layer in (Layer(c, d) for c in cases for d in DIRECTIONS)}
    names = {layer: [name for name in accepted(plan) if name.startswith(kernels)] for layer, plan in plans.items()}
    print(precompile(on_h100(plans[layer], name) for layer in plans for name in names[layer]), "kernels", flush=True)
    if compile_only:
        return
    losses = []
    for layer in filter(names.get, plans):
        factors = layer.factors("cuda")
        expected = layer.expected(*factors)
        forced = [layer.plan(*factors, kernel=name) for name in names[layer]]
        for plan in forced:
            try:
                cf.check(plan(), expected, terms=layer.case.terms(layer.direction))
            except AssertionError as error:
                print(f"WRONG {layer.case.name} {layer.direction} {plan.kernel}: {error}")
        times = dict(zip(names[layer], seconds([Timed(plan, factors) for plan in forced], 3), strict=True))
        chosen, best = layer.plan(*factors).kernel, min(times, key=times.__getitem__)
        losses += [times[chosen] / times[best]] if chosen in times else []
        print(f"{layer.case.name} {layer.direction}: {best} {times[best] * 1e6:.1f} us; chose {chosen}", flush=True)
        if output:
            with output.open("a") as lines:
                print(json.dumps({"name": layer.case.name, "direction": layer.direction, "seconds": times}), file=lines)
    print(f"The choice takes {statistics.geometric_mean(losses):.3f} times the best candidate's time.")


if __name__ == "__main__":
    typer.run(main)
