"""Convolutions that users saw go wrong in other libraries. The pools and the large ones are with their own kind."""

import math

import pytest
import torch
from large import Layer
from problems import assert_exact

import convforge as cf
from convforge.sampling.samples import last
from convforge.workloads.trial import compile_together

BACKWARD_DATA = {
    "stride beyond the filter, MIOpen#1495": Layer((256, 2048, 2, 2), 1024, 1, 2, dtype=torch.float32, last=False),
    "padding beyond the filter, MIOpen#917": Layer((8, 16, 14, 14), 32, 1, padding=1, last=False),
    "channels that fit no vector, cutlass#651": Layer((1, 90, 256, 480), 45, 2, 2, 1),
}


def every_candidate(call, *args, **options):
    names = cf.plan(call, *args, **options)._accepted
    compile_together(plans := [cf.plan(call, *args, kernel=name, **options) for name in names])
    return plans


@pytest.mark.parametrize("name", BACKWARD_DATA)
def test_backward_data(name, fastest):
    layer = BACKWARD_DATA[name]
    args, options, dx = layer.arguments("conv_backward_data", *layer.tensors(fastest), layer.window)
    expected = cf.reference.conv_backward_data(*args, **options)
    for plan in every_candidate(cf.conv_backward_data, *args, out=dx, **options):
        dx.fill_(math.nan)
        assert_exact(plan(), expected)


def test_partial_sums_are_not_kept_in_a_short_type(fastest):
    """rocm-libraries#8029. The sums run to 2^15, and bf16 counts only to 256."""
    x, dy = (torch.randint(0, 3, (8, 16, 16, 16, 16), device=fastest).bfloat16() for _ in range(2))
    expected, noise = cf.reference.conv_backward_weight(x, dy, (16, 16, 1, 1, 1)), torch.randn_like(x)
    for plan in every_candidate(cf.conv_backward_weight, x, dy, expected.shape):
        assert_exact(plan(), expected)
        assert all(torch.equal(plan(noise, noise), plan(noise, noise)) for _ in range(5))


def test_a_transposed_convolution_multiplies_no_inserted_zeros(fastest):
    """MIOpen#3952. An infinite tap would make NaN of any zero that it met."""
    x = last(torch.randint(1, 3, (1, 512, 128, 128), device=fastest).bfloat16())
    w = torch.randint(-1, 2, (512, 256, 3, 3), device=fastest).bfloat16()
    w[0, 0, 1, 1], options = math.inf, {"stride": 2, "padding": 1, "output_padding": 1}
    y = cf.conv_transpose(x, w, **options)
    assert y[0, 0, ::2, ::2].isinf().all() and y.isfinite().sum() == y.numel() - 128**2
    assert_exact(y[..., -8:, -8:], cf.reference.conv_transpose(x[..., -4:, -4:], w, **options))
