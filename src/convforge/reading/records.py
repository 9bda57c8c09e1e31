"""The lines of JSON that `convforge list` prints and `usage.save` writes."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..cases import DIRECTIONS, DTYPES, NORMS, POOLS, TENSOR_OPS, WINDOW, Case, Link, standard_layouts
from .words import one_of, shown

START = re.compile(r"""\s*\{\s*"(?:op|bias|c)"\s*:""")  # the last two come first once a tool has sorted the keys

_OPS = ("conv", "conv_transpose", *POOLS, *NORMS, "tensor_op")
_WORDS = {"precision": ("ieee", "tf32"), "index_mode": ("image", "window", "buffer"), "operator": TENSOR_OPS}
_LINK = re.compile(r"(\w+)(?:\((.+)\))?")


def _typed(key: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        expected = {int: "a whole number", str: "text", bool: "true or false", list: "a list", dict: "an object"}[kind]
        raise ValueError(f"{key} is {'missing' if value is None else shown(json.dumps(value))}; expected {expected}")
    return value


def _several(key: str, value: Any, kind: type, *lengths: int) -> tuple[Any, ...]:
    if len(_typed(key, value, list)) not in lengths:
        raise ValueError(f"{key} has {len(value)} entries; expected {' or '.join(map(str, lengths))}")
    return tuple(_typed(f"an entry of {key}", entry, kind) for entry in value)


def _link(text: str) -> Link:
    if not (found := _LINK.fullmatch(text)):
        raise ValueError(f"epilogue holds {shown(text)}; expected an operation such as clamp(0, 6)")
    return Link(found[1], tuple(map(float, found[2].split(","))) if found[2] else ())


def _optional(key: str, value: Any, op: str, rank: int) -> Any:
    if key in _WORDS:
        return one_of(key, _typed(key, value, str), _WORDS[key])
    match key:
        case "layouts":
            names = _several(key, value, str, 3 if op.startswith("conv") else 1)
            return None if names == standard_layouts(op, rank, last=True) else names
        case "bias":
            return _typed(key, value, bool) or None
        case "count_include_pad" | "training":
            return _typed(key, value, bool)
        case "output_padding":
            return _several(key, value, int, rank)
        case "types":
            return tuple(one_of(key, name, DTYPES) for name in _several(key, value, str, 3))
        case "casts" if len(_typed(key, value, list)) == 3:
            return tuple(name and one_of(key, _typed(key, name, str), DTYPES) for name in value)
        case "strides" if len(_typed(key, value, list)) == 4:
            return tuple(each and _several(key, each, int, rank + 2) for each in value)
        case "epilogue":
            return tuple(map(_link, _several(key, value, str, *range(1, 9))))
    raise ValueError(f"{shown(key)} is not a key of a problem, or has too few or too many entries")


def parse(line: str) -> Iterator[tuple[Case, str, int]]:
    """The problem, with each direction and its calls."""
    try:
        record = json.loads(line)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError("it starts as a problem in JSON, but is cut short or damaged") from None
    op = one_of("op", _typed("op", record.pop("op", None), str), _OPS)
    dtype = one_of("dtype", _typed("dtype", record.pop("dtype", None), str), DTYPES)
    n, c = (_typed(key, record.pop(key, None), int) for key in "nc")
    k = _typed("k", record.pop("k", None), int) if "conv" in op else c
    groups = _typed("groups", record.pop("groups", None), int) if "conv" in op or op == "group_norm" else 1
    rank = len(lengths := _several("input", record.pop("input", None), int, 1, 2, 3))
    if op in ("tensor_op", *NORMS):
        record = {key: [int(not key.startswith("pad"))] * rank for key in WINDOW} | record
    window: Any = [_several(key, record.pop(key, None), int, rank) for key in WINDOW]
    counts = _typed("count", record.pop("count", None), dict)
    rest = {key: _optional(key, value, op, rank) for key, value in record.items()}
    case = replace(Case(op, "", dtype, n, c, k, groups, lengths, *window), op=op, **rest).checked()
    for direction, calls in counts.items():
        if _typed(f"the count of {one_of('a direction', direction, case.directions)}", calls, int) < 0:
            raise ValueError(f"the count of {direction} is {calls}; expected none below 0")
    for direction in DIRECTIONS:
        if direction in (counts or case.directions):
            yield replace(case, name=case.summary), direction, counts.get(direction, 0)
