"""The rows of a CSV list of layers."""

import re
from dataclasses import replace

from ..cases import DTYPES, POOLS, WINDOW, Case
from .words import lengths, one_of

COLUMNS = ("family", "name", "dtype", "n", "c", "k", "groups", "input", *WINDOW)
_CONV_ONLY = ("k", "groups")


def parse_case(row: dict[str, str]) -> Case:
    """Every column after `input` may give one number for all axes."""
    dtype = one_of("dtype", row["dtype"].lower(), DTYPES)
    numbers = {column: lengths(column, row[column]) for column in COLUMNS[3:]}
    if (rank := len(numbers["input"])) > 3:
        raise ValueError(f"input is {row['input']!r}; expected 1 to 3 axes")
    for column, values in numbers.items():
        if len(values) not in (1, rank if column in COLUMNS[7:] else 1):
            raise ValueError(f"{column} is {row[column]!r}; expected one number" + f", or {rank}" * (column in WINDOW))
    n, c, k, groups = (numbers[column][0] for column in COLUMNS[3:7])
    axes = {column: numbers[column] * (rank // len(numbers[column])) for column in COLUMNS[7:]}
    return Case(row["family"], row["name"], dtype, n, c, k, groups, **axes).checked()  # type: ignore[arg-type]


def is_header(line: str) -> bool:
    """With any separator, so that a wrong one can be named."""
    return len({cell.strip(' "\n') for cell in re.split("[,;\t]", line.lower())} & set(COLUMNS)) >= 5


def parse_header(cells: list[str]) -> list[str]:
    """A list of pools has neither `k` nor `groups`."""
    header = [cell.strip().lower() for cell in cells]
    needed = [column for column in COLUMNS if column not in _CONV_ONLY or set(_CONV_ONLY) & set(header)]
    if faulty := [column for column in needed if header.count(column) != 1]:
        raise ValueError(f"the header must name each of {', '.join(faulty)} once, separated by commas")
    return header


def parse_row(header: list[str], cells: list[str]) -> list[Case]:
    """A pool's row stands for its maximum and its average."""
    cells = [cell.strip() for cell in cells]
    if len(cells) < len(header) - header.count("") or any(cells[len(header) :]):
        raise ValueError(f"there are {len(cells)} cells; expected {len(header)}")
    row = dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))
    if "k" in header:
        return [parse_case(row)]
    return [as_pool(parse_case(row | {"k": row["c"], "groups": "1"}), op) for op in POOLS]


def as_pool(case: Case, op: str) -> Case:
    """With PyTorch's defaults."""
    maximum = op == "max_pool"
    return replace(case, op=op, index_mode="image" if maximum else None, count_include_pad=None if maximum else True)
