"""Read a CSV list, or a log with command lines in it, and count the calls of each distinct problem."""

import collections
import csv
import io
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO, TypeAlias

from ..cases import Case
from . import log, records, table
from .calls import Calls, Entry, Foreign, entries_of
from .words import shown

MAX_LINE = 1 << 16  # characters
_MAX_REPEATS = 5  # of one fault, that get a line each
_MAX_KINDS = 1000  # of faults or foreign operations, that are told apart
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

Counts: TypeAlias = dict[Case, collections.Counter[str]]  # a direction that is only named counts 0
Report: TypeAlias = Callable[[str], None]


class _Faults:
    """Reports the lines that cannot be used. A log repeats itself, so what repeats is summed up at the end."""

    def __init__(self, name: str, report: Report) -> None:
        self.name, self.report = name, report
        self.seen: collections.Counter[str] = collections.Counter()
        self.foreign: collections.Counter[str] = collections.Counter()
        self.first_foreign = 0

    def add(self, number: int, fault: str | Foreign) -> None:
        if isinstance(fault, Foreign):
            self.foreign[fault.operation if len(self.foreign) < _MAX_KINDS else "others"] += 1
            self.first_foreign = self.first_foreign or number
            return
        self.seen[key := fault if len(self.seen) < _MAX_KINDS else ""] += 1
        if self.seen[key] <= _MAX_REPEATS:
            self.report(f"{self.name}, line {number}: {fault}")

    def sum_up(self) -> None:
        if unsaid := sum(max(count - _MAX_REPEATS, 0) for count in self.seen.values()):
            self.report(f"{self.name}: {unsaid:,} more lines have such faults")
        if self.foreign:
            tally = ", ".join(f"{count:,} of {name[:40] or 'none'}" for name, count in self.foreign.most_common(20))
            cause = f"the operation is {shown(next(iter(self.foreign)))}, which convforge does not run"
            self.report(f"{self.name}, line {self.first_foreign}: {cause}. Lines skipped in all: {tally}")


class _Lines:
    """A file's lines without colours or byte-order marks. Lists and logs may follow one another in it."""

    def __init__(self, file: TextIO, faults: _Faults) -> None:
        self.file, self.faults = file, faults
        self.headers, self.separator = 0, ""

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(iter(lambda: self.file.readline(MAX_LINE), ""), 1):
            rest, too_long = line, len(line) == MAX_LINE
            while len(rest) == MAX_LINE and not rest.endswith("\n"):
                rest = self.file.readline(MAX_LINE)
            line = line.rstrip("\n").lstrip("\0")
            if line.count("\0") > len(line) // 4:
                self.faults.add(number, "it is not UTF-8 text, but perhaps UTF-16 or a workbook; save it as UTF-8")
            elif not too_long:
                yield from ((number, part) for part in _COLOUR.sub("", line).lstrip("\ufeff").split("\ufeff"))
            elif self.separator or entries_of(line):
                self.faults.add(number, f"it is longer than {MAX_LINE:,} characters")

    def section(self, item: tuple[int, str]) -> tuple[int, str]:
        """Its number, and a list's separator; a log has none."""
        line = item[1]
        if records.START.match(line):
            self.separator = ""
        elif separator := table.separator_of(line):
            self.headers, self.separator = self.headers + 1, separator
        elif self.separator and line.count(self.separator) < 4 and entries_of(line):
            self.separator = ""
        return self.headers, self.separator

    def entries(self) -> Iterator[tuple[int, Entry]]:
        for (_, separator), lines in itertools.groupby(self, self.section):
            if separator:
                yield from table.entries(lines, separator)
            else:
                yield from log.entries(lines, MAX_LINE)


def read(path: Path, report: Report) -> Counts:
    """`path` may be "-" for standard input. Lines that cannot be used go to `report`."""
    counts: Counts = collections.defaultdict(collections.Counter)
    piped = str(path) == "-"
    faults = _Faults("standard input" if piped else str(path), report)
    with io.TextIOWrapper(sys.stdin.buffer if piped else path.open("rb"), "utf-8", "replace") as file:
        try:
            for number, entry in _Lines(file, faults).entries():
                if isinstance(entry, Calls):
                    for direction in entry.directions:
                        counts[entry.case][direction] += entry.each
                else:
                    faults.add(number, entry)
        except csv.Error as error:
            raise ValueError(f"{faults.name}: {error}") from None
    faults.sum_up()
    if not counts:
        raise ValueError(f"{faults.name} lists no problem that can be used")
    return dict(counts)


def read_cases(path: Path) -> list[Case]:
    """Of a file that has no faulty line."""

    def refuse(fault: str) -> None:
        raise RuntimeError(fault)

    return list(read(path, refuse))
