"""`convforge miopen`. The output lines are MIOpenDriver's, since scripts parse them."""

import math
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from typer import echo

from ... import ops, reference
from ...cases import DIRECTIONS, NORMS, joined
from ...fusion.binding import fuse
from ...ops.plans import Plan
from ...problem import dtypes
from ...problem.geometry import Role
from ...problem.indices import INDEX_TYPES
from ...problem.layout import parse_layouts
from ...reading.miopen import Command, fusion_steps
from ...reading.miopen_flags import INERT
from ...reference.checking import Comparison, compare
from ...workloads.jobs import Job, job_for, require_runnable
from ...workloads.layers import Layer, random_tensor
from ...workloads.machine import device_name
from ...workloads.norms import Norm
from ...workloads.pools import Pool
from ...workloads.trial import Trial, seconds
from ..tune import fastest
from . import files

_MAX_ITERATIONS = 100_000
# In a timing line, in a verdict, in the statistics, and in the name of a dumped result.
_NAMES = {
    "forward": ("Forward", "Forward Convolution", "fwd", "fwd_out"),
    "backward_data": ("Backward Data", "Backward Convolution Data", "bwdd", "bwd_din"),
    "backward_weight": ("Backward Weights", "Backward Convolution Weights", "bwdw", "bwd_dwei"),
}
_FUSION_STEPS = {"C": "Convolution", "B": "Bias", "N": "BatchNorm", "A": "Activation"}
_INERT_IN_NORMS = ("alpha", "beta", "eps")
_INDEX_TYPES = tuple(f"miopenIndexUint{bits}" for bits in (8, 16, 32, 64))


def note(text: str) -> None:
    echo(f"Note: {text}", err=True)


def _verdict(subject: str, oracle: str, found: Comparison) -> bool:
    if found.wrong:
        echo(f"{subject} FAILED: {found.error:g} > {found.allowed:g}")
        note(str(found))
    else:
        echo(f"{subject} Verifies OK on {oracle} reference ({found.error:g} < {found.allowed:g})")
    return not found.wrong


class Driver:
    def __init__(self, command: Command, device: torch.device) -> None:
        self.case, self.directions, self.flags = command
        self.device, flags = device, command.flags
        self.verifies, self.times, self.wall = (bool(flags.whole(name)) for name in ("verify", "time", "wall"))
        if not 1 <= (iterations := flags.whole("iter")) <= _MAX_ITERATIONS:
            raise ValueError(f"--iter is {iterations}; expected 1 to {_MAX_ITERATIONS}")
        self.repeats = max(iterations - 1, 1)  # the first is not timed

    def job(self, direction: str) -> Job:
        job = job_for(self.case, direction)
        if isinstance(job, Pool) and job.op == "max_pool" and "backward_data" in self.directions:
            positions = math.prod(self.case.filter if self.case.index_mode == "window" else self.case.input)
            wide_enough = INDEX_TYPES[_INDEX_TYPES.index(self.flags.choice("index_type", _INDEX_TYPES)) :]
            return replace(job, index_dtype=next(t for t in wide_enough if positions < torch.iinfo(t).max))
        return job

    def milliseconds(self, plan: Plan, subject: str, ending: str = "") -> list[float]:
        together = "use_hip_graph" in self.flags.given and bool(self.flags.whole("use_hip_graph"))
        times = [1e3 * each for each in seconds(plan, self.device, self.repeats, together)]
        if self.wall:
            start = time.perf_counter()
            for _ in range(self.repeats):
                plan()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            elapsed = (time.perf_counter() - start) * 1e3 / self.repeats
            echo(f"Wall-clock Time {subject} Elapsed: {elapsed:f} ms{ending}")
        return times

    def convolve(self, direction: str) -> bool:
        job, flags, transposed = self.job(direction), self.flags, self.case.op == "conv_transpose"
        assert isinstance(job, Layer)
        tensors, roles = job.factors(self.device), [Role(2 - role) if transposed else role for role in job.roles]
        for role, tensor in zip(roles, tensors, strict=False):
            files.load(flags[("in_data", "weights", "dout_data")[role]], tensor)
        more: dict[str, Any] = {}
        if self.case.bias and direction == "forward":
            bias = random_tensor((self.case.k,), job.dtype, self.device)
            files.load(flags["in_bias"], bias)
            layout = parse_layouts(self.case.layouts, len(self.case.input), transposed)[Role.Y]
            wide = bias.to(dtypes.accumulator(job.dtype))
            more["epilogue"] = fuse(torch.add, layout.along_channels(wide, self.case.groups))

        trial, (timed, verified, tag, dumped) = Trial(job, tensors, **more), _NAMES[direction]
        searches = bool(flags.whole("search"))
        oracle = trial.work_out(on_gpu=True) if self.verifies or searches else ""
        winner, _, faults = fastest(trial) if searches else (self.solution(trial), {}, [])
        if faults:
            raise AssertionError(faults[0])
        results = trial.run(plan := trial.plan(winner))
        if self.times:
            number = [each.name for each in plan.candidates].index(str(plan.kernel))
            echo(f"MIOpen {timed} Conv. Algorithm: 0, Solution: {number}/{plan.kernel}")
            ms = statistics.mean(self.milliseconds(plan, f"{timed} Conv."))
            echo(f"GPU Kernel Time {timed} Conv. Elapsed: {ms:f} ms (average)")
            self.statistics(tag, plan.flops, sum(tensor.nbytes for tensor in tensors), results[0].nbytes, ms)
        if flags.whole("dump_output"):
            for role, tensor in zip(roles, tensors, strict=False):
                files.dump(Path(f"dump_{('in', 'wei', 'dout')[role]}.bin"), tensor)
            files.dump(Path(f"dump_{dumped}_gpu.bin"), results[0])
        passed = not self.verifies or _verdict(verified, oracle, trial.judge(results))
        if self.case.bias and direction == self.directions[-1] != "forward":
            passed &= self.bias_gradient(tensors[roles.index(Role.Y)])
        return passed

    def solution(self, trial: Trial) -> str | None:
        wanted, names = self.flags["solution"], [each.name for each in trial.chosen.candidates]
        if wanted in (*names, *(name.partition("_")[0] for name in names)):
            return wanted
        if wanted not in ("-1", "0"):
            note(f"--solution {wanted} is not the name of a candidate here, so the default runs")
        return None

    def statistics(self, tag: str, flops: int, read: int, written: int, ms: float) -> None:
        case, rank = self.case, len(self.case.input)
        axes = [*(f"{axis}o" for axis in "dhw"[-rank:]), *"zyx"[-rank:]]
        echo(f"stats: name, n, c, {', '.join(axes)}, k, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, timeMs")
        counts = ", ".join(map(str, (case.n, case.c, *case.output, *case.filter, case.k, flops, read, written)))
        rates = f"{flops / ms / 1e6:.0f}, {(read + written) / ms / 1e6:.0f}, {ms:f}"
        echo(f"stats: {tag}-conv{joined(case.filter)}u{case.stride[0]}, {counts}, {rates}")

    def bias_gradient(self, dy: torch.Tensor) -> bool:
        axes = [i for i, letter in enumerate((self.case.layouts or ())[Role.Y]) if letter != "K"]
        found, expected = (call(lambda v: v.float().sum(axes), dy) for call in (ops.elementwise, reference.elementwise))
        if self.flags.whole("dump_output"):
            files.dump(Path("dump_bwd_db_gpu.bin"), found)
        terms = dy.numel() // self.case.k
        return not self.verifies or _verdict(
            "Backward Convolution Bias", "CPU", compare(found, expected, terms, "ieee")
        )

    def pool(self, direction: str) -> bool:
        job, flags = self.job(direction), self.flags
        assert isinstance(job, Pool)
        x, name = job.tensor(0, self.device), "Backward" if job.backward else "Forward"
        files.load(flags["in_data"], x)
        tensors = [x]
        if job.backward:
            tensors = [job.tensor(3, self.device), *[job.indices(x) for _ in range(job.op == "max_pool")]]
            files.load(flags["out_data"], tensors[0])
        trial = Trial(job, tensors, like=job.tensor(1 + job.backward, "meta"))
        results = trial.run(plan := trial.plan())
        if self.times:
            ms = statistics.mean(self.milliseconds(plan, f"{name} Pooling"))
            echo(f"GPU Kernel Time {name} Pooling Elapsed: {ms:f} ms")
        if flags["dump_root"]:
            stems = ("dout", "bwd_din_gpu") if job.backward else ("in", "fwd_out_gpu")
            for stem, tensor in zip(stems, (tensors[0], results[0]), strict=True):
                files.dump(Path(flags["dump_root"], f"dump_{stem}.bin"), tensor)
        if not self.verifies:
            return True
        trial.work_out(on_gpu=False)
        if (found := trial.judge(results)).wrong:
            echo(f"{name} Pooling verification FAILED")
            note(str(found))
        else:
            echo(f"{name} Pooling Verifies on CPU and GPU ({found.error:g}, {math.prod(self.case.filter)})")
        return not found.wrong

    def normalize(self, direction: str) -> bool:
        job = self.job(direction)
        assert isinstance(job, Norm)
        plan = job.plan(*(tensors := job.factors(self.device)))
        expected = job.oracle(plan, *tensors)[0] if self.verifies else None
        results, groups = plan(), self.case.op == "group_norm"
        name, ending = ("Backward", "") if job.backward else ("Forward", f", for {self.repeats} iterations.")
        if self.times and groups:
            ms = statistics.mean(self.milliseconds(plan, "Forward GroupNorm"))
            echo(f"GPU Kernel Time Forward GroupNorm Elapsed: {ms:f} ms")
        elif self.times:
            times, size = self.milliseconds(plan, f"{name} GPU Batch Norm", ending), tensors[0].nbytes
            echo(f"GPU Kernel Min Time {name}{'s' * job.backward} Batch Normalization Elapsed: {min(times):f} ms")
            if self.flags.whole("iter") > 1:
                echo(f"GPU Kernel Avg Time {name} Batch Normalization Elapsed: {statistics.mean(times):f} ms{ending}")
            rate = (2 + job.measures) * size / min(times) / 1e6
            echo(f"stats: bnorm{name[0].lower()}, 0, {size}, {size}, 0, {rate:f}, {min(times):f}")
        if expected is None:
            return True
        pairs = zip(tree_leaves(results), tree_leaves(expected), strict=True)
        found = max((compare(*pair, **job.bounds) for pair in pairs), key=lambda each: each.wrong)
        subject = "Backwards Prop Batch Norm" if job.backward else f"Forward {'GroupNorm' if groups else 'Batch Norm'}"
        if found.wrong:
            note(str(found))
        error = f" (err={found.error:f})" if groups else "."
        echo(f"{subject} FAILED: {found.error:g}" if found.wrong else f"{subject} Verifies on CPU and GPU{error}")
        return not found.wrong

    def fuse(self, direction: str) -> bool:
        job = self.job(direction)
        echo(f"Running fusion: {'+'.join(_FUSION_STEPS[letter] for letter in fusion_steps(self.flags))}")
        trial = Trial(job, job.factors(self.device))
        if self.verifies:
            trial.work_out(on_gpu=True)
        results = trial.run(plan := trial.plan())
        if self.times:
            ending = f", for {self.repeats} iterations."
            times = self.milliseconds(plan, "Fused Kernel", ending)
            echo(f"GPU Fused Kernel Min Time Elapsed: {min(times):f} ms")
            if self.flags.whole("iter") > 1:
                echo(f"GPU Fused Kernel Avg Time Elapsed: {statistics.mean(times):f} ms{ending}")
        if not self.verifies:
            return True
        if (found := trial.judge(results)).wrong:
            note(str(found))
        echo("Forward Activation FAILED" if found.wrong else "Forward Activation Verifies on CPU and GPU")
        return not found.wrong

    def combine(self, direction: str) -> bool:
        job = self.job(direction)
        trial = Trial(job, [tensor.uniform_(-2, 2) for tensor in job.factors(self.device)])
        if self.verifies:
            trial.work_out(on_gpu=False)
        results = trial.run(plan := trial.plan())
        found = trial.judge(results) if self.verifies else None  # before the repeats, which may work in place
        if self.times:
            ending, size = f", for {self.repeats} iterations.", results[0].nbytes
            times = self.milliseconds(plan, "Tensor Ops", ending)
            echo(f"GPU Kernel Min Time Tensor Op Elapsed: {min(times):f} ms")
            echo(f"GPU Kernel Avg Time Tensor Op Elapsed: {statistics.mean(times):f} ms{ending}")
            read = size * (len(trial.tensors) - (self.case.operator == "set"))
            echo("stats: name, bytesRead, bytesWritten, GB/s, timeMs")
            echo(f"stats: tensor op, {read}, {size}, {(read + size) / min(times) / 1e6:f}, {statistics.mean(times):f}")
        if found is not None:
            echo(f"Difference in Tensor Op result: {found}" if found.wrong else "Tensor Op verifies on CPU and GPU")
        return found is None or not found.wrong


def drive(command: Command, device: torch.device) -> bool:
    """Returns whether every result was right."""
    driver, op = Driver(command, device), command.case.op
    for direction in command.directions:
        require_runnable(driver.job(direction), device, driver.verifies)
    for name in (name for name in command.flags.given if name in INERT + _INERT_IN_NORMS * (op in NORMS)):
        note(f"--{name} has no effect here")
    note(f"running on {device_name(device)}")
    fused = "fusion_mode" in command.flags.values
    if op.startswith("conv") and command.case.dtype == "fp32":
        chosen_by = "as PyTorch's setting says" if fused else "-M chooses"
        note(f"fp32 is multiplied as {dtypes.resolve_precision(command.case.precision, device)}; {chosen_by}")
    torch.manual_seed(0)
    step = driver.convolve if op.startswith("conv") else driver.combine if op == "tensor_op" else driver.pool
    step = driver.fuse if fused else driver.normalize if op in NORMS else step
    return all([step(direction) for direction in DIRECTIONS if direction in command.directions])
