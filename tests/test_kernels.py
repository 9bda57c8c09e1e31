"""Every family gives the reference's result."""

import random

import pytest
import torch
from problems import accepted_by, assert_exact, draw, hooks, run_some_candidate

import convforge as cf
from convforge.kernels import usable
from convforge.kernels.common import sums
from convforge.problem.dtypes import FP8, HALF
from convforge.runtime.device import describe
from convforge.sampling.convolutions import (
    CALLS,
    any_window,
    long_window,
    one_tap,
    wide_window,
)
from convforge.sampling.samples import Sample, integers, last, scattered
from convforge.sampling.trial import try_case


@pytest.mark.parametrize("seed", range(64))
def test_portable(seed, device):
    run_some_candidate(draw(seed, device, CALLS[seed % 4], channels=(1, 3, 8, 20, 40)), "portable", seed)


@pytest.mark.parametrize("seed", range(24))
def test_naive(seed, device):
    run_some_candidate(draw(seed, device, CALLS[seed % 4], channels=(1, 2, 3)), "naive", seed)


@pytest.mark.parametrize("seed", range(80))
def test_direct(seed, device):
    problem = draw(seed, device, CALLS[seed % 4], channels=(1, 1, 1, 1, 2, 3), groups=(2, 4, 8, 12))
    run_some_candidate(problem, "direct", seed, **hooks(problem, seed) if seed >= 64 else {})


@pytest.mark.parametrize("seed", range(12))
def test_direct_takes_a_long_filter_in_chunks(seed, device):
    problem = draw(seed, device, CALLS[seed % 4], torch.float32, 1, (1,), groups=(4,), window=long_window)
    run_some_candidate(problem, "direct", seed)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("n", "steps"), [(1, 1), (19, 2)])
def test_direct_adds_a_warp_s_sums_and_needs_no_second_launch_for_one_slice(n, steps, fused, device):
    x, dy = integers((n, 3, 13, 15), torch.float16, device), integers((n, 6, 11, 13), torch.float16, device)
    x[-1, 1, -1, -1] = torch.nan  # only the last tap reads it
    problem = Sample("conv_backward_weight", (x, dy, (6, 1, 3, 3)), {"groups": 3, "out_dtype": torch.float32})
    assert len(problem.plan(kernel="direct").steps) == steps
    run_some_candidate(problem, "direct", n, **hooks(problem, n) if fused else {})


def banded_problem(seed, device, **more):
    if "banded" not in usable(describe(torch.empty(0, device=device).device)):
        pytest.skip("needs Gluon")
    return accepted_by(
        "banded", seed, device, dtype=HALF[seed // 4 % 2], **{"channels": (1,), "groups": (3, 18)} | more
    )


@pytest.mark.parametrize("seed", range(12, 32))
def test_banded(seed, device):
    problem = banded_problem(seed, device, window=wide_window if seed < 24 else any_window, rank=1 + seed % 3)
    run_some_candidate(problem, "banded", seed, **hooks(problem, seed) if seed % 5 == 4 else {})


@pytest.mark.parametrize("seed", range(8))
def test_banded_takes_narrow_groups(seed, device):
    run_some_candidate(
        banded_problem(seed, device, channels=((3,), (4,), (7,))[seed % 3], groups=(3, 8)), "banded", seed
    )


@pytest.mark.parametrize("size", [(40,), (6, 11)])
@pytest.mark.parametrize("call", ["conv", "conv_backward_weight"])
def test_banded_keeps_nan_to_its_windows_and_adds_a_residual_in_place_once(call, size, device):
    x, dy = (last(integers((2, 8, *(n - cut for n in size)), torch.float16, device)) for cut in (0, 1))
    w = integers((8, 1, *[2] * len(size)), torch.float16, device)
    x[(1, 2, *[-1] * len(size))] = torch.nan  # only the last tap reads it
    args, like = ((x, w), dy) if call == "conv" else ((x, dy, w.shape), w)
    expected = Sample(call, args, {"groups": 8}).reference() + like.cpu()
    assert expected.isnan().sum() == 1
    for kernel in Sample(call, args, {"groups": 8}).accepted("banded"):
        problem = Sample(call, args, {"groups": 8, "out": (out := like.clone()), "epilogue": cf.fuse(torch.add, out)})
        assert_exact(problem.plan(kernel=kernel)(), expected)


@pytest.mark.parametrize("seed", range(40))
def test_thin(seed, device):
    problem = accepted_by("thin", seed, device, channels=(1, 3, 4, 24), groups=(1, 1, 2))
    run_some_candidate(problem, "thin", seed, **hooks(problem, seed) if seed >= 28 else {})


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_thin_dy_leaves_a_nan_in_x_to_the_taps_that_read_it(dtype, device):
    x, dy = last(integers((2, 20, 5, 6), dtype, device)), integers((2, 3, 5, 6), dtype, device)
    x[1, 2, 0, 0] = torch.nan
    problem = Sample("conv_backward_weight", (x, dy, (3, 20, 3, 3)), {"padding": 1})
    assert problem.reference().isnan().sum() == 3 * 4
    run_some_candidate(problem, "thin", 0)


@pytest.mark.parametrize("seed", range(24))
def test_planar(seed, device):
    problem = accepted_by("planar", seed, device, channels=(3, 24, 72), arrangement="first", window=one_tap, tiled=True)
    # An operand or a sum that takes only one axis of the plane is refused.
    fusions = (hooks(problem, attempt) for attempt in range(500))
    more = next(each for each in fusions if problem.accepted("planar", **each)) if seed >= 12 else {}
    run_some_candidate(problem, "planar", seed, **more)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_naive_with_groups_outermost(call, rank, device):
    image, weight = "DHW"[-rank:], ("GCK" if call == "conv_transpose" else "GKC") + "ZYX"[-rank:]
    layouts = ("GNC" + image, weight, "GNK" + image)
    run_some_candidate(draw(5, device, call, torch.float32, rank, (2, 3), layouts=layouts), "naive", 0)


@pytest.mark.parametrize("seed", range(300))
def test_cpu(seed, cpu):
    problem = draw(seed, cpu)
    run_some_candidate(problem, "cpu", seed, **hooks(problem, seed) if seed % 2 else {})


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [torch.float64, FP8[0]])
def test_prologues_compile_beside_any_product(call, dtype, device):
    problem = draw(7, device, call, dtype, rank=1, channels=(3,), groups=(1,))
    more = hooks(problem, 7)
    for family in families(problem.plan(**more)):
        assert_exact(problem.plan(kernel=family, **more)(), problem.reference(**more))


@pytest.mark.parametrize("family", ["portable", "naive"])
@pytest.mark.parametrize("seed", range(100, 112))
def test_hooks(family, seed, device):
    problem = draw(seed, device, CALLS[seed % 4], channels=(2, 3))
    run_some_candidate(problem, family, seed, **hooks(problem, seed))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_depthwise_layer_repacks_an_image_that_lies_the_other_way(call, channels_last, device, monkeypatch):
    monkeypatch.setattr("convforge.kernels.direct.plan._BRIEF_FLOPS", 0)
    x, y = (integers((2, 8, 5, 11), torch.float16, device) for _ in range(2))
    (x, y), w = (last(x), y) if channels_last else (x, last(y)), last(integers((8, 1, 3, 3), torch.float16, device))
    args = {"conv_backward_data": (x, w, x.shape), "conv_backward_weight": (x, y, w.shape)}.get(call, (x, w))
    problem = Sample(call, args, {"groups": 8, "padding": 1} | ({} if "weight" in call else {"out": y}))
    plan = problem.plan(kernel="direct")
    assert plan.steps[0] == "repack" and plan.workspace_bytes >= x.nbytes
    assert_exact(plan(), problem.reference())


def test_a_prologue_s_operand_is_not_read_past_the_batch(device, memcheck):
    x, w, scale = (integers(shape, torch.float16) for shape in ((3, 8, 2, 2), (8, 8, 1, 1), (3, 8, 1, 1)))
    options = {"x_op": cf.fuse(torch.mul, scale), "out": torch.empty_like(x)}
    try_case(Sample("conv", (last(x), w), options), "portable_32x32", torch.device(device), memcheck)


def test_very_many_slices_of_two_sums_are_added_in_two_launches(device, monkeypatch):
    monkeypatch.setattr(sums, "_SLICES_FOR_EACH_SUM", 0)
    x, w = last(integers((3, 4, 24, 20), torch.float16, device)), integers((4, 1, 3, 3), torch.float16, device)
    axes = (0, 2, 3)
    problem = Sample("conv", (x, w), {"groups": 4, "epilogue": lambda y: (y.sum(axes), y.abs().sum(axes))})
    assert problem.plan(kernel="direct").steps.count("reduce") == 2
    run_some_candidate(problem, "direct", 0)


def families(plan):
    return sorted({name.partition("_")[0] for name in plan._accepted})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, *FP8])
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_real_data_is_rounded_once(dtype, precision, anywhere):
    if precision == "tf32" and dtype != torch.float32:
        pytest.skip("precision concerns fp32 alone")
    channels = 512 if anywhere == "cuda" else 16
    x, w = (
        last(torch.randn(shape, device=anywhere).abs()).to(dtype) for shape in ((1, channels, 6), (16, channels, 3))
    )
    options = {"precision": precision, "out_dtype": torch.float32 if dtype in FP8 else None}
    expected = cf.reference.conv(x, w, **options)
    for family in families(cf.plan(cf.conv, x, w, **options)):
        result = cf.plan(cf.conv, x, w, kernel=family, **options)()
        # Positive data shows a bias. Truncated TF32 inputs would lose 7e-4. Hopper's fp8 units cut each of 128
        # products to 13 bits, which the promotion keeps from growing with the length of the sum.
        if dtype in FP8 or precision == "tf32":
            assert abs((result.cpu() / expected).mean() - 1) < (2**-10 if dtype in FP8 else 3e-4), family
        cf.check(result, expected, terms=3 * channels, precision="tf32" if dtype in FP8 else precision)


@pytest.mark.parametrize("call", ["conv", "conv_backward_data", "conv_backward_weight"])
def test_nan_reaches_only_what_depends_on_it(call, device):
    c = 64 if device == "cuda" else 2
    x, w, dy = (
        last(integers(s, torch.float16, device)) for s in ((2, 2 * c, 5, 5), (2 * c, c, 3, 3), (2, 2 * c, 3, 3))
    )
    x[1, 0, 4, 4] = dy[0, 0, 0, 0] = torch.nan
    args = {
        "conv": (x, w),
        "conv_backward_data": (dy, w, x.shape),
        "conv_backward_weight": (x, dy.nan_to_num(), w.shape),
    }[call]
    expected = getattr(cf.reference, call)(*args, groups=2)
    assert 0 < expected.isnan().sum() < expected.numel() / 4
    for family in families(cf.plan(getattr(cf, call), *args, groups=2)):
        assert_exact(cf.plan(getattr(cf, call), *args, groups=2, kernel=family)(), expected)


@pytest.mark.parametrize("seed", range(8))
def test_a_strided_out_is_filled_and_its_gaps_are_kept(seed, device):
    problem = draw(seed, device, CALLS[seed % 4], torch.float16, channels=(8, 64) if device == "cuda" else (2, 3))
    for family in families(problem.plan()):
        out = scattered(torch.full(problem.plan().output_shape, torch.nan, device=device).half(), random.Random(seed))
        assert problem.plan(kernel=family, out=out)() is out
        assert_exact(out, problem.reference())
        assert not torch.empty(0, dtype=out.dtype, device=device).set_(out.zero_().untyped_storage()).any()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["hopper", "portable", "naive"])
def test_offsets_past_32_bits(family):
    """Two small images that lie 2^31 elements apart."""
    room = torch.empty(2**31 + 2**20, dtype=torch.float16, device="cuda")
    x, dy = (room.as_strided((2, 64, 8, 8), (2**31, 1, 512, 64), offset) for offset in (0, 2**16))
    x.copy_(integers(x.shape))
    w = last(integers((64, 64, 3, 3), torch.float16, "cuda"))
    if family not in families(cf.plan(cf.conv, x, w)):
        pytest.skip(f"this GPU has no {family} kernels")
    for call, args, out in (
        ("conv", (x, w), dy),
        ("conv_backward_weight", (x, dy, w.shape), None),
        ("conv_backward_data", (dy, w, x.shape), x),
    ):
        expected = getattr(cf.reference, call)(*args, padding=1)
        assert_exact(cf.plan(getattr(cf, call), *args, padding=1, kernel=family, out=out)(), expected)
