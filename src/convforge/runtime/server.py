"""The process behind `workers`. It pays once for importing PyTorch and starting Triton, and its children compile."""

import multiprocessing
import os
import pickle
import signal
import sys
from concurrent.futures import ProcessPoolExecutor

import triton
from triton.runtime.cache import triton_key

from .compiler import compile_launch


def _compile(folder: str, job: bytes) -> None:
    triton.knobs.cache.dir = folder
    compile_launch(*pickle.loads(job))


def serve(workers: int) -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # compilers print
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a notebook carries on after it
    triton_key()  # it hashes Triton's library, which takes a second
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    # Only the server may hold the pipe, whose end tells the user's process that it has gone.
    inherited = (os.close, (replies,)) if context.get_start_method() == "fork" else (None, ())
    pool = ProcessPoolExecutor(workers, context, *inherited)
    try:
        pool.submit(int).result()
        os.write(replies, b"0\n" * workers)
        while message := pickle.load(sys.stdin.buffer):
            number, *job = message
            pool.submit(_compile, *job).add_done_callback(lambda _, n=number: os.write(replies, b"%d\n" % n))  # type: ignore[misc]
    finally:
        for child in multiprocessing.active_children():  # Triton renames each file into place whole
            child.kill()
        os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
