"""`convert` is `enable` for one model, and `precompile` and `convforge exec` build on it."""

import copy
import json
import pickle
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from test_enable import gradients, second_derivative
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import convforge as cf
from convforge.nn.eager import override, routes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Standardized(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = Standardized(3, 4, 3), nn.BatchNorm2d(4)
        self.second = parametrizations.weight_norm(nn.Conv2d(4, 4, 1))

    def decode(self, x):
        return F.avg_pool2d(self.second(x), 2)

    def forward(self, x):
        return self.decode(F.dropout(self.norm(self.first(x)), 1e-9).relu_())


@pytest.fixture
def net(where):
    return Net().to(where, torch.float64)


@pytest.fixture
def x(where):
    return torch.randn(2, 3, 8, 8).to(where, torch.float64)


@pytest.fixture
def taken(monkeypatch):
    """The convolutions and pools that came our way."""
    names = []
    monkeypatch.setattr(override, "route_for", lambda *call: names.append(call[0]) or routes.route_for(*call))
    return names


def count(taken, call, *args):
    taken.clear()
    call(*args)
    return sum("norm" not in name for name in taken)


def test_it_takes_one_model_whole_and_changes_nothing_in_it(net, x, taken):
    other, kinds, keys = copy.deepcopy(net), [type(each) for each in net.modules()], list(net.state_dict())
    assert cf.convert(net) is net and cf.convert(net) is net
    assert [type(each) for each in net.modules()] == kinds and list(net.state_dict()) == keys
    assert (count(taken, gradients, net, x), count(taken, gradients, other, x)) == (6, 0)
    torch.testing.assert_close(gradients(net, x), gradients(other, x))
    assert count(taken, lambda: (other(x) + net(x) + other(x)).sum().backward()) == 6


def test_it_follows_the_model_wherever_it_is_called(net, x, taken):
    cf.convert(net)
    assert count(taken, net.forward, x) == 3 and count(taken, net.decode, x[:, [0, 1, 2, 0]]) == 2
    assert count(taken, nn.Sequential(net, nn.MaxPool2d(2)), x) == 3
    assert count(taken, torch.func.vmap(net.second), x[:, [0, 1, 2, 0]]) == 1
    assert count(taken, gradients, net, x, lambda x: checkpoint(net, x, use_reentrant=False)) >= 8
    with cf.enable() as usage:
        second_derivative(net.first, x)
    assert count(taken, second_derivative, net.first, x) == usage.taken > 2


def test_copies_and_pickles_stay_converted(net, x, taken):
    cf.convert(net)
    assert count(taken, copy.deepcopy(net), x) == 3
    assert count(taken, pickle.loads(pickle.dumps(net.first)), x) == 1
    if hasattr(torch.jit, "script"):
        assert count(taken, torch.jit.script(net.first), x) == 1


def test_it_wants_a_module():
    with pytest.raises(TypeError, match="model is a dict"):
        cf.convert({})


def test_precompile_meets_every_problem_of_the_step(net, x):
    cf.precompile(net, x)
    before = set(routes._routes)
    with cf.enable() as usage:
        net(x).square().sum().backward()
    assert usage.taken >= 6 and set(routes._routes) == before
    assert all(route.calls is None for route in routes._routes.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_forward_pass_starts_on_the_kernels_of_its_gradients(dtype, where):
    layers = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.BatchNorm2d(4).eval()]
    with cf.enable() as usage:
        y = nn.Sequential(*layers).to(where, dtype)(torch.randn(2, 4, 8, 8, device=where, dtype=dtype))
        before = set(routes._routes)
        y.square().sum().backward()
    assert usage.taken == 10 and set(routes._routes) == before


@pytest.mark.parametrize("steps", [0, 1])
def test_precompile_changes_no_state(steps, net, x):
    optimizer, cache = torch.optim.Adam(net.parameters()), []

    def step(x, cache):
        net.first.last = y = net(x.mul_(random.random()))
        cache.append(y)
        y.square().sum().backward()
        optimizer.step()

    def state():
        grads = [None if each.grad is None else each.grad.clone() for each in net.parameters()]
        generators = [torch.get_rng_state(), random.getstate()[1]]
        return copy.deepcopy([x, net.state_dict(), optimizer.state_dict()["state"], grads, generators, len(cache)])

    for _ in range(steps):
        step(x, cache)
    before, last = state(), getattr(net.first, "last", None)
    cf.precompile(step, x, cache=cache)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert getattr(net.first, "last", None) is last


def test_precompile_undoes_a_module_s_initialisation_from_data():
    class Calibrated(nn.Conv1d):
        def forward(self, x):
            self.weight.data, self.ready = self.weight / x.std(), True
            self.scale.resize_(5).fill_(2)
            return super().forward(x)

    (layer := Calibrated(1, 1, 1)).register_buffer("scale", torch.ones(1))
    before = copy.deepcopy(layer.state_dict())
    cf.precompile(layer, torch.randn(1, 1, 4))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert not hasattr(layer, "ready")


def test_precompile_refuses_what_it_cannot_undo():
    with pytest.raises(ValueError, match="LazyConv2d is lazy"):
        cf.precompile(nn.LazyConv2d(2, 1), torch.ones(1, 1, 2, 2))
    with pytest.raises(TypeError, match="function is a dict"):
        cf.precompile({})


PROGRAM = """import sys, torch, neighbour
if __name__ == "__main__":
    print(sys.argv[1:], torch.nn.functional.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 4)).item())
    sys.exit(3)
"""


@pytest.mark.parametrize("target", [["program.py"], ["-m", "program"]])
def test_exec_runs_a_program_as_python_would(target, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    words = ["exec", "--report", "--save", "model.log", *target, "--help", "-m", "--", "a b"]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "convforge", *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (3, "['--help', '-m', '--', 'a b'] 4.0\n"), done.stderr
    assert "conv fp32 1x1x4 k1 f4" in done.stderr
    assert json.loads((tmp_path / "model.log").read_text())["count"] == {"forward": 1}


def test_exec_refuses_before_it_runs(invoke, tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    assert "there is no script" in invoke("exec", tmp_path / "missing.py").stderr
    assert "named twice" in invoke("exec", "--save", script, script).stderr and script.read_text() == PROGRAM
