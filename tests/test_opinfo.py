"""The samples on which PyTorch tests its own convolutions, pools and norms."""

import copy
import functools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import convforge as cf
from convforge.nn import functional

pytest.importorskip("expecttest")  # which PyTorch's test helpers import

NAMES = ["conv", "conv_transpose", "max_pool", "avg_pool"]
UNDER_ENABLE = [f"{name}{rank}d" for name in (*NAMES, "adaptive_max_pool", "adaptive_avg_pool") for rank in (1, 2, 3)]
UNDER_ENABLE += ["batch_norm", "instance_norm", "group_norm"]


@pytest.fixture(scope="module")
def infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.name: info for info in op_db}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients(name, rank, infos, anywhere, request):
    ours, theirs = getattr(functional, name), getattr(F, f"{name}{rank}d")
    ours = functools.partial(ours, rank=rank) if name.endswith("pool") else ours
    samples = list(infos[f"nn.functional.{name}{rank}d"].sample_inputs("cpu", torch.float64, requires_grad=True))
    if request.node.callspec.params["anywhere"] == "device":  # each is a compile, or a slow interpretation
        small = [sample for sample in samples if sample.input.numel() <= (128 if "conv" in name else 1000)]
        samples = random.Random(0).sample(small, 2 if "conv" in name else 6)
    assert samples
    for sample in samples:
        args = (sample.input, *sample.args)
        found = tree_leaves(ours(*tree_map_only(torch.Tensor, lambda t: t.to(anywhere), args), **sample.kwargs))
        expected = tree_leaves(theirs(*args, **sample.kwargs))
        leaves, dy = [arg for arg in args if isinstance(arg, torch.Tensor)], torch.randn_like(expected[0])
        found += torch.autograd.grad(found[0], leaves, dy.to(anywhere))
        expected += torch.autograd.grad(expected[0], leaves, dy)
        torch.testing.assert_close(found, expected, check_device=False, msg=lambda text, s=sample: f"{s}\n{text}")


def outcome(info, sample):
    """The results, the gradients, and the tensors afterwards."""
    args, kwargs = copy.deepcopy(((sample.input, *sample.args), sample.kwargs))
    results = tree_leaves(info(*args, **kwargs))
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    leaves = [each for each in tensors if each.requires_grad]
    dy = torch.linspace(-1, 2, results[0].numel()).view(results[0].shape).to(results[0])
    return *results, *torch.autograd.grad(results[0], leaves, dy, allow_unused=True), *tensors


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", UNDER_ENABLE)
def test_under_enable_with_strides(name, infos, where):
    info = infos[f"nn.functional.{name}"]
    samples = list(info.sample_inputs(where, torch.float64, requires_grad=True))
    samples = random.Random(0).sample(samples, min(len(samples), 60))  # a maximum has over a thousand
    expected = [outcome(info, sample) for sample in samples]
    with cf.enable() as usage:
        for sample, wanted in zip(samples, expected, strict=True):
            found = outcome(info, sample)
            torch.testing.assert_close(found, wanted, check_stride=True, msg=lambda text, s=sample: f"{s}\n{text}")
    reasons = set(re.findall("PyTorch: (.*)", str(usage)))
    assert usage.taken + usage.declined
    assert all(re.search("is empty|no adaptive windows|eps is -", each) for each in reasons), reasons
