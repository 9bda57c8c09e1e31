"""The problem that the arguments of ckProfiler, or of one of Composable Kernel's examples, describe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from ..cases import DIRECTIONS, Case, Link, standard_layouts
from .words import one_of, shown, whole

Fill: TypeAlias = str | tuple[float, float]  # "zeros", "ones", "integers", or a range

FORWARD, DATA, WEIGHT = DIRECTIONS
# One type, or those of x, w and y.
_CONV_TYPES = {
    FORWARD: (
        "fp32",
        "fp16",
        "bf16",
        "int8 int8 int8",
        "fp8 fp8 fp8",
        "bf8 bf8 fp8",
        "fp8 bf8 fp8",
        "bf8 fp8 fp8",
        "tf32",
    ),
    DATA: ("fp32", "fp16", "bf16", "tf32"),
    WEIGHT: ("fp32", "fp16", "bf16 fp32 bf16", "fp16 as fp8", "int8 int8 int8", "bf16", "tf32"),
}
_LAYOUTS = ("GNCHW GKCYX GNKHW", "GNHWC GKYXC GNHWK", "NHWGC GKYXC NHWGK", "NGCHW GKYXC NGKHW", "NGCHW GKCYX NGKHW")
_BIAS, _ADD, _RELU = Link("bias"), Link("add"), Link("relu")


class _Conv(NamedTuple):
    """One of ckProfiler's convolutions."""

    direction: str
    types: Sequence[str]
    layouts: Sequence[str]
    epilogues: Sequence[tuple[Link, ...]] = ()  # among which an argument may choose


def _fused(*links: Link) -> _Conv:
    return _Conv(FORWARD, _CONV_TYPES[FORWARD], _LAYOUTS[1:], [links])


_PLAIN = {
    name + ending: _Conv(direction, _CONV_TYPES[direction], _LAYOUTS[direction != WEIGHT :])
    for name, direction in zip(("fwd", "bwd_data", "bwd_weight"), DIRECTIONS, strict=True)
    for ending in ("", "_tile")
}
# These take the arguments of grouped_conv_fwd.
_FUSED = {
    "fwd_bias_clamp": _fused(_ADD, Link("clamp", (0, 256))),
    "fwd_clamp": _fused(_RELU),
    "fwd_bias_bnorm_clamp": _fused(_BIAS, Link("batch_norm", (1e-4,)), _RELU),
    "fwd_bilinear": _fused(_ADD),
    "fwd_convscale_add": _Conv(FORWARD, ["fp8 fp8 fp8"], _LAYOUTS[2:3], [(_ADD,)]),
    "fwd_dynamic_op": _fused(),  # the profiler passes it the identity
}
_CONVS = {f"grouped_conv_{name}": conv for name, conv in (_PLAIN | _FUSED).items()}
# These take an op between the type and the layout, and no index. One revision of _clamp did too.
_WITH_OP = {
    "grouped_conv_fwd_outelementop": _Conv(
        FORWARD,
        (*_CONV_TYPES[FORWARD][4:8], "fp16", "bf16", "int8 int8 int8"),
        _LAYOUTS[1:3],
        [(Link("conv_scale"),), (Link("conv_invscale"),), (Link("scale"),)],
    ),
    "grouped_conv_fwd_scaleadd_scaleadd_relu_wmma": _Conv(
        FORWARD, ("", "int8 int8 int8", "fp16", "bf16"), _LAYOUTS[1:3], [(_ADD, _BIAS, _RELU)]
    ),
    "grouped_conv_fwd_clamp": _Conv(FORWARD, ("fp16", "bf16"), _LAYOUTS[1:3], [(_RELU,)]),
}
_UNGROUPED = {"conv_fwd_bias_relu": (_BIAS, _RELU), "conv_fwd_bias_relu_add": (_BIAS, _RELU, _ADD)}
_POOL_TYPES = {"0": "fp16", "1": "fp32", "3": "int8", "5": "bf16", "7": "fp8"}
# The rank, and the arguments after the five that all have.
_POOLS = {
    "max_pool2d_fwd": (2, ("return_index",)),
    "pool3d_fwd": (3, ("return_index", "op")),
    **{f"{op}_pool{rank}d_bwd": (rank, ()) for op in ("max", "avg") for rank in (2, 3)},
}
_POOL_OPTIONS = {"--length": 30, "--wsize": 2, "--wstride": 2, "--wdilation": 1, "--pad1": 1, "--pad2": 1}
_SWITCHES = ("--avg", "--indices", "--propagate-nan")
_DEFAULT_TAIL = "2 1 128 256 {} 3 3 71 71 2 2 1 1 1 1 1 1"
_SPLITS = (1, 2, 4, 8, 16, 32, 64, 128)
OPERATIONS = (*_CONVS | _WITH_OP, *_UNGROUPED, *_POOLS, "convnd_fwd", "convnd_bwd_data", "pool2d_fwd")
USAGE = """Usage: convforge ck OP ARGUMENTS...

  grouped_conv_fwd         type layout [index] verify init log time PROBLEM
  grouped_conv_bwd_data    type layout verify init log time PROBLEM [splitK]
  grouped_conv_bwd_weight  type layout verify init log time PROBLEM splitK
  any of those             type layout NDim --instances
  those three with _tile   the same
  grouped_conv_fwd_FUSED   type layout index verify init log time PROBLEM
  grouped_conv_fwd_outelementop                 type op layout verify init log time PROBLEM
  grouped_conv_fwd_scaleadd_scaleadd_relu_wmma  type op layout verify init log time PROBLEM
  conv_fwd_bias_relu       type inLayout weiLayout outLayout verify init log time N K C Y X Hi Wi WINDOW2D
  conv_fwd_bias_relu_add   type inLayout weiLayout outLayout verify init log time N K C Y X Hi Wi WINDOW2D
  convnd_fwd, convnd_bwd_data  [verify init time [PROBLEM]]
  max_pool2d_fwd           type verify init log time return_index WINDOW
  pool3d_fwd               type verify init log time return_index op WINDOW
  {max,avg}_pool{2,3}d_bwd type verify init log time WINDOW
  pool2d_fwd               [verify init time [N C Y X Hi Wi Sy Sx [Dy Dx] LeftPy LeftPx RightPy RightPx]]
                           [--avg] [--indices] [--propagate-nan]

FUSED    bias_clamp, clamp, bias_bnorm_clamp, bilinear, convscale_add or dynamic_op
PROBLEM  NDim [G] N K C filter.. input.. strides.. dilations.. left.. right..   (K and C in one group)
WINDOW2D Sy Sx Dy Dx LeftPy LeftPx RightPy RightPx
WINDOW   --length N C input.. --wsize .. --wstride .. --wdilation .. --pad1 .. --pad2 ..
verify   0 no, 1 on the CPU, 2 on the GPU. The other numbers mean what they do in Composable Kernel.

--list-instances names the candidates that can run a convolution, and --instance ID runs one of them."""


@dataclass(frozen=True)
class Command:
    case: Case  # with the layouts as Composable Kernel names them
    direction: str
    verify: int  # 0 not at all, 1 on the CPU, 2 on the GPU
    fills: tuple[Fill, ...]  # of the factors, and last of any tensors that the epilogue adds
    repeats: int  # that are timed
    log: bool = False
    splits: tuple[int, ...] = ()  # to try; 0 lets the kernel choose
    indices: bool = False
    propagate_nan: bool = False
    example: bool = False
    lists: str | None = None  # the option that asks only for the candidates
    instance: int | None = None  # among those that can run
    operation: str = ""


def is_tail(words: Sequence[str]) -> bool:
    return len(words) > 1 and words[0] in ("1", "2", "3") and len(words) - 6 * int(words[0]) in (4, 5)


def parse_tail(words: Sequence[str]) -> Case:
    """`NDim [G] N K C filter.. input.. strides.. dilations.. left.. right..`, with K and C in one group."""
    if not is_tail(words):
        raise ValueError(
            f"the problem has {len(words)} numbers; expected NDim of 1 to 3, and 5 + 6 * NDim or one fewer"
        )
    rank, *numbers = (whole("a size", word) for word in words)
    groups, n, k, c = [1, *numbers[: -6 * rank]][-4:]
    taps, size, stride, dilation, left, right = (tuple(numbers[-6 * rank :][i * rank :][:rank]) for i in range(6))
    case = Case("", "", "fp16", n, c * groups, k * groups, groups, size, taps, stride, dilation, left, right)
    return replace(case, layouts=standard_layouts("conv", rank, last=True)).checked()


def plainly_named(case: Case) -> Case:
    """Without a G that lies where the framework's layouts have it, so that equal problems compare equal."""
    names = zip(case.layouts or (), "CKK", strict=False)
    plain = (name.replace("G", "") if case.groups == 1 or "G" + grouped in name else name for name, grouped in names)
    return replace(case, layouts=tuple(plain))


def _typed(case: Case, types: str) -> Case:
    if types == "tf32":
        return replace(case, dtype="fp32", precision="tf32")
    if types == "fp16 as fp8":
        return replace(case, dtype="fp16", casts=("fp8", None, "bf8"))
    first, *others = types.split()
    precision = "ieee" if types == "fp32" else None
    return replace(case, dtype=first, types=(first, *others) if others else None, precision=precision)


def _conv_fills(init: int, direction: str) -> tuple[Fill, ...]:
    if init in (0, 1) or (init > 2 and direction == DATA):
        return (("zeros", "integers", "ones")[min(init, 2)],) * 2
    return (0, 1), (-0.5, 0.5)


def _natural(name: str, word: str) -> int:
    if (number := whole(name, word)) < 0:
        raise ValueError(f"{name} is {number}; expected at least 0")
    return number


def _splits(word: str, op: str) -> tuple[int, ...]:
    if word == "all":
        return (0, *_SPLITS)
    number = whole("splitK", word)
    return (number,) if number > 0 else (0,) if number == -1 or op.endswith("_tile") else _SPLITS


def _expected(op: str) -> str:
    names = (op.removesuffix("_tile"), "grouped_conv_fwd_FUSED")
    return next(line for name in names for line in USAGE.splitlines() if line.startswith(f"  {name} ")).split(None, 1)[
        1
    ]


def _picked(name: str, word: str, choices: Sequence[Any]) -> Any:
    """An empty string leaves a number out."""
    return choices[int(one_of(name, word, (i for i, choice in enumerate(choices) if choice != "")))]


def _command(case: Case, direction: str, controls: Sequence[str], fills: Sequence[Fill] = ()) -> Command:
    """`controls` are verify, init, log and time. `fills` replace the usual ones for decimals."""
    verify, init, log, time = controls
    method = _natural("init", init)
    own = _conv_fills(method, direction) if method < 2 or not fills else tuple(fills)
    repeats = 50 * bool(whole("time", time))
    return Command(case, direction, int(one_of("verify", verify, range(3))), own, repeats, bool(whole("log", log)))


def _described(case: Case, conv: _Conv, types: str, layout: str, epilogue: str = "0") -> Case:
    rank, named = len(case.input), _picked("layout", layout, conv.layouts)
    case = replace(case, layouts=tuple(named.replace("HW", "DHW"[-rank:]).replace("YX", "ZYX"[-rank:]).split()))
    case = replace(case, epilogue=_picked("op", epilogue, conv.epilogues or [()]) or None)
    return _typed(case, _picked("type", types, conv.types))


def _profiled_conv(op: str, words: Sequence[str]) -> Command:
    direction, lists = _CONVS[op].direction, len(words) == 4 and words[3] == "--instances"
    if lists:
        rank = int(one_of("NDim", words[2], (1, 2, 3)))
        tail = [rank, 1, 128, 256, 256, *(size for size in (3, 28, 1, 1, 1, 1) for _ in range(rank))]
        words = [*words[:2], *"0000", *map(str, tail), *"1" * (direction == WEIGHT)]
    # How many words come before the tail and after it, and whether the tail has G. The newest form is first.
    heads, ends = (7, 6) if direction == FORWARD else (6,), {FORWARD: (0,), DATA: (1, 0), WEIGHT: (1,)}[direction]
    forms = [(head, end) for head in heads for end in ends if is_tail(words[head : len(words) - end])]
    if not forms:
        raise ValueError(f"{op} has {len(words)} arguments; expected {_expected(op)}")
    head, end = max(forms, key=lambda form: (len(words) - sum(form)) % 6 == 5)
    case = _described(parse_tail(words[head : len(words) - end]), _CONVS[op], words[0], words[1])
    verify, init, log, time = words[head - 4 : head]
    command = _command(case, direction, (verify, "2", "0", time) if op.endswith("_tile") else (verify, init, log, time))
    return replace(command, splits=_splits(words[-1], op) if end else (), lists="--instances" if lists else None)


def _conv_with_op(op: str, words: Sequence[str]) -> Command:
    if not is_tail(words[7:]):
        raise ValueError(f"{op} has {len(words)} arguments; expected {_expected(op)}")
    case = _described(parse_tail(words[7:]), _WITH_OP[op], words[0], words[2], words[1])
    return _command(case, FORWARD, words[3:7], ((-5, 5), (-1, 1)) if op.endswith("outelementop") else ())


def _ungrouped_conv(op: str, words: Sequence[str]) -> Command:
    if len(words) != 23:
        raise ValueError(f"{op} has {len(words)} arguments; expected {_expected(op)}")
    formats = zip(*(standard_layouts("conv", 2, last) for last in (False, True)), strict=True)
    layouts = tuple(_picked("a layout", word, both) for word, both in zip(words[1:4], formats, strict=True))
    case = replace(parse_tail(["2", *words[8:]]), layouts=layouts, epilogue=_UNGROUPED[op])
    case = _typed(case, _picked("type", words[0], ("fp32", "fp16")))
    return _command(case, FORWARD, words[4:8], ((0, 1), (-0.5, 0.5), (0, 1)))


def _example_conv(op: str, words: Sequence[str]) -> Command:
    direction = FORWARD if op == "convnd_fwd" else DATA
    if len(words) in (1, 2):
        raise ValueError(f"{op} has {len(words)} arguments; expected none, or verify init time and maybe a problem")
    verify, init, time = words[:3] or "110"
    case = parse_tail(words[3:] or _DEFAULT_TAIL.format(192 if direction == FORWARD else 256).split())
    fills, repeats = _conv_fills(_natural("init", init), direction), 50 * bool(whole("time", time))
    return Command(case, direction, int(one_of("verify", verify, range(3))), fills, repeats, example=True)


def _pool(dtype: str, n: int, c: int, axes: Sequence[Sequence[int]], index_mode: str | None) -> Case:
    """Without an `index_mode` it is an average, which always divides by the whole window."""
    size, taps, stride, dilation, left, right = map(tuple, axes)
    return replace(
        Case("", "", dtype, n, c, c, 1, size, taps, stride, dilation, left, right),
        op="max_pool" if index_mode else "avg_pool",
        layouts=standard_layouts("max_pool", len(size), last=True),
        count_include_pad=None if index_mode else True,
        index_mode=index_mode,
    ).checked()


def _pool_options(words: Sequence[str], rank: int) -> dict[str, list[int]]:
    """The words before the first option are under the empty name."""
    options: dict[str, list[int]] = {name: [value] * rank for name, value in _POOL_OPTIONS.items()}
    options["--length"][:0], options[name := ""] = (2, 32), []
    for word in words:
        if word.startswith("--"):
            options[name := one_of("an option", word, _POOL_OPTIONS)] = []
        else:
            options[name].append(whole(name or "an argument", word))
    for name in _POOL_OPTIONS:
        if len(options[name]) != (count := rank + 2 * (name == "--length")):
            raise ValueError(f"{name} has {len(options[name])} numbers; expected {count}")
    return options


def _profiled_pool(op: str, words: Sequence[str]) -> Command:
    rank, extras = _POOLS[op]
    types = (
        dict(zip("01234", ("fp32", "bf16", "fp16", "int8", "fp8"), strict=True))
        if op == "max_pool2d_fwd"
        else _POOL_TYPES
    )
    options, names = _pool_options(words, rank), ("type", "verify", "init", "log", "time", *extras)
    given = options.pop("") or [2 * (op == "max_pool2d_fwd"), 1, 1, 0, 1, *[0] * len(extras)]
    if len(given) != len(names):
        raise ValueError(f"{op} has {len(given)} arguments before its options; expected {' '.join(names)}")
    value, (n, c, *size) = dict(zip(names, given, strict=True)), options.pop("--length")
    average = op.startswith("avg") or one_of("op", str(value.get("op", 0)), (0, 1)) == "1"
    dtype = types[one_of("type", str(value["type"]), types)]
    return Command(
        _pool(dtype, n, c, (size, *options.values()), None if average else "buffer"),
        DATA if op.endswith("bwd") else FORWARD,
        int(bool(value["verify"])),
        ({0: "ones", 1: "integers"}.get(value["init"], (-0.5, 0.5)),),
        50 * bool(value["time"]),
        log=bool(value["log"]),
        indices=not average and (op.endswith("bwd") or bool(value["return_index"])),
    )


def _example_pool(words: Sequence[str]) -> Command:
    """With 3 or 15 arguments it is the program of 2022, whose third counts repeats and which has no dilation."""
    if unknown := [word for word in words if word.startswith("--") and word not in _SWITCHES]:
        raise ValueError(f"an option is {shown(unknown[0])}; expected one of {', '.join(_SWITCHES)}")
    average, indices, propagate_nan = (switch in words for switch in _SWITCHES)
    numbers = [_natural("an argument", word) for word in words if word not in _SWITCHES]
    if len(numbers) not in (0, 3, 15, 17):
        raise ValueError(f"pool2d_fwd has {len(numbers)} arguments; expected {_expected('pool2d_fwd')}")
    if average and indices:
        raise ValueError("--indices is given with --avg; only a maximum has them")
    old, (verify, init, time) = len(numbers) in (3, 15), numbers[:3] or (1, 1, 1)
    n, c, *sizes = numbers[3:] or (128, 192, 3, 3, 71, 71, 2, 2, 1, 1, 1, 1)
    taps, size, stride, *rest = zip(sizes[::2], sizes[1::2], strict=True)
    fills: tuple[Fill, ...] = ("zeros", "integers", (0, 1)) if old else ("zeros", "ones", "integers", (-5, 5))
    axes = (size, taps, stride, *[(1, 1), *rest][-3:])
    return Command(
        _pool("fp16", n, c, axes, None if average else "window" if old else "buffer"),
        FORWARD,
        int(bool(verify)),
        (fills[min(init, len(fills) - 1)],),
        time if old else 50 * bool(time),
        indices=indices,
        propagate_nan=propagate_nan,
        example=True,
    )


def _conv(op: str, words: Sequence[str]) -> Command:
    if op in _UNGROUPED:
        return _ungrouped_conv(op, words)
    if op in _WITH_OP and (op not in _CONVS or list(words[1:3]) == ["0", "1"]):  # which as an index would be refused
        return _conv_with_op(op, words)
    return (_profiled_conv if op in _CONVS else _example_conv)(op, words)


def parse(op: str, words: Sequence[str]) -> Command:
    if one_of("the operation", op, OPERATIONS) == "pool2d_fwd":
        return _example_pool(words)
    if op in _POOLS:
        return _profiled_pool(op, words)
    positional, instance = [word for word in words if word != "--list-instances"], None
    while "--instance" in positional:
        at = positional.index("--instance")
        instance = _natural("--instance", "".join(positional[at + 1 : at + 2]))
        del positional[at : at + 2]
    command = replace(_conv(op, positional), instance=instance, operation=op)
    return replace(command, lists="--list-instances", verify=0) if "--list-instances" in words else command
