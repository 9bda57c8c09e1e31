"""The command line, on the CPU."""

import csv
import json
import os
import subprocess
import sys

import pytest

from convforge.cases import POOL_LIST
from convforge.kernels import cpu as cpu_family
from convforge.reading.listing import read_cases

HEADER = "family,name,dtype,n,c,k,groups,input,filter,stride,dilation,pad_left,pad_right\n"
LIST = HEADER + "[red]é,a,fp16,2,4,6,2,9x9,3x3,2x2,1x1,1x1,1x1\ncausal,b,fp32,2,4,4,4,20,4,1,1,3,0\n"
SMALL = ["run", "-n", "2", "-c", "4", "-k", "6", "--input", "9x8", "--device", "cpu"]


@pytest.mark.parametrize(
    "more", [[], ["--dtype", "int8"], ["--dtype", "fp8", "-g", "2", "--layouts", "GNHWC,GKYXC,GNHWK"]]
)
def test_run_verifies_three_directions(invoke, more):
    result = invoke(*SMALL, *more)
    assert result.exit_code == 0, result.output
    assert (
        "on the CPU" in result.output and result.output.count("TFLOP/s") == result.output.count("verified against") == 3
    )


@pytest.mark.parametrize(
    ("more", "count"),
    [
        (["max_pool"], 2),
        (["avg_pool", "--dtype", "uint8", "--layouts", "NHWC", "--direction", "forward"], 1),
        (["min", "--alpha2", "3", "--beta", "0.5"], 1),
        (["scale", "--alpha1", "-2"], 1),
    ],
)
def test_run_verifies_pools_and_tensor_operations(invoke, more, count):
    result = invoke(*SMALL, "--op", *more)
    assert result.exit_code == 0 and result.output.count("verified against") == count, result.output


def test_bench_runs_pools(invoke, listed):
    header = HEADER.replace("k,groups,", "")
    file = listed(header + "a,small,fp32,2,4,9x9,3,2,1,1,1\nb,global,fp32,2,4,7,7,7,1,0,0\n")
    result = invoke("bench", file, "--suite", "pool", "--device", "cpu", "--json")
    assert result.exit_code == 0 and len(json.loads(result.stdout)["results"]) == 16, result.output
    assert len(read_cases(POOL_LIST)) == 24


def test_a_wrong_result_exits_1(invoke, listed, monkeypatch):
    convolve = cpu_family.convolve
    monkeypatch.setattr(cpu_family, "convolve", lambda *args: convolve(*args) + 1)
    for result in (invoke(*SMALL), invoke("bench", listed(LIST), "--device", "cpu")):
        assert result.exit_code == 1 and "FAILED" in result.output


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--stride", "0"], "stride is '0x0'"),
        (["--filter", "3x3x3"], "filter is"),
        (["--dtype", "fp4"], "dtype is"),
        (["--layouts", "NHWC"], "layouts is"),
        (["--direction", "up"], "direction is"),
        (["--device", "tpu"], "device is"),
        (["-n", "100000000", "--input", "999x999"], "this needs about"),
    ],
)
def test_a_usage_error_exits_2(invoke, more, message):
    result = invoke(*SMALL, *more)
    assert result.exit_code == 2 and message in result.output


def test_bench_prints_a_table_or_json(invoke, listed):
    assert "[red]é" in invoke("bench", listed(LIST), "--device", "cpu").stdout
    report = json.loads(invoke("bench", listed(LIST), "--device", "cpu", "--json").stdout)
    assert len(report["results"]) == 6 and list(report["families"]) == ["[red]é", "causal"]
    first = report["results"][0]
    times = first["microseconds"]
    best = min(times["PyTorch last"], times["PyTorch first"])
    assert first["speedups"]["channels last"] == pytest.approx(best / times["ours last"])


LOG = """Command [LogCmdConvolution] MIOpenDriver conv -n 2 -c 4 -H 8 -W 8 -k 4 -F 1
Command [LogCmdConvolution] MIOpenDriver conv -n 2 -c 4 -H 8 -W 8 -k 4 -F 1
Command [LogCmdFindConvolution] MIOpenDriver conv -n 2 -c 4 -H 8 -W 8 -k 4 -F 2
MIOpenDriver conv -n 2 -c 4 -H 8 -W 8 -k 6 -g 2 -m trans -u 2 -Y 1 -F 4 --in_layout NHWC
MIOpenDriver pool --input 2x3x8x8,NHWC -m avg -p 1 -q 1 -F 1
MIOpenDriver tensorop -n 2 -o 3 -A 2 -G 0.5
MIOpenDriver convint8 -n 2 -c 4 -H 8 -W 8 -k 4
MIOpenDriver conv -n 1000000 -c 4096 -H 4096 -W 4096 -F 1
"""


def test_bench_totals_a_log_by_count_and_skips_what_cannot_run(invoke, listed):
    result = invoke("bench", listed(LOG), "--device", "cpu", "--json")
    assert result.exit_code == 0 and result.stderr.count("Skipped") == 2, result.output
    report = json.loads(result.stdout)
    held = [each for each in report["results"] if not each["error"]]
    assert [each["count"] for each in held] == [2, 0, 1, 1, 1] and report["total"]["calls"] == 5
    ours = 2 * held[0]["microseconds"]["ours first"] + held[2]["microseconds"]["ours listed"]
    ours += sum(each["microseconds"]["ours"] for each in held[3:])
    assert report["total"]["ours_ms"] == pytest.approx(ours / 1e3)
    assert "5 calls as listed" in invoke("bench", "-", "--device", "cpu", input=LOG).stdout


def test_bench_writes_a_plot_and_a_table_in_which_text_stays_text(invoke, listed, tmp_path):
    file = listed(LIST.replace("[red]é,a", '$x^$,"=SUM(1,2)"').replace("causal", "@causal"))
    result = invoke("bench", file, "--device", "cpu", "--csv", tmp_path / "t.csv", "--plot", tmp_path / "p.svg")
    assert result.exit_code == 0, result.output
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines()))
    assert (rows[0]["name"], rows[-1]["family"]) == ("'=SUM(1,2)", "'@causal") and float(rows[0]["ours last us"]) > 0
    assert "$x^$" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(("option", "name"), [("--csv", "list.csv"), ("--csv", "absent/t.csv"), ("--plot", "p.txt")])
def test_bench_refuses_a_bad_output_before_the_work(invoke, listed, tmp_path, option, name):
    result = invoke("bench", listed(LIST), option, tmp_path / name)
    assert result.exit_code == 2 and name in result.stderr and (tmp_path / "list.csv").read_text() == LIST


def test_info_names_the_device_the_families_and_the_store(invoke, tmp_path):
    result = invoke("info", "--device", "cpu")
    assert result.exit_code == 0 and all(word in result.stdout for word in ("the CPU", "PyTorch:", "0 entries"))


def python(*args):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("command", "word"),
    [("--help", "bench"), ("miopen conv -h", "--pad_mode"), ("ck --help", "splitK"), (f"list {POOL_LIST}", "avg_pool")],
)
def test_help_and_list_do_not_import_pytorch(command, word):
    done = python("-X", "importtime", "-m", "convforge", *command.split(" ", 1 + ("miopen" in command)))
    assert word in done.stdout and " torch" not in done.stderr
