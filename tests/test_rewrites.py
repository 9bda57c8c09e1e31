"""Each rewrite gives the exact result, with whichever family takes its inner problem."""

import random

import pytest
import torch
from problems import accepted_by, assert_exact, draw, hooks, run_some_candidate

from convforge.sampling.convolutions import CALLS, long_stride, one_tap, patches, plain_window
from convforge.sampling.fusions import everything, residual

POINTWISE = {"groups": (1,), "window": one_tap, "tiled": True}


def fusion_for(problem, rewrite, kind):
    """Some operands and sums are refused."""
    drawn = (kind(problem, random.Random(attempt)) for attempt in range(500))
    return next(each for each in drawn if problem.accepted(rewrite, **each))


def without_prologues(problem, rng):
    return {name: op for name, op in everything(problem, rng).items() if name not in ("x_op", "dy_op")}


@pytest.mark.parametrize("seed", range(32))
def test_patches(seed, device):
    problem = accepted_by("patches", seed, device, channels=(1, 3, 16), groups=(1,), window=patches, tiled=True)
    run_some_candidate(problem, "patches", seed, **hooks(problem, seed) if seed >= 16 else {})


@pytest.mark.parametrize("seed", [seed for seed in range(48) if CALLS[seed % 4] != "conv_backward_weight"])
def test_folded_and_nan_stays_in_its_windows(seed, device):
    problem = accepted_by("folded", seed, device, channels=(1, 3, 4, 16), groups=(1,), window=plain_window)
    image = problem.args[0]
    if image.dtype in (torch.float16, torch.bfloat16, torch.float32) and seed < 16 and image.numel() < 2000:
        image[tuple(size // 2 for size in image.shape)] = torch.nan
    run_some_candidate(problem, "folded", seed, **hooks(problem, seed) if seed >= 32 else {})


@pytest.mark.parametrize("seed", range(12))
def test_folded_takes_the_phases_of_a_long_stride(seed, device):
    problem = accepted_by(
        "folded", 4 * seed + 1 + seed % 2, device, channels=(1, 2, 20), groups=(1,), window=long_stride
    )
    run_some_candidate(problem, "folded", seed)


@pytest.mark.parametrize("seed", range(40))
def test_unrolled(seed, device):
    window, call = (plain_window, long_stride)[seed // 2 % 2], 4 * seed + 3 * (seed % 2)
    problem = accepted_by(
        "unrolled", call, device, channels=(1, 3, 4, 8), groups=(1,), window=window, spoilt=seed % 3 == 0
    )
    run_some_candidate(problem, "unrolled", seed, **hooks(problem, seed) if seed >= 24 and seed % 3 else {})


@pytest.mark.parametrize("seed", range(32))
def test_packed(seed, device):
    more = {"channels": (1, 3, 8, 19), "spoilt": seed < 12, "arrangement": "last" if seed % 2 else None}
    more |= POINTWISE if seed % 4 == 3 else {"groups": (1,)}
    problem = accepted_by("packed", 4 * seed + 3, device, **more)
    run_some_candidate(problem, "packed", seed, **hooks(problem, seed) if seed >= 20 else {})


@pytest.mark.parametrize("seed", [seed for seed in range(28) if CALLS[seed % 4] != "conv_backward_weight"])
def test_merged_pixels_keep_nan_to_their_own(seed, device):
    more = {"channels": (3, 10, 19), "arrangement": "last", "spoilt": seed < 8}
    problem = accepted_by("merged", seed, device, **more, **POINTWISE)
    run_some_candidate(problem, "merged", seed, **fusion_for(problem, "merged", residual) if seed >= 16 else {})


@pytest.mark.parametrize("seed", range(32))
def test_swapped(seed, device):
    more = {"channels": (3, 24, 72), "arrangement": "first", "spoilt": seed < 8}
    problem = accepted_by("swapped", seed, device, **more, **POINTWISE)
    run_some_candidate(
        problem, "swapped", seed, **fusion_for(problem, "swapped", without_prologues) if seed >= 16 else {}
    )


@pytest.mark.parametrize("seed", range(16))
def test_merged_groups_keep_nan_to_their_own(seed, device):
    more = {"channels": (2, 4), "groups": (4, 8), "arrangement": "last", "spoilt": seed < 8}
    problem = draw(seed, device, CALLS[seed % 4], (torch.float16, torch.float32)[seed // 4 % 2], 1 + seed % 2, **more)
    fusion = hooks(problem, seed) if seed >= 8 else {}
    assert_exact(problem.plan(kernel="portable", **fusion)(), problem.reference(**fusion))


@pytest.mark.parametrize("seed", range(15))
def test_split(seed, device):
    for attempt in range(100):
        problem = draw(
            100 * seed + attempt, device, CALLS[seed % 3], rank=1 + seed % 2, channels=(128, 256), groups=(1,)
        )
        more = hooks(problem, seed) if seed >= 9 else {}
        if names := [name for name in problem.accepted("", **more) if name.endswith("_split")]:
            break
    assert_exact(problem.plan(kernel=random.Random(seed).choice(names), **more)(), problem.reference(**more))
