"""Turn the steps of a plan into one callable for a device."""

import contextvars
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ..problem.expression import Scalar
from .device import Device
from .steps import Bits, HostStep, Integer, Launch, Pointer, Step, TensorMap, leaves, map_leaves

# Takes the call's tensors, its scalars as numbers and as bits, and the workspace.
Runner: TypeAlias = Callable[[list[torch.Tensor], Sequence[Any], Sequence[int], torch.Tensor | None], None]

in_host_step = contextvars.ContextVar("in_host_step", default=False)  # whose calls of ATen's must not come back to us


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """Makes a tensor from its shape, strides and type. Inductor's entry point skips 2 us of dispatch."""
    if device.index is not None and device.index == torch._C._cuda_getDevice():  # only a GPU's tensors have an index
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def scalar_bits(scalar: Scalar, value: Any) -> int:
    if not scalar.dtype.is_floating_point:
        return int(value)
    if scalar.dtype == torch.float64:
        return struct.unpack("q", struct.pack("d", value))[0]
    return int(torch.tensor(value, dtype=torch.float64, device="cpu").float().view(torch.int32))


def _triton_arguments(launch: Launch, values: Sequence[Any], pointer: Callable[[Any, Pointer], Any]) -> Any:
    def bind(arg: Any) -> Any:
        if isinstance(arg, Pointer):
            return pointer(values[arg.slot], arg)
        if isinstance(arg, Bits):
            return values[arg.slot]
        # The interpreter would turn a bare int into a tensor, and cannot call through a constexpr.
        return (
            arg
            if not hasattr(arg, "value") or (type(arg.value) in (int, bool) and not isinstance(arg, Integer))
            else arg.value
        )

    return map_leaves(bind, launch.args)


def _launcher(launch: Launch, device: Device) -> Callable[[Sequence[int], int], None]:
    """Ours where it knows the kernel's parameters. Triton's is slower, and takes no tensor maps from us."""
    from .compiler import compile_launch, despite_the_cache

    kernel = compile_launch(launch, device)
    if device.backend == "cuda":
        from . import cuda

        if cuda.can_launch(launch, kernel):
            return cuda.Block(launch, kernel, device)
    if any(isinstance(arg, TensorMap) for _, arg in leaves(launch.args)):
        raise RuntimeError(f"this Triton passes the parameters of {launch.label} in a way convforge does not know")
    start = despite_the_cache(lambda: kernel[launch.programs, 1, 1])
    return lambda values, stream: start(*_triton_arguments(launch, values, lambda a, p: a + p.offset), stream=stream)


class OnGpu:
    def __init__(self, launches: Sequence[Launch], device: Device) -> None:
        self.index = device.index
        with torch.cuda.device(device.index):
            self.launchers = tuple(_launcher(launch, device) for launch in launches)

    def __call__(self, tensors: list[torch.Tensor], numbers: Any, bits: Sequence[int], workspace: Any) -> None:
        if torch._C._cuda_getDevice() != self.index:
            with torch.cuda.device(self.index):
                return self(tensors, numbers, bits, workspace)
        values = [*map(torch.Tensor.data_ptr, tensors), *bits]
        if workspace is not None:
            values.append(workspace.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        for start in self.launchers:
            start(values, stream)


def _element_at(tensor: torch.Tensor, pointer: Pointer) -> torch.Tensor:
    start = (tensor.storage_offset() * tensor.itemsize + pointer.offset) // pointer.dtype.itemsize
    return torch.empty(0, dtype=pointer.dtype, device=tensor.device).set_(tensor.untyped_storage(), start, (1,), (1,))


def _on_host(steps: Sequence[Step]) -> Runner:
    def run(tensors: list[torch.Tensor], numbers: Any, bits: Sequence[int], workspace: torch.Tensor | None) -> None:
        for step in steps:
            if isinstance(step, HostStep):
                token = in_host_step.set(True)
                try:
                    step.run([*tensors, *numbers])
                finally:
                    in_host_step.reset(token)
            else:
                step.kernel[step.programs,](*_triton_arguments(step, [*tensors, *bits, workspace], _element_at))

    return run


def prepare(steps: Sequence[Step], device: Device) -> Runner:
    """Compile every step, so that a failure comes before the first launch."""
    launches = [step for step in steps if isinstance(step, Launch)]
    return OnGpu(launches, device) if device.is_gpu else _on_host(steps)
