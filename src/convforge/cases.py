"""A problem as lists, reports and the commands pass it around. It needs no PyTorch."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_LIST = Path(__file__).with_name("conv-benchmark.csv")
POOL_LIST = Path(__file__).with_name("pool-benchmark.csv")
NORM_LIST = Path(__file__).with_name("norm-benchmark.csv")
DTYPES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "int8": "int8",
    "uint8": "uint8",
    "fp8": "float8_e4m3fn",
    "bf8": "float8_e5m2",
}
DIRECTIONS = ("forward", "backward_data", "backward_weight")
POOLS, TENSOR_OPS = ("max_pool", "avg_pool"), ("add", "mul", "min", "max", "set", "scale")
NORMS = ("batch_norm", "instance_norm", "group_norm", "channel_norm")
WINDOW = ("filter", "stride", "dilation", "pad_left", "pad_right")
MAX_SIZE = 2**30


class Link(NamedTuple):
    """One operation of a fused command line's epilogue. `fused.py` has their meanings."""

    name: str
    numbers: tuple[float, ...] = ()

    def __str__(self) -> str:
        return self.name + (f"({', '.join(f'{number:g}' for number in self.numbers)})" if self.numbers else "")


@dataclass(frozen=True)
class Case:
    """`c` and `k` count the channels of all groups. A pool's window is its `filter`.

    Two cases are equal if they are the same problem, whatever they are called.
    """

    family: str = field(compare=False)
    name: str = field(compare=False)
    dtype: str
    n: int
    c: int
    k: int
    groups: int
    input: tuple[int, ...]
    filter: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad_left: tuple[int, ...]
    pad_right: tuple[int, ...]
    op: str = "conv"  # or conv_transpose, max_pool, avg_pool, a norm, tensor_op
    layouts: tuple[str, ...] | None = None  # of x, w and y, or the one of a pool; None is channels last
    # Each of the rest is None where it does not apply.
    output_padding: tuple[int, ...] | None = None
    bias: bool | None = None
    precision: str | None = None
    types: tuple[str, ...] | None = None  # of x, w and y, where they are not all `dtype`
    casts: tuple[str | None, ...] | None = None  # to which x, w and y are rounded before they are multiplied
    strides: tuple[tuple[int, ...] | None, ...] | None = None  # of a pool's x, y, dx and dy, where no layout has them
    count_include_pad: bool | None = None
    index_mode: str | None = None
    training: bool | None = None  # of batch norm
    operator: str | None = None
    epilogue: tuple[Link, ...] | None = None  # after a forward convolution, or as a tensor operation of its own
    scales: tuple[float, ...] = field(default=(1, 1, 0), compare=False)  # a tensor operation's alpha1, alpha2 and beta

    @property
    def directions(self) -> tuple[str, ...]:
        return DIRECTIONS[: 1 if self.op == "tensor_op" or self.epilogue else 3 if "conv" in self.op else 2]

    @property
    def output(self) -> tuple[int, ...]:
        spans = [(taps - 1) * gap + 1 for taps, gap in zip(self.filter, self.dilation, strict=True)]
        pads = map(sum, zip(self.pad_left, self.pad_right, strict=True))
        axes = zip(self.input, spans, self.stride, pads, self.output_padding or (0,) * len(spans), strict=True)
        if self.op == "conv_transpose":
            return tuple((size - 1) * step + span - pad + extra for size, span, step, pad, extra in axes)
        return tuple((size + pad - span) // step + 1 for size, span, step, pad, _ in axes)

    @property
    def window(self) -> str:
        axes = {name: joined(getattr(self, name)) for name in ("input", *WINDOW[:3])}
        pads = dict.fromkeys(map(joined, (self.pad_left, self.pad_right)))
        return f"{', '.join(map(' '.join, axes.items()))}, padding {' and '.join(pads)}"

    @property
    def summary(self) -> str:
        """A name for a problem that came without one."""
        sizes = f"{self.operator or self.op} {self.dtype} {joined((self.n, self.c, *self.input))}"
        fused = "".join(f" + {link.name}" for link in self.epilogue or ())
        if self.op == "tensor_op":
            return sizes + fused
        if self.op in NORMS:
            return sizes + f" g{self.groups}" * (self.op == "group_norm") + " inference" * (self.training is False)
        channels = f" k{self.k}" + f" g{self.groups}" * (self.groups > 1) if self.op not in POOLS else ""
        return f"{sizes}{channels} f{joined(self.filter)} s{joined(self.stride)}{fused}"

    @property
    def title(self) -> str:
        """The summary, and what else commonly tells two problems apart."""
        if self.op in NORMS:
            return f"{self.summary} {(self.layouts or ('',))[0]}"
        pads = dict.fromkeys(map(joined, (self.pad_left, self.pad_right)))
        gaps = f" d{joined(self.dilation)}" * (max(self.dilation) > 1)
        return f"{self.summary}{gaps} p{'+'.join(pads)} {(self.layouts or ('',))[0]}{' + bias' * bool(self.bias)}"

    def terms(self, direction: str) -> int:
        """The length of one result's sum."""
        if direction == "backward_weight":
            return self.n * math.prod(self.output)
        return (self.c if direction == "forward" else self.k) // self.groups * math.prod(self.filter)

    def checked(self) -> "Case":
        """Itself, if it can be run."""
        for name in ("n", "c", "k", "groups", "input", *WINDOW):
            value, least = getattr(self, name), int(not name.startswith("pad"))
            values = value if isinstance(value, tuple) else (value,)
            if not least <= min(values) <= max(values) <= MAX_SIZE:
                raise ValueError(f"{name} is '{joined(values)}'; expected {least} to {MAX_SIZE}")
        if self.c % self.groups or self.k % self.groups:
            raise ValueError(f"groups is {self.groups}; expected a divisor of both c ({self.c}) and k ({self.k})")
        if any(not 0 <= extra < step for extra, step in zip(self.output_padding or (), self.stride, strict=False)):
            raise ValueError(f"output padding is '{joined(self.output_padding or ())}'; expected less than the stride")
        if min(self.output) < 1 and self.op == "conv_transpose":
            raise ValueError(f"padding is '{joined(self.pad_left)}'; expected one that leaves some of the output")
        if min(self.output) < 1:
            raise ValueError(f"filter is '{joined(self.filter)}'; expected one that fits the padded input")
        return self

    def record(self) -> dict[str, Any]:
        """As `convforge list` prints it."""
        convolves, windowed = self.op.startswith("conv"), self.op not in ("tensor_op", *NORMS)
        grouped = ["groups"] * (convolves or self.op == "group_norm")
        shown = replace(
            self,
            layouts=self.layouts or standard_layouts(self.op, len(self.input), last=True),
            bias=bool(self.bias) if convolves else None,
        )
        keys = ["op", "dtype", "n", "c", *["k"] * convolves, *grouped, "input", *WINDOW * windowed, "layouts"]
        keys += ["output_padding", "bias", "precision", "types", "casts", "strides"]
        keys += ["count_include_pad", "index_mode", "training", "operator"]
        record = {key: getattr(shown, key) for key in keys if getattr(shown, key) is not None}
        return record | ({"epilogue": list(map(str, self.epilogue))} if self.epilogue else {})


def joined(numbers: tuple[int, ...]) -> str:
    return "x".join(map(str, numbers))


def unwindowed(op: str, dtype: str, n: int, c: int, lengths: tuple[int, ...], groups: int = 1, **more: Any) -> Case:
    """A norm or a tensor operation. With no spatial axis it gets one of length 1."""
    ones, zeros = (1,) * max(len(lengths), 1), (0,) * max(len(lengths), 1)
    return Case(op, "", dtype, n, c, c, groups, lengths or ones, ones, ones, ones, zeros, zeros, op, **more)


def standard_layouts(op: str, rank: int, last: bool) -> tuple[str, ...]:
    """PyTorch's two memory formats."""
    image, taps, weight = "DHW"[-rank:], "ZYX"[-rank:], "CK" if op == "conv_transpose" else "KC"
    names = (("NC", image), (weight, taps), ("NK", image))[: 3 if op.startswith("conv") else 1]
    return tuple(lead[0] + axes + lead[1] if last else lead + axes for lead, axes in names)
