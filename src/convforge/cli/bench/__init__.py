"""`convforge bench`: hold contests between our calls and their peers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress

from ... import __version__
from ...ops.plans import Plan
from ...runtime.timing import Timed, seconds
from ...workloads.machine import device_name
from .report import Ceilings, Outcome, Report

_LEAST_SECONDS = 2.5e-6  # no kernel is quicker


class Score(NamedTuple):
    """A speed-up: the time of the quickest of `peers` over that of `ours`."""

    ours: str
    peers: tuple[str, ...]


class Lineup(NamedTuple):
    """The entrants of one contest, ours already checked."""

    entrants: dict[str, Timed]
    plans: dict[str, Plan]  # of those that are ours
    scores: dict[str, Score]
    as_listed: Score | None = None  # the pair that counts toward the total
    floor_bytes: int = 0  # if that is more than each tensor once


class Contest(NamedTuple):
    family: str
    name: str
    variant: str
    line_up: Callable[[torch.device], Lineup]
    calls: int = 1


def _ceilings(device: torch.device) -> Ceilings:
    """Measured with PyTorch's kernels, so that they owe nothing to ours."""
    side, dtype = (8192, torch.float16) if device.type == "cuda" else (1024, torch.float32)
    square, long = torch.randn(side, side, dtype=dtype, device=device), torch.randn(4 * side**2, device=device)
    (product,) = seconds([Timed(lambda a: a @ a.T, [square])], 3)
    streams = seconds([Timed(torch.neg, [long]), Timed(torch.add, [long, long.flip(0)])], 3)
    return Ceilings(2 * side**3 / product, max(2 * long.nbytes / streams[0], 3 * long.nbytes / streams[1]))


def _hold(contest: Contest, device: torch.device, ceilings: Ceilings) -> Outcome:
    outcome = Outcome(contest.family, contest.name, contest.variant, contest.calls)
    try:
        torch.backends.cudnn.benchmark = False  # the wide results that judge ours need no search
        lineup = contest.line_up(device)
        rounds = 7 if device.type == "cuda" else 3
        torch.backends.cudnn.benchmark = True
        times = dict(zip(lineup.entrants, seconds(list(lineup.entrants.values()), rounds), strict=True))
    except (AssertionError, ValueError, TypeError, MemoryError, torch.OutOfMemoryError) as error:
        outcome.error, outcome.wrong = str(error), isinstance(error, AssertionError)
        return outcome
    outcome.microseconds = {name: time * 1e6 for name, time in times.items()}
    outcome.kernels = {name: "+".join(plan.steps) for name, plan in lineup.plans.items()}
    outcome.speedups = {name: min(map(times.__getitem__, s.peers)) / times[s.ours] for name, s in lineup.scores.items()}
    if pair := lineup.as_listed:
        outcome.as_listed = {"ours": times[pair.ours] * 1e6, "peer": min(map(times.__getitem__, pair.peers)) * 1e6}
    name, plan = next(iter(lineup.plans.items()))
    outcome.flops, outcome.bytes = plan.flops, lineup.floor_bytes or plan.bytes
    floor = max(outcome.flops / ceilings.flops, outcome.bytes / ceilings.bytes, _LEAST_SECONDS)
    outcome.floor_share = floor / times[name]
    return outcome


def hold_all(contests: Sequence[Contest], device: torch.device) -> Report:
    status = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    torch.manual_seed(0)
    ceilings, outcomes = _ceilings(device), []
    with Progress(console=status, transient=True) as progress:
        for contest in progress.track(contests, description=f"Timing on {device_name(device)}"):
            outcomes.append(outcome := _hold(contest, device, ceilings))
            if outcome.error:
                status.print(
                    f"{'FAILED' if outcome.wrong else 'Skipped'} {contest.name}, {contest.variant}: {outcome.error}"
                )
    versions = {"convforge": __version__, "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    return Report(device_name(device), versions, ceilings, outcomes)
