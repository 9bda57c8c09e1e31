"""The device that a command runs on."""

import os

import torch


def choose_device(name: str | None) -> torch.device:
    known = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    chosen = "cuda:0" if name == "cuda" else name or known[min(len(known) - 1, 1)]
    if chosen not in known:
        raise ValueError(f"device is {name!r}; expected one of {', '.join(known)}")
    if chosen != "cpu":
        torch.cuda.set_device(chosen)
    return torch.device(chosen)


def device_name(device: torch.device) -> str:
    return f"the GPU ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "the CPU"


def require_memory(needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else needed
    if needed > total:
        raise MemoryError(f"this needs about {needed / 1e9:,.1f} GB, and {device_name(device)} has {total / 1e9:.1f}")
