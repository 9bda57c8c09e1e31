"""A problem bound to the steps that solve it on one device."""

import functools
from dataclasses import dataclass

from ..kernels.family import Offer, Recipe, Refusal
from ..problem import Problem
from ..runtime import launchers
from ..runtime.device import Device
from ..runtime.steps import Step
from . import store
from .choice import choose, cut_as_named, survey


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

    @functools.cached_property
    def runner(self) -> launchers.Runner:
        """Compiles at first use, so that a plan can be inspected for free."""
        return launchers.prepare(self.steps, self.device)


def _candidate(reply: Offer | Refusal) -> Candidate:
    return Candidate(reply.name, reply.reason if isinstance(reply, Refusal) else None)


@functools.lru_cache(maxsize=2048)
def program_for(problem: Problem, device: Device, kernel: str | None = None) -> Program:
    problem, kernel = cut_as_named(problem, kernel)
    replies = survey(problem, device)
    offered = [reply.name for reply in replies if isinstance(reply, Offer)]
    offer = choose(replies, store.winner(problem, device, offered) if kernel is None else kernel)
    recipe = Recipe(device)
    offer.build(recipe)
    return Program(offer.name, tuple(map(_candidate, replies)), tuple(recipe.steps), recipe.workspace_bytes, device)
