"""`convforge bench`: run contests, and report their scores."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from .. import __version__
from ..ops.plans import Plan
from ..problem import dtypes
from ..runtime.timing import Timed, seconds
from .layers import device_name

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


class Contest(NamedTuple):
    family: str
    name: str
    variant: str
    line_up: Callable[[torch.device], Lineup]


@dataclass
class Outcome:
    family: str
    name: str
    variant: str
    microseconds: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)
    speedups: dict[str, float] = field(default_factory=dict)
    floor_share: float | None = None
    error: str | None = None


class Ceilings(NamedTuple):
    flops: float  # a second, in a half-precision matrix product
    bytes: float  # a second, in an element-wise kernel


def _ceilings(device: torch.device) -> Ceilings:
    """Measured with PyTorch's kernels, so that they owe nothing to ours."""
    side, dtype = (8192, torch.float16) if device.type == "cuda" else (1024, torch.float32)
    square, long = torch.randn(side, side, dtype=dtype, device=device), torch.randn(4 * side**2, device=device)
    (product,) = seconds([Timed(lambda a: a @ a.T, [square])], 3)
    streams = seconds([Timed(torch.neg, [long]), Timed(torch.add, [long, long.flip(0)])], 3)
    return Ceilings(2 * side**3 / product, max(2 * long.nbytes / streams[0], 3 * long.nbytes / streams[1]))


def _hold(contest: Contest, device: torch.device, ceilings: Ceilings) -> Outcome:
    outcome = Outcome(contest.family, contest.name, contest.variant)
    try:
        torch.backends.cudnn.benchmark = False  # the wide results that judge ours need no search
        lineup = contest.line_up(device)
        rounds = 7 if device.type == "cuda" else 3
        torch.backends.cudnn.benchmark = True
        times = dict(zip(lineup.entrants, seconds(list(lineup.entrants.values()), rounds), strict=True))
    except (AssertionError, ValueError, TypeError, MemoryError, torch.OutOfMemoryError) as error:
        outcome.error = str(error)
        return outcome
    outcome.microseconds = {name: time * 1e6 for name, time in times.items()}
    outcome.kernels = {name: "+".join(plan.steps) for name, plan in lineup.plans.items()}
    outcome.speedups = {name: min(map(times.__getitem__, s.peers)) / times[s.ours] for name, s in lineup.scores.items()}
    name, plan = next(iter(lineup.plans.items()))
    outcome.floor_share = max(plan.flops / ceilings.flops, plan.bytes / ceilings.bytes, _LEAST_SECONDS) / times[name]
    return outcome


def _summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    def mean(values: list[float]) -> float | None:
        return statistics.geometric_mean(values) if values else None

    scores = dict.fromkeys(name for outcome in outcomes for name in outcome.speedups)
    return {
        "cases": len(outcomes),
        "speedups": {name: mean([o.speedups[name] for o in outcomes if name in o.speedups]) for name in scores},
        "worst": min((next(iter(o.speedups.values())) for o in outcomes), default=None),
        "floor_share": mean([outcome.floor_share for outcome in outcomes if outcome.floor_share]),
    }


def _table(families: dict[str, dict[str, Any]], overall: dict[str, Any]) -> Table:
    scores = list(overall["speedups"])
    table = Table("family", "cases", *scores, "worst", "of floor", title="Speed-up, geometric mean")
    for family, row in (*families.items(), ("all", overall)):
        speedups = [f"{row['speedups'][name]:.2f}" if name in row["speedups"] else "" for name in scores]
        table.add_row(Text(family), str(row["cases"]), *speedups, f"{row['worst']:.2f}", f"{row['floor_share']:.0%}")
    for column in table.columns[1:]:
        column.justify = "right"
    return table


def run_contests(contests: Sequence[Contest], device: torch.device, precision: str | None, as_json: bool) -> bool:
    """Returns whether every contest was held and every result of ours was right."""
    if not contests:
        raise ValueError("no layer fits this suite: fused and quantized run the forward direction")
    if precision is not None:
        torch.backends.cudnn.allow_tf32 = dtypes.resolve_precision(precision, device) == "tf32"
    status = Console(stderr=True, markup=False, highlight=False)
    torch.manual_seed(0)
    ceilings, outcomes = _ceilings(device), []
    with Progress(console=status, transient=True) as progress:
        for contest in progress.track(contests, description=f"Timing on {device_name(device)}"):
            outcomes.append(outcome := _hold(contest, device, ceilings))
            if outcome.error:
                status.print(f"FAILED {contest.name}, {contest.variant}: {outcome.error}")
    held = [outcome for outcome in outcomes if not outcome.error]
    families = {name: _summary([o for o in held if o.family == name]) for name in dict.fromkeys(o.family for o in held)}
    if as_json:
        versions = {"convforge": __version__, "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
        report = {"device": device_name(device), "versions": versions, "ceilings": ceilings._asdict()}
        print(
            json.dumps(report | {"all": _summary(held), "families": families, "results": list(map(asdict, outcomes))})
        )
    elif held:
        console = Console(highlight=False)
        console.print(_table(families, _summary(held)))
        limits = f"{ceilings.flops / 1e12:.3g} TFLOP/s and {ceilings.bytes / 1e9:,.0f} GB/s"
        console.print(f"On {device_name(device)}, whose floor is set by {limits}.")
    return len(held) == len(outcomes)
