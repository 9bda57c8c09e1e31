"""Threads, processes, caches and memory that runs out."""

import gc
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from problems import assert_exact
from torch.utils import _python_dispatch

import convforge as cf
from convforge.ops import lookup
from convforge.planning.program import program_for
from convforge.sampling.samples import integers, last


@pytest.fixture
def restless():
    """Threads take turns after a few instructions."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


def in_threads(work, device):
    """Eight start together. On a GPU each has a stream of its own."""
    start = threading.Barrier(8)

    def run(number):
        with torch.cuda.Stream() if device == "cuda" else torch.enable_grad():
            start.wait()
            work(number)

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(8)))


def test_threads_share_plans(fastest, restless):
    images = [last(integers((2, 64, 9, 9), torch.float16, fastest)) for _ in range(8)]
    x, w = images[0], last(integers((64, 64, 3, 3), torch.float16, fastest))
    calls = (
        ("conv", lambda x: (x, w), {"padding": 1, "epilogue": lambda y: (y.relu(), y.sum((0, 2, 3)))}),
        ("conv_backward_weight", lambda x: (x, x, w.shape), {"padding": 1}),
        ("max_pool", lambda x: (x, 2), {"return_indices": True}),
    )
    plans = [cf.plan(getattr(cf, name), *args(x), **options) for name, args, options in calls]

    def work(number):
        for plan, (name, args, options) in zip(plans, calls, strict=True):
            expected = getattr(cf.reference, name)(*args(images[number]), **options)
            for found in [plan(*args(images[number])) for _ in range(20)]:
                assert_exact(found, expected)

    in_threads(work, fastest)


def test_threads_trace_at_once_while_the_cache_of_calls_is_emptied(fastest, restless, monkeypatch):
    monkeypatch.setattr(lookup, "MAX_CALLS", 3)
    x = integers((1, 2, 6), device=fastest)

    def work(number):
        for factor in range(10 * number, 10 * number + 10):
            own = x.clone().requires_grad_()
            y = cf.avg_pool(own, 2, epilogue=lambda mean, factor=factor: mean * torch.tensor([2.0]) * factor)
            assert_exact(y, 2 * factor * F.avg_pool1d(x, 2))
            assert (torch.autograd.grad(y.sum(), own)[0] == factor).all()

    in_threads(work, fastest)
    assert not _python_dispatch.is_in_torch_dispatch_mode()


def test_the_call_after_one_that_ran_out_of_memory_works(fastest):
    x = last(integers((1, 64, 8, 8), torch.float16, fastest))
    w = last(x[..., :3, :3].expand(64, -1, -1, -1))
    with pytest.raises(torch.OutOfMemoryError if x.is_cuda else RuntimeError, match="memory"):
        cf.conv(x, w, padding=2**20)
    assert_exact(cf.conv(x, w), cf.reference.conv(x, w))


@pytest.mark.gpu
def test_a_call_that_finds_no_room_for_its_workspace_leaves_out_alone_and_can_be_repeated():
    x, w = integers((16, 64, 128, 128), torch.float16, "cuda"), integers((64, 64, 3, 3), torch.float16, "cuda")
    out = torch.zeros_like(x)
    plan = cf.plan(cf.conv, x, w, padding=1, x_op=torch.abs, out=out)
    torch.cuda.empty_cache()
    if plan.workspace_bytes <= torch.cuda.memory_reserved() - torch.cuda.memory_allocated():
        pytest.skip("the workspace would fit in what PyTorch already holds")
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            plan()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not out.any()
    assert_exact(plan()[-1:], cf.reference.conv(x[-1:].abs(), w, padding=1))


@pytest.mark.gpu
def test_a_cuda_graph_keeps_the_constants_of_a_call_that_the_cache_drops():
    x = torch.ones(1, 1, 2, device="cuda")

    def step():
        return cf.conv(x, x[..., :1], epilogue=lambda y: y * torch.tensor([2.0, 3.0]))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
    lookup._calls.clear()
    gc.collect()
    litter = [torch.zeros(2, device="cuda") for _ in range(5000)]
    graph.replay()
    assert y.tolist() == [[[2, 3]]] and not torch.stack(litter).any()


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="on AMD every launch is Triton's")
def test_parameters_that_we_cannot_pass_go_through_triton_s_launcher(monkeypatch):
    monkeypatch.setattr("convforge.runtime.cuda.can_launch", lambda launch, kernel: False)
    monkeypatch.setattr(lookup, "_calls", {})
    program_for.cache_clear()
    x, options = last(integers((2, 8, 6, 6), torch.float16, "cuda")), {"epilogue": cf.fuse(torch.mul, 2.0)}
    assert_exact(cf.plan(cf.conv, x, x, kernel="portable", **options)(), cf.reference.conv(x, x, **options))
    program_for.cache_clear()


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def test_host_memory_levels_off_over_ten_thousand_shapes(fastest):
    room, held = torch.ones(64 * 110**2, device=fastest).half(), []
    channels = 64 if fastest == "cuda" else 1
    w = last(room[: channels**2 * 9].view(channels, channels, 3, 3))
    for number in range(10_000):
        height, width = 3 + number // 100, 3 + number % 100
        x = room[: height * width * channels].view(1, height, width, channels).permute(0, 3, 1, 2)
        assert cf.conv(x, w)[0, -1, -1, -1] == 9 * channels
        held += [resident_megabytes()] * (number % 5000 == 4999)
    assert held[1] - held[0] < 30
