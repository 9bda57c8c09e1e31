"""Find the command lines in a line of text, and split them into words as a shell would."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from . import ck, miopen

NAMES = ("MIOpenDriver", "ckProfiler", "convforge ")
PROGRAM = re.compile(
    r"""(?:(?P<miopen>MIOpenDriver|convforge miopen)|ckProfiler|convforge ck)(?:\.exe)?\\?["']?,?\s+"""
    r"""(?P<quote>\\?["'])?(?P<operation>\w*)(?:(?P=quote),?)?"""
)
# Without its program, a command starts its line, perhaps after a prompt or a number. A tail has no operation either.
_BARE = re.compile(
    r"""[\s"'$%>]*+(?:(?:[0-9]+[\s:]+)?"""
    rf"""(?P<operation>(?P<miopen>{"|".join(miopen.BASES)})(?=\s+["']?[-\\])|(?:{"|".join(ck.OPERATIONS)})(?!\S))|"""
    r"""(?=[123](?:\s++-?[0-9]++){7,}+[\s",]*+(?:[#;&|\\]|$)))"""
)
_LOGGED = re.compile(r"Command\[(\w+)\]")
_ESCAPED_FLAG = re.compile(r"""-(?:\\([#$&!~^%@])|(["'])([#$&!~^%@])\2)""")
_WORD = re.compile(
    r"""\s*(?:(?:[0-9&]?>>?|<)(?:&[0-9]|\s*[^\s;|&]+)"""  # a redirection
    r"""|(?<!\S)\\?(?P<quote>""|["'])(?P<quoted>[^"']+?)\\?(?P=quote),?"""
    r"""|(?P<bare>(?!\#)(?:(?!MIOpen\()[^\s"'`;|&<>)\]]|(?<=-)&)+))"""
)
_FOLDER = re.compile(r"""(?<![^\s;&|"'\]])[^\s;&|"'\]]*[/\\]$""")
_NEXT = re.compile(r"[;&|]+")
_FLAG = re.compile(r"""\s["']?--?[A-Za-z]""")


class Invocation(NamedTuple):
    program: str  # "miopen", "ck", or "tail" for Composable Kernel's problem alone
    operation: str
    words: tuple[str, ...]
    logged_by: str  # the function of MIOpen's that wrote the line, if one did
    fault: str | None = None


@functools.lru_cache(maxsize=1 << 15)  # a log repeats itself
def _split(text: str) -> tuple[tuple[str, ...], str]:
    """The words at the start of `text`, and what follows them."""
    text, at = _ESCAPED_FLAG.sub(lambda found: f"-{found[1] or found[3]}", text), 0
    words: list[str] = []
    while found := _WORD.match(text, at):
        at, quoted = found.end(), found["quoted"]
        if quoted:
            words += quoted.split() if quoted.startswith("-") else [quoted]
        elif found["bare"] and (word := found["bare"].rstrip(",\\")):
            words.append(word)
    return tuple(words), text[at:].lstrip()


def _invocation(found: re.Match[str], rest: str, logged_by: str) -> tuple[Invocation | None, str]:
    """None for prose. The text that is left over comes second."""
    operation, (words, left) = found["operation"], _split(rest)
    program = "miopen" if found["miopen"] else "tail" if operation is None else "ck"
    known = program == "tail" or operation in (miopen.BASES if program == "miopen" else ck.OPERATIONS)
    quoted = left.startswith(("'", '"'))
    if (not words and quoted) or not (known or (words and re.match("-[^-]|--[a-z]+_|[0-9]", words[0]) and words[1:])):
        return None, left
    if left.startswith("MIOpen(") and program == "miopen" and len(words) % 2:  # the next line's thread
        words = words[:-1]
    fault = "its quotes do not pair" if quoted and _FLAG.search(_NEXT.split(left)[0]) else None
    return Invocation(program, operation or "", words, logged_by, fault), left


def invocations(line: str) -> Iterator[Invocation]:
    if line.lstrip().startswith("#"):
        return
    programs = list(PROGRAM.finditer(line)) if any(name in line for name in NAMES) else []
    before = ""
    for found, following in zip([None, *programs], [*programs, None], strict=True):
        text = line[found.end() if found else 0 : following.start() if following else None]
        text = _FOLDER.sub("", text) if following else text
        logged = _LOGGED.search(before.replace(" ", ""))  # a wrapped line may have gained a blank anywhere
        if found is None and (found := _BARE.match(text)):
            text = text[found.end() :]
        while found:
            invocation, text = _invocation(found, text, logged[1] if logged else "")
            if invocation:
                yield invocation
                if "#" in _NEXT.split(text)[0]:
                    return
            if found := (separator := _NEXT.search(text)) and _BARE.match(text, separator.end()):
                text, logged = text[found.end() :], None
        before = text
