"""A fusion is traced again when what it captures changes, and only then."""

import enum
import functools
import types

import pytest
import torch
import torch.nn.functional as F

import convforge as cf
from convforge.ops import describer

FACTOR = 1.0


def by_global(value):
    return value * FACTOR


class Scaler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = 1.0

    def forward(self, value):
        return value * self.factor


class CalledDirectly(Scaler):
    def forward(self, value):
        return value

    def __call__(self, value):
        return value * self.factor


class Inheriting(Scaler):
    def forward(self, value):
        return super().forward(value)


class Decorated(Scaler):
    @torch.no_grad()
    def forward(self, value):
        return value * self.factor


class Mode(enum.Enum):
    ON = 1


class ModeWithMethod(enum.Enum):
    ON = 1

    @property
    def factor(self):
        return FACTOR


def by_attribute(value, holder):
    return value * holder.factor


def captures():
    """Functions that multiply by some state, each with a way to set it."""
    number, tensor, rebound, items, table = 1.0, torch.ones(1), torch.ones(1), [1.0], {"factor": 1.0}
    holder, module, leaky = (
        types.SimpleNamespace(inner=types.SimpleNamespace(factor=1.0)),
        Scaler(),
        torch.nn.LeakyReLU(1),
    )
    array, tagged = torch.ones(1).numpy(), torch.ones(1)
    called, inheriting, decorated, bare = CalledDirectly(), Inheriting(), Decorated(), torch.nn.Identity()

    @functools.wraps(F.relu)
    def disguised(value):
        return value * number

    def marked():
        pass

    def set_number(value):
        nonlocal number
        number = value

    def rebind(value):
        nonlocal rebound
        rebound = torch.full((1,), value)

    return {
        "global": (by_global, functools.partial(globals().__setitem__, "FACTOR")),
        "global of a callee": (lambda v: by_global(v), functools.partial(globals().__setitem__, "FACTOR")),
        "closure": (lambda v: v * number, set_number),
        "closure of an inner function": (lambda v: (lambda: v * number)(), set_number),
        "tensor written in place": (lambda v: v * (tensor + 0)[0], tensor.fill_),
        "tensor's data replaced": (
            lambda v: v * tensor,
            lambda value: setattr(tensor, "data", torch.full((1,), value)),
        ),
        "tensor rebound": (lambda v: v * rebound, rebind),
        "list": (lambda v: v * items[0], functools.partial(items.__setitem__, 0)),
        "dict": (lambda v: v * table.get("factor"), functools.partial(table.__setitem__, "factor")),
        "attribute": (lambda v: v * holder.inner.factor, functools.partial(setattr, holder.inner, "factor")),
        "getattr": (lambda v: v * vars(holder.inner)["factor"], functools.partial(setattr, holder.inner, "factor")),
        "module": (module, functools.partial(setattr, module, "factor")),
        "method": (module.forward, functools.partial(setattr, module, "factor")),
        "stock module": (lambda v: -leaky(-v), functools.partial(setattr, leaky, "negative_slope")),
        "array": (lambda v: v * float(array[0]), array.fill),
        "wrapper with PyTorch's name": (lambda v: disguised(v), set_number),
        "attribute of a tensor": (lambda v: v * tagged.factor, functools.partial(setattr, tagged, "factor")),
        "attribute of a function": (lambda v: by_attribute(v, marked), functools.partial(setattr, marked, "factor")),
        "attribute of an enum": (lambda v: by_attribute(v, Mode.ON), functools.partial(setattr, Mode.ON, "factor")),
        "method of an enum": (
            lambda v: by_attribute(v, ModeWithMethod.ON),
            functools.partial(globals().__setitem__, "FACTOR"),
        ),
        "module with its own __call__": (called, functools.partial(setattr, called, "factor")),
        "module that calls super": (inheriting, functools.partial(setattr, inheriting, "factor")),
        "decorated method": (decorated, functools.partial(setattr, decorated, "factor")),
        "private attribute of a module": (lambda v: v * [bare][0]._factor, functools.partial(setattr, bare, "_factor")),
    }


@pytest.mark.parametrize("kind", captures())
def test_a_changed_capture_is_never_stale(kind, cpu):
    (fn, change), x = captures()[kind], torch.ones(1, 1, 2)
    for value in (2.0, 2.0, 3.0, 2.0):
        change(value)
        assert cf.conv(x, x, epilogue=fn).item() == 2 * value


def test_a_hook_on_all_modules_is_seen(cpu):
    x, relu = torch.ones(1, 1, 2), torch.nn.ReLU()
    assert cf.conv(x, x, epilogue=relu).item() == 2
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, result: 3 * result):
        assert cf.conv(x, x, epilogue=relu).item() == 6
    assert cf.conv(x, x, epilogue=relu).item() == 2


def test_a_backward_hook_is_not_passed_over(cpu):
    x, relu = torch.ones(1, 1, 2), torch.nn.ReLU()
    cf.conv(x, x, epilogue=relu)
    relu.register_full_backward_hook(lambda module, inputs, results: None)
    with pytest.raises(ValueError, match="requires_grad"):
        cf.conv(x, x, epilogue=relu)


def test_the_names_of_a_modules_parts_count(cpu):
    def result(*names):
        parts = torch.nn.ModuleDict(zip(names, (torch.nn.ReLU(), torch.nn.Identity()), strict=True))
        return cf.elementwise(lambda v: parts["a"](v), -torch.ones(1)).item()

    assert [result("a", "b"), result("b", "a")] == [0, -1]


def test_a_captured_function_may_be_replaced(cpu):
    x, half = torch.ones(1, 1, 2), torch.tensor(0.5)

    def result(activation):
        return cf.conv(x, x, epilogue=lambda total: activation(total)).item()

    activations = [F.relu, F.relu, torch.neg, F.relu, lambda v: v * half, F.relu, torch.Tensor.square]
    assert list(map(result, activations)) == [2, 2, -2, 2, 1, 2, 4]


def test_the_order_of_numbers_and_tensors_counts(cpu):
    x = torch.ones(1)
    assert [cf.elementwise(torch.sub, *operands).item() for operands in ((x, 3), (3, x))] == [-2, 2]


def test_a_new_lambda_over_new_tensors_is_not_traced_again(cpu, monkeypatch):
    traces, trace = [], describer.trace
    monkeypatch.setattr(describer, "trace", lambda *args: traces.append(args) or trace(*args))
    x = torch.ones(1, 1, 2)

    def step(skip, mode=Mode.ON):
        return cf.conv(x, x, epilogue=lambda total: F.relu(total) + skip if mode is Mode.ON else total).item()

    assert [step(torch.full((1,), float(i))) for i in range(3)] == [2, 3, 4]
    assert len(traces) == 1


def test_new_numbers_and_lambdas_reuse_the_kernel(device):
    x = torch.ones(1, 1, 2, device=device)
    plans = [cf.plan(cf.conv, x, x, epilogue=cf.fuse(lambda v, s, i=i: v**s + i, s)) for i, s in enumerate((1, 2, 0.5))]
    assert [plan().item() for plan in plans] == pytest.approx([2, 5, 2 + 2**0.5])
    assert len({plan._call.program for plan in plans}) == 1


def test_a_captured_parameter_gets_its_gradient(anywhere):
    prelu, x = torch.nn.PReLU(3).to(anywhere), torch.randn(2, 3, 5, device=anywhere)
    cf.conv(x, torch.eye(3, device=anywhere)[..., None], epilogue=prelu, precision="ieee").sum().backward()
    torch.testing.assert_close(prelu.weight.grad, x.clamp(max=0).sum((0, 2)))


def test_a_plan_runs_a_function_that_is_traced_at_each_call_and_holds_a_nan(anywhere):
    class Opaque:
        def __call__(self, value):
            return value.to(torch.float8_e4m3fn).float()  # its overflow is a NaN

    x = torch.tensor([1.1, 300.0], device=anywhere)
    assert cf.plan(cf.elementwise, Opaque(), x)().tolist() == [1.125, 288.0]


@pytest.mark.parametrize("bound", ["start", "stop", "step"])
def test_a_captured_bound_of_a_slice_is_never_stale(bound, cpu):
    table, at, x = torch.arange(5.0), torch.tensor(1), torch.ones(1)
    picks = {"start": lambda: table[at:][0], "stop": lambda: table[:at][-1] + 1, "step": lambda: table[::at][1]}
    for value in (1, 2, 3):
        at.fill_(value)
        assert cf.elementwise(lambda v: v * picks[bound](), x).item() == value
