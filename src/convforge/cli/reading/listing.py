"""Read a CSV list, or a log with command lines in it, and count the calls of each distinct problem."""

import collections
import csv
import functools
import io
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TextIO, TypeAlias

from ..cases import DIRECTIONS, Case
from . import ck, miopen, table

MAX_LINE = 1 << 16  # characters
_TOO_LONG = f"it is longer than {MAX_LINE:,} characters"
_TITLE_LINES = 20  # may come before a CSV header

Counts: TypeAlias = dict[Case, collections.Counter[str]]  # a direction that is only named counts 0
Report: TypeAlias = Callable[[str], None]

_PROGRAM = re.compile(r"""(?:(MIOpenDriver)|ckProfiler)(?:\.exe)?["']?\s+(\w+)(.*)""")
# Without its program, a command starts its line. A tail has no operation either.
_BARE = re.compile(
    r"""[\s"$%>]*+(?:"""
    rf"(?P<miopen>{'|'.join(miopen.BASES)})(?=\s+-)|(?P<ck>{'|'.join(ck.OPERATIONS)})(?!\S)|"
    r"""(?P<tail>)(?=[123](?:\s++-?[0-9]++){7,}+[\s",;]*+(?:#|$)))"""
)
_LOGGED = re.compile(r"Command \[(\w+)\]")
# Where the shell, a comment, a colour code or a spreadsheet's quoting takes over.
_END = re.compile(r"""\s(?:[0-9&]?[<>]|[|&#])|[;"`\x1b]""")


class Calls(NamedTuple):
    case: Case
    directions: tuple[str, ...]
    each: int  # in every one of them


@functools.lru_cache(maxsize=1 << 15)  # a log repeats itself
def _command(kind: str, operation: str, rest: str, logged_by: str) -> Calls | str:
    """The calls, or why there are none."""
    words = _END.split(rest, 1)[0].rstrip().rstrip(",").split()
    try:
        if kind == "miopen":
            case, directions, _ = miopen.parse(operation, words, bool(logged_by))
        elif kind == "ck":
            command = ck.parse(operation, words)
            case, directions = ck.plainly_named(command.case), () if command.only_lists else (command.direction,)
        else:
            case, directions = ck.parse_tail(words), DIRECTIONS
    except ValueError as error:
        return str(error)
    return Calls(replace(case, family=case.op, name=case.summary), directions, int("Find" not in logged_by))


def _calls(line: str) -> Calls | str | None:
    """None for a line that is no command."""
    if line.lstrip().startswith("#"):
        return None
    if ("MIOpenDriver" in line or "ckProfiler" in line) and (found := _PROGRAM.search(line)):
        is_miopen, operation, rest = found.groups()
        if operation not in (miopen.BASES if is_miopen else ck.OPERATIONS) and not re.match(r"\s+[-0-9]", rest):
            return None  # prose
        logged = _LOGGED.search(line, 0, found.start())
        return _command("miopen" if is_miopen else "ck", operation, rest, logged[1] if logged else "")
    if found := _BARE.match(line):
        return _command(kind := str(found.lastgroup), found[kind], line[found.end() :], "")
    return None


def _lines(file: TextIO) -> Iterator[str]:
    """Of a longer line, only the first `MAX_LINE` characters are kept."""
    while line := file.readline(MAX_LINE):
        rest = line
        while len(rest) == MAX_LINE and not rest.endswith("\n"):
            rest = file.readline(MAX_LINE)
        yield line


def _in_log(lines: Iterable[str]) -> Iterator[tuple[int, Calls | str]]:
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        while line.endswith(" \\\n") and len(line) < MAX_LINE and _calls(line):  # a shell's continued line
            line = line[:-2] + next(numbered, (0, ""))[1]
        if calls := _calls(line):
            yield number, calls if len(line) < MAX_LINE else _TOO_LONG


def _in_table(lines: Iterable[str], skipped: int) -> Iterator[tuple[int, Calls | str]]:
    rows = csv.reader((line if len(line) < MAX_LINE else "\0" for line in lines), skipinitialspace=True)
    header = table.parse_header(next(rows))
    for cells in rows:
        try:
            if cells == ["\0"]:  # what is left of the line might pass for a row
                raise ValueError(_TOO_LONG)
            if "\ufffd" in (text := "".join(cells)):
                raise ValueError("it is not UTF-8 text; save the file as CSV UTF-8")
            for case in table.parse_row(header, cells) if text.strip() and not text.startswith("#") else ():
                yield skipped + rows.line_num, Calls(case, case.directions, 1)
        except ValueError as error:
            yield skipped + rows.line_num, str(error)


def _entries(file: TextIO) -> Iterator[tuple[int, Calls | str]]:
    first = list(itertools.islice(lines := _lines(file), _TITLE_LINES))
    if first and first[0].count("\0") > len(first[0]) // 4:
        raise ValueError("it is not UTF-8 text, but perhaps UTF-16 or a workbook; save it as UTF-8")
    start = next((i for i, line in enumerate(first) if table.is_header(line) or _calls(line)), None)
    if start is not None and not _calls(first[start]):
        return _in_table(itertools.chain(first[start:], lines), start)
    return _in_log(itertools.chain(first, lines))


def read(path: Path, report: Report) -> Counts:
    """`path` may be "-" for standard input. Lines that cannot be used go to `report`."""
    counts: Counts = collections.defaultdict(collections.Counter)
    piped = str(path) == "-"
    name = "standard input" if piped else str(path)
    with io.TextIOWrapper(sys.stdin.buffer if piped else path.open("rb"), "utf-8-sig", "replace") as file:
        try:
            for number, calls in _entries(file):
                if isinstance(calls, str):
                    report(f"{name}, line {number}: {calls}")
                elif calls.directions:
                    own = counts[calls.case]
                    for direction in calls.directions:
                        own[direction] += calls.each
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{name}: {error}") from None
    if not counts:
        raise ValueError(f"{name} lists no problem that can be used")
    return dict(counts)


def read_cases(path: Path) -> list[Case]:
    """Of a file that has no faulty line."""

    def refuse(fault: str) -> None:
        raise RuntimeError(fault)

    return list(read(path, refuse))
