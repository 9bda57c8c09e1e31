"""The block of arguments that the CUDA driver reads, with a stand-in for the driver."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl

from convforge.runtime import cuda
from convforge.runtime.device import H100
from convforge.runtime.steps import Bits, Integer, Launch, Pointer, TensorMap

KERNEL = SimpleNamespace(metadata=SimpleNamespace(num_warps=4, shared=0))
MAP = TensorMap(Pointer(1, 32, torch.float16, 16), (8, 64), (64, 1), (8, 64), (1, 1), (8, 64))
ARGS = (
    Pointer(0, 16, torch.float16, 16),
    (-3, None, (tl.constexpr(7), Integer(2**40, wide=True))),
    MAP,
    Bits(2, False),
)
TYPES = (ctypes.c_uint64, ctypes.c_int32, ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_int32] * 2, *[ctypes.c_int64] * 2)
TYPES += (ctypes.c_int32, ctypes.c_uint64, ctypes.c_uint64)


class Map(ctypes.c_uint64):
    def getPtr(self):
        return ctypes.addressof(self)


@pytest.fixture
def launches(monkeypatch):
    seen = []

    def start(config, function, parameters, extra):
        table = (ctypes.c_void_p * len(TYPES)).from_address(parameters)
        seen.append([int(config.hStream), *(t.from_address(at).value for t, at in zip(TYPES, table, strict=True))])
        return (0,)

    monkeypatch.setattr(cuda, "_load", lambda kernel, index: None)
    monkeypatch.setattr(cuda, "_enter_context", lambda index: None)
    monkeypatch.setattr(cuda, "_encode", lambda spec, address: Map(address))
    monkeypatch.setattr(cuda.driver, "cuLaunchKernelEx", start)
    monkeypatch.setattr(cuda.driver, "cuTensorMapReplaceAddress", lambda m, address: (setattr(m, "value", address),))
    return seen


def test_each_launch_passes_its_own_addresses_scalars_and_stream(launches):
    block = cuda.Block(Launch("any", None, 1, ARGS), KERNEL, H100)
    calls = [([2**47, 4096, -5], 0), ([2**47, 4096, -5], 8), ([256, 8192, 9], 8), ([256, 4096, 9], 0)]
    for values, stream in calls:
        block(values, stream)
    assert launches == [[s, x + 16, -3, 2**40, y + 32, 0, 0, 0, 0, bits, 0, 0] for (x, y, bits), s in calls]
