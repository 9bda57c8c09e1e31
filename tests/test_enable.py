"""Under `enable`, PyTorch's own calls run on convforge, and all else behaves as without it."""

import copy
import json
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import convforge as cf
from convforge.nn import rule
from convforge.nn.eager import routes
from convforge.runtime import launchers
from convforge.runtime.device import A100, H100, MI300X
from convforge.sampling.samples import last

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def model(device):
    layers = (nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.ConvTranspose2d(8, 4, 2, 2), nn.AvgPool2d(2))
    return nn.Sequential(*layers).to(device, torch.float64), torch.randn(2, 3, 10, 10).to(device, torch.float64)


def gradients(net, x, run=None):
    x = x.detach().requires_grad_()
    return torch.autograd.grad((run or net)(x).square().sum(), [x, *net.parameters()])


def test_a_training_step_runs_on_the_kernels(device):
    net, x = (each.half() for each in model(device))
    with cf.enable() as usage:
        found = gradients(net, x)
    assert (usage.taken, usage.declined) == (8, 0)
    torch.testing.assert_close(found, gradients(net, x), rtol=0.02, atol=0.02, check_stride=True)
    assert usage.taken == 8 and "conv_transpose fp16 2x8x4x4 k4 f2x2 s2x2 p0x0 NCHW + bias" in str(usage)


def second_derivative(net, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(net.parameters()))


def flops(net, x):
    with FlopCounterMode(display=False) as counter:
        net(x).sum().backward()
    return counter.get_total_flops()


def profiled(net, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gradients(net, x)
    names = [event.name for event in profile.events()]
    return [names.count(f"aten::{name}") for name in ("conv_transpose2d", "max_pool2d", "avg_pool2d_backward")]


def selectively_checkpointed(net, x):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])

    return gradients(net, x, lambda x: checkpoint(net, x, use_reentrant=False, context_fn=contexts))


def under_autocast(net, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = copy.deepcopy(net).float()(x.float())
    return y.dtype == torch.bfloat16, (y - net(x)).abs().max() < 0.05


class Scan(torch.Tensor):
    seen = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen.append(func)
        return super().__torch_function__(func, types, args, kwargs)


def subclassed(net, x):
    Scan.seen.clear()
    y = net(x.as_subclass(Scan))
    y.sum().backward()
    return type(y) is Scan, len(Scan.seen), y.as_subclass(torch.Tensor)


def in_a_thread(net, x):
    found = []
    (thread := threading.Thread(target=lambda: found.append(gradients(net, x)))).start()
    thread.join()
    return found[0]


def in_inference_mode(net, x):
    with torch.inference_mode():
        return net(x)


USES = {
    "per-sample gradients": lambda net, x: torch.func.vmap(torch.func.grad(lambda x: net(x).square().sum()))(x),
    "jvp": lambda net, x: torch.func.jvp(net, (x,), (x + 1,)),
    "fx": lambda net, x: torch.fx.symbolic_trace(net)(x),
    "export": lambda net, x: torch.export.export(net, (x + 1,)).module()(x),
    "dynamo": lambda net, x: gradients(net, x, torch.compile(net, backend="aot_eager", fullgraph=True)),
    **{f.__name__: f for f in (second_derivative, flops, profiled, selectively_checkpointed, under_autocast)},
    **{f.__name__: f for f in (subclassed, in_a_thread, in_inference_mode)},
}
if hasattr(torch.jit, "trace"):
    USES["script"] = lambda net, x: gradients(net, x, torch.jit.script(net))
    USES["trace"] = lambda net, x: torch.jit.trace(net, x + 1)(x)


@pytest.mark.parametrize("use", USES)
def test_all_above_the_dispatcher_works_as_without_it(use, where, fresh_dynamo):
    net, x = model(where)
    expected = USES[use](net, x)
    with cf.enable() as usage:
        torch.testing.assert_close(USES[use](net, x), expected)
    assert usage.taken and not usage.declined


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_have_pytorch_s_strides(rank, dtype, where):
    def both_ways(call, *tensors):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        y = call(*tensors)
        return y, *torch.autograd.grad(y, tensors, torch.ones_like(y, memory_format=torch.contiguous_format))

    names = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
    x, w = (torch.randint(-9, 9, (n, 4, *[size] * rank)).to(where, dtype) for n, size in ((2, 4), (4, 3)))
    pools = [getattr(F, f"{name}{rank}d") for name in names]
    calls = [(lambda x, pool=pool: pool(x, 2), each) for pool in pools for each in (x, last(x), x[0])]
    for name in ("conv", "conv_transpose"):
        calls += [(getattr(F, f"{name}{rank}d"), a, b) for a in (x, last(x), x[..., 1:]) for b in (w, last(w))]
    expected = [both_ways(*call) for call in calls]
    with cf.enable() as usage:
        torch.testing.assert_close([both_ways(*call) for call in calls], expected, check_stride=True)
    assert usage.taken == 2 * len(calls)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(5, 4), (2, 4, 6), (2, 4, 3, 5), (2, 4, 2, 3, 2)])
@pytest.mark.parametrize(
    ("dtype", "vectors"), [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.half,) * 2]
)
def test_norms_have_pytorch_s_types_and_strides(training, shape, dtype, vectors, where):
    def both_ways(layer, x):
        layer, x = copy.deepcopy(layer), x.detach().requires_grad_()
        y = layer(x)
        grads = torch.autograd.grad(y, [x, *layer.parameters()], torch.arange(y.numel()).view(y.shape).to(y).cos())
        return y, *grads, *layer.buffers()

    rank, x = max(len(shape) - 2, 1), torch.randn(shape).to(where, dtype)
    layers = [getattr(nn, f"BatchNorm{rank}d")(4, affine=affine) for affine in (False, True)]
    # On a GPU, PyTorch's gradient of a set of two halves is mostly rounding error.
    layers += [nn.GroupNorm(2 if len(shape) > 2 else 1, 4)] * (vectors == dtype or where == "cpu")
    layers += [getattr(nn, f"InstanceNorm{rank}d")(4, affine=True, track_running_stats=True)] * (len(shape) > 2)
    calls = [(layer.to(where, vectors).train(training), each) for layer in layers for each in (x, last(x))]
    expected, close = (
        [both_ways(*call) for call in calls],
        {"atol": 1e-4 if dtype == torch.float32 else 0.1, "rtol": 0.02},
    )
    with cf.enable() as usage:
        torch.testing.assert_close([both_ways(*call) for call in calls], expected, check_stride=True, **close)
    assert (usage.taken, usage.declined) == (2 * len(calls), 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.conv2d(x, x[:, :2]),
        lambda x: F.conv2d(x, x, x[0, 0, 0]),
        lambda x: F.conv2d(x, x.float()),
        lambda x: F.conv2d(x, x, x.new_ones(2).float()),
        lambda x: F.conv2d(x, x, padding=-1),
        lambda x: F.conv2d(x, x, stride=(1, 1, 1)),
        lambda x: F.max_pool2d(x, 2, padding=2),
        lambda x: F.max_pool2d(x, 11),
        lambda x: F.avg_pool2d(x, 2, divisor_override=0),
        lambda x: F.avg_pool3d(x, 4, padding=1),
    ],
)
def test_a_faulty_call_gets_pytorch_s_own_error(call, where):
    x = model(where)[1]
    with pytest.raises(RuntimeError) as theirs:
        call(x)
    with cf.enable(), pytest.raises(RuntimeError) as ours:
        call(x)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("a tensor is empty", lambda x: F.conv2d(x[:0], x)),
        ("no batch axis", lambda x: F.max_pool2d(x[0].transpose(0, 2), 2)),
    ],
)
def test_what_we_cannot_run_stays_pytorch_s(reason, call, where):
    x = model(where)[1]
    with cf.enable() as usage:
        found = call(x)
    assert torch.equal(found, call(x)) and (usage.taken, usage.declined) == (0, 1) and reason in str(usage)


@pytest.mark.parametrize(
    ("name", "lengths", "counts"),
    [
        ("avg", (8,), (3,)),
        ("max", (7, 3), (3, 5)),
        ("avg", (2, 5), (3, 1)),
        ("max", (3, 4, 5), (2, 2, 3)),
        ("max", (35, 33), (2, 2)),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_adaptive_windows_of_unequal_size(name, lengths, counts, channels_last, device):
    def both_ways():
        y = getattr(F, f"adaptive_{name}_pool{len(lengths)}d")(x, counts)
        return y, torch.autograd.grad(y, x, torch.arange(y.numel()).view(y.shape).to(y))

    x = torch.randint(-4, 4, (1, 2, *lengths)).float().to(device)
    x = (last(x) if channels_last else x).requires_grad_()
    with cf.enable() as usage:
        found = both_ways()
    torch.testing.assert_close(found, both_ways())
    assert (usage.taken, usage.declined) == (2, 0)


def test_a_complex_convolution_is_right(where):
    x = torch.randn(2, 3, 5, dtype=torch.complex128, device=where)
    with cf.enable():
        found = F.conv1d(x, x[..., :2])
    torch.testing.assert_close(found, F.conv1d(x, x[..., :2]))


@pytest.mark.parametrize("when", ["build", "launch"])
def test_a_failure_goes_to_pytorch_with_one_warning(when, where, monkeypatch):
    def fail(*args):
        raise RuntimeError("ptxas is missing")

    monkeypatch.setattr(launchers, "prepare", fail if when == "build" else lambda *args: fail)
    x = torch.randn(1, 2, 11 + len(when), dtype=torch.float64, device=where)
    with cf.enable() as usage, pytest.warns(UserWarning, match="ptxas is missing") as warned:
        found = [F.conv1d(x, x), F.conv1d(x, x)]
    assert len(warned) == 1 and usage.declined == 2 and "ptxas is missing" in str(usage)
    assert torch.equal(found[0], F.conv1d(x, x)) and torch.equal(*found)


def test_cpu_tensors_stay_pytorch_s_without_the_interpreter(where, monkeypatch):
    monkeypatch.setattr(routes, "interpreting", lambda: False)
    with cf.enable() as usage:
        gradients(*model("cpu"))
    assert (usage.taken, usage.declined) == (0, 8) and "PyTorch: it is on the CPU" in str(usage)


def test_the_rule():
    def kept(device, dtype, tf32=False, weight=(64, 64, 3, 3), groups=1):
        return rule.for_convolution(device, dtype, tf32, weight, groups)

    assert not any((kept(H100, torch.float16), kept(H100, torch.float32, True), rule.for_type(A100, torch.float32)))
    assert "without TF32" in kept(H100, torch.float32) and "fp64" in kept(H100, torch.float64, groups=64)
    for device in (A100, MI300X):
        assert "off Hopper" in kept(device, torch.bfloat16)
        assert not kept(device, torch.float32, weight=(64, 1, 3, 3), groups=64)


def test_blocks_nest_and_disable_ends_them_all(where):
    def run():
        return F.max_pool2d(torch.ones(1, 1, 2, 2, device=where), 2)

    outer = cf.enable()
    with cf.enable() as inner:
        run()
        with cf.disable():
            run()
        run()
    run()
    cf.disable()
    run()
    assert (outer.taken, inner.taken) == (3, 2)
    assert "library.py" not in torch._C._dispatch_dump("aten::_convolution")


def test_a_variable_turns_it_off(where, monkeypatch):
    monkeypatch.setenv("CONVFORGE_DISABLE", "1")
    with cf.enable() as usage:
        gradients(*model(where))
    assert (usage.taken, usage.declined) == (0, 0)


def test_a_saved_usage_can_be_listed_and_timed(where, invoke, tmp_path):
    net, x = (each.float() for each in model(where))
    with cf.enable() as usage:
        gradients(net, x)
        net(last(x))
    usage.save(path := tmp_path / "model.log")
    printed = invoke("list", path).stdout
    assert printed == path.read_text()
    first = json.loads(printed.splitlines()[0])
    assert (first["k"], first["bias"], first["layouts"][0], len(first["count"])) == (8, True, "NCHW", 3)
    timed = invoke("bench", path, "--json", "--direction", "backward_weight")
    assert timed.exit_code == 0 and "Skipped" not in timed.stderr


@pytest.mark.gpu
def test_without_waiting_pytorch_serves_until_the_kernels_are_there(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x = torch.randn(2, 8, 40, 40, dtype=torch.float16, device="cuda")
    with cf.enable(wait=False) as usage:
        first = F.avg_pool2d(x, (5, 3), (3, 2))
        routes.settle_all()
        torch.testing.assert_close(F.avg_pool2d(x, (5, 3), (3, 2)), first)
    assert (usage.taken, usage.declined) == (1, 1) and "being compiled" in str(usage)


@pytest.mark.gpu
def test_a_training_step_replays_from_a_cuda_graph():
    (net, x), graph = (each.half() for each in model("cuda")), torch.cuda.CUDAGraph()
    with cf.enable() as usage:
        gradients(net, x)
        with torch.cuda.graph(graph):
            found = gradients(net, x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(found, gradients(net, x), rtol=0, atol=0)
    assert not usage.declined
