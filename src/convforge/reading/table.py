"""The rows of a CSV list of layers."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

from ..cases import DTYPES, NORMS, POOLS, WINDOW, Case
from .calls import Calls, Entry
from .words import lengths, one_of, shown

COLUMNS = ("family", "name", "dtype", "n", "c", "k", "groups", "input", *WINDOW)
NORM_COLUMNS = ("family", "name", "dtype", "n", "c", "norm_groups", "input")
_CONV_ONLY = ("k", "groups")
_REMARKS = re.compile("(note|remark|comment)s?")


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


def parse_norm(row: dict[str, str]) -> Case:
    """Its family is its operation."""
    op, ones = one_of("family", row["family"].lower(), NORMS), dict.fromkeys(WINDOW[:3], "1")
    case = parse_case(row | ones | dict.fromkeys(WINDOW[3:], "0") | {"k": row["c"], "groups": row["norm_groups"]})
    if case.groups > 1 and op != "group_norm":
        raise ValueError(f"there are {case.groups} groups; expected 1, since only group_norm has any")
    return replace(case, op=op, training=True if op == "batch_norm" else None)


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower())


def separator_of(line: str) -> str | None:
    """If the line is a header."""
    known = {each: len({*map(_column, line.split(each))} & {*COLUMNS}) for each in ",;\t" if line.count(each) >= 4}
    return next((each for each in sorted(known, key=known.__getitem__, reverse=True) if known[each] >= 5), None)


def parse_header(cells: list[str]) -> list[str]:
    """A list of pools has neither `k` nor `groups`, nor a column that might be one of them under another name."""
    header = list(map(_column, cells))
    known = (*COLUMNS, *NORM_COLUMNS)
    unknown = [column for column in header if column and column not in known and not _REMARKS.fullmatch(column)]
    needed = [column for column in COLUMNS if column not in _CONV_ONLY or unknown or set(_CONV_ONLY) & set(header)]
    needed = [*NORM_COLUMNS] if "norm_groups" in header else needed
    if faulty := [column for column in needed if header.count(column) != 1]:
        has = f"; it has {', '.join(map(shown, unknown[:5]))}, which a list of pools may not" * bool(unknown)
        raise ValueError(f"the header must name each of {', '.join(faulty)} once{has}")
    return header


def _plain(column: str, cell: str, separator: str) -> str:
    """A whole number without what a spreadsheet adds. Between commas, a point is decimal and a comma is not."""
    cell = unicodedata.normalize("NFKC", cell).lstrip("'").replace("\N{MULTIPLICATION SIGN}", "x")
    if scientific := re.fullmatch(r"([0-9])(?:[.,]([0-9]+))?[eE]\+?([0-9]{1,2})", cell):
        fraction, exponent = scientific[2] or "", int(scientific[3])
        if len(fraction) < exponent:
            raise ValueError(f"{column} is {shown(cell)}, which may be rounded; expected all of its digits")
        return cell if fraction[exponent:].strip("0") else scientific[1] + fraction[:exponent]
    decimal = re.fullmatch(r"([0-9]+)\.0*" if separator == "," else r"([0-9]+)[.,]0*", cell)
    grouped = (
        re.fullmatch(r"[1-9][0-9]{0,2}((?:[,.'\s][0-9]{3})+)", cell) if separator != "," or "." not in cell else None
    )
    axes = grouped and column in COLUMNS[7:] and not re.search(r"\D0", grouped[1])
    if grouped and (decimal or axes):
        other = decimal[1] if decimal else re.sub(r"\D", "x", cell)
        raise ValueError(f"{column} is {shown(cell)}, which may mean {other} or {_digits(cell)}; expected one of those")
    return decimal[1] if decimal else _digits(cell) if grouped else cell


def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def parse_row(header: list[str], cells: list[str], separator: str) -> list[Case]:
    """A pool's row stands for its maximum and its average."""
    cells = [cell.strip() for cell in cells]
    if len(cells) < len(header) - header.count("") or any(cells[len(header) :]):
        raise ValueError(f"there are {len(cells)} cells; expected {len(header)}")
    row = dict.fromkeys((*COLUMNS, *NORM_COLUMNS), "") | dict(zip(header, cells, strict=False))
    row |= {column: _plain(column, row[column], separator) for column in (*COLUMNS[3:], "norm_groups")}
    if "norm_groups" in header:
        return [parse_norm(row)]
    if "k" in header:
        return [parse_case(row)]
    return [as_pool(parse_case(row | {"k": row["c"], "groups": "1"}), op) for op in POOLS]


def entries(lines: Iterator[tuple[int, str]], separator: str) -> Iterator[tuple[int, Entry]]:
    """Of a header and its rows, each with the number of the line on which it starts."""
    numbers: list[int] = []  # of the lines of the row that is being read

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line + "\n"

    header = None
    for cells in csv.reader(texts(), delimiter=separator, skipinitialspace=True):
        (number, *more), numbers[:], text = numbers, [], "".join(cells).strip()
        try:
            if header is None:
                header = parse_header(cells)
            elif "\ufffd" in text:
                raise ValueError("it is not UTF-8 text; save the file as CSV UTF-8")
            elif text and not text.startswith("#"):
                yield from ((number, Calls(case, case.directions, 1)) for case in parse_row(header, cells, separator))
        except ValueError as error:
            yield number, f"{error}" + (f". A quote keeps the row open until line {more[-1]}" if more else "")
            if header is None:
                return


def as_pool(case: Case, op: str) -> Case:
    """With PyTorch's defaults."""
    maximum = op == "max_pool"
    return replace(case, op=op, index_mode="image" if maximum else None, count_include_pad=None if maximum else True)
