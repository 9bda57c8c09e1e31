"""Planning as for another card, and on another operating system."""

import subprocess
import sys

import pytest
import torch
from test_compile import environment

import convforge as cf
from convforge.runtime.device import A100, CHIPS, H100, standing_in

WINDOWS = """
import os, torch, triton
for name in ("fork", "register_at_fork", "sched_getaffinity"):
    delattr(os, name)
import convforge as cf
from convforge.runtime import workers
x = torch.empty(8, 56, 56, 64, dtype=torch.half, device="meta").movedim(-1, 1)
for target in ("h100", "A100"):
    os.environ["CONVFORGE_TARGET"] = target
    print(cf.plan(cf.conv, x, x[:, :, :3, :3].repeat(8, 1, 1, 1)).kernel.partition("_")[0], end=" ")
print(tuple(cf.conv(x, x).shape), workers.cores() > 0, cf.enable().taken)
"""


def test_meta_tensors_are_planned_for_the_target_where_nothing_can_fork():
    done = subprocess.run([sys.executable, "-c", WINDOWS], env=environment(), capture_output=True, text=True)
    assert done.stdout == "hopper portable (8, 8, 1, 1) True 0\n", done.stderr[-3000:]


def test_meta_tensors_never_overlap(monkeypatch):
    monkeypatch.setenv("CONVFORGE_TARGET", "a100")
    x, out = (torch.empty(1, 2, 4, device="meta") for _ in range(2))
    assert cf.channel_norm(x, out=out) is out


def test_an_unknown_target_is_refused(monkeypatch):
    x = torch.empty(1, 1, 4, device="meta")
    assert cf.plan(cf.conv, x, x).kernel is None
    monkeypatch.setenv("CONVFORGE_TARGET", "a1000")
    with pytest.raises(ValueError, match="CONVFORGE_TARGET is 'a1000'; expected one of t4, a100"):
        cf.plan(cf.conv, x, x)


def test_a_gpu_stands_in_only_for_cards_whose_kernels_it_can_run():
    smaller = standing_in(H100, CHIPS["rtx4090"])
    assert (smaller.hopper, smaller.shared_bytes, smaller.runs_on) == (False, 99 << 10, 90)
    for gpu, name in ((A100, "h100"), (A100, "b200"), (CHIPS["b200"], "h100"), (H100, "mi300x")):
        with pytest.raises(ValueError, match="cannot run"):
            standing_in(gpu, CHIPS[name])


def test_int8_is_exact_without_tensor_cores(device, monkeypatch):
    monkeypatch.setattr(type(H100), "has_tensor_cores", False)
    x, w = (torch.randint(-128, 128, shape, dtype=torch.int8, device=device) for shape in ((1, 37, 9), (5, 37, 2)))
    assert torch.equal(cf.plan(cf.conv, x, w, kernel="portable")().cpu(), cf.reference.conv(x, w))
