"""`convforge selftest` passes on the kernels, and fails on each kind of fault."""

import pytest
import torch

from convforge.cli import selftest
from convforge.planning.program import Program
from convforge.runtime import launchers
from convforge.runtime.device import describe
from convforge.sampling.kinds import KINDS, case
from convforge.sampling.samples import Sample, integers
from convforge.sampling.trial import try_case


@pytest.mark.parametrize("shard", range(3))
def test_the_cpu_back_end_passes(shard, invoke):
    result = invoke("selftest", "--cases", 2 * KINDS, "--shard", f"{shard}/3")
    count = 2 * len(range(shard, KINDS, 3))
    assert result.exit_code == 0 and f"{count} cases passed and 0 failed" in result.stdout, result.output


@pytest.mark.parametrize("number", range(39))
def test_the_kernels_pass_and_touch_no_memory_but_their_own(number, device, memcheck):
    try_case(*case(0, number, describe(torch.empty(0, device=device).device)), torch.device(device), memcheck)


def test_shards_share_out_every_case_once():
    assert sorted(number for shard in range(7) for number in selftest.in_shard(5000, shard, 7)) == [*range(5000)]


def past_the_end(tensor):
    return tensor.as_strided((), (), tensor.storage_offset() + tensor.numel())


# Each spoils a run, given the kernel, x and the result.
FAULTS = {
    "wrong": ("expected", lambda run, x, y: (run(), y[0, 1, 2].add_(1))),
    "unwritten": ("expected", lambda run, x, y: None),
    "read past the input": ("expected", lambda run, x, y: (run(), y.add_(0 * past_the_end(x)))),
    "write past the result": ("stray write", lambda run, x, y: (run(), past_the_end(y).fill_(1))),
    "write to the input": ("stray write", lambda run, x, y: (run(), x[0, 0, 0].add_(1))),
    "order of a sum": ("other bits", lambda run, x, y: (run(), y.add_(y.frac() * torch.rand(y.shape) * 1e-3))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, invoke, monkeypatch):
    message, spoil = FAULTS[fault]

    def runner(program):
        run = launchers.prepare(program.steps, program.device)
        return lambda tensors, *rest: spoil(lambda: run(tensors, *rest), tensors[0], tensors[-1])

    sample = Sample("conv", (integers((2, 3, 9)), integers((4, 3, 2))), {"out": torch.empty(2, 4, 8)})
    monkeypatch.setattr(selftest, "case", lambda *args: (sample, "cpu"))
    assert invoke("selftest", "--case", 7).exit_code == 0
    monkeypatch.setattr(Program, "runner", property(runner))
    monkeypatch.setattr("convforge.ops.lookup._calls", {})
    result = invoke("selftest", "--case", 7)
    assert result.exit_code == 1 and "FAILED --seed 0 --case 7" in result.stdout and message in result.stdout


@pytest.mark.parametrize(
    "words", [("--shard", "4/4"), ("--shard", "1"), ("--cases", 0), ("--cases", 1, "--shard", "1/2")]
)
def test_a_usage_error_exits_2(words, invoke):
    assert invoke("selftest", *words).exit_code == 2
