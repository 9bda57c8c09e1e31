"""The kernels compile for GPUs that need not be present, in processes that are free of the interpreter."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

RUNTIME = "offline_runtime.py"


def environment(**variables):
    return os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)} | variables


def finished(*args, script="offline.py", **variables):
    script = Path(__file__).with_name(script)
    done = subprocess.run([sys.executable, script, *args], env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def offline(*args, **variables):
    return finished(*args, **variables).stdout


def runtime(*args, **variables):
    return offline(*args, script=RUNTIME, **variables)


@pytest.mark.parametrize("call", ["conv", "conv_backward_data", "conv_backward_weight"])
def test_every_hopper_tile_compiles_without_spills_or_serialised_wgmma(call):
    assert int(offline("hopper_tiles", call)) >= 9


def test_an_epilogue_that_begins_by_rounding_serialises_no_wgmma():
    assert offline("early_roundings") == ""


def test_hopper_writes_channels_first_lines_of_whole_sectors_without_a_copy():
    assert offline("lines").splitlines() == ["1 v4.b32", "1 v4.b32", "2"]


def test_one_clip_at_a_long_stride_fills_its_tiles():
    assert offline("signals").split() == ["1.0"] * 6


def test_a_stem_is_gathered_in_pairs_in_either_layout():
    assert offline("stems").splitlines() == ["thin_64x64_wgmma 4"] * 4


@pytest.mark.parametrize(("target", "instruction"), [("H100", "wgmma"), ("A100", "mma.sync")])
def test_large_depthwise_filters_use_the_card_s_widest_product(target, instruction):
    assert offline("large_filters", target).split() == [instruction] * 2


def test_hopper_compiles_every_rank_type_and_hook():
    assert int(offline("variety", "H100", "hopper")) >= 12


def test_hopper_copies_no_source_that_lies_channels_last():
    assert offline("sources").splitlines() == ["hopper 0", "hopper 0", "upsampled 0", "copied 16"]


def test_a_prologue_runs_inside_a_pointwise_layer_and_before_one_with_many_taps():
    assert offline("prologues").splitlines() == ["True 1", "False 2"]


def test_hopper_compiles_the_moments_that_follow_a_result():
    assert offline("moments").count("hopper_") == 2


@pytest.mark.once
@pytest.mark.parametrize("names", ["t4 a100 rtx3090", "rtx4090 b200 rtx5090", "mi300x mi355x rx7900xtx"])
def test_every_chip_s_kernels_compile_without_spills(names):
    assert offline("chips", *names.split()) == ""


def test_a_hopper_that_stands_in_for_another_card_uses_no_wgmma():
    assert offline("stand_in").splitlines() == ["sm_90a mma.sync", "sm_90a wgmma"]


@pytest.mark.parametrize(("target", "family"), [("A100", "portable"), ("MI300X", "portable"), ("A100", "naive")])
def test_portable_and_naive_compile(target, family):
    assert int(offline("variety", target, family)) >= 12


@pytest.mark.parametrize("target", ["H100", pytest.param("MI300X", marks=pytest.mark.once)])
def test_every_primitive_compiles(target):
    assert int(offline("primitives", target)) >= 2


@pytest.mark.parametrize("target", ["H100", pytest.param("MI300X", marks=pytest.mark.once)])
def test_pooling_compiles(target):
    assert int(offline("pools", target)) >= 20


@pytest.mark.parametrize("target", ["H100", pytest.param("MI300X", marks=pytest.mark.once)])
def test_norms_compile(target):
    assert int(offline("norms", target)) >= 12


@pytest.mark.parametrize("target", ["H100", pytest.param("MI300X", marks=pytest.mark.once)])
def test_special_layers_choose_and_compile_their_own_families(target):
    families = {"direct", "folded", "patches", "planar", "thin", *["banded"] * (target == "H100")}
    assert families <= set(offline("special_layers", target).split())


def test_narrow_groups_of_odd_width_are_merged():
    assert set(offline("narrow_groups").split()) == {"hopper"}


@pytest.mark.once
def test_fifty_image_sizes_need_at_most_six_kernels_on_each_of_two_routes():
    layers = [list(map(int, line.split())) for line in offline("image_sizes", script="offline_plans.py").splitlines()]
    assert max(map(len, layers)) <= 2 and max(map(max, layers)) <= 6


@pytest.mark.once
def test_narrow_and_small_layers_take_their_quickest_route():
    assert offline("routes", script="offline_plans.py").split() == ["planar", "swapped", "thin"]


@pytest.mark.once
def test_a_plan_does_not_depend_on_the_sizes_that_came_before():
    assert offline("sizes_in_any_order", script="offline_plans.py") == ""


@pytest.mark.once
def test_workspace_stays_under_the_size_of_the_tensors_plus_64_mb():
    assert int(offline("workspaces", script="offline_plans.py")) < 64e6


@pytest.mark.once
def test_the_self_test_reaches_every_family_with_about_350_kernels():
    count, *missed = offline("selftest_kinds").split()
    assert 300 <= int(count) <= 400 and not missed


@pytest.mark.once
def test_every_family_plans_layers_past_32_bits():
    families = {"hopper", "direct", "thin", "planar", "patches", "folded", "portable", "naive"}
    assert families <= set(offline("large_layers").split())


@pytest.mark.once
def test_several_processes_fill_one_cold_cache(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: runtime("one_layer", TRITON_CACHE_DIR=tmp_path), range(4))) == {"tap_gemm\n"}
    made = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.cubin")}
    runtime("one_layer", TRITON_CACHE_DIR=tmp_path)
    assert made and made == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.cubin")}


def test_every_kind_of_launch_can_be_sent_to_a_worker():
    assert int(runtime("shipped")) >= 250


def test_a_kernel_s_cache_key_does_not_depend_on_which_was_met_first():
    assert runtime("cache_keys", "up") == runtime("cache_keys", "down") != "[]\n"


@pytest.mark.parametrize(("fate", "made"), [("spared", 3), ("killed", 0)])
def test_workers_fill_the_cache_and_the_caller_does_without_them(fate, made, tmp_path):
    assert int(runtime("side_by_side", fate, TRITON_CACHE_DIR=tmp_path)) == made


def test_enable_waits_for_its_kernels_or_lets_pytorch_serve(tmp_path):
    assert runtime("first_step", TRITON_CACHE_DIR=tmp_path).splitlines() == ["4 0 4", "1 0"]


def test_triton_may_be_told_to_keep_only_binaries(tmp_path):
    assert runtime("one_layer", TRITON_CACHE_DIR=tmp_path, TRITON_STORE_BINARY_ONLY="1") == "tap_gemm\n"


def test_a_cache_that_cannot_be_written_costs_one_warning():
    folder = Path(__file__, "cache")  # root would ignore a folder's permissions
    done = finished("one_layer", TRITON_CACHE_DIR=folder, CONVFORGE_CACHE_DIR=folder, script=RUNTIME)
    assert done.stdout == "tap_gemm\n"
    assert done.stderr.count("UserWarning") == 1 and "cannot keep kernels" in done.stderr


@pytest.mark.parametrize("cause", ["unknown", "incomplete"])
def test_a_triton_that_the_hopper_kernels_cannot_use_costs_one_warning(cause):
    done = finished("without_gluon", cause, script=RUNTIME)
    assert [name.partition("_")[0] for name in done.stdout.split()] == ["portable"] * 3
    assert done.stderr.count("UserWarning") == 1 and "portable kernels" in done.stderr
