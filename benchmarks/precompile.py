"""Compile many plans for an H100 on every core, into Triton's cache. Needs no GPU.

As a script, it compiles what the Makefile here runs through `convforge bench`, and the self-test's kernels.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from convforge import Plan
from convforge.cases import DEFAULT_LIST, DIRECTIONS, NORM_LIST, POOL_LIST
from convforge.cli.selftest import compile_kinds
from convforge.planning.program import Program, program_for
from convforge.reading.listing import read_cases
from convforge.runtime import workers
from convforge.runtime.device import H100
from convforge.sampling.kinds import KINDS
from convforge.workloads.epilogues import FUSED, QUANTIZED, Epilogue
from convforge.workloads.layers import Layer
from convforge.workloads.norms import Norm
from convforge.workloads.pools import Pool


def on_h100(plan: Plan, kernel: str | None = None) -> Program:
    """What a plan of meta tensors would run."""
    return program_for(plan._call.problem, H100, kernel)


def accepted(plan: Plan) -> list[str]:
    return on_h100(plan).accepted


def precompile(programs: Iterable[Program]) -> int:
    """Returns the number of distinct kernels."""
    return workers.compile_all((launch for program in programs for launch in program.launches), H100)


def _fused(layer: Layer, epilogue: Epilogue) -> Plan:
    return epilogue.inside(layer.plan)(*layer.factors("meta"), *epilogue.operands(layer, "meta"))


def _benchmarked() -> Iterator[Plan]:
    listed, formats = read_cases(DEFAULT_LIST), (True, False)
    cases = [*listed, *read_cases(Path(__file__).with_name("held-out.csv"))]
    cases += [replace(case, dtype="fp32") for case in listed]
    jobs: list[Layer | Pool | Norm] = [Layer(*each, precision="tf32") for each in product(cases, DIRECTIONS, formats)]
    jobs += [Pool(*each) for each in product(read_cases(POOL_LIST), DIRECTIONS[:2], formats)]
    jobs += [Norm(case, d, last) for case in read_cases(NORM_LIST) for d in case.directions for last in formats]
    for job in jobs:
        yield job.plan(*job.factors("meta"))
    for case in listed:
        if case.family in ("dense", "pointwise"):
            yield from (_fused(Layer(case, "forward").evenly_padded(), each) for each in FUSED)
        if case.family == "dense":
            for dtype, epilogue in QUANTIZED.items():
                yield _fused(Layer(replace(case, dtype=dtype), "forward"), epilogue)


if __name__ == "__main__":
    print(precompile(map(on_h100, _benchmarked())), "kernels for the benchmarks", flush=True)
    print(compile_kinds(0, range(KINDS), H100), "for the self-test")
