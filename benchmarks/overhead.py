"""What a call costs the host: repeated, with a new fusion, and over many image sizes. Compiles into an empty cache."""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import convforge as cf
from convforge.nn.eager import replay
from convforge.runtime.compiler import compiled_count
from convforge.workloads.layers import random_tensor


def last(*shape: int) -> torch.Tensor:
    return random_tensor(shape, torch.float16, "cuda", last=True)


def once(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Bursts are short enough that the launch queue never fills."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(30):
        for name, call in calls.items():
            torch.cuda.synchronize()
            samples[name].append(once(lambda call=call: [call() is None for _ in range(200)]) / 200 * 1e6)
    return {name: statistics.median(values) for name, values in samples.items()}


def block(total: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
    return F.silu(total * scale[:, None, None] + shift[:, None, None]) + skip


def under_enable() -> None:
    x, vector = torch.randn(1, 256, 14, 14, device="cuda"), torch.ones(256, device="cuda")
    pointwise, dense = torch.randn(1024, 256, 1, 1, device="cuda"), torch.randn(256, 256, 3, 3, device="cuda")
    calls = {
        "F.conv2d, 1x1": lambda: F.conv2d(x, pointwise),
        "F.conv2d, 3x3": lambda: F.conv2d(x, dense, padding=1),
        "F.batch_norm": lambda: F.batch_norm(x, vector, vector, vector, vector),
    }
    theirs = microseconds(calls)
    replay.load(wait=True)
    with cf.enable():
        for name, ours in microseconds(calls).items():
            print(f"{name}: {ours:.1f} us under enable, and {theirs[name]:.1f} without")


def main() -> None:
    torch.backends.cudnn.benchmark = True
    x, w, skip = last(1, 128, 14, 14), last(128, 128, 3, 3), last(1, 128, 14, 14)
    scale, shift = last(2, 128)
    calls = {
        "F.conv2d": lambda: F.conv2d(x, w, padding=1),
        "conv": lambda: cf.conv(x, w, padding=1),
        "F.conv2d with a bias": lambda: F.conv2d(x, w, shift, padding=1),
        "conv with a bias": lambda: cf.conv(x, w, shift, padding=1),
        "conv with a fusion of three operands": lambda: cf.conv(
            x, w, padding=1, epilogue=cf.fuse(block, scale, shift, skip)
        ),
        "conv with a new lambda that captures one": lambda: cf.conv(
            x, w, padding=1, epilogue=lambda total: F.relu(total + skip)
        ),
    }
    firsts = {name: once(call) for name, call in calls.items()}
    for name, repeated in microseconds(calls).items():
        print(f"{name}: first call {firsts[name]:.2f} s, then {repeated:.1f} us")
    under_enable()

    big, bank = last(64, 128, 28, 28), last(512, 128, 1, 1)
    for label, filters, padding, activation in (("3x3", w, 1, F.silu), ("1x1", bank, 0, F.hardswish)):
        y = cf.conv(big, filters, padding=padding)
        row = y[0, :, 0, 0]
        epilogues = {
            activation.__name__: cf.fuse(
                lambda v, a, b, skip, f=activation: f(v * a[:, None, None] + b[:, None, None]) + skip, row, row, y
            ),
            "statistics": lambda v: (v, v.sum((0, 2, 3)), (v * v).sum((0, 2, 3))),
        }
        for name, epilogue in epilogues.items():
            plan = cf.plan(cf.conv, big, filters, padding=padding, epilogue=epilogue)
            print(f"new fusion, {name} on a large {label} layer ({plan.kernel}): {once(plan):.2f} s")

    rng, before, w = random.Random(0), compiled_count(), last(64, 64, 3, 3)
    for _ in range(50):
        cf.conv(last(1, 64, rng.randint(8, 1500), rng.randint(8, 1500)), w, padding=1)
    print(f"50 image sizes: {compiled_count() - before} kernels")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        main()
