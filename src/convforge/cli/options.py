"""What the commands share: their options, the reading of their file, and their exit codes."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..cases import DIRECTIONS, DTYPES
from ..reading import listing
from ..reading.words import one_of, shown

FILE_HELP = "A CSV list, a saved usage, or a log with lines of MIOpenDriver or Composable Kernel. - is standard input."


def option(text: str, *names: str) -> typer.models.OptionInfo:
    return typer.Option(*names, help=text)


File = Annotated[Path, typer.Argument(help=FILE_HELP)]
Families = Annotated[list[str] | None, option("Only these families; in a log, an op is one. May be repeated.")]
Directions = Annotated[list[str] | None, option(f"{', '.join(DIRECTIONS)}. May be repeated; all by default.")]
Precision = Annotated[str | None, option("ieee or tf32, for fp32. By default, PyTorch's setting.")]
Device = Annotated[str | None, option("Such as cuda:1 or cpu. By default, the GPU if there is one.")]


@contextmanager
def exit_codes() -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        typer.echo(f"FAILED: {error}", err=True)
        raise typer.Exit(1) from None
    except BrokenPipeError:  # as under `head`; Typer ends quietly
        raise
    except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
        if (
            isinstance(error, RuntimeError) and type(error).__name__ != "OutOfMemoryError"
        ):  # PyTorch's, not imported here
            raise
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


def chosen(name: str, given: list[str] | None, known: tuple[str, ...]) -> tuple[str, ...]:
    names = [word.strip() for entry in given or () for word in entry.split(",")]
    if unknown := [word for word in names if word not in known]:
        raise ValueError(f"{name} is {unknown[0]!r}; expected one of {', '.join(known)}")
    return tuple(dict.fromkeys(names)) or known


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch("([0-9]{1,6})/([0-9]{1,6})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise ValueError(f"shard is {shown(text)}; expected a part and the number of parts, from 0/4 to 3/4 for four")
    return int(found[1]), int(found[2])


def read_problems(file: Path, families: list[str] | None = None, dtype: str | None = None) -> listing.Counts:
    counts = listing.read(file, lambda fault: typer.echo(fault, err=True))
    wanted = chosen("family", families, tuple(dict.fromkeys(case.family for case in counts)))
    kept: listing.Counts = {}
    for case in (case for case in counts if case.family in wanted):
        typed = replace(case, dtype=one_of("dtype", dtype, DTYPES), types=None) if dtype else case
        kept.setdefault(typed, Counter()).update(counts[case])
    return kept


def require_writable(path: Path | None, *others: Path | None) -> None:
    """Found out before the work, and without touching the file."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{path} cannot be written")
    if any(other and other.resolve() == path.resolve() for other in others):
        raise ValueError(f"{path} is named twice; writing it would lose the other")
