"""The `convforge` command. Each command imports its work late, so that `--help` does not wait for PyTorch."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from .cases import DEFAULT_LIST, DIRECTIONS, DTYPES, POOL_LIST, parse_case, read_cases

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


POOLS, TENSOR_OPS = ("max_pool", "avg_pool"), ("add", "mul", "min", "max", "set", "scale")


def _option(text: str, *names: str) -> typer.models.OptionInfo:
    return typer.Option(*names, help=text)


Directions = Annotated[list[str] | None, _option(f"{', '.join(DIRECTIONS)}. May be repeated; all by default.")]
Precision = Annotated[str | None, _option("ieee or tf32, for fp32. By default, PyTorch's setting.")]
Device = Annotated[str | None, _option("Such as cuda:1 or cpu. By default, the GPU if there is one.")]


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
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
    with _usage_errors():
        op = _chosen("op", [op], ("conv", *POOLS, *TENSOR_OPS))[0]
        case = parse_case(row | {"pad_left": padding, "pad_right": pad_right or padding})
        directions = _chosen("direction", direction, DIRECTIONS[:2] if op in POOLS else DIRECTIONS)
        from .layers import Layer, choose_device
        from .pools import Pool
        from .run import run_layers
        from .tensors import TensorOp

        named = tuple(name.strip() for name in layouts.upper().split(",")) if layouts else None
        layers: list[Layer | Pool | TensorOp] = [TensorOp(case, op, alpha1, alpha2, beta)]
        if op in POOLS:
            layers = [Pool(case, op, each, layout=layouts and layouts.upper()) for each in directions]
        elif op == "conv":
            layers = [Layer(case, each, layouts=named, precision=precision) for each in directions]
        passed = run_layers(layers, choose_device(device), kernel, verify)
    raise typer.Exit(0 if passed else 1)


@app.command("bench")
def run_suite(
    file: Annotated[
        Path | None, typer.Argument(help="A CSV list of layers.", show_default="layers of real models")
    ] = None,
    suite: Annotated[
        Suite, _option("Plain or fused convolution, int8 and fp8, pooling, or tensor operations.")
    ] = Suite.CONV,
    family: Annotated[list[str] | None, _option("Only these families. May be repeated.")] = None,
    direction: Directions = None,
    dtype: Annotated[str | None, _option("Run every layer in this type.")] = None,
    precision: Precision = None,
    device: Device = None,
    json: Annotated[bool, _option("Print every measurement as JSON, in place of the table.", "--json")] = False,
) -> None:
    """Time convforge beside PyTorch, after checking each result."""
    with _usage_errors():
        pooling = suite is Suite.POOL
        cases = read_cases(file or (POOL_LIST if pooling else DEFAULT_LIST), pooling)
        families = _chosen("family", family, tuple(dict.fromkeys(case.family for case in cases)))
        directions = _chosen("direction", direction, DIRECTIONS[:2] if pooling else DIRECTIONS)
        (forced,) = _chosen("dtype", [dtype], tuple(DTYPES))[:1] if dtype else (None,)
        from .bench import run_contests
        from .layers import Layer, choose_device
        from .suites import SUITES

        cases = [replace(case, dtype=forced or case.dtype) for case in cases if case.family in families]
        layers = [Layer(case, each, precision=precision) for case in cases for each in directions]
        passed = run_contests(list(SUITES[suite](layers)), choose_device(device), precision, json)
    raise typer.Exit(0 if passed else 1)
