"""`convforge info`: the device, the versions, the kernels that can run, and the caches."""

import platform

import torch
import typer

from .. import __version__, kernels
from ..nn.eager import replay
from ..planning import store
from ..runtime.device import Device, describe
from ..workloads.machine import chip_facts, device_name, version


def _compiled_kernels(device: Device) -> str:
    if device.backend in ("cpu", "interpreter"):
        return "none are needed"
    import triton

    return triton.knobs.cache.dir


def _replay() -> str:
    if replay.load(wait=True):
        return "repeated calls skip Python"
    return f"every call goes through Python, since {replay.build().fault}"


def show(device: torch.device) -> None:
    found, facts = describe(device), {"Device": device_name(device)}
    if device.type == "cuda":
        facts["Device"] += f", {chip_facts(found)}, {torch.cuda.mem_get_info(device)[1] / 2**30:.0f} GiB"
    facts |= {"convforge": f"{__version__}, kernels of version {kernels.VERSION}", "Python": platform.python_version()}
    facts |= {"PyTorch": torch.__version__, "Triton": version("triton")}
    facts["Kernel families"] = ", ".join(kernels.usable(found))
    facts["Switched off"] = "; ".join(kernels.switched_off(found)) or "nothing"
    entries = [path.stem == str(kernels.VERSION) for path in store.shelf(found).glob("*/*.json")]
    facts["Tuning store"] = f"{store.folder()}, {sum(entries)} entries for this device, {entries.count(False)} stale"
    facts["Compiled kernels"] = _compiled_kernels(found)
    if found.backend == "cuda":
        facts["Under enable"] = _replay()
    for name, value in facts.items():
        typer.echo(f"{name + ':':<18}{value}")
