"""Kernels run on the GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch
from typer.testing import CliRunner

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from memcheck import watch_memory
from triton.runtime import interpreter

from convforge.cli import app, bench, selftest
from convforge.nn import enabling, rule
from convforge.nn.eager import replay, routes
from convforge.ops import describer, lookup
from convforge.ops.traced import operators
from convforge.runtime.device import CPU

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "once: is not repeated with the oldest Triton")
    torch.set_num_threads(1)
    # The interpreter would work out whether each integer operation overflows, and then ignore the answer.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and KERNEL_DEVICE == "cpu":
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_store(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVFORGE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def plain_pytorch():
    """It is the oracle of many tests."""
    yield
    enabling._any_converted = False
    enabling.disable()
    replay.forget()


@pytest.fixture
def device():
    """Where the Triton kernels run."""
    return KERNEL_DEVICE


@pytest.fixture
def cpu(monkeypatch):
    """The CPU back end, even while the interpreter is on."""
    monkeypatch.setattr(describer, "describe_device", lambda device: CPU)
    monkeypatch.setattr(lookup, "_calls", {})
    monkeypatch.setattr(operators, "_calls", {})
    monkeypatch.setattr(routes, "_routes", {})
    return "cpu"


@pytest.fixture(params=["device", "cpu"])
def anywhere(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def fastest(request):
    """The GPU, or else the CPU back end: for work that is too much for the interpreter."""
    return "cuda" if KERNEL_DEVICE == "cuda" else request.getfixturevalue("cpu")


@pytest.fixture
def where(fastest, monkeypatch):
    """The same for `enable`, which there takes even fp64, so that results can be compared closely."""
    for kind in ("convolution", "type", "kernel"):
        monkeypatch.setattr(rule, f"for_{kind}", lambda *args: None)
    monkeypatch.setattr(routes, "_routes", {})
    return fastest


@pytest.fixture
def memcheck(monkeypatch):
    """Bytes of guard for a self-test's tensors. The interpreter needs none, since each of its accesses is checked."""
    if KERNEL_DEVICE == "cuda":
        yield 4096
    else:
        accesses = watch_memory(monkeypatch)
        yield 0
        assert accesses


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def command(monkeypatch):
    """Runs `convforge` with the given words, where the kernels run."""
    monkeypatch.setattr(bench, "_ceilings", lambda device: bench.Ceilings(1e11, 1e10))
    return lambda *words, **more: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, **more)


@pytest.fixture
def invoke(cpu, command, monkeypatch):
    """The same on the CPU back end."""
    torch.backends.cudnn.version()  # its first call fails if it sees a GPU, and then counts none
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(selftest, "describe", lambda device: CPU)
    return command


@pytest.fixture
def listed(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return tmp_path / "list.csv"

    return save
