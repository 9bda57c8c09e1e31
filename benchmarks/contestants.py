"""One way to run one network, for `models.py`."""

import contextlib
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from networks import NETWORKS
from torch._dynamo import lookup_backend

import convforge as cf

DEVICE = "cuda"
CONTESTS = ("inference", "training", "eager")  # the first two are compiled; the last is a training step too
_CURVE_STEPS = 10
_SAMPLE_SECONDS = 0.15


class Entry(NamedTuple):
    network: str
    contest: str
    ours: bool
    channels_last: bool


def build(entry: Entry, dtype: torch.dtype, device: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model and a batch. `Contestant.check` fills them."""
    network = NETWORKS[entry.network]
    last = torch.channels_last if len(network.shape) == 4 else torch.channels_last_3d
    form = {"dtype": dtype, "memory_format": last if entry.channels_last else torch.contiguous_format}
    with torch.device(device):
        return network.build().to(**form), torch.empty(network.shape, **form)


def loss_of(y: torch.Tensor) -> torch.Tensor:
    y = y if y.dtype == torch.float64 else y.float()
    return F.cross_entropy(y, torch.arange(len(y), device=y.device)) if y.dim() == 2 else (y - 0.5).square().mean()


def _gradients(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.grad.flatten().float() for parameter in model.parameters()])


def save_reference(entry: Entry, folder: Path) -> None:
    """Batch norm takes its running statistics from the batch, or the values of a deep network would vanish."""
    torch.manual_seed(0)
    model, x = build(entry, torch.float64, DEVICE)
    for module in model.modules():
        module.momentum = 1.0
    y = model(x.normal_())
    loss_of(y).backward()
    with torch.no_grad():
        saved = {"state": model.state_dict(), "x": x, "training": y, "inference": model.eval()(x)}
    torch.save(saved | {"gradients": _gradients(model)}, folder / entry.network)
    del model, x, y, saved
    torch.cuda.empty_cache()


class _Compiled(Exception):
    """Stops the first call before it reaches the GPU."""


class Contestant:
    """Inference is in fp16. A training step is under bf16 autocast, and ends with SGD."""

    def __init__(self, entry: Entry) -> None:
        torch.backends.cudnn.benchmark = True
        self.entry, self.training = entry, entry.contest != "inference"
        self.model, self.x = build(entry, torch.float32 if self.training else torch.float16, DEVICE)
        self.call: Any = self.model.train(self.training)
        if entry.contest != "eager":
            self._compile(cf.nn.backend if entry.ours else lookup_backend("inductor"))
        elif entry.ours:
            cf.convert(self.model)
            self.x.normal_()
            cf.precompile(self.forward)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.002, momentum=0.9, fused=True)

    def _compile(self, backend: Any) -> None:
        stops = [_Compiled]

        def stopping(*args: Any) -> Any:
            compiled = backend(*args)

            def run(*inputs: Any) -> Any:
                if stops:
                    raise stops.pop()
                return compiled(*inputs)

            return run

        torch._functorch.config.force_non_lazy_backward_lowering = True
        self.call = torch.compile(self.model, backend=stopping, fullgraph=True)
        with contextlib.suppress(_Compiled):
            self.forward()

    def forward(self) -> torch.Tensor:
        with torch.set_grad_enabled(self.training), torch.autocast(DEVICE, torch.bfloat16, enabled=self.training):
            return self.call(self.x)

    def step(self) -> torch.Tensor:
        if not self.training:
            return self.forward()
        self.optimizer.zero_grad()
        loss = loss_of(self.forward())
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def check(self, folder: Path) -> dict[str, Any]:
        """An error is the norm of the difference from float64, over the norm of that."""
        saved = torch.load(folder / self.entry.network, "cpu", mmap=True)
        self.model.load_state_dict(saved["state"])
        self.x.copy_(saved["x"])

        def error(actual: torch.Tensor, name: str) -> float:
            exact = saved[name].to(DEVICE)
            return ((actual.detach() - exact).norm() / exact.norm()).item()

        y = self.forward()
        found: dict[str, Any] = {"output_error": error(y, "training" if self.training else "inference")}
        if self.training:
            loss_of(y).backward()
            found["gradient_error"] = error(_gradients(self.model), "gradients")
        del y
        found["losses"] = [self.step().item() for _ in range(_CURVE_STEPS * self.training)]
        self.optimizer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        self.step()
        found["memory"] = torch.cuda.max_memory_allocated() - resting  # beyond the weights, batch and momentum
        self.rest()
        return found

    def _elapsed(self, steps: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    def seconds(self) -> float:
        """Of a step, by the clock on the wall: the host's time counts where the GPU has to wait for it."""
        self.step()
        return self._elapsed(max(round(_SAMPLE_SECONDS / self._elapsed(1)), 3))

    def rest(self) -> None:
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()
