"""Check and time the candidates on a list of layers, to calibrate and to score the cost model."""

import json
import statistics
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from precompile import on_h100, precompile

from convforge import Plan, fuse
from convforge.cases import DEFAULT_LIST, DIRECTIONS
from convforge.kernels.family import Offer
from convforge.planning.survey import survey
from convforge.reading.listing import read_cases
from convforge.runtime.device import H100
from convforge.runtime.timing import Timed, seconds
from convforge.workloads import epilogues
from convforge.workloads.epilogues import Epilogue
from convforge.workloads.layers import Layer


def inputs_of(layer: Layer, epilogue: Epilogue, device: str) -> tuple[Any, ...]:
    return *layer.factors(device), *epilogue.operands(layer, device)


def forced(plan: Plan, epilogue: Epilogue, inputs: tuple[Any, ...]) -> Timed:
    return Timed(lambda a, b, *operands: plan(a, b, epilogue=fuse(epilogue.fn, *operands)), inputs)


def contenders(plan: Plan, within: float) -> list[str]:
    estimates = {each.name: each.total_seconds for each in survey(plan._call.problem, H100) if isinstance(each, Offer)}
    limit = within * estimates[on_h100(plan).kernel]
    return [name for name, estimate in estimates.items() if estimate <= limit and name != "naive"]


def time_candidates(layer: Layer, epilogue: Epilogue, names: list[str]) -> dict[str, float]:
    inputs, rivals = inputs_of(layer, epilogue, "cuda"), []
    total = layer.expected(*inputs[:2])
    for name in names:
        plan = epilogue.inside(layer.plan)(*inputs, kernel=name)
        rivals.append(forced(plan, epilogue, inputs))
        try:
            epilogue.verify(layer, plan(), total, *inputs[2:])
        except AssertionError as error:
            print(f"WRONG {layer.case.name} {layer.direction} {name}: {error}")
    return dict(zip(names, seconds(rivals, 3), strict=True))


def main(
    file: Annotated[Path, typer.Argument()] = DEFAULT_LIST,
    families: Annotated[str, typer.Option(help="Only these, separated by commas.")] = "",
    variants: Annotated[
        str, typer.Option(help="plain, residual, affine, statistics, int8 or fp8. All but plain run forward only.")
    ] = "plain",
    within: Annotated[
        float, typer.Option(help="Skip candidates estimated at this many times the choice's time.")
    ] = 1.5,
    output: Annotated[Path | None, typer.Option(help="Append one JSON line for each layer.")] = None,
    channels_last: bool = True,
    compile_only: bool = False,
) -> None:
    jobs = []
    for variant in variants.split(","):
        epilogue = getattr(epilogues, variant.upper(), epilogues.REQUANTIZE)
        for case in (case for case in read_cases(file) if not families or case.family in families.split(",")):
            for direction in DIRECTIONS if variant == "plain" else DIRECTIONS[:1]:
                layer = Layer(
                    replace(case, dtype=variant) if epilogue is epilogues.REQUANTIZE else case, direction, channels_last
                )
                plan = epilogue.inside(layer.plan)(*inputs_of(layer, epilogue, "meta"))
                jobs.append((variant, layer, epilogue, plan, contenders(plan, within)))
    print(precompile(on_h100(plan, name) for *_, plan, names in jobs for name in names), "kernels", flush=True)
    if compile_only:
        return
    losses = []
    for variant, layer, epilogue, plan, names in jobs:
        times, chosen = time_candidates(layer, epilogue, names), on_h100(plan).kernel
        best = min(times, key=times.__getitem__)
        losses.append(times[chosen] / times[best])
        print(f"{layer.case.name} {layer.direction}: {best} {times[best] * 1e6:.1f} us; chose {chosen}", flush=True)
        if output:
            record = {
                "case": asdict(layer.case),
                "direction": layer.direction,
                "variant": variant,
                "last": channels_last,
                "chosen": chosen,
                "seconds": times,
            }
            with output.open("a") as lines:
                print(json.dumps(record), file=lines)
    print(f"The choice takes {statistics.geometric_mean(losses):.3f} times the best candidate's time.")


if __name__ == "__main__":
    typer.run(main)
