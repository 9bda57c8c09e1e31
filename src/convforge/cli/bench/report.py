"""What `convforge bench` found, as a table, as JSON and as CSV."""

import csv
import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text


@dataclass
class Outcome:
    family: str
    name: str
    variant: str
    count: int = 1  # of calls
    microseconds: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)
    speedups: dict[str, float] = field(default_factory=dict)
    as_listed: dict[str, float] = field(default_factory=dict)  # microseconds of ours and the peer, in the listed layout
    flops: int = 0
    bytes: int = 0
    floor_share: float | None = None
    error: str | None = None
    wrong: bool = False  # whether the error is a wrong result, and not a case that cannot be run


class Ceilings(NamedTuple):
    flops: float  # a second, in a half-precision matrix product
    bytes: float  # a second, in an element-wise kernel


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


def _text(cell: str) -> str:
    """A spreadsheet would run such a cell as a formula."""
    return "'" + cell if cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r") else cell


@dataclass(frozen=True)
class Report:
    device: str
    versions: dict[str, Any]
    ceilings: Ceilings
    outcomes: Sequence[Outcome]

    @property
    def held(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.error]

    @property
    def families(self) -> dict[str, dict[str, Any]]:
        names = dict.fromkeys(outcome.family for outcome in self.held)
        return {name: _summary([outcome for outcome in self.held if outcome.family == name]) for name in names}

    @property
    def total(self) -> dict[str, float]:
        """Of every call that was timed."""
        timed = [outcome for outcome in self.held if outcome.as_listed]
        times = {f"{side}_ms": sum(o.count * o.as_listed[side] for o in timed) / 1e3 for side in ("ours", "peer")}
        return {"calls": sum(outcome.count for outcome in timed), **times}

    def json(self) -> str:
        head = {"device": self.device, "versions": self.versions, "ceilings": self.ceilings._asdict()}
        scores = {"all": _summary(self.held), "families": self.families, "total": self.total}
        return json.dumps(head | scores | {"results": list(map(asdict, self.outcomes))})

    def print(self) -> None:
        overall, console, total = _summary(self.held), Console(highlight=False), self.total
        scores = list(overall["speedups"])
        table = Table("family", "cases", *scores, "worst", "of floor", title="Speed-up, geometric mean")
        for family, row in (*self.families.items(), ("all", overall)):
            speedups = [f"{row['speedups'][name]:.2f}" if name in row["speedups"] else "" for name in scores]
            table.add_row(
                Text(family), str(row["cases"]), *speedups, f"{row['worst']:.2f}", f"{row['floor_share']:.0%}"
            )
        for column in table.columns[1:]:
            column.justify = "right"
        console.print(table)
        if total["calls"]:
            times = f"{total['ours_ms']:,.3f} ms against PyTorch's {total['peer_ms']:,.3f} ms"
            gain, missing = total["peer_ms"] / total["ours_ms"], sum(o.count for o in self.outcomes if o.error)
            ending = f" {missing:,} more were not timed." * bool(missing)
            console.print(f"In total, {total['calls']:,} calls as listed take {times}: {gain:.2f}x.{ending}")
        limits = f"{self.ceilings.flops / 1e12:.3g} TFLOP/s and {self.ceilings.bytes / 1e9:,.0f} GB/s"
        console.print(f"On {self.device}, whose floor is set by {limits}.")

    @property
    def outcome(self) -> str:
        """In one line: the means, the worst three cases, and how many were wrong."""
        means = ", ".join(f"{name} {mean:.2f}" for name, mean in _summary(self.held)["speedups"].items())
        slowest = sorted(self.held, key=lambda outcome: min(outcome.speedups.values()))[:3]
        worst = "; ".join(f"{each.name} {each.variant} {min(each.speedups.values()):.2f}" for each in slowest)
        wrong = sum(outcome.wrong for outcome in self.outcomes)
        return f"{len(self.held):,} cases timed and {wrong:,} wrong. Speed-up: {means}. Worst: {worst}."

    def write_csv(self, path: Path) -> None:
        rows = [
            {name: _text(getattr(outcome, name) or "") for name in ("family", "name", "variant", "error")}
            | {name: getattr(outcome, name) for name in ("count", "flops", "bytes", "floor_share")}
            | {f"{name} us": time for name, time in outcome.microseconds.items()}
            | {f"{name} speed-up": speedup for name, speedup in outcome.speedups.items()}
            | {f"{name} kernels": kernels for name, kernels in outcome.kernels.items()}
            for outcome in self.outcomes
        ]
        with path.open("w", encoding="utf-8-sig", newline="") as file:  # without the mark, Excel guesses a code page
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
            writer.writeheader()
            writer.writerows(rows)
