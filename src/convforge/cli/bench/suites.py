"""What `convforge bench` sets against what. Ours is always the public call with its default choice."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ... import ops
from ...cases import POOLS, standard_layouts
from ...ops.plans import plan
from ...problem import dtypes
from ...problem.geometry import Role
from ...reference import check
from ...runtime.timing import Timed
from ...workloads.epilogues import FUSED, QUANTIZED, RESIDUAL, Epilogue
from ...workloads.fused import FusedLayer
from ...workloads.jobs import Job, require_runnable
from ...workloads.layers import Layer, random_tensor
from ...workloads.machine import require_memory
from ...workloads.norms import Norm
from ...workloads.pools import Pool
from ...workloads.tensors import TensorOp
from . import Contest, Lineup, Score

TENSOR_BYTES = 256 << 20


class Entry(NamedTuple):
    job: Job
    direction: str  # as listed; that of a transposed convolution's job is the opposite
    calls: int


def _factors(layer: Layer, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    require_memory(24 * sum(math.prod(layer.shape(role)) for role in Role), device)
    return layer.factors(device)


def _plain(listed: Layer, device: torch.device) -> Lineup:
    """Both memory formats run. Any other layout that is listed is set against the faster of them."""
    if listed.dtype.itemsize == 1 or listed.case.types or listed.case.casts:
        raise ValueError("PyTorch has no convolution of 8-bit or mixed types to compare with; see --suite quantized")
    layer, either = replace(listed, layouts=None), ("PyTorch last", "PyTorch first")
    torch.backends.cudnn.allow_tf32 = dtypes.resolve_precision(layer.precision, device) == "tf32"
    formats = {standard_layouts("conv", len(layer.case.input), name == "last"): name for name in ("last", "first")}
    own = formats.get(listed.layouts) if listed.layouts else "last"
    scores = {"channels last": Score("ours last", either), "channels first": Score("ours first", ("PyTorch first",))}
    lineup = Lineup({}, {}, scores, Score(f"ours {own}", (f"PyTorch {own}",)) if own else Score("ours listed", either))
    factors = _factors(layer, device)
    expected = layer.expected(*factors)
    for name, each in (("last", layer), ("first", replace(layer, channels_last=False))):
        if name == "first":
            factors = tuple(t.new_empty(t.shape).copy_(t) for t in factors)  # type: ignore[assignment]
        layer.verify(each.ours()(*factors), expected)
        peer = each.evenly_padded()
        lineup.plans[f"ours {name}"] = each.plan(*factors)
        lineup.entrants[f"ours {name}"] = Timed(each.ours(), factors)
        theirs = factors if peer == each else peer.factors(device)
        lineup.entrants[f"PyTorch {name}"] = Timed(peer.theirs(factors[0]), theirs)
    if own is None:
        factors = listed.factors(device)
        lineup.plans["ours listed"] = chosen = listed.plan(*factors)
        listed.verify(chosen(), listed.oracle(chosen, *factors)[0])
        lineup.entrants["ours listed"] = Timed(listed.ours(), factors)
    return lineup


def _fused(layer: Layer, epilogue: Epilogue, device: torch.device) -> Lineup:
    layer = layer.evenly_padded()
    x, w = _factors(layer, device)
    inputs, ours, peer = (x, w, *epilogue.operands(layer, device)), epilogue.inside(layer.ours()), layer.theirs(x)
    epilogue.verify(layer, ours(*inputs), layer.expected(x, w), *inputs[2:])

    def eager(x: torch.Tensor, w: torch.Tensor, *operands: torch.Tensor) -> Any:
        return epilogue.fn(peer(x, w), *operands)

    def cudnn(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        window = (layer.case.stride, layer.case.pad_left, layer.case.dilation, layer.case.groups)
        return torch.cudnn_convolution_add_relu(x, w, skip, 1, bias.view(-1), *window)

    torch.compiler.reset()  # each layer is a new shape, and past a few Dynamo would stop compiling
    peers: dict[str, Callable[..., Any]] = {"torch.compile": torch.compile(eager, dynamic=False, fullgraph=True)}
    peers["eager"] = eager
    if epilogue is RESIDUAL and x.is_cuda and x.dim() > 3 and not torch.version.hip:
        peers["cuDNN fused"] = cudnn
    entrants = {name: Timed(call, inputs) for name, call in {"ours": ours, **peers}.items()}
    plans = {"ours": epilogue.inside(layer.plan)(*inputs)}
    return Lineup(entrants, plans, {name: Score("ours", (name,)) for name in peers})


def _quantized(layer: Layer, device: torch.device) -> Lineup:
    """int8 and fp8 scale each channel and store their own type, as a quantized network does."""
    lineup = Lineup({}, {}, {f"{dtype} over fp16": Score(dtype, ("fp16",)) for dtype in ("int8", "fp8")})
    for dtype, epilogue in QUANTIZED.items():
        each = replace(layer, case=replace(layer.case, dtype=dtype))
        inputs, ours = (*_factors(each, device), *epilogue.operands(each, device)), epilogue.inside(each.ours())
        epilogue.verify(each, ours(*inputs), each.expected(inputs[0], inputs[1]), *inputs[2:])
        lineup.plans[dtype], lineup.entrants[dtype] = epilogue.inside(each.plan)(*inputs), Timed(ours, inputs)
    return lineup


def _pooled(pool: Pool, device: torch.device) -> Lineup:
    """Going backward, both sides read PyTorch's 64-bit indices."""
    case = replace(pool.case, strides=None, index_mode=pool.case.index_mode and "image")
    pool = Pool(case, pool.direction, pool.layout.endswith("C") if pool.layout else pool.channels_last)
    require_memory(32 * math.prod(pool.shape(case.input)), device)
    tensors = pool.factors(device)
    peers = {f"PyTorch {name}": Timed(call, tensors) for name, call in pool.theirs(tensors[0]).items()}
    pool.verify(pool.ours()(*tensors), pool.expected(*tensors))
    entrants = {"ours": Timed(pool.ours(), tensors), **peers}
    score = Score("ours", tuple(peers))
    return Lineup(entrants, {"ours": pool.plan(*tensors)}, {"PyTorch": score}, score)


def _normalized(job: Norm, device: torch.device) -> Lineup:
    require_memory(64 * math.prod(job.shape), device)
    tensors, score = job.factors(device), Score("ours", ("PyTorch",))
    chosen = job.plan(*tensors)
    expected = job.oracle(chosen, *tensors)[0]
    job.verify(chosen(), expected)
    entrants = {"ours": Timed(job.ours, tensors), "PyTorch": job.theirs(*tensors)}
    return Lineup(entrants, {"ours": chosen}, {"PyTorch": score}, score, job.floor_bytes(tensors[0]))


def _combined(job: TensorOp, device: torch.device) -> Lineup:
    require_runnable(job, device, verify=True)
    tensors, score = job.factors(device), Score("ours", ("PyTorch",))
    chosen = job.plan(*tensors)
    expected = job.oracle(chosen, *tensors)[0]
    job.verify(chosen(), expected)
    entrants = {"ours": Timed(job.ours, tensors), "PyTorch": Timed(job.theirs, tensors)}
    return Lineup(entrants, {"ours": chosen}, {"PyTorch": score}, score)


def _tensor_op(name: str, dtype: torch.dtype, device: torch.device) -> Lineup:
    a, b, c = (random_tensor((TENSOR_BYTES // dtype.itemsize >> 20, 256, 64, 64), dtype, device) for _ in range(3))
    vector = b[:1, :, :1, :1].clone()
    # Our call, its arguments, PyTorch's quickest equivalent, and the tensors that both take.
    table: dict[str, Any] = {
        "add": (ops.tensor_op, lambda a, b: (("add", a, b), {}), torch.add, (a, b)),
        "mul by channel": (ops.tensor_op, lambda a, v: (("mul", a, v), {}), torch.mul, (a, vector)),
        "max, scaled": (
            ops.tensor_op,
            lambda a, b: (("max", a, b), {"alpha1": 2.0, "alpha2": 0.5}),
            lambda a, b: torch.maximum(2 * a, 0.5 * b),
            (a, b),
        ),
        "min with beta": (
            ops.tensor_op,
            lambda a, b, c: (("min", a, b), {"beta": 0.5, "out": c}),
            lambda a, b, c: torch.add(torch.minimum(a, b), c, alpha=0.5, out=c),
            (a, b, c),
        ),
        "set": (ops.set_tensor, lambda a: ((a, 1.5), {}), lambda a: a.fill_(1.5), (a,)),
        "scale": (ops.scale_tensor, lambda a: ((a, -1.0), {}), lambda a: a.mul_(-1.0), (a,)),
    }
    call, arguments, theirs, tensors = table[name]

    def ours(*tensors: torch.Tensor, through: Callable[..., Any] = call) -> Any:
        args, kwargs = arguments(*tensors)
        return through(*args, **kwargs)

    expected = theirs(*(tensor.to(torch.float32, copy=True) for tensor in tensors))
    check(ours(*tensors), expected, precision="ieee")
    entrants = {"ours": Timed(ours, tensors), "PyTorch": Timed(theirs, tensors)}
    plans = {"ours": ours(*tensors, through=functools.partial(plan, call))}
    return Lineup(entrants, plans, {"PyTorch": Score("ours", ("PyTorch",))})


def _listed(job: Job, device: torch.device) -> Lineup:
    if isinstance(job, Layer):
        return _plain(job, device)
    if isinstance(job, Norm):
        return _normalized(job, device)
    return _combined(job, device) if isinstance(job, TensorOp) else _pooled(job, device)


def _forward_layers(entries: Sequence[Entry]) -> list[Layer]:
    """In PyTorch's axes, channels last, and without a listed epilogue."""
    layers = (entry.job for entry in entries if isinstance(entry.job, Layer))
    forward = (layer.plain if isinstance(layer, FusedLayer) else layer for layer in layers)
    return [replace(layer, layouts=None) for layer in forward if layer.direction == "forward"]


def plain(entries: Sequence[Entry]) -> Iterator[Contest]:
    for job, direction, calls in entries:
        yield Contest(job.case.family, job.case.name, direction, functools.partial(_listed, job), calls)


def fused(entries: Sequence[Entry]) -> Iterator[Contest]:
    for epilogue, layer in itertools.product(FUSED, _forward_layers(entries)):
        yield Contest(epilogue.label, layer.case.name, layer.case.family, functools.partial(_fused, layer, epilogue))


def quantized(entries: Sequence[Entry]) -> Iterator[Contest]:
    for layer in _forward_layers(entries):
        yield Contest(layer.case.family, layer.case.name, "forward", functools.partial(_quantized, layer))


def pooled(entries: Sequence[Entry]) -> Iterator[Contest]:
    """Each pool in both memory formats, whichever was listed."""
    for op, last, (job, direction, _) in itertools.product(POOLS, (True, False), entries):
        if isinstance(job, Pool) and job.op == op:
            label, pool = f"{op} {direction}, channels {'last' if last else 'first'}", Pool(job.case, direction, last)
            yield Contest(label, job.case.name, job.case.family, functools.partial(_pooled, pool), 0)


def norms(entries: Sequence[Entry]) -> Iterator[Contest]:
    """Each norm in both memory formats, whichever was listed."""
    for last, (job, direction, _) in itertools.product((True, False), entries):
        if isinstance(job, Norm):
            label, each = f"{direction}, channels {'last' if last else 'first'}", replace(job, channels_last=last)
            yield Contest(label, job.case.name, job.case.family, functools.partial(_normalized, each), 0)


def tensor(entries: Sequence[Entry]) -> Iterator[Contest]:
    for name in ("add", "mul by channel", "max, scaled", "min with beta", "set", "scale"):
        for dtype in (torch.float16, torch.float32):
            yield Contest(name, name, dtypes.name(dtype), functools.partial(_tensor_op, name, dtype))


SUITES = {"conv": plain, "fused": fused, "quantized": quantized, "pool": pooled, "norm": norms, "tensor": tensor}
