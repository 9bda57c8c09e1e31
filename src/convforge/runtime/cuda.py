"""Launch compiled kernels straight through the CUDA driver.

Triton's launcher encodes every tensor map again at each call, has no traversal stride, and costs
more host time than a whole cuDNN call. Here a call only patches addresses into a prepared block.
"""

import ctypes
import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver
from triton.compiler import CompiledKernel

from .compiler import is_constant
from .device import Device
from .steps import Bits, Integer, Launch, Pointer, TensorMap, leaves

_MAP_BYTES = 128
_SCRATCH_POINTERS = 2  # Triton ends every parameter list with these; our kernels use neither
_MAP_TYPES = driver.CUtensorMapDataType


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        full = reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY  # as when a kernel is loaded
        raise (torch.OutOfMemoryError if full else RuntimeError)(f"CUDA driver error: {reply[0].name}")
    return reply[-1]


def _fields(arg: Any) -> list[Any]:
    """The C values that stand for one argument, in Triton's order. A tensor map stands for itself."""
    match arg:
        case TensorMap():  # followed by sizes and strides, which our kernels never read
            return [arg, *(ctypes.c_int32() for _ in arg.sizes), *(ctypes.c_int64() for _ in arg.sizes)]
        case Pointer():
            return [ctypes.c_uint64()]
        case Bits():
            return [ctypes.c_int64() if arg.wide else ctypes.c_int32()]
        case Integer():
            return [ctypes.c_int64(arg.value) if arg.wide else ctypes.c_int32(arg.value)]
    return [] if is_constant(arg) else [ctypes.c_int32(arg)]


@functools.cache
def _parameter_bytes(kernel: CompiledKernel) -> list[int]:
    entry = kernel.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
    declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?", entry)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def can_launch(launch: Launch, kernel: CompiledKernel) -> bool:
    """Whether the compiled entry point has the parameters that we would pass."""
    fields = [field for _, arg in leaves(launch.args) for field in _fields(arg)]
    ours = [_MAP_BYTES if isinstance(f, TensorMap) else ctypes.sizeof(f) for f in fields] + [8] * _SCRATCH_POINTERS
    needs_scratch = kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size
    return ours == _parameter_bytes(kernel) and not needs_scratch


def _enter_context(index: int) -> None:
    """A new thread has no context until its first runtime call, and a cached allocation makes none."""
    if not int(_checked(driver.cuCtxGetCurrent())):
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))))


@functools.cache
def _load(kernel: CompiledKernel, index: int) -> Any:
    module = _checked(driver.cuModuleLoadData(kernel.asm["cubin"]))
    function = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, kernel.metadata.shared))
    return function


def _encode(spec: TensorMap, address: int) -> Any:
    size = spec.pointer.dtype.itemsize
    plain = {
        1: _MAP_TYPES.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2: _MAP_TYPES.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4: _MAP_TYPES.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    }
    box = (*spec.box[:-1], spec.swizzle_bytes // size)
    reply = driver.cuTensorMapEncodeTiled(
        _MAP_TYPES.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 if spec.round_to_tf32 else plain[size],
        len(spec.sizes),
        address,
        [driver.cuuint64_t(length) for length in spec.sizes[::-1]],
        [driver.cuuint64_t(stride * size) for stride in spec.strides[-2::-1]],
        [driver.cuuint32_t(length * step) for length, step in zip(box[::-1], spec.steps[::-1], strict=True)],
        [driver.cuuint32_t(step) for step in spec.steps[::-1]],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{spec.swizzle_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return _checked(reply)


class _Block:
    """One thread's copy of a kernel's arguments; the driver reads it with the GIL released."""

    def __init__(self, launch: Launch, kernel: CompiledKernel, device: Device, values: Sequence[int]) -> None:
        _enter_context(device.index)
        self.function = _load(kernel, device.index)
        self.fields: list[Any] = []
        self.patches: list[tuple[Any, int, int]] = []
        self.maps: list[list[Any]] = []  # the map, its slot and offset, and the address it holds
        for _, arg in leaves(launch.args):
            fields = _fields(arg)
            if isinstance(arg, TensorMap):
                address = values[arg.pointer.slot] + arg.pointer.offset
                fields[0] = _encode(arg, address)
                self.maps.append([fields[0], arg.pointer.slot, arg.pointer.offset, address])
            elif isinstance(arg, Pointer | Bits):
                self.patches.append((fields[0], arg.slot, getattr(arg, "offset", 0)))
            self.fields += fields
        self.fields += [ctypes.c_uint64()] * _SCRATCH_POINTERS
        addresses = [f.getPtr() if isinstance(f, driver.CUtensorMap) else ctypes.addressof(f) for f in self.fields]
        self.table = (ctypes.c_void_p * len(addresses))(*addresses)
        self.parameters = ctypes.addressof(self.table)

        self.stream = 0
        self.values: Sequence[int] = ()
        self.config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.programs, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.metadata.num_warps * 32, 1, 1
        config.sharedMemBytes = kernel.metadata.shared
        if device.overlaps_launches:  # every kernel calls `await_inputs` before it touches memory
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1

    def bind(self, values: Sequence[int]) -> None:
        self.values = ()  # should this fail half way, the block matches no call
        for field, slot, offset in self.patches:
            field.value = values[slot] + offset
        for entry in self.maps:
            address = values[entry[1]] + entry[2]
            if address != entry[3]:
                _checked(driver.cuTensorMapReplaceAddress(entry[0], address))
                entry[3] = address
        self.values = values


def launcher(launch: Launch, kernel: CompiledKernel, device: Device) -> Callable[[Sequence[int], int], None]:
    """A function of a call's addresses and scalars, by slot, and of its stream."""
    local, start = threading.local(), driver.cuLaunchKernelEx

    def run(values: Sequence[int], stream: int) -> None:
        try:
            block = local.block
        except AttributeError:
            block = local.block = _Block(launch, kernel, device, values)
        if values != block.values:  # a loop's allocations soon repeat
            block.bind(values)
        if stream != block.stream:
            block.config.hStream = block.stream = stream
        reply = start(block.config, block.function, block.parameters, 0)
        if reply[0]:
            _checked(reply)

    return run
