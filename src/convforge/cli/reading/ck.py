"""The problem that the arguments of ckProfiler, or of one of Composable Kernel's examples, describe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ..cases import DIRECTIONS, Case, standard_layouts
from .words import one_of, shown, whole

Fill: TypeAlias = str | tuple[float, float]  # "zeros", "ones", "integers", or a range

FORWARD, DATA, WEIGHT = DIRECTIONS
_CONVS = {"grouped_conv_fwd": FORWARD, "grouped_conv_bwd_data": DATA, "grouped_conv_bwd_weight": WEIGHT}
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
OPERATIONS = (*_CONVS, *_POOLS, "convnd_fwd", "convnd_bwd_data", "pool2d_fwd")
USAGE = """Usage: convforge ck OP ARGUMENTS...

  grouped_conv_fwd         type layout [index] verify init log time PROBLEM
  grouped_conv_bwd_data    type layout verify init log time PROBLEM [splitK]
  grouped_conv_bwd_weight  type layout verify init log time PROBLEM splitK
  any of those             type layout NDim --instances
  convnd_fwd, convnd_bwd_data  [verify init time [PROBLEM]]
  max_pool2d_fwd           type verify init log time return_index WINDOW
  pool3d_fwd               type verify init log time return_index op WINDOW
  {max,avg}_pool{2,3}d_bwd type verify init log time WINDOW
  pool2d_fwd               [verify init time [N C Y X Hi Wi Sy Sx [Dy Dx] LeftPy LeftPx RightPy RightPx]]
                           [--avg] [--indices] [--propagate-nan]

PROBLEM  NDim [G] N K C filter.. input.. strides.. dilations.. left.. right..   (K and C in one group)
WINDOW   --length N C input.. --wsize .. --wstride .. --wdilation .. --pad1 .. --pad2 ..
verify   0 no, 1 on the CPU, 2 on the GPU. The other numbers mean what they do in Composable Kernel."""


@dataclass(frozen=True)
class Command:
    case: Case  # with the layouts as Composable Kernel names them
    direction: str
    verify: int  # 0 not at all, 1 on the CPU, 2 on the GPU
    fills: tuple[Fill, ...]  # of the operands
    repeats: int  # that are timed
    log: bool = False
    splits: tuple[int, ...] = ()  # to try; 0 lets the kernel choose
    indices: bool = False
    propagate_nan: bool = False
    example: bool = False
    only_lists: bool = False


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


def _splits(word: str) -> tuple[int, ...]:
    if word == "all":
        return (0, *_SPLITS)
    number = whole("splitK", word)
    return (number,) if number > 0 else (0,) if number == -1 else _SPLITS


def _expected(op: str) -> str:
    return next(line for line in USAGE.splitlines() if line.startswith(f"  {op} ")).split(maxsplit=1)[1]


def _profiled_conv(op: str, words: Sequence[str]) -> Command:
    direction, only_lists = _CONVS[op], len(words) == 4 and words[3] == "--instances"
    if only_lists:
        rank = int(one_of("NDim", words[2], (1, 2, 3)))
        tail = [rank, 1, 128, 256, 256, *(size for size in (3, 28, 1, 1, 1, 1) for _ in range(rank))]
        words = [*words[:2], *"0000", *map(str, tail), *"1" * (direction == WEIGHT)]
    # How many words come before the tail and after it, and whether the tail has G. The newest form is first.
    heads, ends = (7, 6) if direction == FORWARD else (6,), {FORWARD: (0,), DATA: (1, 0), WEIGHT: (1,)}[direction]
    forms = [(head, end) for head in heads for end in ends if is_tail(words[head : len(words) - end])]
    if not forms:
        raise ValueError(f"{op} has {len(words)} arguments; expected {_expected(op)}")
    head, end = max(forms, key=lambda form: (len(words) - sum(form)) % 6 == 5)
    case, (verify, init, log, time) = parse_tail(words[head : len(words) - end]), words[head - 4 : head]
    types, layouts, rank = _CONV_TYPES[direction], _LAYOUTS[direction != WEIGHT :], len(case.input)
    named = layouts[int(one_of("layout", words[1], range(len(layouts))))]
    case = replace(case, layouts=tuple(named.replace("HW", "DHW"[-rank:]).replace("YX", "ZYX"[-rank:]).split()))
    return Command(
        _typed(case, types[int(one_of("type", words[0], range(len(types))))]),
        direction,
        int(one_of("verify", verify, range(3))),
        _conv_fills(_natural("init", init), direction),
        50 * bool(whole("time", time)),
        log=bool(whole("log", log)),
        splits=_splits(words[-1]) if end else (),
        only_lists=only_lists,
    )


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


def parse(op: str, words: Sequence[str]) -> Command:
    if one_of("the operation", op, OPERATIONS) == "pool2d_fwd":
        return _example_pool(words)
    return (_profiled_conv if op in _CONVS else _profiled_pool if op in _POOLS else _example_conv)(op, words)
