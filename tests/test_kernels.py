"""Every family gives the reference's result."""

import random
import subprocess
import sys

import pytest
import torch
from problems import accepted_by, assert_exact, draw, hooks, on_hopper, run_some_candidate

import convforge as cf
from convforge.kernels import usable
from convforge.kernels.common import sums
from convforge.problem.dtypes import FP8, HALF
from convforge.runtime.device import describe
from convforge.sampling.convolutions import (
    CALLS,
    any_window,
    long_stride,
    long_window,
    one_tap,
    plain_window,
    stem,
    wide_window,
)
from convforge.sampling.fusions import affine
from convforge.sampling.kinds import HALO, WIDE
from convforge.sampling.samples import Sample, integers, last, scattered
from convforge.sampling.trial import try_case

HOPPER_TYPES = (torch.float16, torch.float16, torch.bfloat16, torch.bfloat16, torch.float32, torch.int8, *FP8)


def hopper_problem(seed, ending="", channels=WIDE, calls=CALLS, **more):
    on_hopper()
    call = calls[seed % len(calls)]
    dtype = HOPPER_TYPES[seed // 4 % (4 if call == "conv_backward_weight" else 8)]
    for attempt in range(100):
        arrangement = "last" if seed % 5 < 3 else None
        problem = draw(seed * 100 + attempt, "cuda", call, dtype, channels=channels, arrangement=arrangement, **more)
        if any(name.endswith(ending) for name in problem.accepted("hopper")):
            return problem
    raise AssertionError("the Hopper family refused a hundred problems in a row")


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


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
def test_thin_on_wgmma(seed):
    on_hopper()
    more = {"channels": (1, 3, 4, 19, 24, 136), "groups": (1, 1, 2), "window": stem, "spoilt": seed % 3 == 0}
    problems = (draw(seed * 400 + i, "cuda", CALLS[seed % 4], HALF[seed % 2], **more) for i in range(400))
    problem, name = next((each, name) for each in problems for name in each.accepted("thin") if "_wgmma" in name)
    assert_exact(problem.plan(kernel=name)(), problem.reference())


@pytest.mark.gpu
@pytest.mark.parametrize("arrange", [last, torch.clone])
def test_a_nan_that_loads_in_a_pair_beside_a_window_stays_out_of_it(arrange):
    on_hopper()
    x, w = arrange(integers((2, 3, 20, 36), torch.float16, "cuda")), integers((64, 3, 7, 7), torch.float16, "cuda")
    x[0, 2, 9, 8] = x[1, 0, 9, 20] = torch.nan
    problem = Sample("conv", (x, arrange(w)), {"stride": 2, "padding": 3})
    assert_exact(problem.plan(kernel="thin_64x64_wgmma")(), problem.reference())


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


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(96))
def test_hopper(seed):
    run_some_candidate(hopper_problem(seed), "hopper", seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
def test_hopper_takes_any_stride(seed):
    run_some_candidate(hopper_problem(seed, channels=(8, 40, 64), window=long_stride), "hopper", seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_hopper_writes_channels_first_results_in_lines(seed):
    on_hopper()
    dtype, more = (*HALF, torch.float32)[seed // 3 % 3], {"arrangement": "first", "window": plain_window, "lines": 16}
    problem = draw(seed, "cuda", CALLS[seed % 3], dtype, channels=(24, 64, 96, 264), **more).given(precision="tf32")
    run_some_candidate(problem, "hopper", seed, **hooks(problem, seed) if seed % 4 == 3 else {})


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_hopper_reads_and_writes_groups_that_lie_outermost(seed):
    call, image = CALLS[seed % 4], "HW"[seed // 8 :]
    weight = ("GC{}K" if call == "conv_transpose" else "GK{}C").format("YX"[seed // 8 :])
    layouts, dtype = (f"GN{image}C", weight, f"GN{image}K"), (torch.float16, torch.float32)[seed // 4 % 2]
    problem = draw(seed, "cuda", call, dtype, len(image), (24, 64, 136), layouts=layouts, groups=(2, 3))
    problem = problem.given(precision="tf32", **{"padding_mode": "zeros"} if call == "conv" else {})
    run_some_candidate(problem, "hopper", seed)
    if dtype == torch.float16 and call == "conv_backward_weight":
        assert "repack" not in problem.plan(kernel="hopper").steps


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
def test_hopper_transposes_tf32_for_backward_weight_and_keeps_nan_to_its_taps(seed):
    problem = draw(seed, "cuda", "conv_backward_weight", torch.float32, channels=WIDE, spoilt=seed % 2 == 1)
    problem = problem.given(precision="tf32")
    run_some_candidate(problem, "hopper" if problem.accepted("hopper") else "portable", seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
def test_hopper_halo(seed):
    problem = hopper_problem(seed, "_halo", channels=HALO)
    more = hooks(problem, seed) if seed % 3 == 2 else {}
    names = [name for name in problem.accepted("hopper", **more) if "_halo" in name] or ["hopper"]
    assert_exact(problem.plan(kernel=random.Random(seed).choice(names), **more)(), problem.reference(**more))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "c", "k", "size", "taps"),
    [(40, 512, 520, (7, 7), 3), (9, 1280, 1280, (400,), 3), (5, 64, 64, (29, 45), 3), (3, 24, 144, (50, 50), 1)],
)
def test_hopper_adds_the_pieces_of_long_sums_and_keeps_nan_to_its_taps(n, c, k, size, taps):
    x = last(integers((n, c, *size), torch.float16, "cuda"))
    dy = last(integers((n, k, *(length - taps + 1 for length in size)), torch.float16, "cuda"))
    x[(n - 1, 1, *(length - 1 for length in size))] = torch.nan  # only the last tap reads it
    problem = Sample("conv_backward_weight", (x, dy, (k, c, *[taps] * len(size))), {"out_dtype": torch.float32})
    expected = problem.plan(kernel="naive")()
    assert expected.isnan().sum() == k
    for kernel in (*problem.accepted("hopper"), "portable/7", *["hopper/7"] * bool(problem.accepted("hopper"))):
        assert_exact(problem.plan(kernel=kernel)(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_hopper_walks_a_pointwise_layer_as_one_axis(seed):
    problem = hopper_problem(seed, window=one_tap, tiled=True)
    run_some_candidate(problem, "hopper", seed, **hooks(problem, seed) if seed >= 8 else {})


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
def test_hopper_merges_groups_and_keeps_nan_in_its_own(seed):
    problem = hopper_problem(seed, channels=(2, 4, 6, 8, 24), groups=(4, 8, 24))
    image = problem.args[0]
    if image.dtype in (torch.float16, torch.bfloat16, torch.float32) and seed % 8 < 4:
        image[tuple(size // 2 for size in image.shape)] = torch.nan
    run_some_candidate(problem, "hopper", seed)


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


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(200, 248))
def test_hopper_hooks(seed):
    problem = hopper_problem(seed)
    run_some_candidate(problem, "hopper", seed, **hooks(problem, seed))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_hopper_applies_a_prologue_in_its_ring_and_the_padding_stays_zero(seed):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    more = {"channels": (8, 24, 64, 96, 264), "groups": (1,), "arrangement": "last", "large": seed % 4 == 3}
    problem = draw(seed, "cuda", CALLS[seed % 3], HALF[seed % 2], **more)
    problem = problem.given(
        **affine(problem, random.Random(seed)), **{"padding_mode": "zeros"} if seed % 3 == 0 else {}
    )
    kernel = random.Random(seed).choice([name for name in problem.accepted("hopper") if name.endswith("_prologue")])
    assert "prologue" not in problem.plan(kernel=kernel).steps
    assert_exact(problem.plan(kernel=kernel)(), problem.reference())


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(300, 316))
def test_hopper_stages_several_operands_and_results(seed):
    problem = hopper_problem(seed, channels=(24, 64, 96, 128, 264), calls=CALLS[:3])
    like = problem.plan()()
    skips = [torch.empty_like(like).copy_(integers(like.shape)) for _ in range(seed % 4)]

    def epilogue(total, *skips):
        value = total.clamp(-50, 50) + sum(skip * (i + 2) for i, skip in enumerate(skips))
        return (value, -value, value.clamp(min=0))[: 1 + seed % 3]

    run_some_candidate(problem, "hopper", seed, epilogue=cf.fuse(epilogue, *skips))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(400, 424))
def test_hopper_sums_its_rows(seed):
    problem = hopper_problem(seed, channels=(8, 24, 64, 96, 128, 264), calls=CALLS[:3])
    letters = problem.options.get("layouts", ["NC"] * 3)[0 if problem.call == "conv_backward_data" else 2]
    kept = [letters.find(letter) for letter in "GCK" + "N" * (seed % 3 == 0)]
    axes = [axis for axis in range(len(problem.plan().output_shape)) if axis not in kept]

    def epilogue(total):
        value = (total.float() + 1).clamp(-20, 20)  # not zero outside the tensor
        return value, value.sum(axes), (value * value).sum(axes)

    run_some_candidate(problem, "hopper", seed, epilogue=epilogue)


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


RIVAL = """import torch
a = torch.ones(8192, 8192, device="cuda")
print(flush=True)
while True:
    (a @ a).sum().item()
"""


@pytest.mark.gpu
def test_results_survive_another_process_taking_turns_on_the_gpu():
    x, w = (last(torch.randn(shape, device="cuda").half()) for shape in ((32, 128, 192, 192), (128, 128, 3, 3)))
    epilogues = (None, cf.fuse(torch.add, x), lambda y: (y, y.sum((0, 2, 3))))
    plans = [cf.plan(cf.conv, x, w, padding=1, epilogue=epilogue) for epilogue in epilogues]
    plans.append(cf.plan(cf.conv_backward_weight, x, x, w.shape, padding=1, out_dtype=torch.float32))
    firsts = [plan() for plan in plans]
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE) as rival:
        try:
            assert rival.stdout.readline()
            for plan, first in zip(plans, firsts, strict=True):
                for result in [plan() for _ in range(16)]:  # longer than a turn
                    torch.testing.assert_close(result, first, rtol=0, atol=0)
        finally:
            rival.kill()
