"""Whole models beside PyTorch: speed, peak memory, error against float64, and a short training run.

Contestants compile together, in processes of their own. They then use the GPU one at a time, since cuDNN
and Inductor choose their kernels by timing them.
"""

import functools
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import typer
from contestants import CONTESTS, Contestant, Entry, save_reference
from networks import NETWORKS
from rich.console import Console
from rich.table import Table

_own: dict[Entry, Contestant] = {}  # of a process


def _enter(entry: Entry) -> None:
    _own[entry] = Contestant(entry)


def _ask(entry: Entry, method: Any, *args: Any) -> Any:
    return method(_own[entry], *args)


@functools.cache
def _process(network: str, ours: bool, trains: bool) -> ProcessPoolExecutor:
    """The two contests of training share one, and so the results of cuDNN's search."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Worker:
    def __init__(self, entry: Entry) -> None:
        self.entry, self.pool = entry, _process(entry.network, entry.ours, entry.contest != "inference")
        self.compiled = self.pool.submit(_enter, entry)
        self.found: dict[str, Any] = {}

    def ask(self, method: Any, *args: Any) -> Future:
        return self.pool.submit(_ask, self.entry, method, *args)


def warm_up(workers: list[Worker], folder: Path) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for entry in {worker.entry.network: worker.entry for worker in workers}.values():
            pool.submit(save_reference, entry, folder).result()
    waiting = {worker.compiled: worker for worker in workers}
    for compiled in as_completed(waiting):
        compiled.result()
        waiting[compiled].found = waiting[compiled].ask(Contestant.check, folder).result()


def race(theirs: Worker, ours: Worker, rounds: int = 3) -> dict[str, Any]:
    times = [[each.ask(Contestant.seconds).result() for each in (theirs, ours)] for _ in range(rounds)]
    for worker, column in zip((theirs, ours), zip(*times, strict=True), strict=True):
        worker.found["seconds"] = statistics.median(column)
        worker.ask(Contestant.rest).result()
    return {"network": ours.entry.network, "contest": ours.entry.contest, "theirs": theirs.found, "ours": ours.found}


def table(rows: list[dict[str, Any]]) -> Table:
    """After the times, each column is ours over PyTorch's."""
    shown = Table("", "", "PyTorch, ms", "ours, ms", "speed-up", "memory", "output error", "gradient error", "loss gap")
    for contest in dict.fromkeys(row["contest"] for row in rows):
        speed_ups = []
        for row in (row for row in rows if row["contest"] == contest):
            theirs, ours = row["theirs"], row["ours"]
            speed_ups.append(theirs["seconds"] / ours["seconds"])
            ratios = [ours[key] / theirs[key] for key in ("memory", "output_error", "gradient_error") if key in ours]
            gaps = [abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"], strict=True)]
            cells = [f"{x:.2f}" for x in (theirs["seconds"] * 1e3, ours["seconds"] * 1e3, speed_ups[-1], *ratios)]
            shown.add_row(contest, row["network"], *cells, *[f"{max(gaps):.2%}"] if gaps else [])
        shown.add_row(
            contest, "geometric mean", "", "", f"{statistics.geometric_mean(speed_ups):.2f}", end_section=True
        )
    return shown


def main(
    networks: str = ",".join(NETWORKS),
    contests: str = ",".join(CONTESTS),
    channels_last: bool = True,
    output: Path | None = None,
) -> None:
    pairs = [
        [Worker(Entry(network, contest, ours, channels_last)) for ours in (False, True)]
        for contest in contests.split(",")
        for network in networks.split(",")
    ]
    with tempfile.TemporaryDirectory() as folder:
        warm_up([worker for pair in pairs for worker in pair], Path(folder))
    rows = [race(*pair) for pair in pairs]
    Console().print(table(rows))
    if output:
        output.write_text(json.dumps(rows))
    for child in multiprocessing.active_children():  # left to themselves, they can hang as they exit
        child.kill()


if __name__ == "__main__":
    typer.run(main)
