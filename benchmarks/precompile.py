"""Compile many plans for an H100 on every core, into Triton's cache. Needs no GPU, and must run before one is used."""

import multiprocessing
import os
from collections.abc import Iterable

from convforge import Plan
from convforge.planning.program import Program, program_for
from convforge.runtime import compiler
from convforge.runtime.device import H100
from convforge.runtime.steps import Launch

_launches: list[Launch] = []


def on_h100(plan: Plan, kernel: str | None = None) -> Program:
    """What a plan of meta tensors would run."""
    return program_for(plan._call.problem, H100, kernel)


def accepted(plan: Plan) -> list[str]:
    return [candidate.name for candidate in on_h100(plan).candidates if candidate.refusal is None]


def _compile(number: int) -> None:
    compiler.compile_launch(_launches[number], H100)


def precompile(programs: Iterable[Program]) -> int:
    """Returns the number of distinct kernels."""
    launches = (step for program in programs for step in program.steps if isinstance(step, Launch))
    _launches[:] = {compiler.identity(launch, H100): launch for launch in launches}.values()
    if _launches:
        _compile(0)  # the workers inherit Triton's start-up work
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(_compile, range(len(_launches)), chunksize=1)
    return len(_launches)
