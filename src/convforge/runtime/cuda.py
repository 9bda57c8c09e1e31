"""Launch compiled kernels straight through the CUDA driver.

Triton's launcher encodes every tensor map again at each call, has no traversal stride, and costs
more host time than a whole cuDNN call. Here a call only patches addresses into a prepared block.
"""

import functools
import re
import threading
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver
from triton.compiler import CompiledKernel

from .device import Device
from .steps import Bits, Integer, Launch, Pointer, TensorMap

_MAP_BYTES = 128
_SCRATCH_POINTERS = 2  # Triton ends every parameter list with these; our kernels use neither
_MAP_TYPES = driver.CUtensorMapDataType
_PASSED = (int, Integer, Pointer, Bits, TensorMap)


class _Thread(threading.local):
    has_context = False


_thread = _Thread()
_launchable: dict[CompiledKernel, bool] = {}


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        full = reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY  # as when a kernel is loaded
        raise (torch.OutOfMemoryError if full else RuntimeError)(f"CUDA driver error: {reply[0].name}")
    return reply[-1]


def _passed(args: tuple[Any, ...], found: list[Any]) -> list[Any]:
    """The arguments that are not compiled in, in Triton's order."""
    for arg in args:
        if isinstance(arg, tuple):
            _passed(arg, found)
        elif isinstance(arg, _PASSED):
            found.append(arg)
    return found


def _bytes_of(arg: Any) -> list[int]:
    """A tensor map is followed by sizes and strides, which our kernels never read."""
    if isinstance(arg, TensorMap):
        return [_MAP_BYTES, *[4] * len(arg.sizes), *[8] * len(arg.sizes)]
    return [8 if isinstance(arg, Pointer) or getattr(arg, "wide", False) else 4]


def can_launch(launch: Launch, kernel: CompiledKernel) -> bool:
    """Whether the compiled entry point has the parameters that we would pass. One launch answers for its binary."""
    if kernel not in _launchable:
        entry = kernel.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
        declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?", entry)
        theirs = [int(bits) // 8 * int(count or 1) for bits, count in declared]
        ours = [size for arg in _passed(launch.args, []) for size in _bytes_of(arg)] + [8] * _SCRATCH_POINTERS
        needs_scratch = kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size
        _launchable[kernel] = ours == theirs and not needs_scratch
    return _launchable[kernel]


def _enter_context(index: int) -> None:
    """A new thread has no context until its first runtime call, and a cached allocation makes none."""
    if not int(_checked(driver.cuCtxGetCurrent())):
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))))
    _thread.has_context = True


@functools.cache
def _load(kernel: CompiledKernel, index: int) -> Any:
    _enter_context(index)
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


def _config(programs: int, kernel: CompiledKernel, device: Device) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = programs, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.metadata.num_warps * 32, 1, 1
    config.sharedMemBytes = kernel.metadata.shared
    if device.overlaps_launches:  # every kernel calls `await_inputs` before it touches memory
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    return config


class Block:
    """A launch's arguments, and the table of their addresses that the driver reads.

    Each has a 64-bit word, whose low half serves a narrower one. A program may keep a block for every size of image
    that it has met, so a block holds few objects.
    """

    def __init__(self, launch: Launch, kernel: CompiledKernel, device: Device) -> None:
        self.index, self.function = device.index, _load(kernel, device.index)
        self.config, self.stream = _config(launch.programs, kernel, device), 0
        self.lock = threading.Lock()  # the driver reads the block with the GIL released
        self.values: Sequence[int] = ()
        self.specs: list[tuple[int, TensorMap]] = []  # not encoded yet, for want of an address
        self.maps: tuple[tuple[Any, int, int, int], ...] = ()  # with the word that says where it points, and its source
        self.words = words = array("q")
        patches = []
        for arg in _passed(launch.args, []):
            if isinstance(arg, TensorMap):
                self.specs.append((len(words), arg))
                words.extend([0] * len(_bytes_of(arg)))
            elif isinstance(arg, (Pointer, Bits)):
                patches.append((len(words), arg.slot, getattr(arg, "offset", 0)))
                words.append(0)
            else:
                words.append(getattr(arg, "value", arg))
        words.extend([0] * _SCRATCH_POINTERS)
        first, self.patches = words.buffer_info()[0], tuple(patches)
        self.table = array("Q", range(first, first + 8 * len(words), 8))
        self.parameters = self.table.buffer_info()[0]

    def _encode_maps(self, values: Sequence[int]) -> None:
        maps = []
        for place, spec in self.specs:
            slot, offset = spec.pointer.slot, spec.pointer.offset
            self.words[place] = address = values[slot] + offset
            maps.append((_encode(spec, address), place, slot, offset))
            self.table[place] = maps[-1][0].getPtr()
        self.maps, self.specs = tuple(maps), []

    def _bind(self, values: Sequence[int]) -> None:
        self.values, words = (), self.words  # should this fail half way, the block matches no call
        if self.specs:
            self._encode_maps(values)
        for place, slot, offset in self.patches:
            words[place] = values[slot] + offset
        for tensor_map, place, slot, offset in self.maps:
            if (address := values[slot] + offset) != words[place]:
                _checked(driver.cuTensorMapReplaceAddress(tensor_map, address))
                words[place] = address
        self.values = values

    def __call__(self, values: Sequence[int], stream: int) -> None:
        """`values` are a call's addresses and scalars, by slot."""
        if not _thread.has_context:
            _enter_context(self.index)
        with self.lock:
            if values != self.values:  # a loop's allocations soon repeat
                self._bind(values)
            if stream != self.stream:
                self.config.hStream = self.stream = stream
            reply = driver.cuLaunchKernelEx(self.config, self.function, self.parameters, 0)
        if reply[0]:
            _checked(reply)
