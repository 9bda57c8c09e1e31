"""The device that a command runs on."""

import importlib.metadata
import os
import platform

import torch

from .. import __version__
from ..runtime.device import Device, describe


def choose_device(name: str | None) -> torch.device:
    known = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    chosen = "cuda:0" if name == "cuda" else name or known[min(len(known) - 1, 1)]
    if chosen not in known:
        raise ValueError(f"device is {name!r}; expected one of {', '.join(known)}")
    if chosen != "cpu":
        torch.cuda.set_device(chosen)
    return torch.device(chosen)


def device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return "the CPU"
    return f"the GPU ({describe(device).name or torch.cuda.get_device_name(device)})"


def version(package: str) -> str:
    return next((found.version for found in importlib.metadata.distributions(name=package)), "not installed")


def chip_facts(chip: Device) -> str:
    arch = f"sm_{chip.arch}" if chip.backend == "cuda" else chip.arch
    return f"{arch}, {chip.processors} processors, {chip.shared_bytes >> 10} KiB shared"


def summary(device: torch.device, outcome: str) -> str:
    """All that we need to know of a run on somebody else's card."""
    chip = f", {chip_facts(describe(device))}" if device.type == "cuda" else ""
    software = f"convforge {__version__}, PyTorch {torch.__version__}, Triton {version('triton')}"
    system = f"Python {platform.python_version()}, {platform.system()}"
    lines = (f"{software}, {system}", f"On {device_name(device)}{chip}", outcome)
    return "\n  ".join(("To report this run, send these lines:", *lines))


def require_memory(needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else needed
    if needed > total:
        raise MemoryError(f"this needs about {needed / 1e9:,.1f} GB, and {device_name(device)} has {total / 1e9:.1f}")
