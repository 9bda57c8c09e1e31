"""Compile many plans for an H100 on every core, into Triton's cache. Needs no GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from convforge import Plan
from convforge.ops import lookup
from convforge.planning.program import Program, program_for
from convforge.runtime import compiler
from convforge.runtime.device import H100
from convforge.runtime.steps import Launch


def on_h100(plan: Plan, kernel: str | None = None) -> Program:
    """What a plan of meta tensors would run."""
    return program_for(plan._call.problem, H100, kernel)


def accepted(plan: Plan) -> list[str]:
    return [candidate.name for candidate in on_h100(plan).candidates if candidate.refusal is None]


def precompile(programs: Iterable[Program]) -> int:
    """Returns the number of distinct kernels."""
    return compiler.compile_all((s for program in programs for s in program.steps if isinstance(s, Launch)), H100)


@contextmanager
def precompile_calls() -> Iterator[None]:
    """For the calls that the block makes on meta tensors."""
    lookup._calls.clear()
    yield
    precompile([program_for(call.problem, H100) for call in lookup._calls.values()])
