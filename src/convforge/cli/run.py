"""`convforge run`: verify and time one problem."""

from collections.abc import Sequence

import torch
import typer

from ..runtime.timing import Timed, seconds
from .layers import Layer, device_name, require_memory
from .pools import Pool
from .tensors import TensorOp


def _run(layer: Layer | Pool | TensorOp, device: torch.device, kernel: str | None, verify: bool) -> bool:
    tensors = layer.factors(device)
    plan, verdict = layer.plan(*tensors, kernel=kernel), "not verified"
    expected, oracle = layer.oracle(plan, *tensors) if verify else (None, "")  # first, since a call may work in place
    result = plan()
    if expected is not None:
        try:
            layer.verify(result, expected)
        except AssertionError as error:
            typer.echo(f"{layer.direction:<16} FAILED against {oracle}: {error}")
            return False
        verdict = f"verified against {oracle}"
    timed = Timed(lambda *inputs: plan(*inputs[:2], **dict(zip(["out"], inputs[2:], strict=False))), tensors)
    (time,) = seconds([timed], 7 if device.type == "cuda" else 1)
    flops = f" {plan.flops / time / 1e12:8.3f} TFLOP/s" if plan.flops else ""
    rates = f"{time * 1e3:10.4f} ms{flops} {plan.bytes / time / 1e9:8.1f} GB/s"
    typer.echo(f"{layer.direction:<16}{rates}  {'+'.join(plan.steps)}, {verdict}")
    return True


def run_layers(
    layers: Sequence[Layer | Pool | TensorOp], device: torch.device, kernel: str | None, verify: bool
) -> bool:
    """Returns whether every result was right."""
    for layer in layers:
        elements = layer.plan(*layer.factors("meta")).bytes // layer.dtype.itemsize
        require_memory(elements * (layer.dtype.itemsize + (16 if verify else 4)), device)
    typer.echo(f"{layers[0].title}\nRunning on {device_name(device)}.")
    torch.manual_seed(0)
    return all([_run(layer, device, kernel, verify) for layer in layers])
