"""The tuning store: the candidate that `convforge tune` found fastest for a problem.

An entry is the file `tuning/<GPU>/<problem>/<kernel version>.json`. It is renamed into place whole, so neither
another writer nor a kill can damage it. It holds only a candidate's name, and every candidate is right.
"""

import contextlib
import hashlib
import json
import os
import re
import uuid
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..kernels import VERSION
from ..problem import Problem, dtypes
from ..problem.conv import ConvProblem
from ..problem.pool import PoolProblem
from ..runtime.device import Device

FORMAT = 1


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CONVFORGE_CACHE_DIR") or Path(caches, "convforge"), "tuning")


def shelf(device: Device) -> Path:
    return folder() / re.sub(r"\W+", "-", f"{device.name or device.backend} {device.processors}")


def _described(problem: ConvProblem | PoolProblem) -> dict[str, Any]:
    """What decides the winner. A bias or an activation does not, so those calls share the bare one's entry."""
    images = [operand for operand in problem.epilogue.operands if any(operand.strides[3:])]
    tensors = (*problem.factors, *images, *problem.written)
    if isinstance(problem, ConvProblem):
        operation = problem.direction.name.lower() + " tf32" * problem.tf32
    else:
        operation = ("max" if problem.pooling.maximum else "average") + " backward" * problem.pooling.backward
    return {
        "operation": operation,
        "window": [[axis.filter, axis.stride, axis.dilation, axis.left] for axis in problem.window],
        "tensors": [[dtypes.name(t.dtype), [*t.sizes], [*t.strides], t.alignment] for t in tensors],
    }


def _path(described: dict[str, Any], device: Device) -> Path:
    return shelf(device) / hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32] / f"{VERSION}.json"


def save(problem: ConvProblem | PoolProblem, device: Device, kernel: str, seconds: float) -> None:
    """It also clears the parts that killed writers left. A live writer that loses its part that way writes another."""
    path = _path(described := _described(problem), device)
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with (part := path.with_name(f"{uuid.uuid4().hex}.part")).open("x") as file:
            json.dump({"format": FORMAT, "problem": described, "kernel": kernel, "seconds": seconds}, file)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            part.replace(path)
            break
    for stray in shelf(device).glob("*/*.part"):
        with contextlib.suppress(OSError):  # it is gone, or another user's
            stray.unlink()


def _ignore(fault: str) -> None:
    warnings.warn(
        f"convforge ignores a tuning entry under {folder()}: {fault}. Run `convforge tune` again", stacklevel=1
    )


def winner(problem: Problem, device: Device, offered: Collection[str]) -> str | None:
    """The stored choice, if there is a sound one."""
    if not isinstance(problem, ConvProblem | PoolProblem) or not os.path.isdir(shelf(device)):
        return None
    path = _path(described := _described(problem), device)
    try:
        entry = json.loads(path.read_bytes())
        if (entry["format"], entry["problem"]) == (FORMAT, described) and entry["kernel"] in offered:
            return entry["kernel"]
        _ignore("it is in another format, or names a kernel that cannot run here")
    except (FileNotFoundError, NotADirectoryError):
        if any(path.parent.glob("*.json")):
            _ignore("it was timed with another version of the kernels")
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        _ignore("it cannot be read")
    return None
