"""`elementwise` and the tensor operations, over any rank and strides."""

import random

import pytest
import torch
from problems import assert_exact

import convforge as cf
from convforge.sampling.samples import integers, last, scattered

OPS = {"add": torch.add, "mul": torch.mul, "min": torch.minimum, "max": torch.maximum}


@pytest.mark.parametrize("seed", range(32))
def test_tensor_op_broadcasts_over_any_strides(seed, anywhere):
    rng = random.Random(seed)
    shape = [rng.choice((1, 2, 3, 17) if seed % 7 < 4 else (2, 3)) for _ in range(seed % 7)]
    dtype, op = (
        rng.choice((torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32)),
        rng.choice([*OPS]),
    )
    shapes = [[rng.choice((1, size, size)) for size in shape[rng.randint(0, 1) :]] for _ in "ab"]
    a, b, out = (scattered(integers(each, dtype, anywhere), rng) for each in (*shapes, shape))
    beta = rng.choice((0, 2))
    expected = OPS[op](2 * a.double(), -3 * b.double()) + beta * out.double()
    assert_exact(cf.reference.tensor_op(op, a, b, alpha1=2, alpha2=-3, beta=beta, out=out), expected)
    assert cf.tensor_op(op, a, b, alpha1=2, alpha2=-3, beta=beta, out=out) is out
    assert_exact(out, expected)


@pytest.mark.parametrize("seed", range(16))
def test_sums_over_any_axes(seed, anywhere):
    rng = random.Random(seed)
    shape = [rng.choice((1, 3, 8, 40)) for _ in range(rng.randint(1, 3))]
    axes, x = rng.sample(range(len(shape)), rng.randint(1, len(shape))), integers(shape, torch.float16, anywhere)
    x = scattered(x, rng) if seed % 2 else x
    got = cf.elementwise(lambda x: (x.sum(axes), x + 1, (x + 1).sum(axes, keepdim=True)), x)
    assert [result.dtype for result in got] == [torch.float32, torch.float16, torch.float32]
    assert_exact(got, (x.float().sum(axes), x + 1, (x.float() + 1).sum(axes, keepdim=True)))


def test_with_beta_zero_the_old_contents_are_not_read(anywhere):
    a, out = torch.ones(5, device=anywhere), torch.full((5,), torch.nan, device=anywhere)
    assert cf.plan(cf.tensor_op, "add", a, a, out=out).bytes == 3 * a.nbytes
    assert cf.tensor_op("add", a, a, out=out).tolist() == [2] * 5


def test_set_and_scale_work_in_place_on_a_slice(anywhere):
    t = torch.full((4, 6), torch.nan, device=anywhere).half()
    cf.set_tensor(t, 1)
    cf.scale_tensor(t[1::2, :3], -2.5)
    assert t.tolist() == [[1] * 6, [-2.5] * 3 + [1] * 3] * 2


def test_integers_saturate(anywhere):
    t = torch.tensor([-100, 3, 5, 100], dtype=torch.int8, device=anywhere)
    assert cf.tensor_op("add", t, t).tolist() == [-128, 6, 10, 127]
    assert cf.scale_tensor(t, 0.5).tolist() == [-50, 2, 2, 50]
    assert cf.set_tensor(t, 300).tolist() == [127] * 4


def test_elementwise_keeps_the_memory_format_and_promotes_as_pytorch(anywhere):
    x = last(integers((2, 3, 4, 5), torch.float16, anywhere))
    y = cf.elementwise(lambda x, s, half: x * s * half, x, 3, torch.tensor(0.5))
    assert (y.dtype, y.stride()) == (x.dtype, x.stride())
    assert_exact(y, x * 1.5)
    assert cf.elementwise(torch.add, x, x.float()).dtype == torch.float32


def test_a_change_of_layout(anywhere):
    x = integers((2, 70, 9, 11), torch.bfloat16, anywhere)
    assert_exact(cf.elementwise(lambda x: x, x, out=last(torch.empty_like(x))), x)
