"""What `test_compile` runs to try Triton's cache, the workers and a Triton without Gluon, with no GPU."""

import pickle
import sys
import time
import warnings

import torch
import torch.nn.functional as F
import triton
from offline import compiled, last, layer, program

import convforge as cf
from convforge.kernels import switched_off
from convforge.nn.eager import routes
from convforge.ops import describer
from convforge.runtime import compiler, launchers, shipping, workers
from convforge.runtime import device as devices
from convforge.sampling.kinds import KINDS, kind_of


def one_layer():
    """It also runs, if there is a GPU."""
    print(*(kernel.name for kernel in compiled(program(layer("conv", 1, torch.float16), devices.H100))))
    if torch.cuda.is_available():
        x = torch.ones(4, 12, 256, dtype=torch.float16, device="cuda").movedim(-1, 1)
        assert (cf.conv(x, x[:1, :, :3].repeat(256, 1, 1)) == 768).all()


def shipped():
    """Every kind of launch reaches a worker as the same source, and `identity` tells apart what Triton does."""
    steps = [step for number in range(KINDS) for step in kind_of(0, number, devices.H100).program().steps]
    hashes = {}
    for step in steps:
        own = compiler._source(step).hash()
        assert compiler._source(pickle.loads(shipping.dumps(step))).hash() == own, step.label
        assert hashes.setdefault(compiler.identity(step, devices.H100), own) == own, step.label
    print(len(hashes))


def cache_keys(order):
    steps = [step for number in range(0, KINDS, 3) for step in kind_of(0, number, devices.H100).program().steps]
    kernels = {f"{step.kernel.__module__}.{step.kernel.__name__}": step.kernel for step in steps}
    keys = {name: kernels[name].cache_key for name in sorted(kernels, reverse=order == "down")}
    print(sorted(keys.items()))


def side_by_side(fate):
    """Prints how many kernels the workers made."""
    plans = [cf.plan(cf.elementwise, f, last(2, 8, 4)) for f in (torch.exp, torch.sin, torch.cos)]
    steps = [step for plan in plans for step in program(plan, devices.H100).steps]
    jobs = workers.start(steps * 2, devices.H100, 2)
    assert len(jobs) == 3
    if fate == "killed":
        workers._pool.server.kill()
    while not all(job.future.done() for job in jobs):
        time.sleep(0.05)
    print(sum(compiler.is_cached(step, devices.H100) for step in steps))
    workers.finish(jobs)
    assert all(compiler.is_cached(step, devices.H100) for step in steps) and not workers.start(steps, devices.H100)


def first_step():
    """`enable` as on an H100, with every compile real and every launch only counted."""
    launched, chip = [], devices.H100

    def prepare(steps, device):
        assert all(compiler.is_cached(step, device) for step in steps)
        return lambda *args: launched.append(len(steps))

    describer.describe_device, routes.interpreting, launchers.prepare = lambda _: chip, lambda: True, prepare
    net = torch.nn.Sequential(torch.nn.Conv1d(32, 32, 1, bias=False), torch.nn.AvgPool1d(2)).bfloat16()
    x = torch.ones(1, 32, 16, dtype=torch.bfloat16)
    with cf.enable(wait=False) as usage:
        y = net[0](x)
    assert "being compiled" in str(usage) and torch.equal(y, net[0](x)) and not launched
    cf.precompile(net, x)
    launched.clear()
    with cf.enable(wait=False) as usage:
        net(x).backward(torch.ones(1, 32, 8, dtype=torch.bfloat16))
        print(usage.taken, usage.declined, len(launched))
    with cf.enable() as usage:
        F.max_pool1d(x.requires_grad_(), 3)
        print(usage.taken, usage.declined)


def without_gluon(cause):
    if cause == "unknown":
        triton.__version__, compiler.RELEASE = "99.0.0", "99.0"
        torch.cuda.is_available = lambda: False  # so that it cannot be tested
    else:
        sys.modules["triton.experimental.gluon.language._semantic"] = None
    for call in ("conv", "conv_backward_data", "conv_backward_weight"):
        print(program(layer(call, 2, torch.float16), devices.H100).kernel)
    assert "the Hopper kernels need" in switched_off(devices.H100)[0]


if __name__ == "__main__":
    warnings.filterwarnings("always", ".*convforge")
    globals()[sys.argv[1]](*sys.argv[2:])
