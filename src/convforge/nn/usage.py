"""What ran where while `enable` was on."""

import collections
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..cases import DIRECTIONS, Case

_MAX_OUTCOMES = 1 << 17  # a program may meet new sizes for ever


@dataclass(frozen=True, eq=False, slots=True)
class Outcome:
    """Of one of PyTorch's calls, which may ask for two gradients."""

    problem: Case | str  # in words, if no list could hold it
    directions: tuple[str, ...]
    kernels: tuple[str, ...] = ()  # for each direction, if the call was taken
    reason: str | None = None  # for which PyTorch kept it


_UNLISTED = [Outcome("further problems", ("",), ("various",)), Outcome("further problems", ("",), (), "various")]


class Usage:
    """What `enable` returns. Print it for each distinct problem's calls, and its kernel or why PyTorch kept it."""

    def __init__(self, leave: Callable[[], None], collect: Callable[[], None]) -> None:
        self._leave, self._collect = leave, collect
        self._calls: dict[Outcome, int] = collections.defaultdict(int)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: Any) -> None:
        self._leave()

    def _count(self, outcome: Outcome, calls: int) -> None:
        if len(self._calls) >= _MAX_OUTCOMES and outcome not in self._calls:
            outcome = _UNLISTED[outcome.reason is not None]
        self._calls[outcome] += calls

    def _counted(self) -> list[tuple[Outcome, int]]:
        self._collect()
        return [*self._calls.copy().items()]

    @property
    def taken(self) -> int:
        """How many of PyTorch's calls ran on convforge. A layer's backward pass is one."""
        return sum(calls for outcome, calls in self._counted() if outcome.reason is None)

    @property
    def declined(self) -> int:
        """How many PyTorch kept."""
        return sum(calls for outcome, calls in self._counted() if outcome.reason is not None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the problems and their calls, taken or not, as a list for `convforge bench`, `tune` and `list`."""
        counts: dict[Case, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for outcome, calls in self._counted():
            if isinstance(outcome.problem, Case) and outcome.directions:
                counts[outcome.problem].update(dict.fromkeys(outcome.directions, calls))
        records = (
            case.record() | {"count": {each: count[each] for each in DIRECTIONS if count[each]}}
            for case, count in counts.items()
        )
        Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")

    def __str__(self) -> str:
        rows: dict[Case | str, collections.Counter[tuple[str, str]]] = collections.defaultdict(collections.Counter)
        for outcome, calls in self._counted():
            ways = outcome.kernels or [f"PyTorch: {outcome.reason}"] * len(outcome.directions)
            rows[outcome.problem].update(dict.fromkeys(zip(outcome.directions, ways, strict=True), calls))
        lines = [f"convforge took {self.taken:,} calls and declined {self.declined:,}."]
        for problem, counts in rows.items():
            lines.append(problem if isinstance(problem, str) else problem.title)
            lines += [f"{calls:>9,}  {direction:<15}  {way}" for (direction, way), calls in counts.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Usage(taken={self.taken}, declined={self.declined})"
