"""What planning needs to know about a device."""

import functools
import importlib.util
import os
from dataclasses import dataclass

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

    @property
    def hopper(self) -> bool:
        return self.backend == "cuda" and self.arch == 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start while the one before it drains (programmatic dependent launch)."""
        return self.backend == "cuda" and int(self.arch) >= 90

    @property
    def has_tf32(self) -> bool:
        return int(self.arch) >= 80 if self.backend == "cuda" else self.arch in ("gfx942", 0)

    @property
    def has_fp8(self) -> bool:
        """Whether Triton converts e4m3 and e5m2 here as we promise: to nearest even, saturating."""
        return self.backend == "cuda" and int(self.arch) >= 90


CPU = Device("cpu")
INTERPRETER = Device("interpreter", processors=4, shared_bytes=64 << 10)

# For compiling without the hardware.
H100 = Device("cuda", 90, 132, 227 << 10)
A100 = Device("cuda", 80, 108, 163 << 10)
MI300X = Device("hip", "gfx942", 304, 64 << 10, warp_size=64)


@functools.cache
def interpreting() -> bool:
    """Triton reads the variable as kernels are defined, so it holds for the life of the process."""
    return os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None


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
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = gpu.gcnArchName.split(":")[0]
        return Device("hip", arch, gpu.multi_processor_count, 64 << 10, gpu.warp_size, device.index, gpu.name)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    capability = gpu.major * 10 + gpu.minor
    return Device("cuda", capability, gpu.multi_processor_count, shared_bytes, 32, device.index, gpu.name)
