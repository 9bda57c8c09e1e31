"""The `convforge` command. Each command imports its work late, so that `--help` does not wait for PyTorch."""

import enum
import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..cases import DEFAULT_LIST, DIRECTIONS, DTYPES, NORM_LIST, NORMS, POOL_LIST, POOLS, TENSOR_OPS
from ..reading import ck, miopen, miopen_flags
from ..reading.table import as_pool, parse_case, parse_norm
from .options import (
    FILE_HELP,
    Device,
    Directions,
    Families,
    File,
    Precision,
    chosen,
    exit_codes,
    option,
    parse_shard,
    read_problems,
    require_writable,
)

app = typer.Typer(
    help="GPU convolution, pooling, normalization and tensor operations, with your own element-wise code fused in.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Suite(enum.StrEnum):
    CONV = "conv"
    FUSED = "fused"
    QUANTIZED = "quantized"
    POOL = "pool"
    NORM = "norm"
    TENSOR = "tensor"


_LISTS = {Suite.POOL: POOL_LIST, Suite.NORM: NORM_LIST}
_VERBATIM = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


@app.command("run")
def run_one(
    op: Annotated[str, option(f"conv, {', '.join(POOLS + NORMS + TENSOR_OPS)}.")] = "conv",
    n: Annotated[str, option("Batch size.", "--n", "-n")] = "128",
    c: Annotated[str, option("Input channels, of all groups.", "--c", "-c")] = "192",
    k: Annotated[str, option("Output channels, of all groups.", "--k", "-k")] = "256",
    groups: Annotated[str, option("Groups.", "--groups", "-g")] = "1",
    input: Annotated[str, option("1 to 3 lengths, such as 16x28x28.")] = "71x71",
    filter: Annotated[str, option("One length, or one for each axis. So are the next four.")] = "3",
    stride: str = "2",
    dilation: str = "1",
    padding: Annotated[str, option("On both sides, or on the left if --pad-right is given.")] = "1",
    pad_right: str | None = None,
    dtype: Annotated[str, option(", ".join(DTYPES) + ".")] = "fp16",
    layouts: Annotated[
        str | None, option("Of x, w and y, as NCHW,KCYX,NKHW; one for a pool or a norm. By default, channels last.")
    ] = None,
    alpha1: Annotated[float, option("A tensor operation's factor on a; the value for set and scale.")] = 1,
    alpha2: Annotated[float, option("Its factor on b.")] = 1,
    beta: Annotated[float, option("Its factor on the old result.")] = 0,
    direction: Directions = None,
    precision: Precision = None,
    kernel: Annotated[str | None, option("Force a candidate, or a family such as portable.")] = None,
    device: Device = None,
    verify: Annotated[bool, option("Check the result before timing it.")] = True,
) -> None:
    """Verify and time one problem. The default is Composable Kernel's."""
    row = {"family": "", "name": "", "dtype": dtype, "n": n, "c": c, "k": k, "groups": groups, "input": input}
    row |= {"filter": filter, "stride": stride, "dilation": dilation}
    with exit_codes():
        op = chosen("op", [op], ("conv", *POOLS, *NORMS, *TENSOR_OPS))[0]
        row |= {"pad_left": padding, "pad_right": pad_right or padding}
        case = parse_norm(row | {"family": op, "norm_groups": groups}) if op in NORMS else parse_case(row)
        case = replace(case, layouts=tuple(name.strip() for name in layouts.upper().split(",")) if layouts else None)
        if op in TENSOR_OPS:
            case = replace(case, op="tensor_op", operator=op, scales=(alpha1, alpha2, beta))
        case = as_pool(case, op) if op in POOLS else case
        directions = chosen("direction", direction, case.directions)
        from ..workloads.jobs import job_for
        from ..workloads.machine import choose_device
        from .run import run_jobs

        jobs = [job_for(case, each, precision) for each in directions]
        passed = run_jobs(jobs, choose_device(device), kernel, verify)
    raise typer.Exit(0 if passed else 1)


@app.command("exec", context_settings={"allow_interspersed_args": False})
def run_program(
    script: Annotated[str, typer.Argument(help="A Python script, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed to it as they are.")] = None,
    module: Annotated[bool, option("Run a module, as python -m does.", "-m")] = False,
    report: Annotated[bool, option("At the end, print what ran where, on standard error.", "--report")] = False,
    save: Annotated[Path | None, option("Write its problems to this file, for bench, tune and list.")] = None,
    wait: Annotated[bool, option("Wait for kernels to compile, or let PyTorch run a problem meanwhile.")] = True,
) -> None:
    """Run a PyTorch program, unchanged, with its convolutions, pools and norms on convforge."""
    with exit_codes():
        require_writable(save, None if module else Path(script))
        if not module and not Path(script).exists():
            raise ValueError(f"there is no script {script}; for a module, write -m {script}")
    from .execute import execute

    execute(script, arguments or (), module, wait, report, save)


@app.command("list")
def list_problems(file: File = Path("-")) -> None:
    """Print each distinct problem once, as a line of JSON, with the count of its calls."""
    with exit_codes():
        for case, count in read_problems(file).items():
            calls = {direction: count[direction] for direction in DIRECTIONS if count[direction]}
            typer.echo(json.dumps(case.record() | {"count": calls}))


@app.command("bench")
def run_suite(
    file: Annotated[Path | None, typer.Argument(help=FILE_HELP, show_default="layers of real models")] = None,
    suite: Annotated[
        Suite, option("The listed problems; or fused convolution, int8 and fp8, pooling, norms, or tensor operations.")
    ] = Suite.CONV,
    family: Families = None,
    direction: Directions = None,
    dtype: Annotated[str | None, option("Run every problem in this type.")] = None,
    precision: Precision = None,
    device: Device = None,
    as_json: Annotated[bool, option("Print every measurement as JSON, in place of the table.", "--json")] = False,
    csv: Annotated[Path | None, option("Write every measurement to this file.")] = None,
    plot: Annotated[Path | None, option("Draw the speed-ups and a roofline into this PNG, SVG or PDF file.")] = None,
) -> None:
    """Time convforge beside PyTorch, after checking each result, and total the time of all calls."""
    with exit_codes():
        require_writable(csv, file)
        require_writable(plot, file, csv)
        if plot:
            from .bench.plot import draw, require_format

            require_format(plot)
        counts = read_problems(file or _LISTS.get(suite, DEFAULT_LIST), family, dtype)
        directions = chosen("direction", direction, DIRECTIONS)
        from ..problem.dtypes import resolve_precision
        from ..workloads.jobs import job_for
        from ..workloads.machine import choose_device, summary
        from .bench import hold_all
        from .bench.suites import SUITES, Entry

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
            typer.echo(summary(where, report.outcome))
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
    with exit_codes():
        counts, directions = read_problems(file, family), chosen("direction", direction, DIRECTIONS)
        from ..workloads.machine import choose_device
        from .tune import tune

        passed = tune(counts, directions, choose_device(device), precision)
    raise typer.Exit(0 if passed else 1)


@app.command("miopen", context_settings=_VERBATIM)
def run_miopen(context: typer.Context) -> None:
    """Run a command line of MIOpenDriver: convforge miopen convfp16 -n 32 -c 64 -F 1 -t 1"""
    base, *arguments = context.args or ["--help"]
    with exit_codes():
        if base in miopen_flags.HELP or set(arguments[::2]) & set(miopen_flags.HELP):
            typer.echo(miopen.usage(base, arguments))
            return
        command = miopen.parse(base, arguments)
        typer.echo(" ".join(("MIOpenDriver", base, *arguments)))
        from ..workloads.machine import choose_device
        from .drivers.miopen import drive

        passed = drive(command, choose_device(None))
    raise typer.Exit(0 if passed else 1)


@app.command("ck", context_settings=_VERBATIM)
def run_ck(context: typer.Context) -> None:
    """Run the arguments of ckProfiler, or of one of Composable Kernel's examples, on every candidate."""
    op, *arguments = context.args or ["--help"]
    with exit_codes():
        if {op, *arguments} & {"-h", "--help"}:
            typer.echo(ck.USAGE)
            return
        command = ck.parse(op, arguments)
        from ..workloads.machine import choose_device
        from .drivers.ck import drive

        passed = drive(command, choose_device(None))
    raise typer.Exit(0 if passed else 1)


@app.command("selftest")
def run_selftest(
    cases: Annotated[int, typer.Option(min=1, max=10**7, help="How many, in all shards together.")] = 5000,
    seed: Annotated[int, option("Another seed has other kernels.")] = 0,
    shard: Annotated[str, option("Such as 0/4, the first of four parts that can run side by side.")] = "0/1",
    case: Annotated[list[int] | None, typer.Option(min=0, help="Run only this case. May be repeated.")] = None,
    kernel: Annotated[list[str] | None, option("Only the candidates with this in their name. May be repeated.")] = None,
    guards: Annotated[bool, option("Fence every tensor. Under compute-sanitizer, fences would hide reads.")] = True,
    device: Device = None,
) -> None:
    """Check random calls on every kernel family: no wrong value, no stray write, no hang, and the same bits twice."""
    with exit_codes():
        part, parts = parse_shard(shard)
        from ..workloads.machine import choose_device
        from .selftest import in_shard, on_kernels, selftest

        if not (numbers := case or in_shard(cases, part, parts)):
            raise ValueError(f"shard {shard} has no case; expected fewer shards")
        where = choose_device(device)
        numbers = on_kernels(seed, numbers, where, kernel) if kernel else numbers
        passed = selftest(seed, numbers, where, 4096 * guards, parts)
    raise typer.Exit(0 if passed else 1)


@app.command("info")
def show_info(device: Device = None) -> None:
    """Show the device, the versions, the kernel families that can run, and the caches."""
    with exit_codes():
        from ..workloads.machine import choose_device
        from .info import show

        show(choose_device(device))
