"""Time rival calls fairly: from CUDA graphs, over buffers that do not stay in L2, taking turns."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

_MAX_COPIES = 256
_REPLAY_SECONDS = 1e-3  # long enough to hide the cost of starting a graph


class Timed(NamedTuple):
    call: Callable[..., Any]
    inputs: Sequence[torch.Tensor]


def _copies(inputs: Sequence[torch.Tensor], result: Any) -> list[Sequence[torch.Tensor]]:
    """Enough sets of inputs that each has left L2 before it is read again."""
    touched = {id(tensor): tensor.nbytes for tensor in (*inputs, *tree_leaves(result))}
    cache = torch.cuda.get_device_properties(inputs[0].device).L2_cache_size
    count = min(2 * cache // sum(touched.values()) + 2, _MAX_COPIES)
    return [inputs, *([tensor.clone() for tensor in inputs] for _ in range(count - 1))]


def _elapsed(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the host queues the rest
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / replays


def _captured(calls: Sequence[Callable[[], Any]], held: int = 1) -> torch.cuda.CUDAGraph:
    """So many results are `held` at a time, and therefore lie in different buffers."""
    graph, results = torch.cuda.CUDAGraph(), [None] * held
    graph.capture_begin()
    try:
        for i, call in enumerate(calls):
            results[i % held] = call()
    finally:
        graph.capture_end()
    return graph


def _replayer(timed: Timed) -> Callable[[], float]:
    copies = _copies(timed.inputs, timed.call(*timed.inputs))  # this call compiles, and lets cuDNN search
    calls = [functools.partial(timed.call, *inputs) for inputs in copies] * -(-4 // len(copies))
    graph = _captured(calls, len(copies))
    replays = max(round(_REPLAY_SECONDS / _elapsed(graph, 1)), 1)
    return lambda: _elapsed(graph, replays) / len(calls)


def _on_host(timed: Timed) -> float:
    start = time.perf_counter()
    timed.call(*timed.inputs)
    return time.perf_counter() - start


def seconds(rivals: Sequence[Timed], rounds: int = 7) -> list[float]:
    """The median time of one call of each."""
    if rivals[0].inputs[0].is_cuda:
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(rivals[0].inputs[0].device)):
            samplers = [_replayer(timed) for timed in rivals]
            times = [[sample() for sample in samplers] for _ in range(rounds)]
        del samplers
        torch.cuda.empty_cache()  # or the graphs' pools would never be reused
    else:
        times = [[_on_host(timed) for timed in rivals] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def samples(call: Callable[[], Any], device: torch.device, count: int, burst: int = 1) -> list[float]:
    """Seconds for a call, `count` times, each the mean of a `burst`, over the same buffers as in MIOpenDriver."""
    if device.type != "cuda":
        return [_on_host(Timed(lambda: [call() for _ in range(burst)], ())) / burst for _ in range(count)]
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(device)):
        graph = _captured([call] * burst)
        return [_elapsed(graph, 1) / burst for _ in range(count)]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured, and the allocator keeps a pool for each other one."""
    return torch.cuda.Stream(device)
