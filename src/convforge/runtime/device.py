"""What planning needs to know about a device."""

import functools
import importlib.util
import os
from dataclasses import dataclass, replace
from typing import Any

import torch

REGISTERS = 1 << 16  # of a processor, on every NVIDIA GPU


@dataclass(frozen=True)
class Device:
    backend: str  # "cuda", "hip", "interpreter" or "cpu"
    arch: int | str = 0  # 90 for sm_90, or a name such as "gfx942"
    processors: int = 1
    shared_bytes: int = 0  # the most that one block may use
    warp_size: int = 32
    index: int = 0
    name: str = ""
    clock: float = 1.98e9  # cycles a second, at most
    bandwidth: float = 2.5396e10  # bytes a second, to DRAM
    # Multiply-adds of one processor in a cycle: on its tensor cores, of 16 bits summed in 32; and on its FMA units.
    tensor_products: int = 2048
    fma_products: int = 128
    runs_on: int | str | None = None  # the arch of the GPU that stands in for this one, if any does

    @property
    def is_gpu(self) -> bool:
        return self.backend in ("cuda", "hip")

    @property
    def hopper(self) -> bool:
        return self.backend == "cuda" and self.arch == 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start while the one before it drains (programmatic dependent launch)."""
        return self.backend == "cuda" and int(self.arch) >= 90

    @property
    def has_tensor_cores(self) -> bool:
        """That Triton uses. On Turing it multiplies every type on the FMA units."""
        return self.backend != "cuda" or int(self.arch) >= 80

    @property
    def has_mma_sync(self) -> bool:
        """Whether that is how Triton multiplies here, with both operands in registers."""
        return self.backend == "cuda" and self.has_tensor_cores and int(self.arch) // 10 not in (9, 10, 11)

    @property
    def is_rdna(self) -> bool:
        """Its matrix instructions hold each operand twice, and a thread has no registers apart for its sums."""
        return self.backend == "hip" and self.warp_size == 32

    @property
    def has_tf32(self) -> bool:
        return int(self.arch) >= 80 if self.backend == "cuda" else self.arch in ("gfx942", 0)

    @property
    def has_fp8(self) -> bool:
        """Whether Triton converts e4m3 and e5m2 here as we promise: to nearest even, saturating."""
        return self.backend == "cuda" and int(self.arch) >= 90


CPU = Device("cpu")
INTERPRETER = Device("interpreter", processors=4, shared_bytes=64 << 10, bandwidth=4 * CPU.bandwidth)


def _chip(
    arch: int | str, processors: int, shared_kib: int, ghz: float, tb_per_second: float, *products: int
) -> Device:
    backend, warp_size = ("cuda", 32) if isinstance(arch, int) else ("hip", 64 if arch.startswith("gfx9") else 32)
    rates: Any = (ghz * 1e9, tb_per_second * 1e12, *products)
    return Device(backend, arch, processors, shared_kib << 10, warp_size, 0, "", *rates)


# What `CONVFORGE_TARGET` can name. A GPU that is present is asked, and takes the rest from the chip most like it.
CHIPS = {
    "t4": _chip(75, 40, 64, 1.59, 0.32, 512, 64),
    "a100": _chip(80, 108, 163, 1.41, 2.04, 1024, 64),
    "rtx3090": _chip(86, 82, 99, 1.70, 0.94, 256, 128),
    "rtx4090": _chip(89, 128, 99, 2.52, 1.01, 256, 128),
    "l40s": _chip(89, 142, 99, 2.52, 0.86, 512, 128),
    "h100": _chip(90, 132, 227, 1.98, 3.3523, 2048, 128),
    "h200": _chip(90, 132, 227, 1.98, 4.8, 2048, 128),
    "b200": _chip(100, 148, 227, 1.97, 7.7, 4096, 128),
    "rtx5090": _chip(120, 170, 99, 2.41, 1.79, 256, 128),
    "mi300x": _chip("gfx942", 304, 64, 2.1, 5.3, 1024, 128),
    "mi355x": _chip("gfx950", 256, 160, 2.4, 8.0, 2048, 128),
    "rx7900xtx": _chip("gfx1100", 48, 64, 2.5, 0.96, 512, 128),  # its compute units work in pairs
}
H100, A100, MI300X = CHIPS["h100"], CHIPS["a100"], CHIPS["mi300x"]


def target() -> Device | None:
    """The card that `CONVFORGE_TARGET` names."""
    if not (name := os.environ.get("CONVFORGE_TARGET", "").lower()):
        return None
    if name not in CHIPS:
        raise ValueError(f"CONVFORGE_TARGET is {name!r}; expected one of {', '.join(CHIPS)}")
    return replace(CHIPS[name], name=name)


def standing_in(gpu: Device, chip: Device) -> Device:
    """The chip's plans, for a GPU that has every instruction which they use. Grids fill the GPU that runs them."""
    if gpu.backend == chip.backend == "cuda":
        able = int(gpu.arch) >= min(int(chip.arch), 90) and (gpu.hopper or not chip.hopper)
    else:
        able = gpu.arch == chip.arch
    if not able:
        raise ValueError(f"CONVFORGE_TARGET is {chip.name!r}, whose kernels {gpu.name} cannot run; use meta tensors")
    shared_bytes, name = min(chip.shared_bytes, gpu.shared_bytes), f"{gpu.name} as {chip.name}"
    own = replace(chip, processors=gpu.processors, bandwidth=chip.bandwidth * gpu.processors / chip.processors)
    return replace(own, shared_bytes=shared_bytes, index=gpu.index, name=name, runs_on=gpu.arch)


def register_limit(threads: int) -> int:
    """For each of so many that share a processor. They are handed out eight at a time."""
    return min(REGISTERS // threads // 8 * 8, 255)


@functools.cache
def interpreting() -> bool:
    """Triton reads the variable as kernels are defined, so it holds for the life of the process."""
    return os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None


def _queried(device: torch.device) -> Device:
    gpu: Any = torch.cuda.get_device_properties(device)
    processors = gpu.multi_processor_count
    if torch.version.hip:
        from triton.runtime import driver

        arch = gpu.gcnArchName.split(":")[0]
        like = CHIPS["rx7900xtx" if gpu.warp_size == 32 else "mi355x" if arch == "gfx950" else "mi300x"]
        shared_bytes = driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
        clock = bandwidth = 0
    else:
        arch, shared_bytes = gpu.major * 10 + gpu.minor, gpu.shared_memory_per_block_optin
        nvidia = (chip for chip in CHIPS.values() if chip.backend == "cuda")
        like = min(nvidia, key=lambda chip: (abs(int(chip.arch) - arch), abs(chip.processors - processors)))
        clock, bandwidth = gpu.clock_rate * 1e3, gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 4  # two edges
    own = replace(like, arch=arch, processors=processors, shared_bytes=shared_bytes, index=device.index, name=gpu.name)
    return replace(own, clock=clock or like.clock, bandwidth=bandwidth or like.bandwidth * processors / like.processors)


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the tensors are on {device}; expected a CPU, or an NVIDIA or AMD GPU")
    if interpreting():
        return INTERPRETER
    if device.type == "cpu":
        return CPU
    if importlib.util.find_spec("triton") is None:
        raise ValueError(f"the tensors are on {device}, and Triton is not installed; expected them on the CPU")
    gpu, chip = _queried(device), target()
    return gpu if chip is None else standing_in(gpu, chip)
