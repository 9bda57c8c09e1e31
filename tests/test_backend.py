"""`torch.compile(backend="convforge")`: what it folds, and that the result is the model's."""

import copy
import random
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from graphs import folded
from torch import nn

import convforge as cf
from convforge.ops.call import Call
from convforge.ops.traced import batching
from convforge.sampling.samples import last

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert EntryPoint("", project["entry-points"]["torch_dynamo_backends"]["convforge"], "").load() is cf.nn.backend


class Tangle(nn.Module):
    """Each step joins any of the earlier values, and several are returned."""

    def __init__(self, seed):
        super().__init__()
        rng, self.steps = random.Random(seed), []
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1, groups=rng.choice((1, 1, 8))) for _ in range(4))
        self.norms = nn.ModuleList([nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)])
        self.scale = nn.Parameter(torch.randn(8))
        for i in range(12):
            picks = [max(i - int(rng.expovariate(0.6)), 0) for _ in "ab"]
            self.steps.append((i // 3 if i % 3 == 0 else rng.randrange(4, 20), *picks))
        self.returned = [12, *rng.sample(range(1, 12), 2)]

    def step(self, kind, a, b):
        if kind < 7:
            return [*self.convs, *self.norms][kind](a)
        return [
            lambda: F.silu(a + b),
            lambda: a * b.sigmoid(),
            lambda: F.relu(a - b.mean((2, 3), keepdim=True)),
            lambda: F.gelu(a) * self.scale.exp()[:, None, None],
            lambda: F.hardswish(a) + self.scale.view(1, 8, 1, 1),
            lambda: torch.where(a > 0.1, b, 0.5),
            lambda: F.max_pool2d(a, 3, 1, 1),
            lambda: F.avg_pool2d(a, 3, 1, 1, count_include_pad=False).tanh() + b,
            lambda: a + b.transpose(2, 3),
            lambda: a / (b.square().sum((0, 2, 3), keepdim=True).sqrt() + 1),
            lambda: a.clone().add_(b, alpha=2).clamp_(-1, 2),
            lambda: (a.contiguous().view(2, -1) * 2).view(a.shape) + b.softmax(1),
            lambda: F.leaky_relu(a, 0.2) * torch.cat([b[:, 4:], b[:, :4]], 1),
        ][kind - 7]()

    def forward(self, x):
        values = [x]
        for kind, a, b in self.steps:
            values.append(self.step(kind, values[a], values[b]))
        return [values[i] for i in self.returned]


def outcome(model, x, compiled=lambda model: model, training=True):
    """The results, the gradients and the running statistics."""
    model, x = copy.deepcopy(model).train(training), x.detach().requires_grad_(training)
    with torch.set_grad_enabled(training):
        results = compiled(model)(x)
    results = list(results) if isinstance(results, list) else [results]
    if not training:
        return results
    loss = sum((y * torch.linspace(-1, 2, y.numel()).view(y.shape).to(y)).sum() for y in results)
    grads = torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True)
    return [*results, *grads, *(buffer for buffer in model.buffers() if buffer.is_floating_point())]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_graph_keeps_its_meaning(seed, cpu):
    model, x = Tangle(seed).double(), torch.randn(2, 8, 24, 24, dtype=torch.float64)
    x, training, lines = last(x) if seed % 2 else x, seed % 4 != 3, []
    compiled = torch.compile(backend=folded(lines), fullgraph=True, dynamic=seed % 8 == 7)
    torch.testing.assert_close(outcome(model, x, compiled, training), outcome(model, x, training=training))
    assert any(line.startswith("conv") for line in lines)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))
        self.gate, self.norm, self.head = nn.Conv2d(8, 16, 1), nn.GroupNorm(2, 16), nn.ConvTranspose2d(16, 8, 2, 2)

    def forward(self, x):
        x = self.stem(x)
        x = self.gate(F.silu(self.body(x) + x))
        x = self.norm(x * x.sigmoid())
        return self.head(F.avg_pool2d(x, 2))


def fused(lines):
    return [(line.split()[0], set(line.partition(": ")[2].split(", ")) - {""}) for line in lines]


@pytest.mark.parametrize("training", [False, True])
def test_it_is_as_accurate_as_pytorch_and_reports_what_was_fused(training, fastest):
    model, x, lines = Net().bfloat16(), torch.randn(2, 3, 24, 24).bfloat16(), []
    exact = outcome(copy.deepcopy(model).double(), x.double(), training=training)
    model, x = model.to(fastest), x.to(fastest)
    compiled = torch.compile(backend=cf.nn.backend, fullgraph=True, options={"report": lines.append})
    ours, theirs = outcome(model, x, compiled, training), outcome(model, x, training=training)
    assert ours[0].stride() == theirs[0].stride()
    for wanted, *found in zip(exact, ours, theirs, strict=True):
        our_error, their_error = ((each.cpu() - wanted).norm() for each in found)
        assert our_error < 2 * their_error + 2**-8 * wanted.norm() or wanted.norm() < 1e-6

    stem, body, gate, pool, head, *backward = fused(lines)
    assert {"sigmoid", "mul", "sum"} <= gate[1] and (pool[0], head[0]) == ("avg_pool", "conv_transpose")
    if training:
        assert "sum" in stem[1] & body[1]
        assert any(name == "conv_backward_data" and {"add", "where", "sum"} <= ops for name, ops in backward)
    else:
        assert {"rsqrt", "relu"} <= stem[1] and {"rsqrt", "silu"} <= body[1] and not backward


def test_every_spelling_of_a_call_is_ours_and_other_types_stay_pytorch_s(cpu):
    def fn(x, w):
        return [
            torch.conv1d(x[0], w, padding="same"),
            F.conv_transpose1d(x, weight=w, stride=[2], output_padding=1),
            F.max_pool1d(x, kernel_size=2, return_indices=True),
            torch.max_pool2d(x, [2], []),
            F.avg_pool3d(input=x[None], kernel_size=(1, 2, 2)),
            F.conv1d(x.cfloat(), w.cfloat()),
        ]

    tensors, lines = (torch.randn(2, 4, 9), torch.randn(4, 4, 3)), []
    torch.testing.assert_close(torch.compile(fn, backend=folded(lines), fullgraph=True)(*tensors), fn(*tensors))
    assert sorted(name for name, _ in fused(lines)) == ["avg_pool", "conv", "conv_transpose", "max_pool", "max_pool"]


@pytest.mark.parametrize("sliced", [False, True])
def test_strides_are_kept_where_the_graph_reads_them(sliced, fastest):
    def fn(x, w):
        y = F.conv2d(F.conv2d(F.conv2d(x, w).relu(), w).relu(), w)
        return y.as_strided((4, 5), (3, 2)) * 2, y[:, 1:].as_strided((4, 5), (3, 2), 1) * 2 if sliced else y

    tensors = [torch.randn(shape, dtype=torch.float64, device=fastest) for shape in ((2, 8, 5, 5), (8, 8, 1, 1))]
    torch.testing.assert_close(torch.compile(fn, backend=cf.nn.backend)(*tensors), fn(*tensors), check_stride=True)


@pytest.mark.parametrize("training", [False, True])
def test_one_graph_serves_every_size_and_infers_channels_last(training, cpu, monkeypatch):
    def fn(x, w):
        y = F.conv2d(F.conv2d(F.conv2d(x.flip(2), w).relu(), w).softmax(1), w)
        return y, y[:, 1:], y.flatten(1)

    seen, launch = [], Call.launch
    monkeypatch.setattr(
        Call, "launch", lambda call, tensors, *more: seen.append(tensors[0]) or launch(call, tensors, *more)
    )
    compiled = torch.compile(fn, backend=cf.nn.backend, dynamic=True)
    w = torch.nn.Parameter(torch.randn(8, 8, 2, 2, dtype=torch.float64), training)
    for stance, shape in (("default", (3, 8, 9, 11)), ("fail_on_recompile", (5, 8, 13, 10))):
        x = torch.randn(shape, dtype=torch.float64)
        with torch.compiler.set_stance(stance):
            ours, theirs = compiled(x, w), fn(x, w)
        torch.testing.assert_close(ours, theirs, check_stride=True)
        assert training or [each.stride(1) for each in seen[-3:]] == [1, 1, 1]
        if training:
            torch.testing.assert_close(*(torch.autograd.grad(each[1].square().sum(), w) for each in (ours, theirs)))


def test_a_global_pool_leaves_the_backward_pass_channels_last(cpu):
    layers, calls = [each for _ in range(3) for each in (nn.Conv2d(8, 8, 1), nn.SiLU())], []
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, 5, 5).to(memory_format=torch.channels_last).requires_grad_()
    ours, theirs = (
        torch.autograd.grad(m(x).sum(), x) for m in (torch.compile(model, backend=folded(calls=calls)), model)
    )
    torch.testing.assert_close(ours, theirs)
    assert len(calls) >= 6 and all(tensors[0].stride(1) == 1 for _, tensors, _ in calls)


def test_a_result_has_the_strides_that_pytorch_s_had(cpu):
    def fn(x, w):
        return F.conv3d(x, w).view(2, -1)

    tensors = [last(torch.randn(shape, dtype=torch.float64)) for shape in ((2, 4, 3, 3, 3), (4, 4, 2, 2, 2))]
    assert not cf.conv(*tensors).is_contiguous()
    torch.testing.assert_close(torch.compile(fn, backend=folded(), fullgraph=True)(*tensors), fn(*tensors))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_batch_that_depends_on_the_data(cpu):
    def fn(x, w):
        return cf.max_pool(cf.conv(x[x[:, 0, 0, 0] > 0], w).relu(), 2)

    compiled, w = torch.compile(fn, backend=folded(), fullgraph=True), torch.randn(8, 4, 3, 3)
    for x in (last(torch.randn(9, 4, 6, 6)), last(torch.zeros(9, 4, 6, 6))):
        torch.testing.assert_close(compiled(x, w), fn(x, w))


def test_a_constant_channel_normalises_to_zero(cpu):
    """Statistics taken before the rounding would miss the stored value by more than eps allows."""
    conv = nn.Conv2d(1, 8, 1).bfloat16()
    model, x = nn.Sequential(conv, nn.BatchNorm2d(8).bfloat16()), torch.full((2, 1, 4, 4), 1.7).bfloat16()
    assert torch.compile(model, backend=folded())(x).abs().max() < 1e-3


def changed_afterwards(x, w):
    padded = F.pad(x := x.clone(), (1, 1))
    x.mul_(2)
    return F.conv2d(padded, w)


@pytest.mark.parametrize(
    ("fn", "line"),
    [
        (lambda x, w: F.conv2d(F.pad(x, (2, 0, 0, 1)), w, padding=(0, 1), stride=2), "conv (2, 4, 32, 33)"),
        (lambda x, w: F.conv1d(F.pad(x[0], (2, 0)), w[:, :, 0].repeat(1, 8, 1)), "conv (4, 32, 35)"),
        (lambda x, w: F.conv2d(F.pad(x, (1, 1), value=1.0), w), "conv (2, 4, 32, 35)"),
        (lambda x, w: F.conv2d(F.pad(x, (1, -1)), w), "conv (2, 4, 32, 33)"),
        (lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), w), "conv (2, 4, 34, 35)"),
        (changed_afterwards, "conv (2, 4, 32, 35)"),
        (lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2.0), w, None, 1, 1), "conv_transpose (2, 4, 32, 33)"),
        (lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2.0), w), "conv (2, 4, 64, 66)"),
        (lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2, mode="bilinear"), w, padding=1), "conv (2, 4, 64, 66)"),
    ],
)
def test_padding_and_upsampling_are_absorbed_where_that_keeps_the_result(fn, line, cpu):
    def both_ways(call):
        y = call(*tensors)
        return y, torch.autograd.grad(y.square().sum(), tensors)

    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 4, 32, 33), (5, 4, 3, 3))]
    lines = []
    torch.testing.assert_close(both_ways(torch.compile(fn, backend=folded(lines), fullgraph=True)), both_ways(fn))
    assert lines[0].startswith(line)


def test_a_causal_layer_of_one_axis_is_absorbed(cpu):
    model, x, lines = nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(2, 3, 5)), torch.randn(1, 2, 9), []
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend=folded(lines))(x), model(x))
    assert lines[0].startswith("conv (1, 2, 9)")


def test_tiny_kernels_share_their_launches_and_keep_their_values(fastest, monkeypatch):
    layers = [each for _ in range(3) for each in (nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.SiLU())]
    model, x, batches, batch = (
        nn.Sequential(*layers).to(fastest),
        torch.randn(4, 8, 5, 5).to(fastest),
        [],
        batching._batch,
    )
    monkeypatch.setattr(batching, "_batch", lambda *args: batches.append(len(args[1])) or batch(*args))

    def two_steps(least):
        torch.compiler.reset()
        monkeypatch.setattr(batching, "_LEAST_KERNELS", least)
        call = torch.compile(own := copy.deepcopy(model), backend=cf.nn.backend, options={"report": len})
        for _ in range(2):
            with torch.autocast(fastest, torch.bfloat16):
                call(x.requires_grad_()).float().square().mean().backward()
        return own.state_dict(), [each.grad for each in own.parameters()]

    torch.testing.assert_close(two_steps(3), two_steps(99), rtol=1e-2, atol=1e-4)
    assert len(batches) == 3 and batches[0] == 3 and batches[1] >= 12
