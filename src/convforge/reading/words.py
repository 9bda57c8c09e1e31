"""Numbers as command lines and lists write them."""

import re
from collections.abc import Iterable


def shown(text: str) -> str:
    return repr(text[:40])


def whole(name: str, text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise ValueError(f"{name} is {shown(text)}; expected a whole number")
    return int(text)


def real(name: str, text: str) -> float:
    if not re.fullmatch(r"[-+]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        raise ValueError(f"{name} is {shown(text)}; expected a number")
    return float(text)


def lengths(name: str, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,18}( *[xX] *[0-9]{1,18})*", text):
        raise ValueError(f"{name} is {shown(text)}; expected a whole number, or one for each axis as in 71x71")
    return tuple(map(int, text.lower().split("x")))


def one_of(name: str, text: str, known: Iterable[object]) -> str:
    if text not in (names := list(map(str, known))):
        raise ValueError(f"{name} is {shown(text)}; expected one of {', '.join(names)}")
    return text
