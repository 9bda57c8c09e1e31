"""Put together the commands that a terminal has wrapped, or that a script continues on the next line.

A terminal may break a line inside a word, and a copy may drop the blank at a break. So each break is tried both ways,
and a command is taken only if it parses in exactly one.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from . import ck, miopen
from .calls import Calls, Entry, count_of, entries_of
from .shell import NAMES, PROGRAM

MAX_BREAKS = 8  # without a mark; each doubles the ways to try

Entries: TypeAlias = tuple[Entry, ...]

_MARK = re.compile(r"(?:\\| \^| `)\s*$")  # of sh, cmd and PowerShell
_FLAG = r"""["']?(?:--[a-z][\w-]*|-[A-Za-z_!@#$%^&~])(?=["'\s]|$)"""
# The end of a word, a value, any numbers, and then a flag or the end of the command.
_ARGUMENTS = re.compile(r"""\s*(?:[\w.,-]+(?:\s+|$)){0,2}(?:(?:[0-9]+|all)\b\s*)*+(?:["']?-|[|>;&#"]|$)""")
_FLAG_FIRST = re.compile(rf"[\s0-9]*(?<!\S){_FLAG}")
_WRAPPED = "it seems to go on in the next line, {}. Put it on one line"


def _parses(entries: Entries) -> bool:
    return bool(entries) and not any(isinstance(entry, str) for entry in entries)


def _joined(text: str, line: str) -> list[str]:
    last, first = text[-1:], line[:1]
    if last.isspace() or first.isspace():
        return [text + line]
    after_a_number = re.search(r"\s[0-9]+$", text[-24:]) and not re.match(r"[0-9.,]|x[0-9]|x$", line)
    return [f"{text} {line}"] + [text + line] * (not after_a_number)


def _cuts_a_name(text: str, line: str) -> bool:
    """Whether a program or its operation is spelled across the break."""
    for joined in _joined(end := text[-64:], line[:64]):
        found = PROGRAM.search(joined)
        if found and found.start() < len(end) < found.end():
            if found["operation"] in miopen.BASES or found["operation"] in ck.OPERATIONS:
                return True
    return False


class _Command:
    """A line, and those after it that may belong to it."""

    def __init__(self, number: int, line: str) -> None:
        self.lines = [(number, line)]
        self.texts = [line]  # each way to join the lines
        self.readings = [{entries_of(line)}]  # of the first line, of the first two, and so on

    def takes(self, line: str) -> bool:
        text, started = self.texts[0], any(self.readings[-1])
        if not line.strip() or len(self.lines) > MAX_BREAKS:
            return False
        if not started:
            in_prefix = "Command[" in (text[-64:] + line[:9]).replace(" ", "") and not count_of(line)
            return (in_prefix and "MIOpen(" not in line) or _cuts_a_name(text, line)
        if not _ARGUMENTS.match(line):
            return False
        if not (entries := entries_of(line)) or text.rstrip().endswith(" -m"):  # whose value is an operation's name
            return True
        # Otherwise only what passes for a bare tail may be a command and also the rest of one.
        return not re.search("[A-Za-z]", line) and not (_parses(entries) and any(map(_parses, self.readings[-1])))

    def add(self, number: int, line: str) -> None:
        self.lines.append((number, line))
        self.texts = [joined for text in self.texts for joined in _joined(text, line)]
        self.readings.append(set(map(entries_of, self.texts)))

    def resolve(self) -> tuple[int, Entries]:
        """How many of the lines are the command's, and what it means."""
        if len(self.lines) == 1:
            return 1, next(iter(self.readings[0]))
        rest = [line for _, line in self.lines[1:]]
        needed = max((i + 2 for i, line in enumerate(rest) if _FLAG_FIRST.match(line)), default=1)
        sound = [[each for each in readings if _parses(each)] for readings in self.readings]
        known = [[each for each in found if isinstance(each[-1], Calls)] for found in sound]
        sound = known if any(known) else sound  # a name that is cut or run on passes for another operation's
        count = max((i + 1 for i, found in enumerate(sound) if found), default=0)
        if count < needed:
            return needed, entries_of(" ".join(line for _, line in self.lines[:needed]))
        if len(sound[count - 1]) > 1:
            return count, (_WRAPPED.format("and the break may or may not lie inside a number"),)
        if count > 1:
            lines, (entries,) = [line for _, line in self.lines[:count]], sound[count - 1]
            flags = [set(re.findall(r"(?<!\S)-[A-Za-z](?=\s)", line)) for line in lines]
            if len(entries) == 1 and any(a & b for a, b in itertools.combinations(flags, 2)):
                return count, (_WRAPPED.format("which repeats some of its flags"),)
            evident = re.search(_FLAG, lines[-1]) or (count > 2 and len(lines[0]) == len(lines[-2]))
            if not evident and sound[count - 2] not in ([], [entries]):
                return count, (_WRAPPED.format("but is also whole without it"),)
        return count, sound[count - 1][0]


def _continued(lines: Iterable[tuple[int, str]], most: int) -> Iterator[tuple[int, str]]:
    """With a shell's continued lines joined, up to about `most` characters."""
    lines = iter(lines)
    for number, line in lines:
        if _MARK.search(line[-64:]) and (any(name in line for name in NAMES) or entries_of(line)):
            while (mark := _MARK.search(line, max(len(line) - 64, 0))) and len(line) < most:
                following = next(lines, (0, ""))[1].removeprefix("> ")
                line = line[: mark.start()] + " " * (mark[0][0] == " " or following.startswith("-")) + following
        yield number, line


def commands(lines: Iterable[tuple[int, str]], most: int) -> Iterator[tuple[int, str, Entries]]:
    """The number and the first line of each command, and its entries."""
    source = _continued(lines, most)
    back: list[tuple[int, str]] = []  # lines that were read, but turned out not to belong to the command before them
    while first := back.pop() if back else next(source, None):
        command = _Command(*first)
        while (item := back.pop() if back else next(source, None)) and command.takes(item[1]):
            command.add(*item)
        count, entries = command.resolve()
        back += reversed(command.lines[count:] + ([item] if item else []))
        if entries:
            yield *first, entries
