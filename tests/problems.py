"""The self-test's random samples, by seed."""

import random

import pytest
import torch

import convforge as cf
from convforge.sampling import convolutions, fusions, pools
from convforge.sampling.convolutions import CALLS
from convforge.sampling.samples import Dice


def on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def draw(seed, *args, **kwargs):
    return convolutions.draw(Dice.seeded(seed), *args, **kwargs)


def draw_pool(seed, *args, **kwargs):
    return pools.draw(Dice.seeded(seed), *args, **kwargs)


def hooks(sample, seed):
    """Extra A, B and D tensors, a second result and a sum. An average then divides exactly."""
    exact = {"divisor_override": 4} if sample.call.startswith("avg") else {}
    return fusions.everything(sample, random.Random(seed)) | exact


def assert_exact(actual, expected):
    for got, wanted in zip(*((r if isinstance(r, tuple) else (r,)) for r in (actual, expected)), strict=True):
        cf.check(got, wanted.to(got.dtype), rtol=0, atol=0)


def run_some_candidate(problem, family, seed, **more):
    kernel = random.Random(seed).choice(problem.accepted(family, **more))
    assert_exact(problem.plan(kernel=kernel, **more)(), problem.reference(**more))


def accepted_by(family, seed, device, **more):
    for attempt in range(100):
        problem = draw(seed * 100 + attempt, device, CALLS[seed % 4], **more)
        if problem.accepted(family):
            return problem
    raise AssertionError(f"{family} refused a hundred problems in a row")
