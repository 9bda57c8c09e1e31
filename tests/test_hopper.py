"""The kernels on wgmma give the reference's result. They have no interpreter, so these need a Hopper GPU."""

import random
import subprocess
import sys

import pytest
import torch
from problems import assert_exact, draw, hooks, on_hopper, run_some_candidate

import convforge as cf
from convforge.problem.dtypes import FP8, HALF
from convforge.sampling.convolutions import (
    CALLS,
    long_stride,
    one_tap,
    plain_window,
    signal,
    stem,
    unstrided,
)
from convforge.sampling.fusions import affine
from convforge.sampling.kinds import HALO, WIDE
from convforge.sampling.samples import Sample, integers, last

STACKED = "hopper_256x32_pingpong_stacked_halo"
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


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(96))
def test_hopper(seed):
    run_some_candidate(hopper_problem(seed), "hopper", seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
def test_hopper_takes_any_stride(seed):
    run_some_candidate(hopper_problem(seed, channels=(8, 40, 64), window=long_stride), "hopper", seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(48))
def test_hopper_moves_a_strided_signal_in_several_copies(seed):
    problem = hopper_problem(seed, calls=CALLS[:3], window=signal, large=seed % 2 == 0)
    run_some_candidate(problem, "hopper", seed, **hooks(problem, seed) if seed % 4 == 3 else {})


@pytest.mark.gpu
@pytest.mark.parametrize("call", [cf.conv, cf.conv_transpose])
@pytest.mark.parametrize(("n", "length", "stride"), [(1, 5003, 8), (7, 331, 5)])
def test_every_tile_adds_a_residual_to_a_strided_signal(call, n, length, stride):
    on_hopper()
    x, w = (last(integers(shape, torch.float16, "cuda")) for shape in ((n, 256, length), (256, 256, 2 * stride)))
    problem = Sample(call.__name__, (x, w), {"stride": stride, "padding": 3})
    like = problem.plan()()
    problem = problem.given(epilogue=cf.fuse(torch.add, torch.empty_like(like).copy_(integers(like.shape))))
    expected = problem.plan(kernel="naive")()
    for kernel in problem.accepted("hopper"):
        assert_exact(problem.plan(kernel=kernel)(), expected)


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
@pytest.mark.parametrize("seed", range(20))
def test_hopper_has_a_halo_along_two_axes(seed):
    on_hopper()
    dtype = (*HALF, torch.float32)[seed // 3 % 3]
    more = {"channels": (8, 16, 24, 32, 64), "window": unstrided, "large": seed % 4 == 0, "spoilt": seed % 5 == 0}
    drawn = (draw(seed * 100 + i, "cuda", CALLS[seed % 3], dtype, 2 + seed % 2, **more) for i in range(100))
    problems = (each.given(precision="tf32", **hooks(each, seed) if seed % 5 == 2 else {}) for each in drawn)
    problem = next(each for each in problems if STACKED in each.accepted("hopper"))
    assert_exact(problem.plan(kernel=STACKED)(), problem.reference())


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
@pytest.mark.parametrize("c", [96, 256])
@pytest.mark.parametrize(
    "n, size, stride", [(2, (19, 21), 1), (32, (15, 15), 2), (1, (7, 9, 13), 1), (3, (301,), 2)], ids=str
)
def test_hopper_clears_every_row_of_x_that_lies_past_dy(n, c, size, stride):
    on_hopper()
    x = last(integers((n, c, *size), torch.bfloat16, "cuda"))
    dy = last(integers((n, 264, *((length - 3) // stride + 1 for length in size)), torch.bfloat16, "cuda"))
    for axis in range(2, x.dim()):
        x.select(axis, -1).fill_(torch.nan)  # only the last tap along that axis reads it
    options = {"stride": stride, "out_dtype": torch.float32}
    problem = Sample("conv_backward_weight", (x, dy, (264, c, *[3] * len(size))), options)
    expected = problem.plan(kernel="naive")()
    assert expected.isfinite().sum() == 264 * c * 2 ** len(size)
    for kernel in problem.accepted("hopper"):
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


@pytest.mark.gpu
@pytest.mark.parametrize("call", [cf.conv, cf.conv_transpose])
@pytest.mark.parametrize(
    ("shape", "k", "groups"),
    [((9, 32, 90, 105), 24, 1), ((40, 120, 21, 30), 120, 5), ((1, 32, 43, 45, 47), 32, 1)],
)
def test_a_filter_that_stays_in_the_ring_serves_every_later_tile(call, shape, k, groups):
    on_hopper()
    x = last(integers(shape, torch.float16, "cuda"))
    outer, inner = (k, shape[1]) if call is cf.conv else (shape[1], k)
    w = last(integers((outer, inner // groups, *[3] * (len(shape) - 2)), torch.float16, "cuda"))
    plans = [cf.plan(call, x, w, padding=1, groups=groups, kernel=kernel) for kernel in (STACKED, "portable")]
    assert plans[0]._call.program.launches[-1].args[0].kept
    assert_exact(plans[0](), plans[1]())
