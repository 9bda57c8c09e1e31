"""`convforge run`: verify and time one problem."""

from collections.abc import Sequence

import torch
import typer

from ..runtime.timing import Timed, seconds
from ..workloads.jobs import Job, require_runnable
from ..workloads.machine import device_name
from ..workloads.norms import Norm


def _run(job: Job, device: torch.device, kernel: str | None, verify: bool) -> bool:
    tensors = job.factors(device)
    plan, verdict = job.plan(*tensors, kernel=kernel), "not verified"
    expected, oracle = job.oracle(plan, *tensors) if verify else (None, "")  # first, since a call may work in place
    result = plan()
    if expected is not None:
        try:
            job.verify(result, expected)
        except AssertionError as error:
            typer.echo(f"{job.direction:<16} FAILED against {oracle}: {error}")
            return False
        verdict = f"verified against {oracle}"
    timed = Timed(lambda *inputs: plan(*inputs[:2], **dict(zip(["out"], inputs[2:], strict=False))), tensors)
    if isinstance(job, Norm):
        timed = Timed(plan, tensors)
    (time,) = seconds([timed], 7 if device.type == "cuda" else 1)
    flops = f" {plan.flops / time / 1e12:8.3f} TFLOP/s" if plan.flops else ""
    rates = f"{time * 1e3:10.4f} ms{flops} {plan.bytes / time / 1e9:8.1f} GB/s"
    typer.echo(f"{job.direction:<16}{rates}  {'+'.join(plan.steps)}, {verdict}")
    return True


def run_jobs(jobs: Sequence[Job], device: torch.device, kernel: str | None, verify: bool) -> bool:
    """Returns whether every result was right."""
    for job in jobs:
        require_runnable(job, device, verify)
    typer.echo(f"{jobs[0].title}\nRunning on {device_name(device)}.")
    torch.manual_seed(0)
    return all([_run(job, device, kernel, verify) for job in jobs])
