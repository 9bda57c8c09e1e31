"""`conv` on a concatenation or an upsampling gives what it gives on the tensor that they stand for."""

import pytest
import torch
import torch.nn.functional as F
from problems import assert_exact, run_some_candidate

import convforge as cf
from convforge.sampling import convolutions
from convforge.sampling.samples import ARRANGEMENTS, Dice, integers, last


def drawn(seed, device, **more):
    dice = Dice.seeded(seed)
    return convolutions.draw(dice, device, "conv", window=convolutions.plain_window, **more), dice


@pytest.mark.parametrize("seed", range(12))
def test_joined_sources_in_any_arrangement(seed, device):
    sample, dice = drawn(seed, device, arrangement="first", spoilt=seed % 3 == 0)
    run_some_candidate(convolutions.joined(sample, dice, [*ARRANGEMENTS][seed % 6]), "", seed)


@pytest.mark.parametrize("seed", range(12))
def test_upsampling_adds_taps_or_copies(seed, device):
    dtype = (torch.float16, torch.bfloat16, torch.float32, torch.float64)[seed % 4]
    sample = convolutions.upsampled(*drawn(seed, device, dtype=dtype, arrangement=("first", "last")[seed % 2]))
    run_some_candidate(sample, "upsampled" if seed % 3 else "copied", seed)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize(("dtype", "stride"), [(torch.bfloat16, 1), (torch.float32, 2)])
def test_hopper_reads_each_source_where_it_lies(dim, dtype, stride):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    x, w = integers((2, 384, 5, 18, 20), dtype, "cuda"), last(integers((96, 384, 3, 3, 3), dtype, "cuda"))
    parts = [last(part) for part in x.tensor_split((128, 256) if dim == 1 else (2, 3), dim)]
    options = {"stride": stride, "padding": (2, 1, 1), "out_dtype": torch.float32, "precision": "tf32"}
    names = [name for name in cf.plan(cf.conv, cf.cat(parts, dim), w, **options)._accepted if name.startswith("hopper")]
    for name in {names[0], names[-1]}:
        assert_exact(cf.plan(cf.conv, cf.cat(parts, dim), w, kernel=name, **options)(), cf.conv(x, w, **options))


CASES = {
    "frames": (lambda a, b: cf.cat((b, b[:, :, :0], b[:, :, :2]), 2), lambda a, b: torch.cat((b, b[:, :, :2]), 2)),
    "skip": (
        lambda a, b: cf.cat((cf.upsample(a, 2), b)),
        lambda a, b: torch.cat((F.interpolate(a, scale_factor=2), b), 1),
    ),
    "upsampled": (lambda a, b: cf.upsample(b, (1, 3)), lambda a, b: F.interpolate(b, scale_factor=(1, 3))),
}


def tensors(case, device, dtype=torch.float64):
    shapes = ((2, 4, 2, 3), (2, 4, 4, 6), (3, 8 if case == "skip" else 4, 3, 3), (3,))
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(y, inputs, **more):
    return y, *torch.autograd.grad(y.sin().sum(), inputs, materialize_grads=True, **more)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("w_op", [None, torch.tanh])
def test_results_and_gradients_are_pytorch_s(case, w_op, anywhere):
    (ours, theirs), (a, b, w, bias) = CASES[case], (inputs := tensors(case, anywhere))
    y = cf.conv(ours(a, b), w, bias, padding=1, w_op=w_op, epilogue=F.silu)
    expected = F.silu(F.conv2d(theirs(a, b), w_op(w) if w_op else w, bias, padding=1))
    torch.testing.assert_close(with_gradients(y, inputs), with_gradients(expected, inputs))
    cf.check(y, cf.reference.conv(ours(a, b), w, bias, padding=1, w_op=w_op, epilogue=F.silu), terms=72)


def test_second_derivatives_and_a_gradient_for_one_source_alone(cpu):
    a, b, w, _ = tensors("skip", cpu)
    assert torch.autograd.gradgradcheck(lambda a, b, w: cf.conv(CASES["skip"][0](a, b), w), (a, b, w), fast_mode=True)
    assert torch.autograd.gradcheck(lambda b: cf.conv(CASES["skip"][0](a.detach(), b), w.detach()), b, fast_mode=True)


def test_autocast_named_axes_and_plans(cpu):
    a, b, w, _ = tensors("skip", cpu, torch.float32)
    expected = F.conv2d(CASES["skip"][1](a, b), w)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(cf.conv(CASES["skip"][0](a.bfloat16(), b), w), expected.bfloat16(), atol=0.3, rtol=0)
    a, b, named = a.movedim(1, -1), b.movedim(1, -1), {"layouts": ("NHWC", "KCYX", "NKHW")}
    plan = cf.plan(cf.conv, cf.cat((cf.upsample(a * 0, 2), b * 0), -1), w, **named)
    torch.testing.assert_close(plan(cf.cat((cf.upsample(a, 2), b), -1)), expected)


@pytest.mark.parametrize("case", CASES)
def test_under_torch_compile(case, cpu, fresh_dynamo):
    (ours, theirs), (a, b, w, _) = CASES[case], (inputs := tensors(case, cpu))
    y = torch.compile(lambda: cf.conv(ours(a, b), w), backend="aot_eager", fullgraph=True)()
    torch.testing.assert_close(with_gradients(y, inputs), with_gradients(F.conv2d(theirs(a, b), w), inputs))


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_the_back_end_finds_a_concatenation(dynamic, fastest, fresh_dynamo, monkeypatch):
    def level(x, w):
        return F.conv2d(torch.cat((F.conv2d(x, w[:, :8], padding=1).relu(), x), 1), w).tanh()

    monkeypatch.setattr("convforge.nn.rule.for_call", lambda *args: None)
    (_, x, _, _), lines = tensors("skip", fastest), []
    x, w = x.repeat(1, 2, 1, 1), torch.randn(8, 16, 3, 3).to(x)
    compiled = torch.compile(level, backend=cf.nn.backend, dynamic=dynamic, options={"report": lines.append})
    torch.testing.assert_close(compiled(x, w), level(x, w), check_stride=True)
    assert lines[-1].endswith(": cat, tanh")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: cf.conv(cf.cat((x, x), 0), w), "dim is 0"),
        (lambda x, w: cf.conv(cf.cat((x, x), 4), w), "dim is 4"),
        (lambda x, w: cf.conv(cf.cat((x, x)), w, groups=2), "channels of one group"),
        (lambda x, w: cf.conv(cf.cat((x, x[..., 1:]), 2), w), "differ only in axis 2"),
        (lambda x, w: cf.conv(cf.cat((x, x[0]), 2), w), "4 axes each"),
        (lambda x, w: cf.conv(cf.cat((x, x.half()), 2), w), "dtype of a source"),
        (lambda x, w: cf.conv(cf.cat((x, x.to("meta")), 2), w), "a source is on meta"),
        (lambda x, w: cf.conv(cf.cat(()), w), "0 tensors"),
        (lambda x, w: cf.conv(cf.cat(x), w), "tuple or a list"),
        (lambda x, w: cf.conv(cf.cat((cf.cat((x, x)), x)), w), "a source is a Concatenated"),
        (lambda x, w: cf.conv(cf.upsample(x, 1.5), w), "factor holds 1.5"),
        (lambda x, w: cf.conv(cf.upsample(x, 0), w), "factor holds 0"),
        (lambda x, w: cf.conv(cf.upsample(x, 2**30), w), "1073741824"),
        (lambda x, w: cf.conv(cf.upsample(x, 2), w, x_op=torch.relu), "x_op is given"),
        (lambda x, w: cf.conv(cf.cat((x, y := x + 1), 2), w[:, :, :1, :1], stride=(2, 1), out=y), "overlaps"),
        (lambda x, w: cf.max_pool(cf.upsample(x, 2), 2), "x is a Upsampled"),
    ],
)
def test_bad_sources_are_refused(call, message, cpu):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.ones(1, 4, 5, 5), torch.ones(4, 4, 3, 3))
