"""Conventions, plans and errors of the public calls."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from problems import assert_exact

import convforge as cf
from convforge.ops.call import Call
from convforge.sampling.samples import integers, last

X, W = torch.ones(2, 4, 8, 8), torch.ones(6, 4, 3, 3)

ERRORS = [
    (TypeError, "x is a list", lambda: cf.conv([1], W)),
    (TypeError, "x is float32 but w is float16", lambda: cf.conv(X, W.half())),
    (TypeError, "dtype of x is torch.int32", lambda: cf.conv(X.int(), W.int())),
    (TypeError, "stride holds 1.5", lambda: cf.conv(X, W, stride=1.5)),
    (TypeError, "out_dtype is 'half'", lambda: cf.conv(X, W, out_dtype="half")),
    (TypeError, "epilogue is a str", lambda: cf.conv(X, W, epilogue="relu")),
    (TypeError, "operand 0 is a str", lambda: cf.fuse(torch.add, "1")),
    (TypeError, "dtype of bias", lambda: cf.conv(X, W, torch.ones(6).double())),
    (TypeError, "strided memory", lambda: cf.conv(X.to_sparse(), W)),
    (TypeError, "for a sum", lambda: cf.conv(X, W, epilogue=lambda y: (y, y.sum()), out_dtype=(None, torch.half))),
    (TypeError, "convforge's operations", lambda: cf.plan(F.conv2d, X, W)),
    (ValueError, "1 to 3 spatial axes", lambda: cf.conv(X[0, 0], W)),
    (ValueError, r"x has shape \(2, 3, 8, 8\); expected \(2, 4, 8, 8\)", lambda: cf.conv(X[:, :3], W)),
    (ValueError, "w is on meta", lambda: cf.conv(X, W.to("meta"))),
    (ValueError, "groups is 3", lambda: cf.conv(X, W, groups=3)),
    (ValueError, "stride holds 0", lambda: cf.conv(X, W, stride=0)),
    (ValueError, "padding holds -1", lambda: cf.conv(X, W, padding=-1)),
    (ValueError, r"write \[\(3, 0\)\]", lambda: cf.conv(X[:, :, 0], W[:, :, 0], padding=(3, 0))),
    (ValueError, "the window spans 11", lambda: cf.conv(X, W, dilation=5)),
    (ValueError, "padding_mode holds 'wrap'", lambda: cf.conv(X, W, padding_mode="wrap")),
    (ValueError, "'reflect' takes at most 7", lambda: cf.conv(X, W, padding=8, padding_mode="reflect")),
    (ValueError, "bias has shape", lambda: cf.conv(X, W, torch.ones(5))),
    (ValueError, "precision is 'fast'", lambda: cf.conv(X, W, precision="fast")),
    (ValueError, "layouts names w 'KCYY'", lambda: cf.conv(X, W, layouts=("NCHW", "KCYY", "NKHW"))),
    (ValueError, "output_padding holds 2", lambda: cf.conv_transpose(X, W[:4], stride=2, output_padding=2)),
    (ValueError, "dy has shape", lambda: cf.conv_backward_data(X, W[:4], X.shape)),
    (ValueError, "out has shape", lambda: cf.conv(X, W, out=torch.empty(2, 6, 6))),
    (ValueError, "overlap with itself", lambda: cf.conv(X, W, out=torch.empty(1).expand(2, 6, 6, 6))),
    (ValueError, "out overlaps", lambda: cf.conv(X, W[:4], padding=1, out=X)),
    (ValueError, "out overlaps", lambda: cf.tensor_op("add", X[0, 0], 2 * X[0, 0], out=X[0, 0].t())),
    (ValueError, "requires grad", lambda: cf.conv(X, W.clone().requires_grad_(), out=torch.empty(2, 6, 6, 6))),
    (ValueError, "beta is 1", lambda: cf.tensor_op("add", X, X, beta=1)),
    (ValueError, "op is 'sub'", lambda: cf.tensor_op("sub", X, X)),
    (ValueError, "kernel is 'fast'", lambda: cf.plan(cf.conv, X, W, kernel="fast")),
    (ValueError, "none negative", lambda: cf.conv(X.numpy()[::-1], W)),
]


@pytest.mark.parametrize(("kind", "message", "call"), ERRORS, ids=[message for _, message, _ in ERRORS])
def test_bad_arguments_are_named_before_any_launch(kind, message, call, cpu, monkeypatch):
    monkeypatch.setattr(Call, "launch", lambda *args: pytest.fail("it launched"))
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("arrange_x", [torch.clone, last])
@pytest.mark.parametrize("arrange_w", [torch.clone, last])
def test_the_result_has_pytorchs_memory_format(rank, arrange_x, arrange_w, cpu):
    x, w = arrange_x(torch.ones(2, 16, *[5] * rank)), arrange_w(torch.ones(16, 16, *[2] * rank))
    assert cf.conv(x, w).stride() == getattr(F, f"conv{rank}d")(x, w).stride()


def test_same_padding(cpu):
    x, w = integers((1, 2, 7)), integers((2, 2, 4))
    assert_exact(cf.conv(x, w, padding="same"), F.conv1d(F.pad(x, (1, 2)), w))
    assert cf.conv(x, w, padding="same", stride=2).shape == (1, 2, 4)
    assert cf.conv_transpose(x, w, padding="same", stride=3).shape == (1, 2, 21)


def test_an_empty_batch(anywhere):
    x, w = X[:0].to(anywhere), W.to(anywhere)
    y, total = cf.conv(x, w, epilogue=lambda y: (y, y.sum((0, 2, 3))))
    assert y.shape == (0, 6, 6, 6) and total.tolist() == [0] * 6
    assert cf.conv_backward_data(y, w, x.shape).shape == x.shape
    assert_exact(cf.conv_backward_weight(x, y, w.shape), 0 * W)
    assert_exact(cf.conv_backward_weight(x, y, w.shape, epilogue=cf.fuse(torch.add, w)), W)


def test_numpy_arrays_come_in_without_a_copy(cpu):
    out = np.zeros((2, 6, 6, 6), np.float32)
    assert isinstance(cf.conv(X.numpy(), W.numpy(), out=out), torch.Tensor)
    assert (out == 36).all()


def test_out_may_be_the_residual_or_interleaved_with_the_input(anywhere):
    both, w = (
        last(integers((2, 32, 5, 5), torch.float16, anywhere)),
        last(integers((16, 16, 3, 3), torch.float16, anywhere)),
    )
    x, skip = both[:, :16], both[:, 16:]
    expected = cf.reference.conv(x, w, padding=1, epilogue=cf.fuse(torch.add, skip))
    assert_exact(cf.conv(x, w, padding=1, epilogue=cf.fuse(torch.add, skip), out=skip), expected)


def test_a_plan_reports_and_runs(device):
    x, w, bias = integers(X.shape, device=device), integers(W.shape, device=device), integers([6], device=device)
    plan = cf.plan(cf.conv, x, w, bias=bias, padding=1, precision="ieee")
    assert (plan.output_shape, plan.flops, plan.bytes) == ((2, 6, 8, 8), 2 * 768 * 36, 4 * (512 + 216 + 6 + 768))
    assert plan.kernel in plan.steps and plan.workspace_bytes <= plan.bytes
    assert {candidate.name: candidate.refusal for candidate in plan.candidates}[plan.kernel] is None
    assert_exact(plan(x + 1, w), cf.reference.conv(x + 1, w, bias, padding=1))
    assert_exact(plan(x, w, bias=-bias), cf.reference.conv(x, w, -bias, padding=1))
    with pytest.raises(ValueError, match="differ from the plan's"):
        plan(last(x), w)
    with pytest.raises(ValueError, match="cannot run this problem"):
        cf.plan(cf.conv, x, w, precision="ieee", kernel="hopper")


def test_meta_tensors_give_the_sizes_alone():
    plan = cf.plan(cf.conv, X.to("meta"), W.to("meta"))
    assert (plan.output_shape, plan.kernel, plan.candidates) == ((2, 6, 6, 6), None, ())
    assert cf.conv(X.to("meta"), W.to("meta")).is_meta


def test_calls_work_in_inference_mode_and_pickle(anywhere):
    with torch.inference_mode():
        x, w = X.to(anywhere) * 1, W.to(anywhere) * 1
        y = pickle.loads(pickle.dumps(cf.conv))(x, w, w[:, 0, 0, 0], epilogue=F.relu6)
        assert (cf.scale_tensor(y, 2) == 12).all()


@pytest.mark.gpu
def test_precision_follows_pytorchs_setting(monkeypatch):
    x, w = last(torch.full((1, 32, 8, 8), 1 + 2**-20, device="cuda")), last(torch.ones(32, 32, 1, 1, device="cuda"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert cf.conv(x, w).min() > 32
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert cf.conv(x, w).max() == 32


class Exported:
    """An array of another library, which speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [np.asarray, Exported])
def test_a_read_only_array_is_read_but_never_written(wrap, cpu):
    array, x = np.ones((1, 1, 2), np.float32), torch.ones(1, 1, 2)
    array.flags.writeable = False
    assert cf.conv(wrap(array), x).item() == 2
    for write in (
        lambda t: cf.set_tensor(t, 2),
        lambda t: cf.scale_tensor(t, 2),
        lambda t: cf.tensor_op("add", x, x, out=t),
        lambda t: cf.elementwise(lambda v: (v, -v), x, out=(None, t)),
        lambda t: cf.conv(x, 2 * x[..., :1], out=t),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write(wrap(array))
    assert (array == 1).all()


@pytest.mark.parametrize("wrong", [1.0, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, one: cf.conv(x, x, stride=one),
        lambda x, one: cf.conv(x, x, groups=one),
        lambda x, one: cf.conv(x, x, padding=[(0, one)]),
        lambda x, one: cf.conv_backward_weight(x, x, (1, 1, one)),
        lambda x, one: cf.avg_pool(x, (one,)),
        lambda x, one: cf.avg_pool(x, 1, divisor_override=one),
    ],
)
def test_a_number_that_only_equals_an_int_is_refused_whatever_came_before(call, wrong, cpu):
    call(torch.ones(1, 1, 2), 1)
    with pytest.raises(TypeError, match="expected an int"):
        call(torch.ones(1, 1, 2), wrong)
