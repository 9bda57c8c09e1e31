"""A layer as a row of a benchmark list, and the reader of such lists."""

import csv
import dataclasses
import math
import re
from dataclasses import dataclass
from pathlib import Path

DEFAULT_LIST = Path(__file__).with_name("conv-benchmark.csv")
POOL_LIST = Path(__file__).with_name("pool-benchmark.csv")
DTYPES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "int8": "int8",
    "uint8": "uint8",
    "fp8": "float8_e4m3fn",
    "bf8": "float8_e5m2",
}
DIRECTIONS = ("forward", "backward_data", "backward_weight")


@dataclass(frozen=True)
class Case:
    """`c` and `k` count the channels of all groups. A pool's window is its `filter`."""

    family: str
    name: str
    dtype: str
    n: int
    c: int
    k: int
    groups: int
    input: tuple[int, ...]
    filter: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad_left: tuple[int, ...]
    pad_right: tuple[int, ...]

    @property
    def output(self) -> tuple[int, ...]:
        axes = zip(self.input, self.filter, self.stride, self.dilation, self.pad_left, self.pad_right, strict=True)
        return tuple(
            (size + left + right - (taps - 1) * gap - 1) // step + 1 for size, taps, step, gap, left, right in axes
        )

    @property
    def window(self) -> str:
        axes = {name: "x".join(map(str, getattr(self, name))) for name in ("input", "filter", "stride", "dilation")}
        pads = dict.fromkeys("x".join(map(str, side)) for side in (self.pad_left, self.pad_right))
        return f"{', '.join(map(' '.join, axes.items()))}, padding {' and '.join(pads)}"

    def terms(self, direction: str) -> int:
        """The length of one result's sum."""
        if direction == "backward_weight":
            return self.n * math.prod(self.output)
        return (self.c if direction == "forward" else self.k) // self.groups * math.prod(self.filter)


COLUMNS = tuple(field.name for field in dataclasses.fields(Case))


def _numbers(column: str, text: str, least: int) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,10}( *[xX] *[0-9]{1,10})*", text):
        raise ValueError(f"{column} is {text[:40]!r}; expected a whole number, or one for each axis as in 71x71")
    numbers = tuple(map(int, text.lower().split("x")))
    if min(numbers) < least:
        raise ValueError(f"{column} is {text!r}; expected at least {least}")
    return numbers


def parse_case(row: dict[str, str]) -> Case:
    """Every column but `input` may give one number for all axes."""
    if row["dtype"].lower() not in DTYPES:
        raise ValueError(f"dtype is {row['dtype'][:40]!r}; expected one of {', '.join(DTYPES)}")
    numbers = {column: _numbers(column, row[column], int(not column.startswith("pad"))) for column in COLUMNS[3:]}
    rank = len(numbers["input"])
    if rank > 3:
        raise ValueError(f"input is {row['input']!r}; expected 1 to 3 axes")
    for column, values in numbers.items():
        if len(values) not in (1, rank if column in COLUMNS[7:] else 1):
            raise ValueError(
                f"{column} is {row[column]!r}; expected one number" + f", or {rank}" * (column in COLUMNS[7:])
            )
    n, c, k, groups = (numbers[column][0] for column in COLUMNS[3:7])
    if c % groups or k % groups:
        raise ValueError(f"groups is {groups}; expected a divisor of both c ({c}) and k ({k})")
    axes = (numbers[column] * (rank // len(numbers[column])) for column in COLUMNS[7:])
    case = Case(row["family"], row["name"], row["dtype"].lower(), n, c, k, groups, *axes)
    if min(case.output) < 1:
        raise ValueError(f"filter is {row['filter']!r}; expected one that fits the padded input")
    return case


def read_cases(path: Path, pooling: bool = False) -> list[Case]:
    """A list of pools needs no `k` and no `groups`."""
    needed = [column for column in COLUMNS if not (pooling and column in ("k", "groups"))]
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    header = [name.lower() for name in rows[0][1]] if rows else []
    if faulty := [column for column in needed if header.count(column) != 1]:
        raise ValueError(f"{path}: the header must name each of {', '.join(faulty)} once, separated by commas")
    cases = []
    for line, cells in rows[1:]:
        try:
            if len(cells) < len(header) - header.count("") or any(cells[len(header) :]):
                raise ValueError(f"there are {len(cells)} cells; expected {len(header)}")
            row = dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))
            cases.append(parse_case(row | {"k": row["c"], "groups": "1"} if pooling else row))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    if not cases:
        raise ValueError(f"{path} lists no problem")
    return cases
