"""`convforge tune`: time a problem's candidates, and store the fastest that is right."""

import torch
from rich.console import Console

from ..cases import NORMS
from ..planning import store
from ..problem.conv import ConvProblem
from ..problem.pool import PoolProblem
from ..reading.listing import Counts
from ..runtime import timing
from ..runtime.device import describe
from ..workloads.jobs import job_for, require_runnable
from ..workloads.machine import device_name
from ..workloads.trial import Trial, compile_together

_UNTUNED = ("tensor_op", *NORMS)


def fastest(trial: Trial) -> tuple[str, dict[str, float], list[str]]:
    """Stores the winner. Returns it, the time of every candidate, and the faults of any that were wrong."""
    names = trial.chosen._accepted
    plans = {name: trial.plan(name) for name in names if name != "naive" or len(names) == 1}
    compile_together(plans.values())
    faults = []
    for name, plan in list(plans.items()):
        if (found := trial.judge(trial.run(plan))).wrong:
            faults.append(f"{name}: {found}")
            del plans[name]
    if not plans:
        raise AssertionError(faults[0])
    factors = trial.tensors[:2]  # an epilogue keeps its planned tensors
    rivals = [timing.Timed(trial.job.plan(*trial.tensors, kernel=name, **trial.more), factors) for name in plans]
    times = dict(zip(plans, timing.seconds(rivals, 5), strict=True))
    best, problem = min(times, key=times.__getitem__), trial.chosen._call.problem
    assert isinstance(problem, ConvProblem | PoolProblem)
    store.save(problem, describe(trial.device), best, times[best])
    return best, times, faults


def tune(counts: Counts, directions: tuple[str, ...], device: torch.device, precision: str | None) -> bool:
    """Returns whether every candidate was right."""
    shelf, passed, tuned = store.shelf(describe(device)), True, 0
    shelf.mkdir(parents=True, exist_ok=True)  # a store that cannot be written should fail before the work
    out, errors = (Console(stderr=stderr, markup=False, highlight=False, soft_wrap=True) for stderr in (False, True))
    torch.manual_seed(0)
    for case, direction in ((c, d) for c in counts for d in counts[c] if d in directions and c.op not in _UNTUNED):
        job, label = job_for(case, direction, precision), f"{case.name}, {direction}"
        try:
            require_runnable(job, device, verify=True)
            trial = Trial(job, job.factors(device))
            trial.work_out(on_gpu=True)
            best, times, faults = fastest(trial)
        except AssertionError as error:
            faults = [str(error)]
        except (ValueError, TypeError, MemoryError, torch.OutOfMemoryError) as error:
            errors.print(f"Skipped {label}: {error}")
            continue
        else:
            gain = times.get(trial.chosen.kernel or "", times[best]) / times[best]
            out.print(f"{label}: {best}, {times[best] * 1e3:.4f} ms, {gain:.2f}x the earlier choice")
            tuned += 1
        for fault in faults:
            errors.print(f"FAILED {label}: {fault}")
        passed &= not faults
    if passed and not tuned:
        raise ValueError("no convolution or pool could be tuned")
    out.print(f"Stored {tuned} for {device_name(device)} in {shelf}")
    return passed
