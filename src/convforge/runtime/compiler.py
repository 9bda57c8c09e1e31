"""Compile a `Launch` for a device, which need not be present.

The signature is spelled out here instead of by Triton's launcher, which would specialise on sizes
that happen to be 1 or a multiple of 16, and so compile again for new images.
"""

import contextlib
import functools
import gc
import importlib
import json
import linecache
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import JITCallable

from . import mends, vetting
from .device import Device
from .steps import Bits, Integer, Launch, Pointer, TensorMap, leaves, map_leaves

_TYPE_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "u1",
}

TESTED_RELEASES = ("3.6", "3.7", "3.8", "3.9")  # any other must pass `vetting`
RELEASE = ".".join(triton.__version__.split(".")[:2])
# Where a tile's addresses have no order that it can see, Triton lays its lanes along the columns; 3.6 took the rows.
LANES_ALONG_COLUMNS = RELEASE != "3.6"

_compiled: dict[Hashable, CompiledKernel] = {}
lock = threading.RLock()  # Triton's hashing and code generator keep state on shared functions
if hasattr(os, "register_at_fork"):  # a child that was forked during another thread's compile would wait for ever
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

Made = TypeVar("Made")


@functools.cache
def _warn_once(text: str) -> None:
    warnings.warn(text, stacklevel=1)


@functools.cache
def _triton_fault(hopper: bool, index: int) -> str | None:
    try:
        importlib.import_module(".gluon", __package__)
    except (ImportError, AttributeError) as error:
        return f"Gluon, which this build of Triton lacks ({error})"
    if RELEASE in TESTED_RELEASES:
        return None
    if not hopper:  # too few kernels depend on it there to be worth minutes of testing
        return f"a Triton that convforge knows, and this is {triton.__version__}"
    fault = vetting.fault(index)
    return fault and f"to pass a self-test on Triton {triton.__version__}, and {fault}"


def gluon_fault(device: Device) -> str | None:
    """Why Gluon kernels cannot be used, if they cannot."""
    if device.backend != "cuda" or not device.has_tensor_cores:
        return "it needs an NVIDIA GPU from Ampere on"
    if (need := _triton_fault(device.hopper, device.index)) is None:
        return None
    fault = f"the {'Hopper' if device.hopper else 'banded'} kernels need {need}"
    if device.hopper:
        _warn_once(f"{fault}; convforge will use its slower portable kernels")
    return fault


def is_constant(arg: Any) -> bool:
    return arg is None or isinstance(arg, tl.constexpr)


def _type_name(arg: Any) -> str:
    match arg:
        case Pointer():
            return "*" + _TYPE_NAMES[arg.dtype]
        case Integer() | Bits():
            return "i64" if arg.wide else "i32"
        case int():
            assert -(2**31) <= arg < 2**31, f"{arg} needs Integer(wide=True)"
            return "i32"
        case TensorMap():
            from triton.experimental.gluon.language import NVMMASharedLayout

            layout = NVMMASharedLayout(arg.swizzle_bytes, arg.pointer.dtype.itemsize * 8, len(arg.block))
            return f"tensordesc<{_TYPE_NAMES[arg.pointer.dtype]}{list(arg.block)},{layout!r}>"
    assert is_constant(arg), f"a kernel cannot take {arg!r}"
    return "constexpr"


def _divisibility(arg: Any) -> int:
    return arg.alignment if isinstance(arg, Pointer) else arg.multiple_of if isinstance(arg, Integer) else 1


def _source(launch: Launch) -> ASTSource:
    flat = list(leaves(launch.args))
    signature = dict(zip(launch.kernel.arg_names, map_leaves(_type_name, launch.args), strict=True))
    constants = {path: getattr(arg, "value", None) for path, arg in flat if is_constant(arg)}
    hints = {path: [["tt.divisibility", _divisibility(arg)]] for path, arg in flat if _divisibility(arg) > 1}
    if launch.kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        return GluonASTSource(launch.kernel, signature, constants, hints)
    return ASTSource(launch.kernel, signature, constants, hints)


def _compiled_in(arg: Any) -> Hashable:
    """All that `_source` takes from an argument, at a tenth of its cost."""
    kind = type(arg)
    if kind is int:
        return 1, False
    if kind is Integer:
        return arg.multiple_of, arg.wide
    if arg is None:
        return "None"
    if kind is Pointer:
        return arg.dtype, arg.alignment
    if kind is tl.constexpr:
        return arg.value if isinstance(arg.value, JITCallable) else str(arg.value)
    if kind is TensorMap:
        return arg.pointer.dtype, arg.block
    return tuple(map(_compiled_in, arg)) if isinstance(arg, tuple) else _type_name(arg)


def identity(launch: Launch, device: Device) -> Hashable:
    """Equal for launches that share a binary."""
    chip = device.backend, device.arch, device.runs_on
    return launch.kernel, _compiled_in(launch.args), *chip, *sorted(launch.options.items())


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Triton's front end makes objects so fast that full collections would take a quarter of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _instructions_of(device: Device) -> Iterator[None]:
    """A Hopper GPU that stands in for a card without wgmma uses mma.sync. Only a variable tells Triton so."""
    if device.runs_on != 90 or device.hopper or "DISABLE_MMA_V3" in os.environ:
        yield
        return
    os.environ["DISABLE_MMA_V3"] = "1"
    try:
        yield
    finally:
        del os.environ["DISABLE_MMA_V3"]


def despite_the_cache(make: Callable[[], Made]) -> Made:
    """Triton builds everything in its cache folder, which may be read-only, full or damaged."""
    try:
        return make()
    except (OSError, json.JSONDecodeError):
        with lock, tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            usual, triton.knobs.cache.dir = triton.knobs.cache.dir, folder
            made = make()
    _warn_once(f"convforge cannot keep kernels in {usual}, so every process compiles them. Set TRITON_CACHE_DIR")
    return made


def _compile(source: ASTSource, launch: Launch, device: Device) -> CompiledKernel:
    target = GPUTarget(device.backend, device.runs_on or device.arch, device.warp_size)
    options = {"enable_fp_fusion": True, **launch.options}  # Triton 3.10 turns FMA off by default
    with mends.whole_tuples(), _uncollected(), _instructions_of(device), triton.knobs.compilation.scope():
        # Line numbers cost a tenth of a compile, and only profilers read them.
        triton.knobs.compilation.disable_line_info = os.environ.get("TRITON_DISABLE_LINE_INFO") != "0"
        triton.knobs.compilation.store_binary_only = False  # the launcher reads the PTX
        return triton.compile(source, target, options)


def compile_launch(launch: Launch, device: Device) -> CompiledKernel:
    with lock:
        if (kernel := _compiled.get(key := identity(launch, device))) is None:
            kernel = _compiled[key] = despite_the_cache(lambda: _compile(_source(launch), launch, device))
        return kernel


class _NotCached(Exception):
    pass


def _refuse(*args: Any) -> None:
    raise _NotCached


def is_cached(launch: Launch, device: Device) -> bool:
    """Whether it is in memory or on disk. Triton has no such query, but it asks for a source's IR only on a miss."""
    with lock, contextlib.suppress(_NotCached, OSError, json.JSONDecodeError):
        if (key := identity(launch, device)) not in _compiled:
            source = _source(launch)
            source.make_ir = _refuse
            _compiled[key] = _compile(source, launch, device)
        return True
    return False


def compiled_count() -> int:
    """Distinct kernels that this process has compiled or read from Triton's cache."""
    return len(_compiled)


def define(name: str, source: str, scope: dict[str, Any]) -> Any:
    """Make a Triton function from source text, which Triton reads back through `inspect`."""
    filename = f"<convforge {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    names = {**scope, "tl": tl, "__name__": "convforge.fused"}
    exec(compile(source, filename, "exec"), names)
    function = triton.jit(names[name])
    function.definition = name, source, scope  # from which another process makes it again
    return function
