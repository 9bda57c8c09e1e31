"""The C++ kernel that repeats calls. Without a GPU, a stand-in for the driver hands its launches to the interpreter."""

import copy
import ctypes
import functools
import threading
from ctypes import CFUNCTYPE, POINTER, c_int, c_void_p
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convforge as cf
from convforge.nn import enabling
from convforge.nn.eager import override, replay, routes
from convforge.planning import program
from convforge.runtime import cuda, launchers
from convforge.runtime.native import Build
from convforge.runtime.steps import Bits, Pointer


def interpret(step, parameters):
    """Runs it with the addresses and scalars that the table of parameters holds."""
    passed, values = cuda._passed(step.args, []), {}
    table = (c_void_p * len(passed)).from_address(parameters)
    for arg, at in zip(passed, table, strict=True):
        if isinstance(arg, Pointer | Bits):
            values[arg.slot] = ctypes.c_int64.from_address(at).value - getattr(arg, "offset", 0)

    def tensor(address, pointer):
        memory = (ctypes.c_char * pointer.dtype.itemsize).from_address(address + pointer.offset)
        return torch.frombuffer(memory, dtype=pointer.dtype)

    step.kernel[step.programs,](*launchers._triton_arguments(step, values, tensor))
    return 0


def stand_in_for_the_driver(monkeypatch):
    steps, kernel = [None], SimpleNamespace(metadata=SimpleNamespace(num_warps=4, shared=0))

    def prepare(launches, device):
        def run(tensors, numbers, bits, workspace):
            for block in run.launchers:
                block([*map(torch.Tensor.data_ptr, tensors), *bits, workspace is not None and workspace.data_ptr()], 0)

        run.launchers = [steps.append(launch) or cuda.Block(launch, kernel, device) for launch in launches]
        return run

    def start(config, function, parameters, extra):
        return interpret(steps[function], parameters)

    driver = (
        CFUNCTYPE(c_int, *[c_void_p] * 4)(start),
        None,
        CFUNCTYPE(c_int, POINTER(c_void_p))(lambda context: context.__setitem__(0, 1) or 0),
    )
    monkeypatch.setattr(launchers, "prepare", prepare)
    monkeypatch.setattr(cuda, "_load", lambda kernel, index: len(steps) - 1)
    monkeypatch.setattr(cuda, "_enter_context", lambda index: None)
    monkeypatch.setattr(cuda.driver, "cuLaunchKernelEx", lambda *args: (start(*args),))
    monkeypatch.setattr(replay, "KEY", "CPU")
    monkeypatch.setattr(replay, "_driver", lambda: driver)


@pytest.fixture
def in_python(device, monkeypatch):
    """The names of the calls that reach the Python kernel."""
    if device == "cpu":
        stand_in_for_the_driver(monkeypatch)
    elif torch.version.hip:
        pytest.skip("it launches through the CUDA driver")
    monkeypatch.setattr(replay, "library", None)
    monkeypatch.setattr(routes, "_routes", {})
    monkeypatch.setattr(routes, "program_for", functools.cache(routes.new_program))
    assert replay.build().result(wait=True), replay.build().fault
    names = []
    monkeypatch.setattr(override, "route_for", lambda name, args: names.append(name) or routes.route_for(name, args))
    yield names
    cf.disable()
    replay.forget()


def network(device):
    layers = [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.GroupNorm(2, 8)]
    layers[3].weight.requires_grad_(False)  # its gradient is made all the same
    return nn.Sequential(*layers, nn.BatchNorm2d(8).eval(), nn.Conv2d(8, 8, 1, bias=False)).to(device)


def step(model, x):
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    y = model(x)
    wanted = [x, *(each for each in model.parameters() if each.requires_grad)]
    return y, *torch.autograd.grad(y, wanted, y.cos()), *model.buffers()


def test_a_repeated_step_skips_python_and_gives_the_same_bits(in_python, device, monkeypatch):
    model, inputs = network(device), torch.randn(2, 2, 8, 4, 4, device=device)
    with cf.enable() as usage:
        for _ in range(2):  # the first call finds it built
            step(model, inputs[0])
        in_python.clear()
        replayed = step(model, inputs[1])
        assert not in_python and (usage.taken, usage.declined) == (36, 0)
        replay.forget()
        torch.testing.assert_close(replayed, step(model, inputs[1]), rtol=0, atol=0, check_stride=True)
        assert len(in_python) == 12
    torch.testing.assert_close(replayed, step(model, inputs[1]), rtol=0.02, atol=0.05)


def test_a_converted_model_is_replayed_and_the_same_calls_of_another_are_not(in_python, device, monkeypatch):
    plain, x = network(device), torch.randn(2, 8, 4, 4, device=device)
    theirs = step(plain, x)
    monkeypatch.setattr(enabling, "_any_converted", False)
    model = cf.convert(copy.deepcopy(plain))
    ours = [step(model, x) for _ in range(2)][-1]
    in_python.clear()
    replay.collect()
    torch.testing.assert_close((step(model, x), step(plain, x)), (ours, theirs), rtol=0, atol=1e-6)
    assert not in_python and sum(calls for _, calls in replay._served()) == 12
    with cf.enable() as usage:
        step(plain, x)
    step(plain, x)
    assert not in_python and usage.taken == 12 and not [*replay._served()]


def test_calls_that_differ_in_anything_are_told_apart(in_python, device):
    x = torch.randn(2, 4, 6, 7, device=device)
    views = (x[..., :6], x[..., 1:], x[..., :6].transpose(2, 3), x[..., :6].half())
    calls = [lambda v, n=n, d=d: F.avg_pool2d(v, n, divisor_override=d) for n in (2, (2, 3)) for d in (None, 3)]
    calls += [lambda v, eps=eps: F.group_norm(v, 2, eps=eps) for eps in (1e-5, 1.0)]
    expected = [call(view) for call in calls for view in views]
    with cf.enable():
        for _ in range(2):
            torch.testing.assert_close([call(v) for call in calls for v in views], expected, rtol=2e-3, atol=2e-3)


def test_declined_and_faulty_calls_stay_pytorch_s_and_each_scope_counts_its_own(in_python, device):
    x = torch.ones(0, 2, 4, 4, device=device)
    with cf.enable() as outer:
        for _ in range(3):
            assert F.avg_pool2d(x, 2).shape == (0, 2, 2, 2)
            with pytest.raises(RuntimeError, match="pad should be"):
                F.max_pool2d(x.new_ones(1, 2, 4, 4), 2, padding=2)
        in_python.clear()
        with cf.enable() as inner:
            F.avg_pool2d(x, 2)
        F.avg_pool2d(x, 2)
    assert (outer.declined, inner.declined, in_python) == (8, 1, [])


def test_it_can_be_switched_while_another_thread_calls(in_python, device):
    x, stop, sums = torch.ones(1, 1, 2, 2, device=device), threading.Event(), []

    def work():
        while not stop.is_set():
            sums.append(F.avg_pool2d(x[:0], 2).sum().item() + 1)

    assert replay.load()
    (thread := threading.Thread(target=work)).start()
    for _ in range(50):
        cf.enable().__exit__()
    assert thread.is_alive()
    stop.set()
    thread.join()
    assert set(sums) == {1}


def test_without_a_compiler_it_says_why(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (source := tmp_path / "empty.cpp").touch()
    build = Build(source)
    assert build.result(wait=True) is None and "compiler failed" in build.fault


@pytest.mark.parametrize("through", [F.conv2d, cf.conv])
def test_both_gradients_read_one_copy_of_a_channels_first_dy(through, in_python, device, monkeypatch):
    x, w, dy = (torch.randn(shape, device=device).half() for shape in ((1, 16, 4, 5), (16, 16, 2, 2), (1, 16, 3, 4)))
    expected = cf.reference.conv_backward_data(dy, w, x.shape), cf.reference.conv_backward_weight(x, dy, w.shape)
    problems, survey = [], program.survey
    monkeypatch.setattr(program, "survey", lambda problem, *more: problems.append(problem) or survey(problem, *more))
    with cf.enable():
        for _ in range(3):
            found = torch.autograd.grad(through(x.requires_grad_(), w.requires_grad_()), (x, w), dy)
            assert all(each.is_contiguous() for each in found)
            cf.check(found, expected, terms=64)
    data, weight = problems[-2:]
    assert data.a.tensor.strides[2] == weight.b.tensor.strides[2] == 1
