"""`convforge selftest`: seeded random calls on forced candidates, against the reference."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import typer
from rich.console import Console
from rich.progress import track

from ..runtime.device import Device, describe
from ..sampling.kinds import KINDS, case, kind_of
from ..sampling.trial import try_case
from ..workloads.machine import device_name, summary

_PATIENCE_SECONDS = 600  # for one case, also under compute-sanitizer or in the interpreter


@contextlib.contextmanager
def _watched(title: str) -> Iterator[None]:
    """Nothing can interrupt a wait for the GPU, so a hang ends the process."""

    def give_up() -> None:
        typer.echo(f"FAILED {title}\n  it has hung for {_PATIENCE_SECONDS} s")
        os._exit(1)

    timer = threading.Timer(_PATIENCE_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def compile_kinds(seed: int, numbers: Sequence[int], device: Device, shards: int = 1) -> int:
    """The kernels of those cases, on one shard's share of the cores. Returns how many there are."""
    from ..runtime.workers import compile_all, cores

    programs = (kind_of(seed, kind, device).program() for kind in sorted({number % KINDS for number in numbers}))
    launches = (launch for program in programs for launch in program.launches)
    return compile_all(launches, device, max(cores() // shards, 1))


def in_shard(count: int, shard: int, shards: int) -> list[int]:
    """A shard has whole kinds, so that no two compile the same."""
    return [number for number in range(count) if number % KINDS % shards == shard]


def on_kernels(seed: int, numbers: Sequence[int], device: torch.device, names: Sequence[str]) -> list[int]:
    kernels = ((number, str(kind_of(seed, number % KINDS, describe(device)).kernel)) for number in numbers)
    if not (found := [number for number, kernel in kernels if any(name in kernel for name in names)]):
        raise ValueError(
            f"no case runs a kernel with {' or '.join(names)} in its name; expected a family that runs here"
        )
    return found


def selftest(seed: int, numbers: Sequence[int], device: torch.device, guard: int, shards: int) -> bool:
    """Returns whether every case passed."""
    found = describe(device)
    torch.set_num_threads(max(torch.get_num_threads() // shards, 1))
    typer.echo(f"Running {len(numbers):,} cases of seed {seed} on {device_name(device)}.")
    if found.is_gpu:
        typer.echo(f"They use {compile_kinds(seed, numbers, found, shards)} kernels.")
    families: collections.Counter[str] = collections.Counter()
    failed: list[int] = []
    console = Console(stderr=True)
    for number in track(numbers, "", console=console, transient=True, disable=not console.is_terminal):
        sample, kernel = case(seed, number, found)
        title = f"--seed {seed} --case {number}: {kernel} on {sample}"
        families[str(kernel).partition("_")[0]] += 1
        try:
            with _watched(title), np.errstate(all="ignore"):  # the interpreter computes in NumPy
                try_case(sample, kernel, device, guard)
        except AssertionError as error:
            failed.append(number)
            typer.echo(f"FAILED {title}\n  {error}")
        except RuntimeError as error:  # after a fault on the GPU, nothing more can run there
            raise AssertionError(f"{title}\n  {error}") from error
    counts = ", ".join(f"{family} {count}" for family, count in sorted(families.items()))
    outcome = f"Of seed {seed}, {len(numbers) - len(failed):,} cases passed and {len(failed):,} failed ({counts})."
    typer.echo(summary(device, outcome + f" The first to fail: {', '.join(map(str, failed[:20]))}." * bool(failed)))
    return not failed
