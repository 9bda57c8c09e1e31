"""What a line of a list or a log amounts to."""

import functools
import re
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from ..cases import DIRECTIONS, Case
from . import ck, miopen, records
from .shell import Invocation, invocations

_COUNT = re.compile(r" +([0-9]+) ")
_COUNT_WIDTHS = (4, 7)  # to which BSD's and GNU's uniq pad


class Calls(NamedTuple):
    case: Case
    directions: tuple[str, ...]
    each: int  # in every one of them


class Foreign(NamedTuple):
    """An operation that convforge does not run."""

    operation: str


Entry: TypeAlias = Calls | Foreign | str  # a string says why the line cannot be used


@functools.lru_cache(maxsize=1 << 15)
def _entry(invocation: Invocation) -> Entry:
    program, operation, words, logged_by, fault = invocation
    if program != "tail" and operation not in (miopen.BASES if program == "miopen" else ck.OPERATIONS):
        return Foreign(operation)
    if fault:
        return fault
    try:
        if program == "miopen":
            case, directions, _ = miopen.parse(operation, words, bool(logged_by))
        elif program == "ck":
            command = ck.parse(operation, words)
            case, directions = ck.plainly_named(command.case), () if command.lists else (command.direction,)
        else:
            case, directions = ck.parse_tail(words), DIRECTIONS
    except ValueError as error:
        return str(error)
    return Calls(replace(case, family=case.op, name=case.summary), directions, int("Find" not in logged_by))


def _is_tail(text: str) -> bool:
    return any(each.program == "tail" and isinstance(_entry(each), Calls) for each in invocations(text))


def count_of(line: str) -> re.Match[str] | None:
    """The one that `uniq -c` has put in front. A bare tail starts with a number too, and may be indented as far."""
    if not (found := _COUNT.match(line)) or found.end() - 1 not in _COUNT_WIDTHS:
        return None
    return None if _is_tail(line) and not _is_tail(line[found.end() :]) else found


def entries_of(line: str) -> tuple[Entry, ...]:
    """One for each command on the line."""
    if records.START.match(line):
        try:
            return tuple(Calls(case, (direction,), calls) for case, direction, calls in records.parse(line))
        except ValueError as error:
            return (str(error),)
    if not (counted := count_of(line)):
        return tuple(map(_entry, invocations(line)))
    if _is_tail(line):
        return (f"{counted[1]} may be a count of uniq -c or the problem's NDim; give the problem its G, or no indent",)
    return tuple(map(_entry, invocations(line[counted.end() :])))
