"""The problem that a command line of MIOpenDriver describes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..cases import DIRECTIONS, Case, Link, joined, standard_layouts, unwindowed
from . import miopen_flags, words
from .miopen_flags import Flag, Flags

_SUFFIXES = {"": "fp32", "fp16": "fp16", "bfp16": "bf16", "int8": "int8", "fp8": "fp8", "bfp8": "bf8"}
_GROUP_SUFFIXES = ("", "fp16", "bfp16", "fp32", "fp64")
_NORM_SUFFIXES = ("", "fp16", "bfp16", "fp16fp32", "bfp16fp32")
BASES = {
    kind + suffix: (kind, dtype)
    for kind, count in (("conv", 6), ("pool", 3), ("tensorop", 3), ("CBAInfer", 4), ("CAInfer", 4))
    for suffix, dtype in list(_SUFFIXES.items())[:count]
}
# A second type is that of the statistics, beside vectors in the first.
BASES |= {f"bnorm{name}": ("bnorm", _SUFFIXES[name.removesuffix("fp32")]) for name in _NORM_SUFFIXES}
BASES |= {f"groupnorm{name}": ("groupnorm", _SUFFIXES.get(name, name)) for name in _GROUP_SUFFIXES}
_CASTS = ("-1", "fp32", "fp16", "bf16", "fp8", "bf8")
_OPERATORS = ("set", "scale", "add", "mul", "min", "max")
# By fusion mode: convolution, bias, batch norm and activation.
_FUSIONS = ("CBNA", "CNA", "NA", "CN", "CBA", "CA", "CB")
_ACTIVATIONS = ("", "sigmoid", "tanh", "relu", "softplus", "abs", "power", "clamp", "leaky_relu", "elu", "clamp")
_EPSILON = 1e-6
# The first flag that MIOpen logs, and one that it logs after all the sizes.
_LOGGED_FLAGS = {"conv": ("-n", "forw"), "pool": ("-M", "forw"), "tensorop": ("-A", "tensor_op")}
_LOGGED_FLAGS |= {"bnorm": ("-n", "back"), "groupnorm": ("-n", "num_groups")}


class Command(NamedTuple):
    case: Case
    directions: tuple[str, ...]
    flags: Flags


def table(base: str, arguments: Sequence[str]) -> tuple[Flag, ...]:
    kind = BASES[words.one_of("the operation", base, BASES)][0]
    if kind == "pool":
        return miopen_flags.pool_table(arguments)
    if kind == "CAInfer":
        return tuple(f._replace(default="5") if f.long == "fusion_mode" else f for f in miopen_flags.FUSION)
    if "norm" in kind:
        return miopen_flags.BATCH_NORM if kind == "bnorm" else miopen_flags.GROUP_NORM
    return {"conv": miopen_flags.CONV, "tensorop": miopen_flags.TENSOR_OP, "CBAInfer": miopen_flags.FUSION}[kind]


def usage(base: str, arguments: Sequence[str]) -> str:
    lines = ["Usage: convforge miopen BASE [FLAG VALUE]...", f"BASE is one of {', '.join(BASES)}."]
    if base not in BASES:
        return "\n".join((*lines, "`convforge miopen BASE --help` lists its flags and their defaults."))
    return "\n".join((*lines, *(f"  --{f.long:<20}-{f.short}  {f.default}".rstrip() for f in table(base, arguments))))


def _same_padding(sizes: Sequence[int], taps: Sequence[int], steps: Sequence[int]) -> tuple[int, ...]:
    """In all, along each axis."""
    return tuple(max(f - (i % s or s), 0) if s > 0 else 0 for i, f, s in zip(sizes, taps, steps, strict=True))


def _letters(name: str, text: str, rank: int) -> str:
    if sorted(text.upper()) != sorted(first := "NC" + "DHW"[-rank:]):
        raise ValueError(f"{name} is {words.shown(text)}; expected the letters {first} in any order")
    return text.upper()


def _layer(dtype: str, flags: Flags, rank: int, transposed: bool) -> Case:
    """What plain and fused convolutions share. MIOpen names the axes of all three tensors as those of an image."""
    size, taps, stride, dilation, pad = (
        flags.per_axis(n, rank) for n in ("in", "fil", "conv_stride", "dilation", "pad")
    )
    if flags["pad_mode"] in ("same", "valid") and not transposed and {1} in (set(dilation), set(taps)):
        pad = tuple(total // 2 * (flags["pad_mode"] == "same") for total in _same_padding(size, taps, stride))
    x, w, y = (
        _letters(f"--{name}", flags[name] or "NC" + "DHW"[-rank:], rank)
        for name in ("in_layout", "fil_layout", "out_layout")
    )
    layouts = x, w.translate(str.maketrans("NCDHW", "CKZYX" if transposed else "KCZYX")), y.replace("C", "K")
    n, c, k, groups = map(flags.whole, ("batchsize", "in_channels", "out_channels", "group_count"))
    return Case("", "", dtype, n, c, k, max(groups, 1), size, taps, stride, dilation, pad, pad, layouts=layouts)


def _conv(dtype: str, flags: Flags, logged: bool) -> tuple[Case, tuple[str, ...]]:
    rank, transposed = int(flags.choice("spatial_dim", (2, 3))), flags.choice("mode", ("conv", "trans")) == "trans"
    flags.choice("pad_mode", ("default", "same", "valid"))
    if (flags.whole("tensor_vect"), flags.whole("vector_length")) != (0, 1):
        raise ValueError("--tensor_vect and --vector_length split the channels over two axes; no layout here does")
    layer = _layer(dtype, flags, rank, transposed)
    casts = [flags.choice(f"{tensor}_cast_type", _CASTS) for tensor in ("in", "wei", "out")]
    if dtype == "int8" and set(casts) != {"-1"}:
        raise ValueError("a cast type is given; expected none for int8")
    precision = {"-1": None, "0": "tf32", "1": "ieee"}[flags.choice("math_type", (-1, 0, 1))]
    case = replace(
        layer,
        op="conv_transpose" if transposed else "conv",
        k=layer.k * (layer.groups if logged and transposed else 1),
        output_padding=flags.per_axis("trans_output_pad", rank) if transposed else None,
        bias=(bool(flags["bias"]) and flags.whole("bias") != 0) or None,
        precision=precision if dtype == "fp32" else None,
        casts=tuple(None if cast == "-1" else cast for cast in casts) if set(casts) != {"-1"} else None,
    )
    mask = int(flags.choice("forw", range(8))) or (1 if dtype == "int8" else 7)
    return case, tuple(direction for bit, direction in enumerate(DIRECTIONS) if mask >> bit & 1)


def _dense(sizes: Sequence[int], letters: str) -> tuple[int, ...]:
    length = dict(zip("NC" + "DHW"[2 - len(sizes) :], sizes, strict=True))
    return tuple(math.prod(map(length.__getitem__, letters.partition(letter)[2])) for letter in length)


def _descriptor(name: str, text: str) -> tuple[tuple[int, ...], tuple[int, ...], str | None]:
    """The sizes and strides of `NxCxHxW[,layout or strides]`, and the layout that has them, if any does."""
    first, _, second = text.partition(",")
    if len(sizes := words.lengths(name, first)) not in (4, 5):
        raise ValueError(f"{name} is {words.shown(text)}; expected NxCxHxW or NxCxDxHxW")
    (default,) = standard_layouts("max_pool", len(sizes) - 2, last=False)
    if not second[:1].isdigit():
        letters = _letters(name, second or default, len(sizes) - 2)
        return sizes, _dense(sizes, letters), letters
    if len(strides := words.lengths(name, second)) != len(sizes):
        raise ValueError(f"{name} has {len(strides)} strides; expected {len(sizes)}")
    for letters in (default, default[0] + default[2:] + "C", *map("".join, itertools.permutations(default))):
        if all(n == 1 or a == b for n, a, b in zip(sizes, strides, _dense(sizes, letters), strict=True)):
            return sizes, strides, letters
    return sizes, strides, None


def _placed(case: Case, flags: Flags) -> Case:
    """A pool with the strides of those tensors that do not lie as its layout says."""
    strides = []
    for name in ("input", "output", "dinput", "doutput"):
        wanted = (case.n, case.c, *(case.output if name.endswith("output") else case.input))
        text = flags[name] or (flags[name[1:]] if name.startswith("d") else "")
        sizes, own, letters = _descriptor(f"--{name}", text) if text else (wanted, None, (*(case.layouts or ()),)[0])
        if sizes != wanted:
            raise ValueError(f"--{name} has the sizes {joined(sizes)}; expected {joined(wanted)}")
        strides.append(None if (letters,) == case.layouts else own)
    return replace(case, strides=tuple(strides) if any(strides) else None)


def _pool(dtype: str, flags: Flags, logged: bool) -> tuple[Case, tuple[str, ...]]:
    if old := "input" not in flags.values:
        rank = int(flags.choice("spatial_dim", (2, 3)))
        n, c, size, letters = flags.whole("batchsize"), flags.whole("in_channels"), flags.per_axis("in", rank), None
    else:
        sizes, _, letters = _descriptor("--input", flags["input"])
        n, c, size, rank = sizes[0], sizes[1], sizes[2:], len(sizes) - 2
    taps, stride, left = (flags.per_axis(name, rank) for name in ("win", "pool_stride", "pad"))
    right, mode = left, flags.choice("mode", ("max", "avg", "avg_in"))
    if (padding := flags.choice("pad_mode", ("default", "same", "valid"))) != "default":
        totals = [total * (padding == "same") for total in _same_padding(size, taps, stride)]
        left, right = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    in_image = flags.choice("index_position", (0, 1)) == "1" or rank == 3
    case = replace(
        Case("", "", dtype, n, c, c, 1, size, taps, stride, (1,) * rank, left, right),
        op="max_pool" if mode == "max" else "avg_pool",
        layouts=(letters,) if letters else standard_layouts("max_pool", rank, last=False),
        count_include_pad=None if mode == "max" else mode == "avg_in",
        index_mode=("image" if in_image else "window") if mode == "max" else None,
    ).checked()
    both = DIRECTIONS[1:2] if logged and not old else DIRECTIONS[:2]  # that is how a backward call is logged
    directions = (both, DIRECTIONS[:1], DIRECTIONS[1:2])[int(flags.choice("forw", range(3)))]
    return case if old else _placed(case, flags), directions


def _tensor(dtype: str, flags: Flags, size: tuple[int, ...]) -> Case:
    layouts = standard_layouts("tensor_op", len(size), last=False)
    return unwindowed("tensor_op", dtype, flags.whole("batchsize"), flags.whole("in_channels"), size, layouts=layouts)


def _tensor_op(dtype: str, flags: Flags, logged: bool) -> tuple[Case, tuple[str, ...]]:
    operator = _OPERATORS[int(flags.choice("tensor_op", range(len(_OPERATORS))))]
    scales = tuple(map(flags.real, ("tensor_val" if operator in ("set", "scale") else "alpha1", "alpha2", "beta")))
    return replace(_tensor(dtype, flags, flags.per_axis("in", 2)), operator=operator, scales=scales), DIRECTIONS[:1]


def _batch_norm(dtype: str, flags: Flags, logged: bool) -> tuple[Case, tuple[str, ...]]:
    """Mode 0 has statistics for each channel of each pixel, which is batch norm of flattened images."""
    size = flags.per_axis("in", 3 if flags.whole("in_d") else 2)
    n, c, forward = flags.whole("batchsize"), flags.whole("in_channels"), flags.choice("forw", range(3))
    layout = flags.choice("layout", (*_formats(len(size)), *_formats(2), ""))
    unwindowed("batch_norm", dtype, n, c, size).checked()
    if flags.choice("mode", (0, 1)) == "0":
        c, size = c * math.prod(size), (1,)
    layouts = standard_layouts("batch_norm", len(size), layout.endswith("C"))
    backward = flags.choice("back", (0, 1)) == "1" and forward == "0"
    case = unwindowed("batch_norm", dtype, n, c, size, layouts=layouts, training=forward != "2")
    return case, DIRECTIONS[backward : backward + 1]


def _formats(rank: int) -> list[str]:
    return [standard_layouts("batch_norm", rank, last)[0] for last in (False, True)]


def _group_norm(dtype: str, flags: Flags, logged: bool) -> tuple[Case, tuple[str, ...]]:
    """A length of 0 drops its axis, and so does a logged line that leaves it out."""
    named = [name for name in ("in_d", "in_h", "in_w") if name in flags.given or not logged]
    size = tuple(itertools.dropwhile(lambda length: length == 0, map(flags.whole, named)))
    n, c, groups = map(flags.whole, ("batchsize", "in_channels", "num_groups"))
    layouts = standard_layouts("group_norm", max(len(size), 1), last=False)
    return unwindowed("group_norm", dtype, n, c, size, groups, layouts=layouts), DIRECTIONS[:1]


def fusion_steps(flags: Flags) -> str:
    return _FUSIONS[int(flags.choice("fusion_mode", range(len(_FUSIONS))))]


def _activation(flags: Flags, mode: int) -> list[Link]:
    alpha, beta, gamma = map(flags.real, ("alpha", "beta", "gamma"))
    numbers = {2: (alpha, beta), 6: (alpha, beta, gamma), 7: (0, alpha), 8: (alpha,), 9: (alpha,), 10: (alpha, beta)}
    return [Link(_ACTIVATIONS[mode], numbers.get(mode, ()))] * (mode > 0)


def _fusion(dtype: str, flags: Flags, logged: bool) -> tuple[Case, tuple[str, ...]]:
    steps, rank = fusion_steps(flags), 3 if flags.whole("spatial_dim") == 3 else 2
    norm, activation = "bnMode", int(flags.choice("activMode", range(len(_ACTIVATIONS))))
    if "C" in steps:
        case = _layer(dtype, flags, rank, False)
    elif logged or flags["in_layout"].isdigit():  # there -m is the norm's mode, and -D the depth
        depth = (flags.whole("dot_graph"),) if flags["dot_graph"] else ()
        case, norm, activation = _tensor(dtype, flags, depth + flags.per_axis("in", 2)), "activMode", 3
    else:
        case = _tensor(dtype, flags, flags.per_axis("in", rank))
        case = replace(case, layouts=(_letters("--in_layout", flags["in_layout"] or "NC" + "DHW"[-rank:], rank),))
    name = ("batch_norm_per_pixel", "batch_norm")[int(flags.choice(norm, (0, 1)))]
    links = [Link("bias")] * ("B" in steps) + [Link(name, (_EPSILON,))] * ("N" in steps)
    links += _activation(flags, activation) if "A" in steps else []
    if logged and dtype == "fp16" and (steps == "NA" or "-F" in flags.spelled):  # these lines give bf16 that suffix
        case = replace(case, dtype="bf16")
    return replace(case, epilogue=tuple(links) or None), DIRECTIONS[:1]


def _require_whole(kind: str, flags: Flags) -> None:
    """A line that starts as MIOpen's logs do must end as they do."""
    first, last = _LOGGED_FLAGS.get(kind, ("", ""))
    if not first:
        first, last = (
            "-J" if "-J" in flags.spelled else "-F",
            "activMode" if flags["fusion_mode"] == "2" else "group_count",
        )
    if flags.spelled[:1] == [first] and last not in flags.given:
        raise ValueError(f"it is cut short; expected --{last}, which MIOpen always logs")


def parse(base: str, arguments: Sequence[str], logged: bool = False) -> Command:
    """A line that MIOpen has `logged` differs from a typed one in a few details."""
    flags = Flags(table(base, arguments), arguments)
    kind, dtype = BASES[base]
    if logged:
        _require_whole(kind, flags)
    readers = {"conv": _conv, "pool": _pool, "tensorop": _tensor_op, "bnorm": _batch_norm, "groupnorm": _group_norm}
    case, directions = readers.get(kind, _fusion)(dtype, flags, logged)
    return Command(case.checked(), directions, flags)
