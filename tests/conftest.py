"""Kernels run on the GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from convforge.ops import describer, lookup
from convforge.runtime.device import CPU

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and KERNEL_DEVICE == "cpu":
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where the Triton kernels run."""
    return KERNEL_DEVICE


@pytest.fixture
def cpu(monkeypatch):
    """The CPU back end, even while the interpreter is on."""
    monkeypatch.setattr(describer, "describe_device", lambda device: CPU)
    monkeypatch.setattr(lookup, "_calls", {})
    return "cpu"


@pytest.fixture(params=["device", "cpu"])
def anywhere(request):
    return request.getfixturevalue(request.param)
