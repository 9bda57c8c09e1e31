"""What `convforge bench` sets against what. Ours is always the public call with its default choice."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from .. import ops
from ..ops.plans import plan
from ..problem import dtypes
from ..problem.geometry import Role
from ..reference import check
from ..runtime.timing import Timed
from .bench import Contest, Lineup, Score
from .epilogues import AFFINE, PLAIN, REQUANTIZE, RESIDUAL, STATISTICS, Epilogue
from .layers import Layer, random_tensor, require_memory
from .pools import Pool

TENSOR_BYTES = 256 << 20


def _factors(layer: Layer, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    require_memory(24 * sum(math.prod(layer.shape(role)) for role in Role), device)
    return layer.factors(device)


def _plain(layer: Layer, device: torch.device) -> Lineup:
    if layer.dtype.itemsize == 1:
        raise ValueError(f"PyTorch has no {layer.case.dtype} convolution to compare with; see --suite quantized")
    lineup = Lineup({}, {}, {"channels last": Score("ours last", ("PyTorch last", "PyTorch first"))})
    lineup.scores["channels first"] = Score("ours first", ("PyTorch first",))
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
    for dtype, epilogue in (("fp16", PLAIN), ("int8", REQUANTIZE), ("fp8", REQUANTIZE)):
        each = replace(layer, case=replace(layer.case, dtype=dtype))
        inputs, ours = (*_factors(each, device), *epilogue.operands(each, device)), epilogue.inside(each.ours())
        epilogue.verify(each, ours(*inputs), each.expected(inputs[0], inputs[1]), *inputs[2:])
        lineup.plans[dtype], lineup.entrants[dtype] = epilogue.inside(each.plan)(*inputs), Timed(ours, inputs)
    return lineup


def _pooled(pool: Pool, device: torch.device) -> Lineup:
    """Going backward, both sides read PyTorch's 64-bit indices."""
    require_memory(32 * math.prod(pool.shape(pool.case.input)), device)
    tensors = pool.factors(device)
    peers = {f"PyTorch {name}": Timed(call, tensors) for name, call in pool.theirs(tensors[0]).items()}
    pool.verify(pool.ours()(*tensors), pool.expected(*tensors))
    entrants = {"ours": Timed(pool.ours(), tensors), **peers}
    return Lineup(entrants, {"ours": pool.plan(*tensors)}, {"PyTorch": Score("ours", tuple(peers))})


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


def plain(layers: Sequence[Layer]) -> Iterator[Contest]:
    for layer in layers:
        yield Contest(layer.case.family, layer.case.name, layer.direction, functools.partial(_plain, layer))


def fused(layers: Sequence[Layer]) -> Iterator[Contest]:
    for epilogue in (RESIDUAL, AFFINE, STATISTICS):
        for layer in (layer for layer in layers if layer.direction == "forward"):
            yield Contest(
                epilogue.label, layer.case.name, layer.case.family, functools.partial(_fused, layer, epilogue)
            )


def quantized(layers: Sequence[Layer]) -> Iterator[Contest]:
    for layer in (layer for layer in layers if layer.direction == "forward"):
        yield Contest(layer.case.family, layer.case.name, "forward", functools.partial(_quantized, layer))


def pooled(layers: Sequence[Layer]) -> Iterator[Contest]:
    for op, last, layer in itertools.product(("max_pool", "avg_pool"), (True, False), layers):
        label = f"{op} {layer.direction}, channels {'last' if last else 'first'}"
        pool = Pool(layer.case, op, layer.direction, last)
        yield Contest(label, layer.case.name, layer.case.family, functools.partial(_pooled, pool))


def tensor(layers: Sequence[Layer]) -> Iterator[Contest]:
    for name in ("add", "mul by channel", "max, scaled", "min with beta", "set", "scale"):
        for dtype in (torch.float16, torch.float32):
            yield Contest(name, name, dtypes.name(dtype), functools.partial(_tensor_op, name, dtype))


SUITES = {"conv": plain, "fused": fused, "quantized": quantized, "pool": pooled, "tensor": tensor}
