"""The four norms: PyTorch's values and gradients on every schedule, with fusion, and at any mean."""

import json

import pytest
import torch
import torch.nn.functional as F

import convforge as cf
from convforge.cases import NORM_LIST, NORMS
from convforge.sampling.samples import last


def channel_norm(x, weight=None, bias=None, center=True):
    x = x.movedim(1, -1)
    y = F.layer_norm(x, x.shape[-1:], weight, bias) if center else F.rms_norm(x, x.shape[-1:], weight, 1e-5) + bias
    return y.movedim(-1, 1)


# From x, the weight, the bias and the running statistics: the call's name, and its arguments.
KINDS = {
    "training": lambda x, w, b, *running: ("batch_norm", (x, *running, w, b, True, 0.3), {}),
    "inference": lambda x, w, b, *running: ("batch_norm", (x, *running, w, b), {}),
    "instance": lambda x, w, b, *running: ("instance_norm", (x, *running, w, b), {"momentum": 0.3}),
    "tracked instance": lambda x, w, b, *running: ("instance_norm", (x, *running, w, b, False), {}),
    "group": lambda x, w, b, *running: ("group_norm", (x, 2, w, b), {}),
    "layer": lambda x, w, b, *running: ("channel_norm", (x, w, b), {}),
    "rms": lambda x, w, b, *running: ("channel_norm", (x, w, b), {"center": False}),
}


def tensors(shape, dtype, device, vectors=None):
    vectors = [(torch.rand(shape[1]) + 0.5).to(device, vectors or dtype) for _ in range(4)]
    return [torch.randn(shape).to(device, dtype), *vectors]


def outcome(kind, given, run, *operands, order=1):
    """The results, the gradients, and the running statistics."""
    leaves = [each.detach().requires_grad_() for each in (*given[:3], *operands)]
    running = [each.clone() for each in given[3:]]
    name, args, options = KINDS[kind](*leaves[:3], *running)
    found = results = run(name, args, options, *leaves[3:])
    found = list(results) if isinstance(results, tuple) else [results]
    terms = found
    for step in range(order):
        loss = sum((y * torch.arange(y.numel()).remainder(7).sub(3).view(y.shape).to(y)).sum() for y in terms)
        terms = torch.autograd.grad(loss, leaves, create_graph=step < order - 1, materialize_grads=True)
    return [*found, *terms, *running]


def theirs(epilogue=None):
    def run(name, args, options, *operands):
        y = getattr(F, name, channel_norm)(*args, **options)
        return epilogue(y, *operands) if epilogue else y

    return run


def ours(epilogue=None, kernel=None, **more):
    def run(name, args, options, *operands):
        options |= {"epilogue": epilogue and cf.fuse(epilogue, *operands)} | more
        return cf.plan(getattr(cf, name), *args, kernel=kernel, **options)()

    return run


@pytest.fixture
def schedule(request, monkeypatch):
    """Forces one on the backward call too."""
    from convforge.kernels import norm
    from convforge.ops import lookup
    from convforge.planning import program

    monkeypatch.setattr(norm, "_suits_whole", lambda *args: request.param == "whole")
    monkeypatch.setattr(lookup, "_calls", {})
    program.program_for.cache_clear()
    yield
    program.program_for.cache_clear()


@pytest.mark.parametrize("schedule", ["whole", "split"], indirect=True)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "tracked instance"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_results_gradients_and_running_statistics(kind, channels_last, schedule, device):
    x, *vectors = tensors((3, 6, 17, 43), torch.float64, device)
    given = [last(x) if channels_last else x, *vectors]
    torch.testing.assert_close(outcome(kind, given, ours()), outcome(kind, given, theirs()))


def block(value, skip, scale):
    y = F.silu(value * scale + skip)
    return y, y.sum((0, 1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(5, 4), (2, 4, 9), (2, 2, 3, 2, 3)])
def test_an_epilogue_and_its_gradients(kind, shape, anywhere):
    if len(shape) == 2 and "instance" in kind:
        shape = (1, 4, 2)
    given = tensors(shape, torch.float64, anywhere)
    operands = torch.randn_like(given[0]), torch.randn_like(given[0][0, 0])
    torch.testing.assert_close(*(outcome(kind, given, run(block), *operands) for run in (ours, theirs)))


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(kind, cpu):
    given = tensors((3, 4, 5), torch.float64, cpu)
    operands = torch.randn_like(given[0]), torch.randn_like(given[0][0, 0])
    torch.testing.assert_close(*(outcome(kind, given, run(block), *operands, order=2) for run in (ours, theirs)))


def test_a_residual_block_is_one_call_each_way(device):
    x, w, b, *running = (each.requires_grad_(i < 3) for i, each in enumerate(tensors((2, 4, 6), torch.float32, device)))
    skip = torch.randn_like(x, requires_grad=True)
    plan = cf.plan(cf.batch_norm, x, *running, w, b, True, epilogue=cf.fuse(lambda y, skip: (y + skip).relu(), skip))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        plan()
    assert plan.steps == ("norm_whole",)
    assert {t.data_ptr() for t in saved if t.shape == x.shape} == {x.data_ptr(), skip.data_ptr()}


@pytest.mark.parametrize("schedule", ["whole", "split"], indirect=True)
@pytest.mark.parametrize("trouble", ["mean", "outlier"])
@pytest.mark.parametrize(("kind", "dtype"), [("training", torch.float32), ("group", torch.float16)])
def test_it_is_as_accurate_as_pytorch_at_any_mean(kind, dtype, trouble, schedule, device):
    given = tensors((4, 6, 3000), dtype, device, torch.float32 if kind == "training" else dtype)
    if trouble == "mean":
        given[0] += 1000
    else:
        given[0][0, :, 0] = 1e4
    exact = outcome(kind, [each.double() for each in given], theirs())
    for wanted, *found in zip(exact, outcome(kind, given, ours()), outcome(kind, given, theirs()), strict=True):
        our_error, their_error = ((each - wanted).abs().max() for each in found)
        assert our_error <= 2 * max(their_error, torch.finfo(found[0].dtype).eps * wanted.abs().max())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["NHWC", "CWNH", "NHWGC"])
def test_layouts_and_the_reference(kind, layout, anywhere):
    x, *vectors = tensors((2, 4, 3, 5), torch.bfloat16, anywhere, torch.float32)
    expected = theirs()(*KINDS[kind](*(each.double() for each in (x, *vectors))))
    x, expected = (t.unflatten(1, (2, 2)) if "G" in layout else t for t in (x, expected))
    order = [("NGCHW" if "G" in layout else "NCHW").index(letter) for letter in layout]
    name, args, options = KINDS[kind](x.permute(order).contiguous(), *vectors)
    reference = getattr(cf.reference, name)(*args, **options, layout=layout)
    torch.testing.assert_close(reference, expected.permute(order), check_device=False)
    cf.check(getattr(cf, name)(*args, **options, layout=layout), reference, terms=60)


def test_nan_stays_in_its_set_and_a_constant_gives_the_bias(anywhere):
    x = torch.full((2, 4, 70), 1.7, device=anywhere)
    x[1, 3, 69] = torch.nan
    y = cf.group_norm(x, 2, bias=torch.ones(4, device=anywhere))
    assert y[1, 2:].isnan().all() and (y[0] == 1).all() and (y[1, :2] == 1).all()


def test_an_empty_batch_changes_no_statistics(anywhere):
    given = tensors((0, 4, 3), torch.float32, anywhere)
    _, _, dweight, dbias, *running = outcome("training", given, ours())
    assert not dweight.any() and not dbias.any() and all(map(torch.equal, running, given[3:]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(3)}, r"weight has shape \(3,\); expected \(4,\)"),
        ({"bias": torch.ones(4).half()}, "the dtype of bias"),
        ({"running_var": None}, "only running_mean is given"),
        ({"running_mean": None, "running_var": None, "training": False}, "training is False"),
        ({"running_var": torch.ones(1).expand(4)}, "running_var is expanded"),
        ({"running_var": torch.ones(4, requires_grad=True)}, "running_var requires grad"),
        ({"input": torch.ones(1, 4)}, "more than one value"),
        ({"input": torch.ones(4)}, "at most 3 spatial axes"),
        ({"input": torch.ones(2, 4, dtype=torch.int32)}, "the dtype of input"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"momentum": None}, "momentum is None"),
        ({"momentum": torch.nan}, "momentum is nan"),
        ({"layout": "NHWC"}, "expected 4 axes"),
        ({"out": torch.ones(2, 4)}, "out has shape"),
        ({"epilogue": lambda y: y[0]}, "epilogue"),
    ],
)
def test_bad_arguments_leave_the_running_statistics_alone(change, message, cpu):
    mean = torch.zeros(4)
    arguments = {"input": torch.randn(2, 4, 3), "running_mean": mean, "running_var": torch.ones(4), "training": True}
    with pytest.raises((ValueError, TypeError), match=message):
        cf.batch_norm(**arguments | change)
    assert not mean.any()


def test_groups_must_divide_the_channels(cpu):
    with pytest.raises(ValueError, match="num_groups is 3; expected a divisor of 4"):
        cf.group_norm(torch.ones(2, 4), 3)


@pytest.mark.parametrize("kind", KINDS)
def test_under_torch_compile(kind, cpu, fresh_dynamo):
    def run(name, args, options, *operands):
        return getattr(cf, name)(*args, **options, epilogue=cf.fuse(block, *operands))

    given = tensors((3, 4, 5), torch.float64, cpu)
    operands = torch.randn_like(given[0]), torch.randn_like(given[0][0, 0])
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(outcome(kind, given, each, *operands) for each in (compiled, theirs(block))))


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("bnormfp16 -n 3 -c 4 -H 5 -W 6 -m 1 --forw 1 -b 0 -r 1 -s 1 --layout NHWC", "Forward Batch Norm Verifies"),
        ("bnormbfp16fp32 -n 3 -c 4 -D 2 -H 5 -W 6 -m 1 --forw 0 -b 1", "Backwards Prop Batch Norm Verifies"),
        ("bnorm -n 3 -c 4 -H 5 -W 6 -m 0 -F 2 -i 3", "Avg Time Forward Batch Normalization Elapsed"),
        ("groupnormfp16 -n 2 -c 8 -D 0 -H 3 -W 4 -g 4", "Forward GroupNorm Verifies on CPU and GPU"),
    ],
)
def test_miopen_s_lines(line, printed, command):
    result = command("miopen", *line.split(), "-t", 1, "-i", 2)
    assert result.exit_code == 0 and printed in result.stdout, result.output


def test_a_model_s_log_is_read_whole_and_timed(invoke, listed):
    logged = "MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver "
    lines = [f"{logged}bnormfp16 -n 2 -c 4 -H 5 -W 6 -m 1 --forw {way} -s 1" for way in ("1 -b 0", "0 -b 1", "2 -b 0")]
    path = listed("\n".join([*lines, f"{logged}groupnormfp32 -n 2 -c 8 -H 3 -W 4 -g 4 -F 1 -m 1", lines[0][:-19]]))
    result = invoke("list", path)
    training, inference, groups = map(json.loads, result.stdout.splitlines())
    assert training["count"] == {"forward": 1, "backward_data": 1} and not inference["training"]
    assert (groups["groups"], groups["input"]) == (4, [3, 4]) and "line 5: it is cut short" in result.stderr
    assert invoke("list", "-", input=result.stdout).stdout == result.stdout
    assert json.loads(invoke("bench", path, "--json").stdout)["total"]["calls"] == 4


def test_the_suite_and_run(invoke, listed):
    assert len(invoke("list", NORM_LIST).stdout.splitlines()) == 16
    rows = [f"{op},a,fp32,2,4,{1 + (op == 'group_norm')},3x5" for op in NORMS]
    path = listed("\n".join([NORM_LIST.read_text().splitlines()[0], *rows]))
    assert json.loads(invoke("bench", path, "--suite", "norm", "--json").stdout)["all"]["cases"] == 16
    assert invoke("run", "--op", "group_norm", "-n", 2, "-g", 32, "--input", 5).stdout.count("verified against") == 2
