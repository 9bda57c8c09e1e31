"""MIOpenDriver's and Composable Kernel's command lines run, and print what scripts parse."""

import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from convforge.kernels import cpu as cpu_family
from convforge.workloads import layers

SMALL = "-n 2 -c 4 -H 9 -W 8 -k 6"
TAIL = "2 2 2 3 4 3 3 9 8 2 1 1 1 1 1 1 0"
FUSED = ("bias_clamp", "clamp", "bias_bnorm_clamp", "dynamic_op")
WINDOW = "--length 2 4 9 8 --wsize 3 2 --wstride 2 1 --wdilation 1 2 --pad1 1 0 --pad2 1 1"


@pytest.fixture
def run(invoke):
    def passing(line):
        result = invoke(*line.split())
        assert result.exit_code == 0, result.output
        return result.stdout

    return passing


def test_a_convolution_prints_the_drivers_lines(run):
    lines = run(f"miopen conv {SMALL} -g 2 -u 2 -F 1 -t 1").splitlines()
    assert lines[0] == f"MIOpenDriver conv {SMALL} -g 2 -u 2 -F 1 -t 1"
    assert lines[1] == "MIOpen Forward Conv. Algorithm: 0, Solution: 0/cpu"
    assert re.fullmatch(r"GPU Kernel Time Forward Conv\. Elapsed: [0-9.]+ ms \(average\)", lines[2])
    assert lines[3] == "stats: name, n, c, ho, wo, y, x, k, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, timeMs"
    flops, read, written = 2 * 2 * 4 * 6 * 9 * 24 // 2, 4 * (2 * 4 * 72 + 6 * 2 * 9), 4 * 2 * 6 * 24
    assert lines[4].startswith(f"stats: fwd-conv3x3u2, 2, 4, 4, 6, 3, 3, 6, {flops}, {read}, {written}, ")
    error, bound = re.fullmatch(r"Forward Convolution Verifies OK on CPU reference \((.+) < (.+)\)", lines[5]).groups()
    assert float(error) < float(bound) < 1e-4


@pytest.mark.parametrize(
    ("line", "verdicts"),
    [
        (f"convbfp16 {SMALL} -b 1 -t 1 -w 1 -J 1", 4),
        (f"convfp16 {SMALL} -m trans -g 2 -u 2 -Y 1 -p 1 -b 1 -I NHWC -f NHWC -O CHWN", 4),
        (f"convfp16 {SMALL} -_ 3 -! 4 -@ 2 -U fp8 -R fp8 -T bf8 -t 1", 3),
        (f"convint8 {SMALL} -N 1 -~ 2", 1),
        (f"convfp8 {SMALL} -F 3 -S cpu", 2),
        (f"conv {SMALL} -V 0 -G 1", 0),
        ("pool -n 2 -H 20 -W 20 -M 1 -u 2 -t 1", 2),
        ("poolbfp16 --input 2x3x4x5x6,NDHWC -Z 2 -z same -m avg -F 2", 1),
        ("pool --input 2x3x8x8,400x100x10x1 --output 2x3x6x6,NHWC -I miopenIndexUint32", 2),
        *((f"CBAInferfp16 {SMALL} -F {mode} -M {mode % 2} -g 2 -t 1", 1) for mode in range(7)),
        *((f"CAInfer {SMALL} -m {mode} -A 0.5 -B 2 -G 1.5", 1) for mode in range(11)),
        (f"CBAInferbfp16 {SMALL} -J 0 -_ 3 -! 4 -I NDHWC -f NDHWC -O NDHWC -m 2 -A 100 -B 1", 1),
        (f"CBAInferint8 {SMALL} -J 4", 1),
        ("CBAInfer -J 2 -n 2 -c 4 -H 6 -W 7 -m 1 -I 0", 1),
        ("tensorop -n 2 -o 4 -A 2 -B -1 -G 0.5 -t 1 -w 1", 1),
        ("tensoropfp16 -n 2 -o 1 -v 3 -t 1", 1),
    ],
)
def test_miopen_lines_verify(run, line, verdicts):
    assert run(f"miopen {line}").lower().count("verifies") == verdicts


def test_data_files_are_read_and_results_dumped(run, invoke, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, w, bias = torch.randn(2, 4, 9, 8), torch.randn(4, 3, 3, 3), torch.randn(6)
    for name, tensor in (("x", x.permute(0, 2, 3, 1)), ("w", w), ("b", bias)):
        tensor.contiguous().numpy().tofile(name)
    run(f"miopen conv {SMALL} -m trans -g 2 -u 2 -I NHWC -F 1 -b 1 -d x -e w -a b -o 1")
    expected = F.conv_transpose2d(x, w, bias, stride=(2, 1), groups=2)
    torch.testing.assert_close(torch.from_numpy(np.fromfile("dump_fwd_out_gpu.bin", np.float32)), expected.flatten())
    result = invoke("miopen", "conv", *SMALL.split(), "-d", "w")
    assert result.exit_code == 2 and "w has 432 bytes; expected 2304" in result.stderr


def test_casts_round_the_operands(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(f"miopen conv {SMALL} -F 1 -U fp8 -o 1")
    x, w, y = (torch.from_numpy(np.fromfile(f"dump_{name}.bin", np.float32)) for name in ("in", "wei", "fwd_out_gpu"))
    expected = F.conv2d(x.view(2, 4, 9, 8).to(torch.float8_e4m3fn).float(), w.view(6, 4, 3, 3))
    torch.testing.assert_close(y, expected.flatten())


def test_flags_for_miopens_own_workings_get_a_note(invoke):
    notes = invoke("miopen", "conv", *SMALL.split(), "-F", "1", "-P", "1", "-S", "140").stderr
    assert "--printconv has no effect" in notes and "--solution 140" in notes


@pytest.mark.parametrize(
    "line",
    [
        *(f"grouped_conv_fwd {kind} {kind % 4} 0 1 {1 + kind % 2} 0 1 {TAIL}" for kind in range(9)),
        *(f"grouped_conv_bwd_data {kind} {kind} 2 {kind} 0 0 {TAIL} 2" for kind in range(4)),
        *(f"grouped_conv_bwd_weight {kind} {kind % 5} 1 1 0 1 {TAIL} all" for kind in range(7)),
        *(
            f"grouped_conv_fwd_{name} {kind} {kind} 0 1 {1 + kind % 2} 0 1 {TAIL}"
            for name in FUSED
            for kind in range(4)
        ),
        *(f"grouped_conv_fwd_outelementop {kind} {kind % 3} 1 1 {1 + kind % 2} 0 1 {TAIL}" for kind in range(7)),
        *(f"grouped_conv_fwd_scaleadd_scaleadd_relu_wmma {kind} 0 1 1 1 0 1 {TAIL}" for kind in (1, 2, 3)),
        f"grouped_conv_fwd_convscale_add 0 0 0 1 2 0 1 {TAIL}",
        "conv_fwd_bias_relu 1 1 1 1 1 2 0 1 2 6 4 3 3 9 8 1 1 1 1 1 1 1 1",
        f"max_pool2d_fwd 3 1 1 1 1 1 {WINDOW}",
        f"max_pool2d_bwd 5 1 2 0 1 {WINDOW}",
        f"avg_pool2d_bwd 7 1 1 0 1 {WINDOW}",
        "pool3d_fwd 0 1 2 0 1 0 1 --length 1 2 4 5 6",
        "max_pool2d_fwd",
        f"convnd_fwd 1 2 1 {TAIL}",
        "convnd_bwd_data 1 1 0 1 2 3 4 3 9 2 1 1 1",
        "pool2d_fwd 1 1 3 2 4 3 3 9 9 2 2 1 1 1 1 --indices --propagate-nan",
        "pool2d_fwd 1 3 1 2 4 3 3 9 9 2 2 2 2 1 1 1 1 --avg",
    ],
)
def test_ck_lines_verify(run, line):
    printed = run(f"ck {line}")
    assert re.search(r"^Perf: +[-0-9.e]+ ms, ([-+0-9.e]+ TFlops, )?[-+0-9.e]+ GB/s, cpu", printed, re.M)
    assert ("best perf = " if "pool" in line else "Best configuration parameters:\nname: cpu\navg_time: ") in printed


def test_a_fusion_prints_the_drivers_lines(run):
    lines = run(f"miopen CBAInfer {SMALL} -F 0 -t 1 -i 3").splitlines()[1:]
    assert lines[0] == "Running fusion: Convolution+Bias+BatchNorm+Activation"
    assert re.fullmatch(r"GPU Fused Kernel Min Time Elapsed: [0-9.]+ ms", lines[1])
    assert re.fullmatch(r"GPU Fused Kernel Avg Time Elapsed: [0-9.]+ ms, for 2 iterations\.", lines[2])
    assert lines[3:] == ["Forward Activation Verifies on CPU and GPU"]


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        (f"grouped_conv_fwd_bilinear 1 1 0 1 1 0 1 {TAIL}", "\nBest Perf: "),
        ("conv_fwd_bias_relu_add 1 1 1 1 1 2 0 1 2 6 4 3 3 9 8 1 1 1 1 1 1 1 1", "\nBest Perf: "),
        (f"grouped_conv_fwd_outelementop 0 0 1 1 1 0 0 {TAIL}", "\nscale_wei: "),
        (f"grouped_conv_fwd_tile 1 1 0 1 0 1 0 {TAIL}", "parameters:\n\tname: cpu\n\tavg_time: "),
        (f"grouped_conv_bwd_data_tile 1 1 1 1 0 0 {TAIL} 0", "\n\tname: cpu"),
        (f"grouped_conv_bwd_weight_tile 5 2 1 1 0 0 {TAIL} all", "\n\tname: cpu"),
        (f"grouped_conv_fwd --instance 0 1 1 0 1 1 0 0 {TAIL}", "\nname: cpu (instance 0)\n"),
        (f"grouped_conv_fwd 1 1 0 1 1 0 0 {TAIL} --list-instances", "problem:\n[0] cpu\nTotal: 1 valid instances\n"),
    ],
)
def test_ck_ends_as_each_operation_does(run, line, printed):
    assert printed in run(f"ck {line}")


@pytest.mark.parametrize(
    "line",
    [
        "miopen CBAInferfp16 -n 2 -c 16 -H 6 -W 6 -k 16 -F 0 -I NHWC -O NHWC",
        "miopen CBAInfer -n 2 -c 4 -H 6 -W 6 -F 2 -M 1",
        "ck grouped_conv_fwd_bias_bnorm_clamp 2 1 0 2 2 0 0 1 2 1 8 8 3 9 1 1 1 1 --instance 1",
    ],
)
def test_the_kernels_run_fused_lines(command, line):
    result = command(*line.split())
    assert result.exit_code == 0, result.output


@pytest.mark.gpu
@pytest.mark.parametrize(
    "line",
    [
        *(f"miopen CBAInferfp16 {SMALL} -F {mode} -M {mode % 2}" for mode in range(7)),
        f"miopen CAInfer {SMALL} -m 3",
        *(f"ck grouped_conv_fwd_{name} 1 1 0 1 2 0 0 {TAIL} --instance 0" for name in (*FUSED, "bilinear")),
        *(f"ck grouped_conv_fwd_outelementop 4 {op} 1 1 1 0 0 {TAIL} --instance 0" for op in range(3)),
        f"ck grouped_conv_fwd_scaleadd_scaleadd_relu_wmma 2 0 1 1 1 0 0 {TAIL} --instance 0",
        f"ck grouped_conv_fwd_convscale_add 0 0 0 1 2 0 0 {TAIL} --instance 0",
        *(
            f"ck conv_fwd_bias_{name} 1 1 1 1 1 2 0 0 2 6 4 3 3 9 8 1 1 1 1 1 1 1 1 --instance 0"
            for name in ("relu", "relu_add")
        ),
    ],
)
def test_every_fused_operation_verifies_on_the_gpu(command, line):
    result = command(*line.split())
    assert result.exit_code == 0, result.output


def test_bench_and_tune_take_fused_lines(invoke):
    log = f"CBAInfer {SMALL} -F 0 -M 1\nCBAInfer -n 2 -F 2\ngrouped_conv_fwd_bilinear 0 0 0 1 1 0 1 {TAIL}\n"
    results = json.loads(invoke("bench", "-", "--json", input=log).stdout)["results"]
    assert [each["error"] for each in results] == [None] * 3 and results[0]["name"].endswith("batch_norm + relu")
    assert "Stored 2 " in invoke("tune", input=log).stdout


def test_ck_tries_every_candidate_with_the_split_that_is_asked(command, device):
    result = command("ck", *"grouped_conv_bwd_weight 1 2 2 1 0 0 1 1 2 3 2 3 200 1 1 1 1 3".split())
    assert result.exit_code == 0, result.output
    assert re.search(r"portable_\w+, SplitK 3$", result.stdout, re.M) and "naive, SplitK 1" in result.stdout
    assert "direct does not support this problem: it is for many groups" in result.stdout
    assert "portable_32x32" in command("ck", "grouped_conv_fwd", 1, 1, 2, "--instances").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"miopen conv {SMALL}", "Forward Convolution FAILED"),
        (f"miopen CBAInfer {SMALL} -m 1", "Forward Activation FAILED"),
        (f"ck convnd_fwd 1 1 0 {TAIL}", "max err"),
        (f"ck grouped_conv_fwd_bias_clamp 1 1 0 1 1 0 0 {TAIL}", "max err"),
    ],
)
def test_a_wrong_result_exits_1(invoke, monkeypatch, line, message):
    convolve = cpu_family.convolve
    monkeypatch.setattr(cpu_family, "convolve", lambda *args: convolve(*args) + 9)
    result = invoke(*line.split())
    assert result.exit_code == 1 and message in result.output


@pytest.mark.parametrize(
    "line",
    [
        "miopen gemm",
        "miopen conv --batch 1",
        "miopen conv -i 0",
        "miopen conv -n",
        "miopen CBAInfer -F 7",
        "ck gemm",
        f"ck grouped_conv_fwd 1 1 0 1 1 0 0 {TAIL} --instance 1",
        f"ck grouped_conv_fwd_scaleadd_scaleadd_relu_wmma 0 0 1 1 1 0 1 {TAIL}",
        "ck convnd_fwd 1",
        "ck pool2d_fwd 1",
    ],
)
def test_a_usage_error_exits_2(invoke, line):
    result = invoke(*line.split())
    assert result.exit_code == 2 and result.stderr.splitlines()[-1].startswith("Error: ")


@pytest.mark.parametrize(
    "line",
    [
        "miopen conv -n 9999 -c 9999 -H 999 -W 999",
        "miopen pool --input 9999x9999x999x999",
        "miopen tensorop -n 9999 -c 9999 -H 999 -W 999",
        "ck convnd_fwd 1 1 1 1 1 9999 9999 9999 1 999999 1 1 0 0",
    ],
)
def test_too_large_a_problem_is_refused_before_allocating(invoke, monkeypatch, line):
    allocate = torch.empty_strided

    def only_meta(*args, device, **more):
        assert str(device) == "meta"
        return allocate(*args, device=device, **more)

    monkeypatch.setattr(layers.torch, "empty_strided", only_meta)
    result = invoke(*line.split())
    assert result.exit_code == 2 and "this needs about" in result.stderr
