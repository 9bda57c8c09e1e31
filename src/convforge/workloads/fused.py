"""The jobs of fused command lines: a convolution with an epilogue, or that epilogue alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..cases import Link
from ..fusion.binding import fuse
from ..fusion.capture import Fixed
from ..ops.plans import Plan
from ..problem import dtypes
from ..problem.geometry import Role
from ..problem.layout import Layout, parse_layouts, parse_pool_layout
from ..reference import check
from ..reference.checking import tolerance
from .layers import Layer, random_tensor
from .tensors import TensorOp


class _Meaning(NamedTuple):
    function: Callable[..., torch.Tensor]  # of the value, its tensors, and the link's numbers
    tensors: tuple[str, ...] = ()  # each has a value for every "channel", "pixel" or "element", or is one "scale"


def _normalized(y: torch.Tensor, *tensors: Any) -> torch.Tensor:
    mean, variance, gamma, beta, epsilon = tensors
    return (y - mean) * (gamma * torch.rsqrt(variance + epsilon)) + beta


_MEANINGS = {
    "bias": _Meaning(torch.add, ("channel",)),
    "add": _Meaning(torch.add, ("element",)),
    "batch_norm": _Meaning(_normalized, ("channel",) * 4),
    "batch_norm_per_pixel": _Meaning(_normalized, ("pixel",) * 4),
    "conv_scale": _Meaning(lambda y, a, b, c: y * (a * b * c), ("scale",) * 3),
    "conv_invscale": _Meaning(lambda y, a, b, c: y / (a * b * c), ("scale",) * 3),
    "scale": _Meaning(lambda y, a, b, c: y * c, ("scale",) * 3),
    "relu": _Meaning(torch.relu),
    "sigmoid": _Meaning(torch.sigmoid),
    "tanh": _Meaning(lambda y, alpha, beta: beta * torch.tanh(alpha * y)),
    "softplus": _Meaning(F.softplus),
    "abs": _Meaning(torch.abs),
    "power": _Meaning(lambda y, alpha, beta, gamma: (alpha + beta * y) ** gamma),
    "clamp": _Meaning(torch.clamp),
    "leaky_relu": _Meaning(F.leaky_relu),
    "elu": _Meaning(F.elu),
}


class Expected(NamedTuple):
    """An epilogue can magnify its sum's error, or hide the sum's size, so it brings its own bound."""

    value: torch.Tensor
    atol: float


@dataclass(frozen=True)
class _Chain(Fixed):
    links: tuple[Link, ...]

    def __post_init__(self) -> None:
        if unknown := [link.name for link in self.links if link.name not in _MEANINGS]:
            raise ValueError(f"the epilogue holds {unknown[0][:40]!r}; expected one of {', '.join(_MEANINGS)}")

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[Link, list[torch.Tensor]]]:
        rest = iter(tensors)
        return ((link, [next(rest) for _ in _MEANINGS[link.name].tensors]) for link in self.links)

    def __call__(self, y: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        y = y if y.is_floating_point() else y.float()
        for link, own in self.with_tensors(tensors):
            y = _MEANINGS[link.name].function(y, *own, *link.numbers)
        return y

    def eagerly(self, y: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        """As PyTorch's users run it, on its axes: batch norm is one kernel."""
        for link, own in self.with_tensors(tensors):
            if link.name == "batch_norm":
                mean, variance, gamma, beta = (each.flatten() for each in own)
                y = F.batch_norm(y, mean, variance, gamma, beta, False, 0, *link.numbers)
            else:
                y = _MEANINGS[link.name].function(y, *own, *link.numbers).to(y.dtype)
        return y

    def draw(self, like: torch.Tensor, layout: Layout) -> list[torch.Tensor]:
        """The tensors for a result `like` that one."""
        narrow = like.dtype if like.itemsize > 1 else torch.float32
        kept = {"channel": ("G", layout.grouped), "pixel": layout.letters.replace("N", ""), "element": layout.letters}
        tensors = []
        for link in self.links:
            for span in _MEANINGS[link.name].tensors:
                if span == "scale":  # as ckProfiler's: a number of fp8 from -1 to 1, though never 0
                    size = torch.empty((), device=like.device).uniform_(1 / 16, 1)
                    tensors.append(size.copysign(torch.randn_like(size)).to(dtypes.FP8[0]).float())
                    continue
                shape = [n if letter in kept[span] else 1 for letter, n in zip(layout.letters, like.shape, strict=True)]
                dtype = torch.float32 if link.name.startswith("batch_norm") else narrow
                tensor = torch.empty_permuted(shape, like.dim_order(), dtype=dtype, device=like.device)
                tensors.append(tensor.uniform_(0.5, 1.5) if link.name.startswith("batch_norm") else tensor.normal_())
        return tensors

    def positive(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """A fractional power needs them so."""
        fractional = any(link.name == "power" and link.numbers[2] % 1 for link in self.links)
        return tuple(tensor.abs() if fractional else tensor for tensor in tensors)

    def expected(
        self, total: torch.Tensor, tensors: Sequence[torch.Tensor], dtype: torch.dtype, error: float
    ) -> Expected:
        """`error` is what the sum may be off by, as a share of its largest element."""
        total = total.double() if total.is_cpu else total.to(torch.promote_types(total.dtype, torch.float32))
        wide, spread = [tensor.to(total) for tensor in tensors], error * _largest(total)
        value = self(total, *wide)
        moved = max(_largest(self(total + step, *wide) - value) for step in (-spread, spread))
        if not dtype.is_floating_point:
            return Expected(value.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max), 0)
        limits = torch.finfo(dtype)
        value = value.clamp(limits.min, limits.max) if dtype in dtypes.FP8 else value
        own = tolerance(dtype, 4 * len(self.links), False)[1] * _largest(value)
        return Expected(value, moved + own + limits.tiny * limits.eps)


def _largest(tensor: torch.Tensor) -> float:
    return tensor.nan_to_num(0, 0, 0).abs().max().item()


@dataclass(frozen=True)
class FusedLayer(Layer):
    """Its tensors are x, w, and then those of its epilogue."""

    @property
    def chain(self) -> _Chain:
        return _Chain(self.case.epilogue or ())

    @property
    def plain(self) -> Layer:
        return Layer(
            replace(self.case, epilogue=None), self.direction, self.channels_last, self.layouts, self.precision
        )

    @property
    def stored(self) -> torch.dtype:
        return self.type_of(Role.Y)

    def factors(self, device: Any) -> Any:
        layout = parse_layouts(self.layouts, len(self.case.input), False)[Role.Y]
        like = self.tensor(Role.Y, device)
        return self.chain.positive((*super().factors(device), *self.chain.draw(like, layout)))

    def fillable(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The epilogue's tensors that a command line may fill as it does the factors."""
        return [own[0] for link, own in self.chain.with_tensors(tensors[2:]) if link.name in ("bias", "add")]

    def bound(self, call: Callable[..., Any]) -> Callable[..., Any]:
        plain, chain = super().bound(call), self.chain
        return lambda a, b, *rest, **more: plain(a, b, epilogue=fuse(chain, *rest), **{"out_dtype": self.stored} | more)

    def theirs(self, like: torch.Tensor) -> Callable[..., torch.Tensor]:
        convolve, chain = self.plain.theirs(like), self.chain
        return lambda a, b, *rest: chain.eagerly(convolve(a, b), *rest)

    def _after(self, total: torch.Tensor, tensors: Sequence[torch.Tensor]) -> Expected:
        tf32 = self.dtype == torch.float32 and dtypes.resolve_precision(self.precision, tensors[0].device) == "tf32"
        error = tolerance(self.dtype, self.case.terms("forward"), tf32)[1]
        return self.chain.expected(total, tensors[2:], self.stored, error)

    def oracle(self, chosen: Plan, *tensors: torch.Tensor, on_gpu: bool | None = None, **more: Any) -> tuple[Any, str]:
        wide = dtypes.accumulator(self.dtype)
        total, source = self.plain.oracle(chosen, *tensors[:2], on_gpu=on_gpu, out_dtype=wide)
        return self._after(total, tensors), f"{source}, and PyTorch's epilogue"

    def expected(self, *tensors: Any) -> Any:
        return self._after(self.plain.expected(*tensors[:2]), tensors)

    def verify(self, result: torch.Tensor, expected: Any) -> None:
        check(result, expected.value, atol=expected.atol)


@dataclass(frozen=True)
class FusedTensorOp(TensorOp):
    """Its tensors are x, and then those of its epilogue."""

    @property
    def op(self) -> str:
        return " + ".join(link.name for link in self.chain.links)

    @property
    def chain(self) -> _Chain:
        return _Chain(self.case.epilogue or ())

    def factors(self, device: Any) -> tuple[torch.Tensor, ...]:
        layout, (letters,) = parse_pool_layout(None, "x", self.shape), self.case.layouts or ()
        order = [layout.letters.index(letter) for letter in letters]
        x = torch.empty_permuted(self.shape, order, dtype=self.dtype, device=device)
        x.copy_(random_tensor(self.shape, self.dtype, device))
        return self.chain.positive((x, *self.chain.draw(x, layout)))

    def _arguments(self, tensors: tuple[torch.Tensor, ...]) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        return "elementwise", (self.chain, *tensors), {"out_dtype": self.dtype}

    def theirs(self, a: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return self.chain.eagerly(a, *others)

    def oracle(self, chosen: Plan, *tensors: torch.Tensor, on_gpu: bool | None = None) -> tuple[Any, str]:
        error = tolerance(torch.float32, 1, False)[1]
        return self.chain.expected(tensors[0].cpu(), tensors[1:], self.dtype, error), "PyTorch in float64"

    def verify(self, result: torch.Tensor, expected: Any) -> None:
        check(result, expected.value, atol=expected.atol)
