"""The examples run, and each checks its own result."""

import copy
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from graphs import folded

import convforge as cf

FOLDER = Path(__file__).parents[1] / "examples"
EXAMPLES = sorted(path for path in FOLDER.glob("*.py") if path.stem not in ("classify", "decoder", "distributed"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capsys):
    runpy.run_path(str(path))
    assert capsys.readouterr().out.startswith("The ")


@pytest.mark.filterwarnings("error:convforge does not fuse")
def test_the_decoder_is_fused(where, capsys):
    pytest.importorskip("diffusers")
    runpy.run_path(str(FOLDER / "decoder.py"))
    assert capsys.readouterr().out.startswith("The ")


def test_the_pretrained_resnet_gives_pytorch_s_logits(fastest, fresh_dynamo):
    pytest.importorskip("transformers")
    example = runpy.run_path(str(FOLDER / "classify.py"))
    try:
        model = example["pretrained"]()
    except OSError as error:
        pytest.skip(f"microsoft/resnet-50 cannot be downloaded: {error}")
    pixels, lines = example["read"](example["SAMPLE"]), []
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        expected = model(pixels).logits
        model, pixels = model.to(fastest), pixels.to(fastest)
        for ours in (torch.compile(model, backend=folded(lines)), cf.convert(copy.deepcopy(model))):
            torch.testing.assert_close(ours(pixels).logits.cpu(), expected, rtol=1e-4, atol=1e-4)
    assert sum("rsqrt" in line for line in lines) == 53
    assert "uniform" in example["describe"](model, expected)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_two_processes_train_as_one_does(wrapper):
    """Over gloo, in the interpreter."""
    environment = os.environ | {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run(
        [*command, FOLDER / "distributed.py", wrapper], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and done.stdout.startswith("The "), done.stderr[-3000:]
    assert "took 18 calls and declined 0" in done.stdout
