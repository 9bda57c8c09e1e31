"""A log's entries, with the counts that `uniq -c` puts in front of its lines."""

import re
from collections.abc import Iterable, Iterator

from .calls import Calls, Entry, count_of
from .wrapping import commands

_NUMBER = re.compile(r"(\s*)([0-9]{1,12}) ")


class _Numbers:
    """Those in front of the lines. A padded one is a count. One that is not padded may be a count that fills the
    column, or a process id, and only the whole log tells which."""

    def __init__(self) -> None:
        self.width = 0  # of the padded ones, if there are any
        self.unpadded: dict[Calls, str] = {}
        self.repeated = False  # uniq leaves a line only once
        self.first: tuple[int, str] | None = None
        self.first_without_miopen: tuple[int, str] | None = None  # MIOpen itself writes a thread before its name

    def note(self, number: int, found: re.Match[str], entries: Iterable[Entry]) -> None:
        for calls in (entry for entry in entries if isinstance(entry, Calls) and entry.each and found[2] != "1"):
            self.repeated |= calls in self.unpadded
            self.unpadded[calls], self.first = found[2], self.first or (number, found[2])
            if not found.string.startswith("MIOpen(", found.end()):
                self.first_without_miopen = self.first_without_miopen or (number, found[2])

    def settle(self) -> Iterator[tuple[int, Entry]]:
        if self.width and not self.repeated and all(len(digits) >= self.width for digits in self.unpadded.values()):
            yield from ((0, calls._replace(each=int(digits) - 1)) for calls, digits in self.unpadded.items())
        elif doubtful := self.first if self.width else self.first_without_miopen:
            yield doubtful[0], f"{doubtful[1]} is not padded as a count of uniq -c is, so each such line counts once"


def entries(lines: Iterable[tuple[int, str]], most: int) -> Iterator[tuple[int, Entry]]:
    """Each with its line's number. A continued line may have `most` characters."""
    numbers = _Numbers()
    for number, line, found in commands(lines, most):
        count = 1
        if counted := count_of(line):
            count, numbers.width = int(counted[1]), counted.end() - 1
        elif (prefix := _NUMBER.match(line)) and re.match("[^ ].*[A-Za-z]", line.partition("#")[0][prefix.end() :]):
            numbers.note(number, prefix, found)
        for entry in found:
            yield number, entry._replace(each=entry.each * count) if isinstance(entry, Calls) else entry
    yield from numbers.settle()
