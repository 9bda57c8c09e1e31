"""Hand finished routes to `replay.cpp`, which then serves their calls in about the host time that ATen's kernels take.

It needs a C++ compiler. Without one, and until it is built, every call goes through Python.
"""

import ctypes
import functools
import itertools
from array import array
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

import torch

from ...kernels.family import SCRATCH_ALIGNMENT, cdiv
from ...problem.strided import WORKSPACE
from ...runtime.native import Build
from ..usage import Outcome
from . import convolutions, scopes
from .routes import MAX_ROUTES, Route
from .translation import FIRST_MADE

KEY = "CUDA" if torch.version.cuda else None  # the dispatch key that it serves

_SIGNATURES = {
    "use_driver": [c_void_p] * 3,
    "keep_theirs": [c_char_p] * 2,
    "cover": [c_char_p] * 2,
    "serve_everywhere": [c_bool],
    "add_launch": [c_void_p, *[c_uint] * 4, *[c_void_p, c_size_t] * 3],
    "learn": [c_int64, c_int64, c_bool],
}

library: Any = None
_numbers = itertools.count()
_outcomes: dict[int, Outcome] = {}


@functools.cache
def build() -> Build:
    return Build(Path(__file__).with_suffix(".cpp"))


def _driver() -> Sequence[Any]:
    driver = ctypes.CDLL("libcuda.so.1")
    return driver.cuLaunchKernelEx, driver.cuTensorMapReplaceAddress, driver.cuCtxGetCurrent


def load(wait: bool = False) -> bool:
    """Whether it is ready. The first call starts the build."""
    global library
    if library is None and (built := build().result(wait)):
        for name, types in _SIGNATURES.items():
            getattr(built, name).argtypes = types
        built.collect.restype = c_int64
        built.use_driver(*_driver())
        library = built
    return library is not None


def _add_launch(block: Any, sources: dict[int, tuple[int, int]], bits: dict[int, int]) -> None:
    """Both are by slot. A source is its number in `replay.cpp`, and an offset from that."""
    words, patches = array("q", block.words), array("q")
    for place, slot, offset in (*(each[1:] for each in block.maps), *block.patches):
        if slot in bits:
            words[place] = bits[slot]
        else:
            patches.extend((place, sources[slot][0], sources[slot][1] + offset))
    maps, config = array("Q", [each[0].getPtr() for each in block.maps]), block.config
    shape = (config.gridDimX, config.blockDimX, config.sharedMemBytes, config.numAttrs)
    lists = (*words.buffer_info(), patches.buffer_info()[0], len(patches) // 3, *maps.buffer_info())
    library.add_launch(int(block.function), *shape, *lists)


def learn(route: Route, name: str, args: Sequence[Any], made: Sequence[Any], results: Sequence[Any]) -> None:
    """For the call being served: `made` are its parts' results, and `results` the operator's. A route that PyTorch
    keeps has neither."""
    parts: Any = [part for part in route.launchers or () if part] if made else []
    if len(_outcomes) >= MAX_ROUTES:
        forget()
    if not all(hasattr(block, "words") for launcher, _ in parts for block in launcher.runner.launchers):
        return  # Triton launches one of them
    returned = {id(result): (i, 0) for i, result in enumerate(results)}
    workspace, tensors = len(results), (each for each in made if each is not None)
    size = max((launcher.workspace_bytes for launcher, _ in parts), default=0)
    homes: list[tuple[int, int]] = []  # of all that was made
    for launcher, places in parts:
        sources = [homes[0] if place == FIRST_MADE else (workspace + 1 + place, 0) for place in places]
        for tensor in itertools.islice(tensors, len(launcher.outputs)):
            homes.append(returned.get(id(tensor), (workspace, size)))
            sources.append(homes[-1])
            if id(tensor) not in returned:  # a copy, or a gradient that nobody wants
                size += cdiv(tensor.nbytes, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        bits = dict(enumerate(launcher.bits, len(sources)))
        for block in launcher.runner.launchers:
            _add_launch(block, dict(enumerate(sources)) | {WORKSPACE: (workspace, 0)}, bits)
    _outcomes[number := next(_numbers)] = route.outcome
    library.learn(number, size, name == convolutions.BACKWARD and args[-1][2])


def _served() -> Iterator[tuple[Outcome, int]]:
    calls = c_int64()
    while library is not None and (number := library.collect(ctypes.byref(calls))) >= 0:
        if outcome := _outcomes.get(number):
            yield outcome, calls.value


def collect() -> None:
    """Count the calls that it has served. This must come before any change of scopes, and any look at their usage."""
    for outcome, calls in _served():
        scopes.count(scopes.active, outcome, calls)


def forget() -> None:
    if library is not None:
        library.forget()
        collect()
        _outcomes.clear()
