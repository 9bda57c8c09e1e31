"""Build a C++ file against the installed PyTorch, once for each release, while the program goes on without it."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch

# A shell runs it, so that the library is still put in place if the program ends first.
_SCRIPT = 'to=$1; shift; ${CXX:-c++} "$@" -o "$to.$$" 2>"$to.log" && mv "$to.$$" "$to"'


class Build:
    """The library is kept beside the compiled kernels."""

    def __init__(self, source: Path) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.library: ctypes.CDLL | None = None
        self.fault: str | None = None
        try:
            self._start(source)
        except (ImportError, OSError) as error:
            self.fault = str(error)

    def _start(self, source: Path) -> None:
        import triton

        home, cuda = Path(torch.__file__).parent, Path(triton.__file__).parent / "backends/nvidia/include"
        name = hashlib.sha256(repr((torch.__version__, torch.version.git_version, source.read_bytes())).encode())
        self.path = Path(triton.knobs.cache.dir, f"convforge-{source.stem}-{name.hexdigest()[:32]}.so")
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            flags = ["-O1", "-std=c++20", "-shared", "-fPIC", f"-I{home / 'include'}", f"-I{cuda}", source]
            links = [f"-L{home / 'lib'}", "-ltorch_cpu", "-lc10"]
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            self.process = subprocess.Popen(["sh", "-c", _SCRIPT, "sh", self.path, *flags, *links], **quiet)  # type: ignore

    def result(self, wait: bool = False) -> ctypes.CDLL | None:
        """None until it is built, or if that has failed."""
        process = self.process
        if self.library or self.fault or (process and (process.wait() if wait else process.poll()) is None):
            return self.library
        try:
            self.library = ctypes.CDLL(os.fspath(self.path))
        except OSError as error:
            self.fault = str(error) if self.path.exists() else f"the C++ compiler failed; see {self.path}.log"
        return self.library
