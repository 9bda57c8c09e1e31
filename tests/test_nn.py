"""The modules stand in for PyTorch's."""

import pickle
import random

import pytest
import torch
from problems import assert_exact
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import convforge as cf
from convforge.problem.window import PADDING_MODES
from convforge.sampling.samples import integers, last

KINDS = [f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose", "MaxPool", "AvgPool") for rank in (1, 2, 3)]


def arguments(kind, rng):
    def per_axis(low, high):
        return rng.choice((rng.randint(low, high), tuple(rng.randint(low, high) for _ in range(int(kind[-2])))))

    window = {"kernel_size": per_axis(2, 3), "stride": per_axis(1, 2), "padding": per_axis(0, 1)}
    flags = {name: rng.random() < 0.5 for name in ("bias", "ceil_mode", "return_indices", "count_include_pad")}
    if kind.startswith("Conv"):
        window |= {"in_channels": 4, "out_channels": 6, "groups": rng.choice((1, 2)), "dilation": per_axis(1, 2)}
        if "Transpose" in kind:
            return window | {"bias": flags["bias"]} | rng.choice(({}, {"stride": 2, "output_padding": 1}))
        same = rng.choice(({}, {"stride": 1, "padding": "same"}, {"padding": "valid"}))
        return window | {"bias": flags["bias"], "padding_mode": rng.choice(PADDING_MODES)} | same
    window |= {"ceil_mode": flags["ceil_mode"]} | rng.choice(({}, {"stride": None}))
    if kind.startswith("Max"):
        return window | {"dilation": per_axis(1, 2), "return_indices": flags["return_indices"]}
    divisor = {} if kind == "AvgPool1d" else {"divisor_override": rng.choice((None, 4))}
    return window | {"count_include_pad": flags["count_include_pad"]} | divisor


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_a_module_matches_pytorch_s(kind, seed, cpu):
    options = arguments(kind, random.Random(seed))
    theirs, ours = (getattr(package, kind)(**options).double() for package in (nn, cf.nn))
    ours.load_state_dict(theirs.state_dict())
    ours = pickle.loads(pickle.dumps(ours))
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    x = torch.randn([2] * (seed % 2) + [4] + [7] * int(kind[-2]), dtype=torch.float64, requires_grad=True)
    found = []
    for module in (ours, theirs):
        result = module(x)
        y = result[0] if isinstance(result, tuple) else result
        found.append((result, torch.autograd.grad(y.square().sum(), [x, *module.parameters()])))
    torch.testing.assert_close(*found)


def test_output_size_picks_the_output_padding(cpu):
    module, x = nn.ConvTranspose2d(2, 3, 3, 2, 1), torch.randn(1, 2, 4, 4)
    (ours := cf.nn.ConvTranspose2d(2, 3, 3, 2, 1)).load_state_dict(module.state_dict())
    torch.testing.assert_close(ours(x, output_size=(8, 7)), module(x, output_size=(8, 7)))


def test_input_of_the_wrong_rank_is_refused(cpu):
    with pytest.raises(ValueError, match="expected 4 axes, or 3"):
        cf.nn.MaxPool2d(2)(torch.ones(1, 1, 4, 4, 4))


def model(package=cf.nn):
    first, second = package.Conv2d(3, 8, 3), package.ConvTranspose2d(8, 4, 2, 2)
    return nn.Sequential(first, nn.ReLU(inplace=True), package.MaxPool2d(2), second, package.AvgPool2d(2))


def test_a_tensor_subclass_survives(cpu):
    class Scan(torch.Tensor):
        pass

    net, x = model(), torch.randn(2, 3, 10, 10)
    y = net(x.as_subclass(Scan))
    assert type(y) is Scan and torch.equal(y, net(x))
    y.sum().backward()
    assert type(net[0].weight.grad) is torch.Tensor


def test_the_modules_leave_no_arithmetic_to_aten(device):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.__name__)
            return func(*args, **kwargs or {})

    net, x = model().to(device), torch.randn(1, 3, 6, 6, device=device)
    with Watch():
        net(x).sum().backward()
    assert "relu_.default" in seen and not [name for name in seen if "conv" in name or "pool" in name]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_a_gradient_penalty(reentrant, cpu):
    theirs, x = model(nn).double(), torch.randn(2, 3, 10, 10, dtype=torch.float64, requires_grad=True)
    (ours := model().double()).load_state_dict(theirs.state_dict())
    for net in (ours, theirs):
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        (slope.square().sum() + checkpoint(net, x, use_reentrant=reentrant).sum()).backward()
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (ours, theirs)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", ["fx", "export", *["jit"] * hasattr(torch.jit, "trace")])
def test_a_traced_model_computes_from_its_new_input(tracer, cpu):
    net, x, other = model(), torch.randn(2, 3, 10, 10), torch.randn(2, 3, 10, 10)
    traced = {
        "fx": lambda: torch.fx.symbolic_trace(net),
        "jit": lambda: torch.jit.trace(net, x),
        "export": lambda: torch.export.export(net, (x,)).module(),
    }[tracer]()
    torch.testing.assert_close(traced(other), net(other))


@pytest.mark.gpu
def test_a_training_step_replays_from_a_cuda_graph():
    net = model().cuda().half().to(memory_format=torch.channels_last)
    x, graph = last(integers((4, 3, 34, 34), torch.float16, "cuda")), torch.cuda.CUDAGraph()

    def step():
        return torch.autograd.grad(net(x).sum(), list(net.parameters()))

    step()
    with torch.cuda.graph(graph):
        grads = step()
    x.copy_(integers(x.shape))
    graph.replay()
    assert_exact(grads, step())
