"""A release of Triton that we have not seen gets the Gluon kernels once they pass their share of the self-test on it.

Gluon is experimental, and a new release has been known to compile the same source to a wrong address. The test runs in
a process of its own, since such a fault can also hang or poison a GPU's context.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch
import triton

from .. import __version__

_TRUSTED = "CONVFORGE_TRUST_TRITON"
_SELFTEST = "-m convforge selftest --cases 300 --kernel hopper --kernel banded --kernel direct --kernel _wgmma".split()
_PATIENCE_SECONDS = 600
_PASSED = "passed\n"


def _report() -> Path:
    from triton.runtime.cache import triton_key  # a hash of the whole installation, so it tells nightly builds apart

    name = hashlib.sha256(f"{__version__} {triton_key()}".encode()).hexdigest()[:32]
    return Path(triton.knobs.cache.dir, f"convforge-selftest-{name}.txt")


def _test(index: int) -> str:
    print(f"convforge tests its kernels on Triton {triton.__version__}, once. It may take minutes.", file=sys.stderr)
    environment = os.environ | {_TRUSTED: "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", *_SELFTEST, "--device", f"cuda:{index}"]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"It did not end within {_PATIENCE_SECONDS} s.\n"
    return done.stdout + done.stderr if done.returncode else _PASSED


def fault(index: int) -> str | None:
    """Why it has not earned them on that GPU, if it has not."""
    if os.environ.get(_TRUSTED) == "1":
        return None
    try:
        if not (report := _report()).exists():
            if not torch.cuda.is_available():
                return "there is no GPU to test them on"
            report.parent.mkdir(parents=True, exist_ok=True)
            (part := report.with_suffix(f".{os.getpid()}")).touch()  # no test is run whose result cannot be kept
            part.write_text(_test(index), "utf-8")
            part.replace(report)
        return None if report.read_text("utf-8") == _PASSED else f"they failed it; see {report}, or delete it to retry"
    except (ImportError, OSError) as error:
        return f"they cannot be tested ({error})"
