"""The kernels compile for GPUs that need not be present, in processes that are free of the interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def offline(*args):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = Path(__file__).with_name("offline.py")
    done = subprocess.run([sys.executable, script, *args], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("call", ["conv", "conv_backward_data", "conv_backward_weight"])
def test_every_hopper_tile_compiles_without_spills_or_serialised_wgmma(call):
    assert int(offline("hopper_tiles", call)) >= 9


def test_hopper_compiles_every_rank_type_and_hook():
    assert int(offline("variety", "H100", "hopper")) >= 12


@pytest.mark.parametrize("target", ["A100", "MI300X"])
@pytest.mark.parametrize("family", ["portable", "naive"])
def test_portable_and_naive_compile(target, family):
    assert int(offline("variety", target, family)) >= 12


@pytest.mark.parametrize("target", ["H100", "MI300X"])
def test_every_primitive_compiles(target):
    assert int(offline("primitives", target)) >= 2


@pytest.mark.parametrize("target", ["H100", "A100", "MI300X"])
def test_pooling_compiles(target):
    assert int(offline("pools", target)) >= 20


@pytest.mark.parametrize("target", ["H100", "MI300X"])
def test_special_layers_choose_and_compile_their_own_families(target):
    assert {"direct", "folded", "patches", "planar", "thin"} <= set(offline("special_layers", target).split())


def test_fifty_image_sizes_need_at_most_six_kernels():
    assert max(map(int, offline("image_sizes").split())) <= 6


def test_workspace_stays_under_the_size_of_the_tensors_plus_64_mb():
    assert int(offline("workspaces")) < 64e6
