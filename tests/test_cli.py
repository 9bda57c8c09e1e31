"""The command line, on the CPU."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from convforge.cli import app, bench
from convforge.cli.cases import DEFAULT_LIST, POOL_LIST, read_cases
from convforge.kernels import cpu as cpu_family

HEADER = "family,name,dtype,n,c,k,groups,input,filter,stride,dilation,pad_left,pad_right\n"
LIST = HEADER + "[red]é,a,fp16,2,4,6,2,9x9,3x3,2x2,1x1,1x1,1x1\ncausal,b,fp32,2,4,4,4,20,4,1,1,3,0\n"
SMALL = ["run", "-n", "2", "-c", "4", "-k", "6", "--input", "9x8", "--device", "cpu"]


@pytest.fixture
def invoke(cpu, monkeypatch):
    monkeypatch.setattr(bench, "_ceilings", lambda device: bench.Ceilings(1e11, 1e10))
    return lambda *args: CliRunner().invoke(app, list(map(str, args)))


@pytest.fixture
def listed(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return tmp_path / "list.csv"

    return save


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
    assert len(read_cases(POOL_LIST, pooling=True)) == 12


def test_a_wrong_result_exits_1(invoke, listed, monkeypatch):
    convolve = cpu_family.convolve
    monkeypatch.setattr(cpu_family, "convolve", lambda *args: convolve(*args) + 1)
    for result in (invoke(*SMALL), invoke("bench", listed(LIST), "--device", "cpu")):
        assert result.exit_code == 1 and "FAILED" in result.output


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--stride", "0"], "stride is '0'"),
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


def test_a_list_saved_by_a_spreadsheet_reads_the_same(listed):
    clean = read_cases(listed(LIST))
    saved = LIST.replace("family", "Family").replace("\n", ",\r\n").replace(",a,", ',"a",') + ",,,\r\n"
    assert read_cases(listed(saved, "utf-8-sig")) == clean
    assert len(read_cases(DEFAULT_LIST)) == 52


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (LIST, "utf-16", "not UTF-8"),
        (LIST.replace(",", ";"), "utf-8", "separated by commas"),
        (LIST.replace("9x9", "nine"), "utf-8", "line 2: input is 'nine'"),
        (LIST + "a,b\n", "utf-8", "line 4: there are 2 cells"),
        (HEADER, "utf-8", "lists no problem"),
    ],
)
def test_a_bad_list_names_its_fault(listed, text, encoding, message):
    with pytest.raises(ValueError, match=message):
        read_cases(listed(text, encoding))


def python(*args):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True, check=True)


def test_help_does_not_import_pytorch():
    done = python("-X", "importtime", "-m", "convforge", "--help")
    assert "bench" in done.stdout and " torch" not in done.stderr


def test_the_cpu_needs_no_triton():
    code = f"import sys; sys.modules['triton'] = None; from convforge.cli import app; app({SMALL})"
    assert python("-c", code).stdout.count("verified") == 3
