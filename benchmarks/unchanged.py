"""Models of timm, Diffusers and transformers as they come, with and without `enable`, by the clock on the wall.

Weights are random, tensors are channels-first, and nothing is compiled. Without `enable` no part of convforge is in
PyTorch's dispatcher, so both sides share one process and one model.
"""

import contextlib
import importlib
import itertools
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.console import Console
from rich.table import Table

import convforge as cf
from convforge.nn.eager import replay

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SAMPLE_SECONDS = 0.2

app = typer.Typer(add_completion=False)


class Workload(NamedTuple):
    build: Callable[[], torch.nn.Module]
    shape: tuple[int, ...]
    trains: bool
    autocast: bool  # to bf16; without it, fp32 with PyTorch's default TF32
    call: Callable[[Any, torch.Tensor], torch.Tensor] = lambda model, x: model(x)


def _timm(name: str) -> Callable[[], torch.nn.Module]:
    return lambda: importlib.import_module("timm").create_model(name)


def from_diffusers(name: str, **config: Any) -> Callable[[], torch.nn.Module]:
    return lambda: getattr(importlib.import_module("diffusers"), name)(**config)


def _transformers(name: str, config: str) -> Callable[[], torch.nn.Module]:
    return lambda: getattr(package := importlib.import_module("transformers"), name)(getattr(package, config)())


def _decode(model: Any, latents: torch.Tensor) -> torch.Tensor:
    return model.decode(latents).sample


SD_VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
SD_VAE |= {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
WORKLOADS = {
    "resnet34-fp32": Workload(_timm("resnet34"), (64, 3, 224, 224), True, False),
    "resnet34": Workload(_timm("resnet34"), (128, 3, 224, 224), True, True),
    "resnet50": Workload(_timm("resnet50"), (128, 3, 224, 224), True, True),
    "resnet50-batch-1": Workload(_timm("resnet50"), (1, 3, 224, 224), False, False),
    "mobilenetv3": Workload(_timm("mobilenetv3_large_100"), (128, 3, 224, 224), True, True),
    "efficientnet-b0": Workload(_timm("efficientnet_b0"), (128, 3, 224, 224), True, True),
    "convnext-tiny": Workload(_timm("convnext_tiny"), (64, 3, 224, 224), False, True),
    "nfnet-l0": Workload(_timm("nfnet_l0"), (64, 3, 224, 224), True, True),
    "sd-decoder": Workload(from_diffusers("AutoencoderKL", **SD_VAE), (1, 4, 128, 128), False, True, _decode),
    "wan-decoder": Workload(from_diffusers("AutoencoderKLWan"), (1, 16, 5, 60, 104), False, True, _decode),
    "cogvideox-decoder": Workload(from_diffusers("AutoencoderKLCogVideoX"), (1, 16, 3, 32, 32), False, True, _decode),
    "hifigan": Workload(_transformers("SpeechT5HifiGan", "SpeechT5HifiGanConfig"), (4, 500, 80), False, False),
    "wav2vec2": Workload(
        _transformers("Wav2Vec2Model", "Wav2Vec2Config"), (8, 160_000), True, True, lambda model, x: model(x)[0]
    ),
}


class Step:
    """Inference, or a training step that ends with SGD."""

    def __init__(self, name: str, batch: int | None = None) -> None:
        self.workload = workload = WORKLOADS[name]
        with torch.device(DEVICE):
            self.model = workload.build().to(DEVICE).train(workload.trains)
            self.x = torch.randn(batch or workload.shape[0], *workload.shape[1:])
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)

    def __call__(self) -> None:
        workload = self.workload
        with torch.set_grad_enabled(workload.trains), torch.autocast(DEVICE, torch.bfloat16, enabled=workload.autocast):
            y = workload.call(self.model, self.x)
        if workload.trains:
            self.optimizer.zero_grad()
            y.float().square().mean().backward()
            self.optimizer.step()


def elapsed(call: Callable[[], Any], repeats: int = 1) -> float:
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.get_device_module(DEVICE).synchronize()
    return (time.perf_counter() - start) / repeats


@app.command()
def speed(names: Annotated[list[str] | None, typer.Argument()] = None, batch: int | None = None) -> None:
    """cuDNN has its search on. The last column says what was left to PyTorch."""
    torch.backends.cudnn.benchmark = True
    replay.load(wait=True)
    table, speed_ups = Table("", "PyTorch, ms", "enable, ms", "speed-up", "taken", "declined"), []
    for name in names or WORKLOADS:
        cf.precompile(step := Step(name, batch))
        with cf.enable() as usage:
            step()
        step()
        repeats, samples = max(round(_SAMPLE_SECONDS / elapsed(step)), 1), ([], [])
        for _ in range(3):
            for scope, times in zip((contextlib.nullcontext, cf.enable), samples, strict=True):
                with scope():
                    times.append(elapsed(step, repeats))
        theirs, ours = map(statistics.median, samples)
        speed_ups.append(theirs / ours)
        reasons = "; ".join(dict.fromkeys(re.findall("PyTorch: (.*)", str(usage))))
        figures = (f"{each:.2f}" for each in (theirs * 1e3, ours * 1e3, speed_ups[-1]))
        table.add_row(name, *figures, str(usage.taken), f"{usage.declined} {reasons}")
    table.add_row("geometric mean", "", "", f"{statistics.geometric_mean(speed_ups):.2f}")
    Console().print(table)


@app.command()
def start(name: str, precompile: bool = True, wait: bool = True, empty_cache: bool = True) -> None:
    """Time the first step of a process."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ |= {"TRITON_CACHE_DIR": folder} if empty_cache else {}
        step = Step(name)
        before = elapsed(lambda: cf.precompile(step)) if precompile else 0
        with cf.enable(wait=wait):
            print(f"{name}: precompile {before:.1f} s, first step {elapsed(step):.1f} s")


@app.command()
def sizes(name: str = "resnet50", count: int = 1000, batch: int = 2) -> None:
    """What a new image size adds to a step, and what it adds when it comes round again."""
    step, shapes = Step(name, batch), [(batch, 3, 256 + 8 * (i % 40), 256 + 8 * (i // 40)) for i in range(count)]
    replay.load(wait=True)
    with cf.enable():
        for turn in ("first", "second"):
            added = []
            for shape in shapes:
                step.x = torch.randn(shape, device=DEVICE)
                added.append(elapsed(step) - elapsed(step))
            print(f"{turn} time round: {statistics.median(added) * 1e3:.1f} ms at the median")


def _gratings(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Faint stripes under noise, with any phase. The label is one of 16 directions."""
    labels, axis = torch.randint(16, (count, 1, 1, 1), device=DEVICE), torch.arange(64, device=DEVICE)
    across = (labels * torch.pi / 16).cos() * axis[:, None] + (labels * torch.pi / 16).sin() * axis
    stripes = (across + 7 * torch.rand(labels.shape, device=DEVICE)).sin()
    return 0.25 * stripes + torch.randn(count, 3, 64, 64, device=DEVICE), labels.flatten()


@app.command()
def learn(steps: int = 400, seeds: int = 3) -> None:
    """Train ResNet-18 both ways under bf16 autocast, and score it on new images with its running statistics."""
    for seed, scope in itertools.product(range(seeds), (contextlib.nullcontext, cf.enable)):
        torch.manual_seed(seed)
        model = _timm("resnet18")().to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, steps)

        def loss_of(count: int, model: torch.nn.Module = model) -> torch.Tensor:
            images, labels = _gratings(count)
            with torch.autocast(DEVICE, torch.bfloat16):
                return torch.nn.functional.cross_entropy(model(images), labels)

        with scope():
            for _ in range(steps):
                optimizer.zero_grad()
                loss_of(128).backward()
                optimizer.step()
                schedule.step()
            with torch.no_grad():
                model.eval()
                loss = statistics.mean(loss_of(128).item() for _ in range(32))
        print(f"seed {seed}, {'enable' if scope is cf.enable else 'PyTorch'}: loss {loss:.3f}")


if __name__ == "__main__":
    app()
