"""`convforge ck`. The output lines are those of ckProfiler and the examples, since scripts parse them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from typer import echo

from ...cases import POOLS
from ...ops.plans import Plan
from ...reading.ck import Command, Fill
from ...reference.checking import Comparison
from ...workloads.fused import FusedLayer
from ...workloads.jobs import Job, job_for, require_runnable
from ...workloads.machine import device_name
from ...workloads.pools import Pool
from ...workloads.trial import Trial, compile_together, seconds

_UNSPLIT = ("cpu", "naive")  # these take every sum whole


class Timing(NamedTuple):
    ms: float
    name: str
    split: str


def _filled(tensor: torch.Tensor, fill: Fill) -> torch.Tensor:
    values = torch.empty_like(tensor, dtype=torch.float32)
    if isinstance(fill, tuple):
        return tensor.copy_(values.uniform_(*fill))
    return tensor.copy_(values.random_(-5, 5) if fill == "integers" else values.fill_(fill == "ones"))


def _tensors(command: Command, job: Job, device: torch.device) -> list[torch.Tensor]:
    if not isinstance(job, Pool):
        tensors, (first, second, *more) = list(job.factors(device)), command.fills
        for tensor, fill in zip(tensors, (first, second), strict=False):
            _filled(tensor, fill)
        for tensor in job.fillable(tensors) if isinstance(job, FusedLayer) else ():
            _filled(tensor, more[0] if more else second)
        return tensors
    x, dy = (_filled(job.tensor(number, device), command.fills[0]) for number in (0, 3))
    return [x] if not job.backward else [dy, job.indices(x)] if job.op == "max_pool" else [dy]


def _introduce(command: Command, trial: Trial) -> None:
    case, (first, *others) = command.case, trial.tensors
    if case.op in POOLS:
        names = ("in_n_c_hi_wi", "out_n_c_ho_wo")[:: -1 if command.direction != "forward" else 1]
        named = dict(zip(names, (first, trial.outs[0]), strict=True))
    else:
        order = {"forward": "in wei out", "backward_data": "out wei in", "backward_weight": "in out wei"}
        given = dict(zip(order[command.direction].split(), (first, others[0], trial.outs[0]), strict=True))
        named = {name: given[name] for name in ("in", "wei", "out")}
    for (name, tensor), layout in zip(named.items(), (case.layouts or ()) * 2, strict=False):
        axes = sorted(range(tensor.dim()), key=lambda axis: "GNKCDHWZYX".index(layout[axis]))  # as CK orders them
        lengths, strides = (", ".join(str(each[axis]) for axis in axes) for each in (tensor.shape, tensor.stride()))
        echo(f"{name}: dim {tensor.dim()}, lengths {{{lengths}}}, strides {{{strides}}}")
        if command.log and all(tensor is not out for out in trial.outs):
            echo(f"{name}: {', '.join(map(str, tensor.flatten().tolist()))}")
    for name, scale in zip(("in", "wei", "out"), (tensor for tensor in others if not tensor.dim()), strict=False):
        echo(f"scale_{name}: {scale.item():g}")


def _plans(command: Command, trial: Trial) -> Iterator[tuple[Plan | str, str]]:
    """For each candidate its plans, or why it has none; and what follows its name."""
    splits = command.splits if command.direction == "backward_weight" else command.splits and (1,)
    if splits != command.splits:
        echo("Note: backward data never splits its sum here, so it runs with SplitK 1", err=True)
    candidates, accepted = trial.chosen.candidates, trial.chosen._accepted
    if command.instance is not None:
        if command.instance >= len(accepted):
            raise ValueError(f"--instance is {command.instance}; expected less than {len(accepted)}, the valid ones")
        candidates = tuple(each for each in candidates if each.name == accepted[command.instance])
    for candidate in candidates:
        if candidate.refusal is not None:
            yield f"{candidate.name} does not support this problem: {candidate.refusal}", ""
        elif command.direction != "backward_weight" or candidate.name in _UNSPLIT:
            yield trial.plan(candidate.name), ", SplitK 1" * bool(splits)
        else:
            for split in splits:
                yield trial.plan(f"{candidate.name}/{split}" if split else candidate.name), f", SplitK {split or -1}"


def _report(found: Comparison, name: str) -> None:
    at = list(found.position)
    echo(
        f"Error: Incorrect results! out{at} != ref{at}: {found.got} != {found.wanted}",
        err=True,
    )
    share = 100 * found.wrong / found.size
    echo(f"max err: {found.error:g}, number of errors: {found.wrong}, {share:.2f}% wrong values, {name}", err=True)


def _rates(command: Command, plan: Plan, ms: float) -> Sequence[float]:
    """TFlops and GB/s. The pooling example counts two operations for each tap."""
    case, flops = command.case, plan.flops
    if case.op in POOLS:
        flops = 2 * case.n * case.c * torch.Size((*case.output, *case.filter)).numel()
    return (flops / 1e9 / ms, plan.bytes / 1e6 / ms) if ms else (0, 0)


def _figures(command: Command, plan: Plan, timing: Timing) -> str:
    tflops, rate = _rates(command, plan, timing.ms)
    work = f"{tflops:g} TFlops, " if command.example or command.case.op not in POOLS else ""
    return f"{timing.ms:10g} ms, {work}{rate:g} GB/s, {timing.name}{timing.split}"


def _conclude(command: Command, plan: Plan, best: Timing) -> None:
    name = best.name if command.instance is None else f"{best.name} (instance {command.instance})"
    if command.case.op in POOLS:
        echo(f"best perf = {_figures(command, plan, best).lstrip()}")
    elif command.operation.endswith(("bias_relu_add", "bilinear")):
        echo(f"Best Perf: {_figures(command, plan, best._replace(name=name)).lstrip()}")
    else:
        tflops, rate = _rates(command, plan, best.ms)
        lines = (f"name: {name}", f"avg_time: {best.ms:g}", f"tflops: {tflops:g}", f"GB/s: {rate:g}{best.split}")
        echo(("\n\t" if command.operation.endswith("_tile") else "\n").join(("Best configuration parameters:", *lines)))


def _list(command: Command, names: Sequence[str]) -> None:
    if command.lists == "--list-instances":
        numbered = (f"[{number}] {name}" for number, name in enumerate(names))
        names = ("Valid instances for this problem:", *numbered, f"Total: {len(names)} valid instances")
    echo("\n".join(names))


def drive(command: Command, device: torch.device) -> bool:
    """Returns whether every result was right."""
    job = job_for(command.case, command.direction)
    if isinstance(job, Pool):
        job = replace(job, index_dtype=torch.int32 if command.indices else None, propagate_nan=command.propagate_nan)
    require_runnable(job, device, bool(command.verify), on_cpu=command.verify == 1)
    echo(f"Note: running on {device_name(device)}", err=True)
    torch.manual_seed(0)
    trial = Trial(job, _tensors(command, job, device))
    if command.lists:
        _list(command, trial.chosen._accepted)
        return True
    plans, timings = list(_plans(command, trial)), []
    _introduce(command, trial)
    if command.verify:
        trial.work_out(on_gpu=command.verify == 2)
    compile_together(plan for plan, _ in plans if isinstance(plan, Plan))
    for plan, split in plans:
        if isinstance(plan, str):
            echo(plan)
            continue
        results = trial.run(plan)
        if command.log:
            echo(f"result: {', '.join(map(str, results[0].flatten().tolist()))}")
        if command.verify and (found := trial.judge(results)).wrong:
            _report(found, f"{plan.kernel}{split}")
            continue
        ms = 1e3 * seconds(plan, trial.device, command.repeats, together=True)[0] if command.repeats else 0
        timings.append(Timing(ms, str(plan.kernel), split))
        echo(f"Perf: {_figures(command, plan, timings[-1])}")
    if timings:  # untimed, the cost model's choice stands
        _conclude(command, trial.chosen, min(timings, key=lambda each: (each.ms, each.name != trial.chosen.kernel)))
    return len(timings) == sum(isinstance(plan, Plan) for plan, _ in plans)
