"""A problem bound to the steps that solve it on one device."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..kernels.family import SPARE_WORKSPACE, Offer, PlanBuilder, Refusal
from ..problem import Problem
from ..runtime import launchers
from ..runtime.device import Device
from ..runtime.steps import Launch, Step
from . import store
from .choice import choose, cut_as_named, preferences
from .survey import survey


@dataclass(frozen=True)
class Candidate:
    """A kernel that was considered. `refusal` is None if it can run the problem, else the reason."""

    name: str
    refusal: str | None


@dataclass(frozen=True, eq=False)
class Program:
    kernel: str
    candidates: tuple[Candidate, ...]
    steps: tuple[Step, ...]
    workspace_bytes: int
    device: Device

    @property
    def accepted(self) -> list[str]:
        """The names of the candidates that can run."""
        return [candidate.name for candidate in self.candidates if candidate.refusal is None]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @functools.cached_property
    def runner(self) -> launchers.Runner:
        """Compiles at first use, so that a plan can be inspected for free."""
        return launchers.prepare(self.steps, self.device)


def _candidate(reply: Offer | Refusal) -> Candidate:
    return Candidate(reply.name, reply.reason if isinstance(reply, Refusal) else None)


def _built(offer: Offer, replies: Sequence[Offer | Refusal], device: Device) -> Program:
    offer.build(builder := PlanBuilder(device))
    return Program(offer.name, tuple(map(_candidate, replies)), tuple(builder.steps), builder.workspace_bytes, device)


def new_program(problem: Problem, device: Device, kernel: str | None = None) -> Program:
    """Unless a kernel is named or was tuned, one whose workspace is out of proportion gives way to the next."""
    problem, kernel = cut_as_named(problem, kernel)
    replies = survey(problem, device)
    if kernel is None:
        kernel = store.winner(problem, device, [reply.name for reply in replies if isinstance(reply, Offer)])
    if kernel is not None:
        return _built(choose(replies, kernel), replies, device)
    tried = []
    for offer in preferences(replies):
        tried.append(_built(offer, replies, device))
        if tried[-1].workspace_bytes < problem.bytes + SPARE_WORKSPACE:
            return tried[-1]
    return min(tried, key=lambda program: program.workspace_bytes)


program_for = functools.lru_cache(maxsize=2048)(new_program)
