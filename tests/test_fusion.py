"""A fused function means what it means in eager PyTorch, and so does its derivative."""

import enum
import functools
import random
import types

import pytest
import torch
import torch.nn.functional as F
from expressions import BINARY, UNARY, compose
from problems import assert_exact

import convforge as cf
from convforge import fusions
from convforge.cli.selftest.samples import integers
from convforge.ops import describer
from convforge.problem.dtypes import FP8

KINKS = torch.tensor([-25, -6, -3, -2, -1, -0.5, 0, 0.25, 0.5, 1, 2, 3, 6, 25])


def assert_like_eager(ours, eager, tensors, tolerance):
    narrow = [tensor.clone().requires_grad_() for tensor in tensors]
    wide = [tensor.double().cpu().requires_grad_() for tensor in tensors]
    got, wanted = ((r if isinstance(r, tuple) else (r,)) for r in (ours(*narrow), eager(*wide)))
    weights = [torch.randn_like(result) for result in wanted]
    got += torch.autograd.grad(
        got, narrow, [w.to(g) for w, g in zip(weights, got, strict=True)], materialize_grads=True
    )
    wanted += torch.autograd.grad(wanted, wide, weights, materialize_grads=True)
    for actual, expected in zip(got, wanted, strict=True):
        cf.check(actual, expected, rtol=tolerance, atol=tolerance * max(expected.abs().max().item(), 1e-3))


@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_each_operation_and_its_gradient_at_the_kinks(name, anywhere):
    fn = UNARY.get(name) or BINARY[name]
    tensors = [KINKS] if name in UNARY else list(torch.meshgrid(KINKS[1:-1], KINKS[1:-1], indexing="ij"))
    assert_like_eager(functools.partial(cf.elementwise, fn), fn, [t.to(anywhere) for t in tensors], 2e-6)


def test_nan_and_infinity_pass_as_in_pytorch(anywhere):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
    names = (
        "relu",
        "relu6",
        "elu",
        "leaky_relu",
        "hardtanh",
        "hardsigmoid",
        "softplus",
        "sigmoid",
        "clamp",
        "threshold",
    )

    def every(x):
        return *(UNARY[name](x) for name in names), torch.maximum(x, x * 0 + 1), torch.minimum(x * 0, x), x.isfinite()

    cf.check(cf.elementwise(every, x.to(anywhere)), every(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FP8, torch.int8, torch.int64, torch.bool])
def test_casts_are_pytorchs(dtype, anywhere):
    x = torch.randn(500) * 10 ** torch.randint(-4, 6 if dtype.is_floating_point else 2, (500,)).float()
    assert_exact(cf.elementwise(lambda x: x.to(dtype).float(), x.to(anywhere)), x.to(dtype).float())


def test_integer_arithmetic_is_pytorchs(anywhere):
    def every(a, b):
        return (
            a // b,
            a % b,
            torch.div(a, b, rounding_mode="trunc"),
            (a << 2) >> 1,
            ~a ^ b,
            -a * b**2,
            a.abs().max(b),
            a.sum(1),
        )

    a, b = torch.arange(-9, 9, dtype=torch.int32)[:, None].repeat(1, 4), torch.tensor([-4, -1, 2, 5], dtype=torch.int32)
    got = cf.elementwise(every, a.to(anywhere), b.to(anywhere))
    assert [result.dtype for result in got] == [result.dtype for result in every(a, b)]
    assert_exact(got, every(a, b))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, *FP8])
def test_stores_round_half_to_even_and_saturate(dtype, anywhere):
    x = torch.tensor([-1e12, -1000, -2.5, -0.5, 0.5, 1.5, 2.5, 17, 19, 126.5, 1000, 1e12])
    info = torch.finfo(dtype) if dtype in FP8 else torch.iinfo(dtype)
    expected = (x if dtype in FP8 else x.round()).double().clamp(info.min, info.max)
    assert_exact(cf.elementwise(lambda x: x, x.to(anywhere), out_dtype=dtype), expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_fusions_and_gradients_match_eager_float64(seed, anywhere):
    rng = random.Random(seed)
    x_op, w_op, tail = compose(rng, 2, 2), compose(rng, 2, 1), compose(rng, 3, 4)
    shapes = [(2, 4, 6, 5), (6, 2, 3, 2), (6,), (2, 4, 1, 1), (2,), (6,), (2, 6, 3, 6)]
    options = {"stride": (2, 1), "padding": 1, "groups": 2}

    def epilogue(total, vector, skip):
        y = tail(total, vector[:, None, None], skip)
        return y, (y * y).sum((0, 2, 3)), y.mean(1, keepdim=True)

    def ours(x, w, bias, a, b, vector, skip):
        hooks = {"x_op": cf.fuse(x_op, a), "w_op": cf.fuse(w_op, b), "epilogue": cf.fuse(epilogue, vector, skip)}
        return cf.conv(x, w, bias, precision="ieee", **options, **hooks)

    def eager(x, w, bias, a, b, vector, skip):
        return epilogue(F.conv2d(x_op(x, a), w_op(w, b), bias, **options), vector, skip)

    assert_like_eager(ours, eager, [torch.randn(shape).to(anywhere) for shape in shapes], 1e-4)


def test_padding_stays_zero_under_a_prologue(anywhere):
    x, w = torch.zeros(1, 32, 3, device=anywhere).half(), torch.ones(8, 32, 3, device=anywhere).half()
    for name in cf.plan(cf.conv, x, w, padding=1)._accepted:
        if not name.endswith("pingpong"):
            y = cf.plan(cf.conv, x, w, padding=1, x_op=lambda v: v + 1, kernel=name)()
            assert y[0, 0].tolist() == [64, 96, 64]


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


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


def binarised(value):
    value.data = value.sign()
    return value


def clamped_unseen(value, scale):
    value = value * scale
    with torch.no_grad():
        value.clamp_(0, 0.5)
    return value


REFUSED = {
    "softmax": lambda v: v.softmax(1),
    "cumsum": lambda v: v.cumsum(1),
    "flip": lambda v: v.flip(2),
    "amax": lambda v: v - v.amax(),
    "glu": lambda v: F.glu(v, 1),
    "rand": lambda v: v + torch.rand(v.shape),
    "rand_like": lambda v: v + torch.rand_like(v),
    "item": lambda v: v if v[0, 0, 0] > 0 else -v,
    "requires_grad cannot": lambda v: v + (v.round() - v).detach() if v.requires_grad else v.round(),
    "grad cannot": cf.fuse(lambda v, p: v if p.grad is None else v - p.grad, torch.ones(1, requires_grad=True)),
    "after a sum": lambda v: v - v.mean(),
    "moves the value": lambda v: v.transpose(1, 2),
    "writes to a view": lambda v: v[:].add_(1),
    "clamp_ cannot .* writes to a view": lambda v: (v.data.clamp_(0, 0.5), v),
    "neg_ cannot .* writes to a view": lambda v: (v.detach(), v.neg_()),
    "mul_ cannot .* captured tensor": functools.partial(lambda v, mean: v - mean.mul_(0.9), mean=torch.ones(1)),
    "would enlarge": lambda v: torch.zeros(1).add_(v),
    "setting data": binarised,
    "detach_": lambda v: v.detach_(),
    "register_hook": lambda v: v.register_hook(torch.neg) and v,
    "clamp_ in a no_grad block": cf.fuse(clamped_unseen, torch.ones(1, requires_grad=True)),
    "expected a tensor": lambda v: 3,
    r"operand 'scale' \(3,\) do not broadcast": cf.fuse(lambda v, scale: v * scale, torch.ones(3)),
    r"operand 'big' \(2, 1, 1\) does not broadcast": cf.fuse(lambda v, big: v * big, torch.ones(2, 1, 1)),
    "autograd.Function": cf.fuse(lambda v, s: StraightThrough.apply(v * s), torch.ones(1, requires_grad=True)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_fused_is_refused_by_name(message, cpu):
    with pytest.raises((ValueError, TypeError), match=message):
        cf.conv(torch.ones(1, 1, 4), torch.ones(4, 1, 1), epilogue=REFUSED[message])


def test_no_gradient_passes_through_a_no_grad_block(cpu):
    def scaled(value):
        with torch.no_grad():
            scale, first = value.abs().add_(1), value[:1]
        return value * scale + first

    x = torch.tensor([-2.0, 3.0], requires_grad=True)
    assert torch.autograd.grad(cf.elementwise(scaled, x).sum(), x)[0].tolist() == [3, 4]
    assert cf.elementwise(clamped_unseen, x.detach(), 2).tolist() == [0, 0.5]


def stock_cases():
    d, v = torch.randn(2, 3, 4).double(), torch.rand(3).double() + 0.5
    k = v[:, None]
    hardswish = lambda t: t * (t + 3).clamp(0, 6) / 6  # noqa: E731
    return {
        "pass_through": ((), lambda c: c),
        "scale": ((v,), lambda c: c * k),
        "bilinear": ((d, 2, 3), lambda c: 2 * c + 3 * d),
        "scale_add": ((d, 2), lambda c: 2 * c + d),
        "clamp": ((0, 1), lambda c: c.clamp(0, 1)),
        "add_clamp": ((v, 0, 1), lambda c: (c + k).clamp(0, 1)),
        "bias_normalize_clamp": (
            (v, 2 * v, 3 * v, 4 * v, 5 * v),
            lambda c: (4 * k * (c - k) / (3 * k + 1e-4).sqrt() + 5 * k).relu(),
        ),
        "scale_add_scale_add_relu": ((d, v, 2, 3), lambda c: (2 * c + 3 * d + k).relu()),
        "add_relu": ((v,), lambda c: (c + k).relu()),
        "add_relu_add": ((v, d), lambda c: (c + k).relu() + d),
        "add_hardswish": ((v,), lambda c: hardswish(c + k)),
        "add_hardswish_add": ((v, d), lambda c: hardswish(c + k) + d),
        "conv_scale": ((2, v, 5), lambda c: 10 * c * k),
        "conv_invscale": ((2, 4, 5), lambda c: c / 40),
        "conv_scale_add": ((d, 2, 3, 5), lambda c: (6 * c + d) * 5),
        "conv_scale_relu": ((2, -3, 5), lambda c: (-6 * c).relu() * 5),
        "scale_scale": ((2, 3), lambda c: 6 * c),
        "scale_scale_relu": ((2, -3), lambda c: (-6 * c).relu()),
        "requantize": ((v, torch.tanh), lambda c: k * c.tanh()),
        "relu": ((), torch.relu),
        "sigmoid": ((), lambda c: 1 / (1 + (-c).exp())),
        "tanh": ((), torch.tanh),
        "absolute": ((), torch.abs),
        "swish": ((2,), lambda c: c / (1 + (-2 * c).exp())),
        "logistic": ((2,), lambda c: 2 / (1 + 2 * (-c).exp())),
        "soft_relu": ((2,), lambda c: (1 + (2 * c).exp()).log() / 2),
        "power": ((1, 2, 3), lambda c: (1 + 2 * c) ** 3),
        "clipped_relu": ((), lambda c: c.clamp(0, 1)),
        "leaky_relu": ((0.2,), lambda c: torch.where(c >= 0, c, 0.2 * c)),
        "elu": ((2,), lambda c: torch.where(c > 0, c, 2 * c.expm1())),
        "gelu": ((), F.gelu),
        "fast_gelu": ((), lambda c: F.gelu(c, approximate="tanh")),
        "silu": ((), F.silu),
    }


def test_every_stock_fusion_follows_its_formula(cpu):
    cases, x, w = stock_cases(), torch.randn(2, 2, 4).double(), torch.randn(3, 2, 1).double()
    public = {n for n, f in vars(fusions).items() if getattr(f, "__module__", "") == fusions.__name__ and n[0] != "_"}
    assert public == set(cases)
    for name, (args, formula) in cases.items():
        torch.testing.assert_close(
            cf.conv(x, w, epilogue=getattr(fusions, name)(*args)), formula(F.conv1d(x, w)), msg=name
        )


def test_requantizing_for_each_channel_in_a_named_layout(anywhere):
    x, w = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((2, 7, 32), (16, 3, 32)))
    bias, scale = integers([16], torch.int32) * 1000, 2.0 ** torch.randint(-10, -7, (16,))
    total = F.conv1d(x.mT.double(), w.mT.double()).mT + bias
    for z, expected in ((None, scale * total.relu()), (-2, -2 * (scale * total).relu())):
        epilogue = fusions.requantize(scale.to(anywhere), fusions.relu(), bias=bias.to(anywhere), z=z, axis=-1)
        y = cf.conv(
            x.to(anywhere), w.to(anywhere), layouts=("NWC", "KXC", "NWK"), epilogue=epilogue, out_dtype=torch.int8
        )
        assert_exact(y, expected.round().clamp(-128, 127))


def test_a_plan_runs_a_function_that_is_traced_at_each_call_and_holds_a_nan(anywhere):
    class Opaque:
        def __call__(self, value):
            return value.to(torch.float8_e4m3fn).float()  # its overflow is a NaN

    x = torch.tensor([1.1, 300.0], device=anywhere)
    assert cf.plan(cf.elementwise, Opaque(), x)().tolist() == [1.125, 288.0]
