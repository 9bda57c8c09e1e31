"""Compile a `Launch` for a device, which need not be present.

The signature is spelled out here instead of by Triton's launcher, which would specialise on sizes
that happen to be 1 or a multiple of 16, and so compile again for new images.
"""

import functools
import gc
import importlib
import json
import linecache
import multiprocessing
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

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

# Gluon is experimental and we pass its parameters ourselves, so only known releases are trusted.
_TRITON_RELEASES = ("3.6", "3.7", "3.8", "3.9")
RELEASE = ".".join(triton.__version__.split(".")[:2])
# Where a tile's addresses have no order that it can see, Triton lays its lanes along the columns; 3.6 took the rows.
# Claiming that the rows run on restores that, in the releases that use the claim only where it is aligned too.
# Add none without reading its loads: 3.9 derives addresses from the claim, and so would read the wrong elements.
TAKES_LANE_HINT = RELEASE in ("3.7", "3.8")

_compiled: dict[Hashable, CompiledKernel] = {}
_lock = threading.RLock()
# A child that was forked in the middle of another thread's compile would wait for it for ever.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

Made = TypeVar("Made")


@functools.cache
def _warn_once(text: str) -> None:
    warnings.warn(text, stacklevel=1)


@functools.cache
def _triton_fault() -> str | None:
    if RELEASE not in _TRITON_RELEASES:
        return f"the Hopper kernels need Triton {', '.join(_TRITON_RELEASES)}, and this is {triton.__version__}"
    try:
        importlib.import_module(".gluon", __package__)
    except (ImportError, AttributeError) as error:
        return f"the Hopper kernels need Gluon, which this build of Triton lacks ({error})"
    return None


def gluon_fault(device: Device) -> str | None:
    """Why Gluon kernels cannot be used, if they cannot."""
    if not device.hopper:
        return "it needs an NVIDIA Hopper GPU"
    if fault := _triton_fault():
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


def identity(launch: Launch, device: Device) -> Hashable:
    """Equal for launches that share a binary."""
    return _source(launch).hash(), device.backend, device.arch, *sorted(launch.options.items())


@contextmanager
def _whole_tuples() -> Iterator[None]:
    """Before 3.8, Triton refuses None and strings inside a tuple, and `+` drops the field names of nested ones."""
    if not triton.__version__.startswith(("3.6", "3.7")):
        yield
        return
    core = tl.core
    type_of, add = core._type_for_tuple_values, core.tuple.__add__

    def lenient_type(values: Sequence[Any], fields: Any = None) -> Any:
        return type_of([tl.constexpr(value) if isinstance(value, str | None) else value for value in values], fields)

    core._type_for_tuple_values, core.tuple.__add__ = lenient_type, lambda self, other: core.tuple([*self, *other])
    try:
        yield
    finally:
        core._type_for_tuple_values, core.tuple.__add__ = type_of, add


@contextmanager
def _uncollected() -> Iterator[None]:
    """Triton's front end makes objects so fast that full collections would take a quarter of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def despite_the_cache(make: Callable[[], Made]) -> Made:
    """Triton builds everything in its cache folder, which may be read-only, full or damaged."""
    try:
        return make()
    except (OSError, json.JSONDecodeError):
        with _lock, tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            usual, triton.knobs.cache.dir = triton.knobs.cache.dir, folder
            made = make()
    _warn_once(f"convforge cannot keep kernels in {usual}, so every process compiles them. Set TRITON_CACHE_DIR")
    return made


def compile_launch(launch: Launch, device: Device) -> CompiledKernel:
    with _lock, _whole_tuples(), _uncollected():  # Triton's hashing and code generator keep state on shared functions
        key = identity(launch, device)
        if key not in _compiled:
            target = GPUTarget(device.backend, device.arch, device.warp_size)
            options = {"enable_fp_fusion": True, **launch.options}  # Triton 3.10 turns FMA off by default
            with triton.knobs.compilation.scope():  # line numbers cost a tenth of a compile; only profilers read them
                triton.knobs.compilation.disable_line_info = os.environ.get("TRITON_DISABLE_LINE_INFO") != "0"
                _compiled[key] = despite_the_cache(lambda: triton.compile(_source(launch), target, options))
        return _compiled[key]


_shared: list[tuple[Launch, Device]] = []  # with forked workers, since kernels do not pickle


def _compile_shared(number: int) -> None:
    compile_launch(*_shared[number])


def compile_all(launches: Iterable[Launch], device: Device, most: int | None = None) -> int:
    """Fill Triton's cache on every core, or in at `most` so many processes. Returns the number of distinct kernels."""
    distinct = {identity(launch, device): launch for launch in launches}
    _shared[:] = [(launch, device) for key, launch in distinct.items() if key not in _compiled]
    if _shared:
        _compile_shared(0)  # the workers inherit Triton's start-up work; they never touch the GPU
    if len(_shared) > 1:
        workers = min(most or len(os.sched_getaffinity(0)), len(_shared) - 1)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
            list(pool.map(_compile_shared, range(1, len(_shared))))
    return len(distinct)


def compiled_count() -> int:
    """Distinct kernels that this process has compiled or read from Triton's cache."""
    return len(_compiled)


def define(name: str, source: str, scope: dict[str, Any]) -> Any:
    """Make a Triton function from source text, which Triton reads back through `inspect`."""
    filename = f"<convforge {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {**scope, "tl": tl, "__name__": "convforge.fused"}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[name])
