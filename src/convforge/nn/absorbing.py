"""Take zero padding and nearest upsampling into the convolution that follows, so that neither is written to memory.

This works on Dynamo's graph, after our calls have been swapped in, so autograd sees only the new call.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from . import functional
from .eager.translation import per_axis

_PADS = (F.pad, torch._C._nn.pad)
_INTERPOLATE = inspect.signature(F.interpolate)
_LEAST_PIXELS = 2048  # with fewer, summing the filter takes longer than the products that it saves


def upsampled_conv(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """A padded 3x3 filter on an image whose pixels are doubled, with 2.25 times fewer products.

    Two taps that meet the same pixel are added first. That leaves a transposed convolution with a 4x4 filter.
    """
    taps = weight.to(torch.promote_types(weight.dtype, torch.float32)).flip(2, 3)
    taps = F.pad(taps, (0, 1)) + F.pad(taps, (1, 0))
    taps = F.pad(taps, (0, 0, 0, 1)) + F.pad(taps, (0, 0, 1, 0))
    return functional.conv_transpose(input, taps.to(weight.dtype).transpose(0, 1), bias, 2, 1)


def example_of(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value


def _just_before(source: Any, user: Node) -> bool:
    """Whether only `user` reads it, and nothing in between can write to what it was made from."""
    if not isinstance(source, Node) or list(source.users) != [user] or user.args.count(source) != 1:
        return False
    between = source.next
    while between.op in ("placeholder", "get_attr"):
        between = between.next
    return between is user


def _arguments(conv: Node) -> dict[str, Any]:
    bound = inspect.signature(functional.conv).bind(*conv.args, **conv.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _zero_padding(pad: Node, rank: int) -> list[tuple[int, int]] | None:
    """The (left, right) pairs of a node that pads only spatial axes, with zeros, by constants."""
    given: Any = dict(zip(("input", "pad", "mode", "value"), pad.args, strict=False)) | pad.kwargs
    amounts = given["pad"]
    if given.get("mode", "constant") != "constant" or given.get("value") not in (None, 0) or len(amounts) > 2 * rank:
        return None
    if not all(type(amount) is int and amount >= 0 for amount in amounts) or 0 in example_of(given["input"]).shape:
        return None
    amounts = [*amounts, *[0] * (2 * rank - len(amounts))]
    return list(zip(amounts[-2::-2], amounts[::-2], strict=True))


def _absorb_padding(conv: Node, pad: Node) -> None:
    given = _arguments(conv)
    rank = example_of(given["weight"]).dim() - 2
    own = per_axis(0 if given["padding"] == "valid" else given["padding"], rank)
    if all(type(each) is int for each in own) and (pairs := _zero_padding(pad, rank)):
        padding = tuple((left + each, right + each) for (left, right), each in zip(pairs, own, strict=True))
        source = pad.args[0] if pad.args else pad.kwargs["input"]
        conv.args, conv.kwargs = (source,), {name: given[name] for name in list(given)[1:]} | {"padding": padding}
        conv.graph.erase_node(pad)


def _absorb_upsampling(conv: Node, upsampling: Node) -> None:
    from ..ops.traced.nodes import elements  # late, since it loads Inductor

    given, how = _arguments(conv), _INTERPOLATE.bind(*upsampling.args, **upsampling.kwargs).arguments
    x, weight = example_of(how["input"]), example_of(given["weight"])
    window = [per_axis(given[name], 2) for name in ("stride", "padding", "dilation")]
    doubles = how.get("mode", "nearest").startswith("nearest") and per_axis(how.get("scale_factor"), 2) == (2, 2)
    suits = window == [(1, 1)] * 3 and given["groups"] == 1 and weight.shape[2:] == (3, 3) and x.dim() == 4
    if doubles and suits and elements(x, (0, 2, 3)) >= _LEAST_PIXELS:
        conv.target, conv.args, conv.kwargs = upsampled_conv, (how["input"], given["weight"], given["bias"]), {}
        conv.graph.erase_node(upsampling)


def absorb(conv: Node) -> None:
    """For a node that calls `functional.conv`."""
    source: Any = conv.args[0] if conv.args else None
    if _just_before(source, conv) and source.op == "call_function":
        if source.target in _PADS:
            _absorb_padding(conv, source)
        elif source.target is F.interpolate:
            _absorb_upsampling(conv, source)
