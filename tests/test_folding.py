"""What is folded into a convolution's kernel gives eager PyTorch's values, also at the edges of half precision."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from graphs import folded
from problems import draw, on_hopper
from torch import nn

import convforge as cf
from convforge.fusion.script import SerializedFusion
from convforge.kernels.common import sums
from convforge.ops.traced import folding
from convforge.sampling.convolutions import CALLS, one_tap, patches, plain_window
from convforge.sampling.samples import Sample, integers, last

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

NORMS = {
    "batch": lambda y: F.batch_norm(y, None, None, training=True),
    "group": lambda y: F.group_norm(y, 2),
    "instance": F.instance_norm,
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("dtype", "mean", "spread"), [(torch.float16, 100, 0.05), (torch.bfloat16, -3000, 10)])
def test_statistics_far_from_zero(norm, dtype, mean, spread, anywhere):
    x, w = torch.randn(1 if norm == "instance" else 2, 8, 24, 24) * spread, torch.eye(8).view(8, 8, 1, 1)
    x[:, 4:] = 0
    x[0, 0, 0, 0] = 500 * spread
    tensors, lines = [each.to(anywhere, dtype) for each in (x, w, torch.full((8,), mean))], []
    result = torch.compile(lambda *given: NORMS[norm](F.conv2d(*given)), backend=folded(lines))(*tensors)
    assert lines[0].endswith("sum") and not result[:, 4:].any()
    cf.check(result, NORMS[norm](cf.conv(*tensors).double()), atol=1e-3)


def moments_of(axes):
    """The variance and mean of the value plus a thousand."""
    steps = (("add.Tensor", torch.float32, ((0,), 1000.0), ()),)
    return {"epilogue": SerializedFusion(0, steps, ((1, tuple(axes)),), (0,))}


FAMILIES = {
    "hopper": {"channels": (24, 64, 264)},
    "portable": {"channels": (3, 20)},
    "naive": {"channels": (2,)},
    "direct": {"channels": (1, 2), "groups": (4,)},
    "banded": {"channels": (1,), "groups": (4,), "dtype": torch.float16},
    "thin": {"channels": (3,), "groups": (1,)},
    "planar": {"channels": (24,), "window": one_tap, "tiled": True, "arrangement": "first"},
    "patches": {"channels": (3,), "groups": (1,), "window": patches, "tiled": True},
    "folded": {"channels": (3,), "groups": (1,), "window": plain_window},
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_merges_moments(family, seed, device, monkeypatch):
    monkeypatch.setattr(sums, "_SLICES_FOR_EACH_SUM", 0)
    options = {"arrangement": "last", "dtype": torch.float16} | FAMILIES[family]
    for attempt in range(40):
        sample = draw(seed * 40 + attempt, device, CALLS[seed % 3], **options)
        axes = [0] * (seed % 2) + list(range(2, sample.args[0].dim()))
        if names := sample.accepted(family, **moments_of(axes)):
            found = sample.plan(kernel=random.Random(seed).choice(names), **moments_of(axes))()[0]
            variance, mean = torch.var_mean(sample.reference() + 1000, axes, correction=0)
            cf.check(found[0], variance, rtol=1e-5, atol=1e-6)
            cf.check(found[1], mean, precision="ieee")
            return
    assert family == "hopper"
    pytest.skip("needs a Hopper GPU")


@pytest.mark.gpu
@pytest.mark.parametrize("axes", [(0, 2, 3), (2, 3)])
@pytest.mark.parametrize("arrange", [last, torch.clone])
def test_a_stem_on_wgmma_merges_moments(arrange, axes):
    on_hopper()
    tensors = (arrange(integers(shape, torch.float16, "cuda")) for shape in ((3, 3, 38, 44), (48, 3, 7, 7)))
    sample = Sample("conv", tuple(tensors), {"stride": 2, "padding": 3})
    found = sample.plan(kernel="thin_64x64_wgmma", **moments_of(axes))()[0]
    variance, mean = torch.var_mean(sample.reference() + 1000, axes, correction=0)
    cf.check(found[0], variance, rtol=1e-5, atol=1e-6)
    cf.check(found[1], mean, precision="ieee")


GUARDS = {
    "nan_to_num": lambda y: y.nan_to_num(),
    "after a product": lambda y: (y.clamp(-300, 300) * 500).nan_to_num(posinf=7) * 0.5,
    "back in range": lambda y: (y * 0.001).isfinite(),
    "widened": lambda y: y.float().isinf(),
    "where": lambda y: torch.where(y.isposinf(), 0, y),
    "nan": lambda y: (y - y).isnan(),
    "equal": lambda y: (y + 1) == math.inf,
    "bounded": lambda y: (y - 60000).clamp(max=64000),
    "not folded": lambda y: (y.clamp(-300, 300).flip(1) * 500).isinf().any((2, 3)),
    "of a mean": lambda y: y.mean((0, 2, 3)).isinf(),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_sees_the_overflow_that_eager_pytorch_has(guard, fastest):
    x = torch.full((1, 8, 2, 2), 100.0, device=fastest).half()
    w = torch.tensor([100, -100, 0.125, 0, 81, 82, 1, 2], device=fastest).half().view(8, 1, 1, 1).repeat(1, 8, 1, 1)
    fn = lambda x, w: GUARDS[guard](F.conv2d(x, w))  # noqa: E731
    torch.testing.assert_close(torch.compile(fn, backend=cf.nn.backend)(x, w), fn(x, w), rtol=0, atol=0)


BEFORE = {
    "inverse root": lambda s: 1 / torch.sqrt(s + 1e-8),
    "logistic": lambda s: 1 / (1 + torch.exp(-s)),
    "swish": lambda s: s / (1 + torch.exp(-s)),
}


@pytest.mark.parametrize("operand", BEFORE)
@pytest.mark.parametrize("training", [False, True])
def test_an_operand_that_is_computed_before_the_layer(operand, training, cpu):
    def fn(x, w):
        scale = BEFORE[operand]((w * w).sum((1, 2, 3)))
        return F.conv2d(x, w) * scale[:, None, None], scale

    x, w, lines = torch.randn(2, 4, 5, 5), torch.randn(3, 4, 1, 1, requires_grad=training), []
    torch.testing.assert_close(torch.compile(fn, backend=folded(lines))(x, w), fn(x, w))
    assert "mul" in lines[0] or not training  # in inference, Inductor moves the sum behind the layer


def test_a_region_that_no_kernel_takes_is_left_to_inductor(cpu, monkeypatch):
    monkeypatch.setattr(folding, "traces", lambda script, inputs: False)
    model, x, lines = nn.Sequential(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8)).bfloat16(), torch.randn(2, 4, 5, 5), []
    result = torch.compile(model, backend=folded(lines))(x.bfloat16())
    cf.check(result, F.batch_norm(cf.conv(x.bfloat16(), *model[0].parameters()).double(), None, None, training=True))
    assert ":" not in lines[0]


def test_more_sums_than_a_kernel_has_results(cpu):
    def fn(x, w):
        y = F.conv2d(x, w)
        return [(y * i).sum((0, 2, 3)) for i in range(2, 42)]

    tensors = torch.randn(2, 4, 5, 5, dtype=torch.float64), torch.randn(3, 4, 1, 1, dtype=torch.float64)
    torch.testing.assert_close(torch.compile(fn, backend=folded())(*tensors), fn(*tensors))


def test_aot_inductor_runs_the_modules(fastest, tmp_path):
    model = nn.Sequential(cf.nn.Conv2d(4, 8, 3), nn.ReLU(), cf.nn.MaxPool2d(2)).to(fastest).eval()
    x, y = (last(torch.randn(batch, 4, 8, 8, device=fastest)) for batch in (2, 5))
    with torch.no_grad():
        program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
        package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
        torch.testing.assert_close(torch._inductor.aoti_load_package(package)(y), model(y))


def written_in_between(x, gate):
    scaled = x * gate
    x.add_(1)
    return scaled


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("before", "taken"),
    [
        (lambda x, gate: F.silu(F.group_norm(x, 2, gate[0].flatten(), gate[1].flatten())), "mul, add, silu"),
        (lambda x, gate: (x.view(3, 2, 4, -1) - gate[:, :2]).view(x.shape), "sub"),
        (lambda x, gate: (x * gate).relu() + 1, "mul, relu, add"),
        (lambda x, gate: x * x.mean(1, keepdim=True), None),
        (lambda x, gate: x * x.flip(0), None),
        (lambda x, gate: x.reshape(3, 5, 8, 6).tanh().mul(gate[:, :5]).reshape(x.shape), None),
        (written_in_between, "mul"),
    ],
)
def test_code_before_a_layer_becomes_its_prologue_and_the_padding_stays_zero(before, taken, dynamic, cpu):
    def fn(x, gate, w):
        return F.conv2d(before(x, gate), w, padding=1)

    tensors = [torch.randn(shape, dtype=torch.float64) for shape in ((3, 8, 5, 6), (3, 8, 1, 1), (4, 8, 3, 3))]
    torch._dynamo.mark_static(x := tensors[0].clone(), 1)
    with torch.no_grad():
        result = torch.compile(fn, backend=folded(lines := []), dynamic=dynamic)(x, *tensors[1:])
    torch.testing.assert_close((result, x), (fn(*tensors), tensors[0]))
    assert lines[0].endswith(taken) if taken else " after " not in lines[0]


def test_a_prologue_that_would_be_a_pass_of_its_own_stays_inductor_s(device):
    x, w = (last(torch.randn(shape, device=device)) for shape in ((1, 8, 5, 6), (16, 8, 3, 3)))
    with torch.no_grad():
        result = torch.compile(lambda x, w: F.conv2d(x.tanh(), w), backend=folded(lines := []))(x, w)
    cf.check(result, cf.reference.conv(x.tanh(), w), terms=72, precision="tf32")
    assert lines == ["conv (1, 8, 5, 6) by (16, 8, 3, 3)"]


def test_a_block_of_two_layers_is_channels_last_between_them(cpu):
    block, calls = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)), []
    x = torch.randn(2, 8, 7, 7)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(block, backend=folded(calls=calls))(x), block(x))
    assert calls[1][1][0].stride(1) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_frame_cache_is_copied_before_the_next_layer_runs(dynamic, cpu, monkeypatch):
    def fn(x, w):
        caches = []
        for _ in range(3):
            x = torch.cat([x[:, :, :2], x.flip(1)], 2)
            caches.append(x[:, :, -2:].clone())
            x = F.conv1d(x, w)
        return x, caches

    tensors, layers = [torch.randn(shape, dtype=torch.float64) for shape in ((2, 8, 9), (8, 8, 3))], []
    monkeypatch.setattr(folding, "compile_ahead", layers.extend)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(fn, backend=folded(), dynamic=dynamic)(*tensors), fn(*tensors))
    caches = layers[0].graph.output_node().args[0][1:]
    assert [cache < layer for cache, layer in zip(caches, layers, strict=True)] == [True] * 3
