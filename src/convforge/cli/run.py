"""`convforge run`: verify and time one problem."""

import math
from collections.abc import Sequence

import torch
import typer

from .. import reference
from ..ops.plans import Plan
from ..problem import dtypes
from ..runtime.timing import Timed, seconds
from .layers import Layer, device_name, require_memory

_REFERENCE_FLOPS = 2e9  # past this, a GPU's results are judged by another of its kernels


def _expected(layer: Layer, plan: Plan, factors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, str]:
    if not factors[0].is_cuda or plan.flops <= _REFERENCE_FLOPS:
        return layer.bound(getattr(reference, layer.call_name))(*factors), "the float64 reference"
    oracle = "portable" if plan.kernel == "naive" else "naive"
    unrounded = layer.plan(*factors, kernel=oracle, out_dtype=dtypes.accumulator(layer.dtype))
    return unrounded(), f"the {oracle} kernel"


def _title(layer: Layer) -> str:
    case = layer.case
    axes = {name: "x".join(map(str, getattr(case, name))) for name in ("input", "filter", "stride", "dilation")}
    pads = dict.fromkeys("x".join(map(str, side)) for side in (case.pad_left, case.pad_right))
    return (
        f"{case.dtype}, N {case.n}, C {case.c}, K {case.k}, groups {case.groups}, "
        f"{', '.join(map(' '.join, axes.items()))}, padding {' and '.join(pads)}, "
        f"{' '.join(layer.layouts or ['channels last'])}"
    )


def run_layers(layers: Sequence[Layer], device: torch.device, kernel: str | None, verify: bool) -> bool:
    """Returns whether every result was right."""
    for layer in layers:
        layer.plan(*layer.factors("meta"))
        elements = sum(math.prod(layer.shape(role)) for role in layer.roles)
        require_memory(elements * (layer.dtype.itemsize + (16 if verify else 4)), device)
    typer.echo(f"{_title(layers[0])}\nRunning on {device_name(device)}.")
    torch.manual_seed(0)
    passed = True
    for layer in layers:
        factors = layer.factors(device)
        plan, verdict = layer.plan(*factors, kernel=kernel), "not verified"
        result = plan()
        if verify:
            expected, oracle = _expected(layer, plan, factors)
            try:
                layer.verify(result, expected)
            except AssertionError as error:
                typer.echo(f"{layer.direction:<16} FAILED against {oracle}: {error}")
                passed = False
                continue
            verdict = f"verified against {oracle}"
        (time,) = seconds([Timed(plan, factors)], 7 if device.type == "cuda" else 1)
        rates = f"{time * 1e3:10.4f} ms {plan.flops / time / 1e12:8.3f} TFLOP/s {plan.bytes / time / 1e9:8.1f} GB/s"
        typer.echo(f"{layer.direction:<16}{rates}  {'+'.join(plan.steps)}, {verdict}")
    return passed
