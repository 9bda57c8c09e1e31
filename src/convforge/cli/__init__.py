"""The `convforge` command. Each command imports its work late, so that `--help` does not wait for PyTorch."""

import enum
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from .cases import DEFAULT_LIST, DIRECTIONS, DTYPES, POOL_LIST, POOLS, TENSOR_OPS
from .reading import ck, listing, miopen, miopen_flags
from .reading.table import as_pool, parse_case
from .reading.words import one_of

app = typer.Typer(
    help="GPU convolution, pooling and tensor operations, with your own element-wise code fused in.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Suite(enum.StrEnum):
    CONV = "conv"
    FUSED = "fused"
    QUANTIZED = "quantized"
    POOL = "pool"
    TENSOR = "tensor"


_FILE = "A CSV list, or a log with lines of MIOpenDriver or Composable Kernel. - is standard input."
_VERBATIM = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def _option(text: str, *names: str) -> typer.models.OptionInfo:
    return typer.Option(*names, help=text)


File = Annotated[Path, typer.Argument(help=_FILE)]
Families = Annotated[list[str] | None, _option("Only these families; in a log, an op is one. May be repeated.")]
Directions = Annotated[list[str] | None, _option(f"{', '.join(DIRECTIONS)}. May be repeated; all by default.")]
Precision = Annotated[str | None, _option("ieee or tf32, for fp32. By default, PyTorch's setting.")]
Device = Annotated[str | None, _option("Such as cuda:1 or cpu. By default, the GPU if there is one.")]


@contextmanager
def _exit_codes() -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        typer.echo(f"FAILED: {error}", err=True)
        raise typer.Exit(1) from None
    except BrokenPipeError:  # as under `head`; Typer ends quietly
        raise
    except (ValueError, TypeError, OSError, MemoryError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


def _chosen(option: str, given: list[str] | None, known: tuple[str, ...]) -> tuple[str, ...]:
    names = [name.strip() for entry in given or () for name in entry.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{option} is {unknown[0]!r}; expected one of {', '.join(known)}")
    return tuple(dict.fromkeys(names)) or known


@app.command("run")
def run_one(
    op: Annotated[str, _option(f"conv, {', '.join(POOLS + TENSOR_OPS)}.")] = "conv",
    n: Annotated[str, _option("Batch size.", "--n", "-n")] = "128",
    c: Annotated[str, _option("Input channels, of all groups.", "--c", "-c")] = "192",
    k: Annotated[str, _option("Output channels, of all groups.", "--k", "-k")] = "256",
    groups: Annotated[str, _option("Groups.", "--groups", "-g")] = "1",
    input: Annotated[str, _option("1 to 3 lengths, such as 16x28x28.")] = "71x71",
    filter: Annotated[str, _option("One length, or one for each axis. So are the next four.")] = "3",
    stride: str = "2",
    dilation: str = "1",
    padding: Annotated[str, _option("On both sides, or on the left if --pad-right is given.")] = "1",
    pad_right: str | None = None,
    dtype: Annotated[str, _option(", ".join(DTYPES) + ".")] = "fp16",
    layouts: Annotated[
        str | None, _option("Of x, w and y, as NCHW,KCYX,NKHW; one for a pool. By default, channels last.")
    ] = None,
    alpha1: Annotated[float, _option("A tensor operation's factor on a; the value for set and scale.")] = 1,
    alpha2: Annotated[float, _option("Its factor on b.")] = 1,
    beta: Annotated[float, _option("Its factor on the old result.")] = 0,
    direction: Directions = None,
    precision: Precision = None,
    kernel: Annotated[str | None, _option("Force a candidate, or a family such as portable.")] = None,
    device: Device = None,
    verify: Annotated[bool, _option("Check the result before timing it.")] = True,
) -> None:
    """Verify and time one problem. The default is Composable Kernel's."""
    row = {"family": "", "name": "", "dtype": dtype, "n": n, "c": c, "k": k, "groups": groups, "input": input}
    row |= {"filter": filter, "stride": stride, "dilation": dilation}
    with _exit_codes():
        op = _chosen("op", [op], ("conv", *POOLS, *TENSOR_OPS))[0]
        case = parse_case(row | {"pad_left": padding, "pad_right": pad_right or padding})
        case = replace(case, layouts=tuple(name.strip() for name in layouts.upper().split(",")) if layouts else None)
        if op in TENSOR_OPS:
            case = replace(case, op="tensor_op", operator=op, scales=(alpha1, alpha2, beta))
        case = as_pool(case, op) if op in POOLS else case
        directions = _chosen("direction", direction, case.directions)
        from .jobs import job_for
        from .machine import choose_device
        from .run import run_jobs

        passed = run_jobs(
            [job_for(case, each, precision) for each in directions], choose_device(device), kernel, verify
        )
    raise typer.Exit(0 if passed else 1)


def _read(file: Path, families: list[str] | None = None, dtype: str | None = None) -> listing.Counts:
    counts = listing.read(file, lambda fault: typer.echo(fault, err=True))
    wanted = _chosen("family", families, tuple(dict.fromkeys(case.family for case in counts)))
    chosen: listing.Counts = {}
    for case in (case for case in counts if case.family in wanted):
        typed = replace(case, dtype=one_of("dtype", dtype, DTYPES), types=None) if dtype else case
        chosen.setdefault(typed, Counter()).update(counts[case])
    return chosen


def _require_writable(path: Path | None, *others: Path | None) -> None:
    """Found out before the work, and without touching the file."""
    if path and (
        path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise ValueError(f"{path} cannot be written")
    if path and any(other and other.resolve() == path.resolve() for other in others):
        raise ValueError(f"{path} is named twice; writing it would lose the other")


@app.command("list")
def list_problems(file: File = Path("-")) -> None:
    """Print each distinct problem once, as a line of JSON, with the count of its calls."""
    with _exit_codes():
        for case, count in _read(file).items():
            calls = {direction: count[direction] for direction in DIRECTIONS if count[direction]}
            typer.echo(json.dumps(case.record() | {"count": calls}))


@app.command("bench")
def run_suite(
    file: Annotated[Path | None, typer.Argument(help=_FILE, show_default="layers of real models")] = None,
    suite: Annotated[
        Suite, _option("The listed problems; or fused convolution, int8 and fp8, pooling, or tensor operations.")
    ] = Suite.CONV,
    family: Families = None,
    direction: Directions = None,
    dtype: Annotated[str | None, _option("Run every problem in this type.")] = None,
    precision: Precision = None,
    device: Device = None,
    as_json: Annotated[bool, _option("Print every measurement as JSON, in place of the table.", "--json")] = False,
    csv: Annotated[Path | None, _option("Write every measurement to this file.")] = None,
    plot: Annotated[Path | None, _option("Draw the speed-ups and a roofline into this PNG, SVG or PDF file.")] = None,
) -> None:
    """Time convforge beside PyTorch, after checking each result, and total the time of all calls."""
    with _exit_codes():
        _require_writable(csv, file)
        _require_writable(plot, file, csv)
        if plot:
            from .plot import draw, require_format

            require_format(plot)
        counts = _read(file or (POOL_LIST if suite is Suite.POOL else DEFAULT_LIST), family, dtype)
        directions = _chosen("direction", direction, DIRECTIONS)
        from ..problem.dtypes import resolve_precision
        from .bench import hold_all
        from .jobs import job_for
        from .machine import choose_device
        from .suites import SUITES, Entry

        where = choose_device(device)
        precision = resolve_precision(precision, where)  # now, since each contest changes the setting for its peer
        entries = [
            Entry(job_for(case, each, precision if case.dtype == "fp32" else None), each, count[each])
            for case, count in counts.items()
            for each in directions
            if each in count
        ]
        if not (contests := list(SUITES[suite](entries))):
            raise ValueError("no problem fits this suite and direction; fused and quantized run convolutions forward")
        report = hold_all(contests, where)
        if as_json:
            typer.echo(report.json())
        elif report.held:
            report.print()
        if csv:
            report.write_csv(csv)
        if plot and report.held:
            draw(report, plot)
    raise typer.Exit(1 if any(outcome.wrong for outcome in report.outcomes) else 0 if report.held else 2)


@app.command("tune")
def tune_problems(
    file: File = Path("-"),
    family: Families = None,
    direction: Directions = None,
    precision: Precision = None,
    device: Device = None,
) -> None:
    """Time every candidate, and store the winners for later calls."""
    with _exit_codes():
        counts, directions = _read(file, family), _chosen("direction", direction, DIRECTIONS)
        from .machine import choose_device
        from .tune import tune

        passed = tune(counts, directions, choose_device(device), precision)
    raise typer.Exit(0 if passed else 1)


@app.command("miopen", context_settings=_VERBATIM)
def run_miopen(context: typer.Context) -> None:
    """Run a command line of MIOpenDriver: convforge miopen convfp16 -n 32 -c 64 -F 1 -t 1"""
    base, *arguments = context.args or ["--help"]
    with _exit_codes():
        if base in miopen_flags.HELP or set(arguments[::2]) & set(miopen_flags.HELP):
            typer.echo(miopen.usage(base, arguments))
            return
        command = miopen.parse(base, arguments)
        typer.echo(" ".join(("MIOpenDriver", base, *arguments)))
        from .drivers.miopen import drive
        from .machine import choose_device

        passed = drive(command, choose_device(None))
    raise typer.Exit(0 if passed else 1)


@app.command("ck", context_settings=_VERBATIM)
def run_ck(context: typer.Context) -> None:
    """Run the arguments of ckProfiler, or of one of Composable Kernel's examples, on every candidate."""
    op, *arguments = context.args or ["--help"]
    with _exit_codes():
        if {op, *arguments} & {"-h", "--help"}:
            typer.echo(ck.USAGE)
            return
        command = ck.parse(op, arguments)
        from .drivers.ck import drive
        from .machine import choose_device

        passed = drive(command, choose_device(None))
    raise typer.Exit(0 if passed else 1)


@app.command("info")
def show_info(device: Device = None) -> None:
    """Show the device, the versions, the kernel families that can run, and the caches."""
    with _exit_codes():
        from .info import show
        from .machine import choose_device

        show(choose_device(device))
