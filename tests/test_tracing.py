"""Our own calls under `torch.compile` give what they give eagerly."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from graphs import folded
from problems import assert_exact, draw, draw_pool, hooks
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import convforge as cf
from convforge.ops.traced.operators import CALL, FUSED
from convforge.sampling import pools
from convforge.sampling.convolutions import CALLS
from convforge.sampling.samples import integers, last

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def same(actual, expected):
    torch.testing.assert_close(
        *([t.double() for t in tree_leaves(each)] for each in (actual, expected)), equal_nan=True, rtol=1e-6, atol=1e-6
    )
    assert [t.dtype for t in tree_leaves(actual)] == [t.dtype for t in tree_leaves(expected)]


def as_function(problem, **more):
    call, options = getattr(cf, problem.call), problem.options | more
    return lambda *args: call(*args, *problem.args[len(args) :], **options)


def tensors_of(problem):
    return [arg for arg in problem.args if isinstance(arg, torch.Tensor)]


@pytest.mark.parametrize("seed", range(32))
def test_a_random_call_with_fusions(seed, cpu):
    if seed % 2:
        problem = draw(seed, cpu, CALLS[seed // 2 % 4])
        more = hooks(problem, seed)
    else:
        problem = draw_pool(seed, cpu, pools.CALLS[seed // 2 % 4])
        more = hooks(problem, seed)
    fn, tensors = as_function(problem, **more if seed >= 8 else {}), tensors_of(problem)
    same(torch.compile(fn, backend=folded(), fullgraph=True, dynamic=seed % 3 == 0)(*tensors), fn(*tensors))


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += [(func, args)] * (func in (CALL, FUSED))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("seed", range(16))
def test_the_operator_passes_opcheck_and_has_two_derivatives(seed, cpu):
    if seed % 2:
        problem = draw(seed, cpu, CALLS[seed // 2 % 4], torch.float64, channels=(1, 2))
    else:
        problem = draw_pool(seed, cpu, pools.CALLS[seed // 2 % 4], torch.float64)
    tensors = [
        torch.randn_like(t).double().requires_grad_() if t.is_floating_point() else t for t in tensors_of(problem)
    ]

    def record(module, inputs):
        def run(*args):
            with capture:
                return module(*args)

        return run

    capture = Capture()
    torch.compile(as_function(problem), backend=record, fullgraph=True)(*tensors)
    ((op, args),) = capture.calls
    torch.library.opcheck(op, args)

    def result(*tensors):
        y = op(args[0], list(tensors), args[2])[0]
        return y.masked_fill(y.isneginf(), 0)  # the maximum of padding alone

    assert torch.autograd.gradcheck(result, args[1], fast_mode=True)
    assert torch.autograd.gradgradcheck(result, args[1], fast_mode=True)


def block(total, scale, skip):
    y = F.silu(total * scale[:, None, None]) + skip
    return y, y.sum((0, 2, 3))


def layer(x, w, bias, scale):
    y, sums = cf.conv(x, w, bias, padding="same", epilogue=cf.fuse(block, scale, x))
    return cf.max_pool(y, 2, ceil_mode=True).sum() + cf.avg_pool(y, y.shape[2:]).sum() + sums.square().sum()


def inputs(*shape, device="cpu"):
    return [torch.randn(each, device=device).requires_grad_() for each in (shape, (4, 4, 3, 3), (4,), (4,))]


def with_gradients(fn, tensors):
    result = fn(*tensors)
    return result, torch.autograd.grad(result, tensors)


def test_a_fused_operator_passes_opcheck(cpu):
    lines = []
    with torch.no_grad():
        torch.compile(layer, backend=folded(lines, calls := []), fullgraph=True)(*inputs(2, 4, 5, 6))
    assert lines[0].endswith("mul, silu, add, sum")
    for args in calls:
        torch.library.opcheck(FUSED, args)


def test_one_graph_serves_many_shapes_and_gives_gradients(cpu):
    counter = CompileCounter()
    backend = lambda module, examples: counter(module, examples) and folded()(module, examples)  # noqa: E731
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for shape in ((2, 4, 7, 9), (3, 4, 11, 5), (5, 4, 13, 21)):
        tensors = inputs(*shape)
        torch.testing.assert_close(
            with_gradients(compiled, tensors), with_gradients(layer, tensors), rtol=1e-4, atol=1e-2
        )
    assert counter.frame_count == 1


def test_inductor_with_autocast_and_checkpointing(anywhere):
    def fn(*tensors):
        with torch.autocast(anywhere, torch.bfloat16):
            return checkpoint(layer, *tensors, use_reentrant=False)

    tensors = inputs(2, 4, 5, 6, device=anywhere)
    found = [tree_leaves(with_gradients(each, tensors)) for each in (torch.compile(fn, fullgraph=True), fn)]
    for actual, expected in zip(*found, strict=True):
        assert actual.dtype == expected.dtype and (actual - expected).norm() < 0.02 * expected.norm()


def test_a_captured_value_is_never_stale_and_operands_are_never_written(cpu):
    x, w, state = integers((1, 2, 5)), integers((2, 2, 1)), {"factor": 2, "shift": integers((2, 1), torch.float16)}

    def fn(x):
        return cf.conv(x, w, epilogue=cf.fuse(lambda v, skip: skip.add_(v) * state["factor"] + state["shift"], x))

    compiled = torch.compile(fn, backend=folded(), fullgraph=True)
    for state["factor"] in (2, 3, 0.5):
        state["shift"] = state["shift"] + 1
        same(compiled(x), fn(x))


def test_a_captured_tensor_that_is_first_read_under_no_grad_keeps_its_gradient(cpu):
    def fn(x, scale):
        def epilogue(value):
            with torch.no_grad():
                size = scale.abs()
            return value * scale * size

        return cf.conv(x, torch.ones(1, 1, 1), epilogue=epilogue)

    scale = torch.tensor([2.0, -3.0], requires_grad=True)
    torch.compile(fn, backend=folded(), fullgraph=True)(torch.ones(1, 1, 2), scale).sum().backward()
    assert scale.grad.tolist() == [2, 3]


def test_a_write_through_data_is_refused_as_in_eager_mode(cpu):
    def clamped(value):
        value.data.clamp_(0, 1)
        return value

    with pytest.raises(ValueError, match=r"clamp_ cannot .* writes to a view"):
        torch.compile(lambda x: cf.elementwise(clamped, x), backend=folded())(torch.ones(2))


def test_tensor_operations_and_out(cpu):
    def fn(a, b, c, w):
        cf.tensor_op("max", a, b, alpha1=2, beta=3, out=c)
        cf.scale_tensor(a, 100)
        cf.set_tensor(b[0], 7)
        cf.conv(b.half(), w, epilogue=cf.fuse(torch.add, c), out=c)
        return cf.elementwise(lambda u, v: (u * v, (u * v).sum(1, keepdim=True)), a, c), a, b, c

    tensors = [
        integers((2, 1, 4), torch.int8),
        integers((2, 1, 4)),
        integers((2, 1, 4)).half(),
        integers((1, 1, 1)).half(),
    ]
    same(*(f(*[t.clone() for t in tensors]) for f in (torch.compile(fn, backend=folded(), fullgraph=True), fn)))


def test_a_bad_argument_is_named(cpu):
    with pytest.raises(Exception, match=r"x has shape \(1, 3, 5\); expected \(1, 2, 5\)"):
        torch.compile(cf.conv, backend="eager", fullgraph=True)(torch.ones(1, 3, 5), torch.ones(2, 2, 1))


def test_a_plan_runs_between_graphs(cpu):
    x, w = integers((1, 2, 5)), integers((2, 2, 1))
    plan = cf.plan(cf.conv, x, w)
    same(torch.compile(lambda x: plan(x + 1, w) * 2, backend="eager")(x), cf.conv(x + 1, w) * 2)


@pytest.mark.parametrize(
    "tracer", ['torch.compile(fn, backend="eager", fullgraph=True)', "make_fx(fn)(torch.zeros(1, 2, 3))"]
)
def test_the_very_first_call_may_be_traced(tracer):
    code = f"""import sys; sys.path[:0] = {sys.path}; import torch, convforge as cf
from torch.fx.experimental.proxy_tensor import make_fx
fn = lambda x: cf.conv(x, x, epilogue=torch.neg)
f = {tracer}
print(f(torch.ones(1, 2, 3)).item())"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "-6.0\n"


@pytest.mark.gpu
def test_reduce_overhead_replays_fused_calls():
    def fn(x, w):
        return cf.conv(x, w, padding=1, epilogue=lambda total: total.relu() + x)

    compiled = torch.compile(fn, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x, w = (last(integers(shape, torch.float16, "cuda")) for shape in ((2, 64, 9, 9), (64, 64, 3, 3)))
        assert_exact(compiled(x, w), fn(x, w))
