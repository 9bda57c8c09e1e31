"""What planning needs to know about a device."""

import functools
import importlib.util
import os
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Device:
    backend: str  # "cuda", "hip", "interpreter" or "cpu"
    arch: int | str = 0  # 90 for sm_90, or a name such as "gfx942"
    processors: int = 1
    shared_bytes: int = 0  # the most that one block may use
    warp_size: int = 32
    index: int = 0
    name: str = ""
    runs_on: int | str | None = None  # the arch of the GPU that stands in for this one, if any does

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
INTERPRETER = Device("interpreter", processors=4, shared_bytes=64 << 10)

# What `CONVFORGE_TARGET` can name. A GPU that is present is asked instead.
CHIPS = {
    "t4": Device("cuda", 75, 40, 64 << 10),
    "a100": Device("cuda", 80, 108, 163 << 10),
    "rtx3090": Device("cuda", 86, 82, 99 << 10),
    "rtx4090": Device("cuda", 89, 128, 99 << 10),
    "l40s": Device("cuda", 89, 142, 99 << 10),
    "h100": Device("cuda", 90, 132, 227 << 10),
    "h200": Device("cuda", 90, 132, 227 << 10),
    "b200": Device("cuda", 100, 148, 227 << 10),
    "rtx5090": Device("cuda", 120, 170, 99 << 10),
    "mi300x": Device("hip", "gfx942", 304, 64 << 10, warp_size=64),
    "mi355x": Device("hip", "gfx950", 256, 160 << 10, warp_size=64),
    "rx7900xtx": Device("hip", "gfx1100", 48, 64 << 10),  # its compute units work in pairs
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
    """The chip's plans, for a GPU that has every instruction which they use."""
    if gpu.backend == chip.backend == "cuda":
        able = int(gpu.arch) >= min(int(chip.arch), 90) and (gpu.hopper or not chip.hopper)
    else:
        able = gpu.arch == chip.arch
    if not able:
        raise ValueError(f"CONVFORGE_TARGET is {chip.name!r}, whose kernels {gpu.name} cannot run; use meta tensors")
    shared_bytes, name = min(chip.shared_bytes, gpu.shared_bytes), f"{gpu.name} as {chip.name}"
    return replace(chip, shared_bytes=shared_bytes, index=gpu.index, name=name, runs_on=gpu.arch)


@functools.cache
def interpreting() -> bool:
    """Triton reads the variable as kernels are defined, so it holds for the life of the process."""
    return os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None


def _queried(device: torch.device) -> Device:
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        from triton.runtime import driver

        arch = gpu.gcnArchName.split(":")[0]
        shared_bytes = driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
        return Device("hip", arch, gpu.multi_processor_count, shared_bytes, gpu.warp_size, device.index, gpu.name)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    capability = gpu.major * 10 + gpu.minor
    return Device("cuda", capability, gpu.multi_processor_count, shared_bytes, 32, device.index, gpu.name)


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
