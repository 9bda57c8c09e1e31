"""Compile kernels side by side, in other processes, which leave them in Triton's cache.

The workers only ever save time: `compile_launch` compiles whatever they have not. They are children of a small server.
A user's process may have threads, a GPU's context and an unguarded main module, and so can neither fork nor spawn.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future
from typing import IO, Any, NamedTuple

import triton

from . import compiler, shipping
from .device import Device
from .steps import Launch

_IDLE_SECONDS = 30  # after which the workers give their memory back


class Job(NamedTuple):
    launch: Launch
    device: Device
    future: Future[None]  # cancelled if the caller has taken the job back


def cores() -> int:
    """This process's share of them. torchrun says how many processes it has started on this machine."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(usable // int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)


class _Pool:
    """A job is sent only when a worker is free, so until then its caller can take it back."""

    def __init__(self, workers: int) -> None:
        command = [sys.executable, "-P", "-m", f"{__package__}.server", str(workers)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.server: Any = subprocess.Popen(command, env=environment, **pipes)
        self.owner, self.open, self.lock = os.getpid(), True, threading.Lock()
        self.waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self.sent: dict[int, Job] = {}
        self.free = threading.Semaphore(0)
        threading.Thread(target=self._send, name="convforge-send", daemon=True).start()
        threading.Thread(target=self._receive, name="convforge-receive", daemon=True).start()

    def accepts(self, job: Job) -> bool:
        with self.lock:
            if self.open:
                self.waiting.put(job)
            return self.open

    def _next(self) -> Job | None:
        while self.open:
            with contextlib.suppress(queue.Empty):
                return self.waiting.get(timeout=_IDLE_SECONDS)
            with self.lock:
                self.open &= bool(self.sent) or not self.waiting.empty()
        return None

    def _send(self) -> None:
        with contextlib.suppress(OSError), self.server.stdin as pipe:
            while self.free.acquire() and (job := self._next()):
                with self.lock:
                    started = self.open and job.future.set_running_or_notify_cancel()
                    self.sent |= {id(job): job} if started else {}
                if started:
                    _write(pipe, (id(job), triton.knobs.cache.dir, shipping.dumps((job.launch, job.device))))
                else:
                    job.future.cancel()
                    self.free.release()
            _write(pipe, None)  # a forked child may hold the pipe open

    def _receive(self) -> None:
        """The server names each finished job, and at its start no job once for each worker."""
        with self.server.stdout as pipe:
            for line in pipe:
                if job := self.sent.pop(int(line), None):
                    job.future.set_result(None)
                self.free.release()
        with self.lock:
            self.open = False
            for job in self.sent.values():
                job.future.set_result(None)
            with contextlib.suppress(queue.Empty):
                while True:
                    self.waiting.get_nowait().future.cancel()
        self.free.release()
        self.server.wait()


def _write(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


_pool: _Pool | None = None
_jobs: dict[Hashable, Job] = {}


def _submit(key: Hashable, job: Job, most: int | None) -> None:
    global _pool
    with contextlib.suppress(OSError):  # no process can be started
        if _pool is None or not _pool.open:
            _pool = _Pool(most or cores())
    if _pool is None or not _pool.accepts(job):
        job.future.cancel()
    _jobs[key] = job


def start(launches: Iterable[Launch], device: Device, most: int | None = None) -> list[Job]:
    """Begin to compile those that no cache holds, on at `most` so many cores. Returns the unfinished jobs."""
    global _pool
    if not device.is_gpu:
        return []
    distinct = {compiler.identity(launch, device): launch for launch in launches}
    with compiler.lock:
        if _pool is not None and _pool.owner != os.getpid():  # its threads did not survive the fork
            _pool = None
            _jobs.clear()
        for key, launch in distinct.items():
            if key not in _jobs and not compiler.is_cached(launch, device):
                _submit(key, Job(launch, device, Future()), most)
        return [job for key in distinct if (job := _jobs.get(key)) and not job.future.done()]


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Any]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("convforge is compiling kernels", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    console, own = Console(stderr=True), {"redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal, **own) as progress:  # type: ignore[arg-type]
        task = progress.add_task("", total=total)
        yield lambda: progress.advance(task)


def finish(jobs: Iterable[Job]) -> None:
    """Wait for them, and meanwhile compile those that no worker has reached. A terminal shows the progress."""
    if not (jobs := [*{job.future: job for job in jobs}.values()]):  # plans share kernels
        return
    with _progress(len(jobs)) as advance:
        for job in reversed(jobs):
            if job.future.cancel():
                with contextlib.suppress(Exception):  # it will be raised where the kernel is needed
                    compiler.compile_launch(job.launch, job.device)
                advance()
        for job in jobs:
            if not job.future.cancelled():
                job.future.result()
                advance()


def compile_all(launches: Iterable[Launch], device: Device, most: int | None = None) -> int:
    """Fill Triton's cache. Returns the number of distinct kernels."""
    distinct = {compiler.identity(launch, device): launch for launch in launches}
    finish(start(distinct.values(), device, most))
    return len(distinct)
