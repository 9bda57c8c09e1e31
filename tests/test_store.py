"""The tuning store."""

import json
import multiprocessing
import os
import signal
import warnings

import pytest
import torch
from problems import assert_exact

import convforge as cf
from convforge.ops import lookup
from convforge.planning import store
from convforge.planning.program import program_for
from convforge.runtime.device import H100, describe
from convforge.sampling.samples import integers, last

LINE = "convfp16 -n 1 -c 8 -H 4 -W 4 -k 8 -y 1 -x 2 -F 1 -I NHWC -f NHWC -O NHWC"


@pytest.fixture
def plan(device):
    """As a new process would make it."""

    def fresh(n=1, **more):
        lookup._calls.clear()
        program_for.cache_clear()
        x, w = (last(integers(shape, torch.float16, device)) for shape in ((n, 8, 4, 4), (8, 8, 1, 2)))
        return cf.plan(cf.conv, x, w, **more)

    yield fresh
    fresh(kernel="naive")  # no later test inherits a stored choice


def remember(plan, kernel="naive"):
    store.save(plan._call.problem, describe(plan._call.device), kernel, 1e-6)


def entries():
    return list(store.folder().glob("*/*/*.json"))


def test_later_calls_use_what_tune_stored(command, plan):
    result = command("tune", input=LINE + "\ntensorop -n 1")
    assert result.exit_code == 0 and "Stored 1 " in result.stdout, result.output
    (entry,) = entries()
    winner = json.loads(entry.read_text())["kernel"]
    assert winner in result.stdout and plan().kernel == winner and "1 entries" in command("info").stdout


def test_an_entry_serves_its_problem_with_any_small_epilogue_and_no_other(plan):
    remember(plan())
    assert plan().kernel == plan(epilogue=torch.relu).kernel == "naive"
    assert plan(n=2).kernel != "naive" and plan(kernel="portable").kernel.startswith("portable")
    assert store.winner(plan()._call.problem, H100, ["naive"]) is None


def test_an_entry_of_format_1_is_found(plan):
    """Users' stores hold these names and contents. If this fails, they need a migration."""
    tensors = [
        [[1, 1, 8, 4, 4], [0, 0, 1, 32, 8]],
        [[1, 8, 8, 1, 2], [0, 16, 1, 0, 8]],
        [[1, 1, 8, 4, 3], [0, 0, 1, 24, 8]],
    ]
    problem = {"operation": "forward", "window": [[1, 1, 1, 0], [2, 1, 1, 0]]}
    problem["tensors"] = [["float16", *each, 16] for each in tensors]
    path = store.folder() / "cuda-132" / "9b1929f92452f526627be2ddf51cea15" / "1.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"format": 1, "problem": problem, "kernel": "naive", "seconds": 1e-6}))
    assert store.winner(plan()._call.problem, H100, ["naive"]) == "naive"


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:20]),
        lambda path: path.write_bytes(b"\xff\x00\x80"),
        lambda path: path.write_text("[]"),
        lambda path: path.write_text(path.read_text().replace('"naive"', '"gone"')),
        lambda path: path.write_text(path.read_text().replace('"format": 1', '"format": 99')),
        lambda path: path.rename(path.with_name("0.json")),
        lambda path: (path.unlink(), path.mkdir()),
    ],
)
def test_a_damaged_or_stale_entry_costs_a_warning(plan, damage):
    default = plan()
    remember(default)
    damage(*entries())
    with pytest.warns(UserWarning, match="ignores a tuning entry"):
        chosen = plan()
    assert chosen.kernel == default.kernel
    assert_exact(chosen(), cf.reference.conv(*chosen._args))


def test_concurrent_writers_and_a_kill_lose_nothing(plan):
    plans = [plan(n) for n in range(1, 9)]
    problems, where = [each._call.problem for each in plans], describe(plans[0]._call.device)

    def write(own):
        for _ in range(20):
            store.save(problems[0], where, "naive", 1e-6)
            store.save(own, where, "naive", 1e-6)

    def die():
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        store.save(problems[0], where, "half written", 1e-6)

    fork = multiprocessing.get_context("fork")
    for batch in ([fork.Process(target=write, args=(each,)) for each in problems], [fork.Process(target=die)]):
        for process in batch:
            process.start()
        for process in batch:
            process.join()
    assert process.exitcode == -signal.SIGKILL
    with warnings.catch_warnings(action="error"):
        assert [store.winner(each, where, ["naive"]) for each in problems] == ["naive"] * 8


def test_a_search_stores_its_winner(invoke):
    assert invoke("miopen", *LINE.split(), "-s", "1").exit_code == 0 and len(entries()) == 1


def test_a_store_that_cannot_be_written_is_a_usage_error(invoke, tmp_path):
    (tmp_path / "cache").write_text("a file")
    result = invoke("tune", input=LINE)
    assert result.exit_code == 2 and "cache" in result.stderr


def test_entries_follow_the_umask_and_clear_what_a_killed_writer_left(plan):
    remember(plan())
    (stray := entries()[0].with_name("killed.part")).write_text("{")
    before = os.umask(0o002)
    try:
        remember(plan(n=2))
    finally:
        os.umask(before)
    assert not stray.exists() and 0o664 in [entry.stat().st_mode & 0o777 for entry in entries()]
