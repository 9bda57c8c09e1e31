"""MIOpenDriver's flags. Each takes the next word as its value, and the last repeat wins."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import words


class Flag(NamedTuple):
    long: str
    short: str
    default: str


def _table(text: str) -> tuple[Flag, ...]:
    return tuple(Flag(*entry.split(), *[""] * (3 - len(entry.split()))) for entry in text.split(","))


_COMMON = "iter i 10, verify V 1, time t 0, wall w 0"
CONV = _table(
    f"""{_COMMON}, spatial_dim _ 2, forw F 0, batchsize n 100, in_channels c 3, out_channels k 32, group_count g 1,
    in_d ! 32, in_h H 32, in_w W 32, fil_d @ 3, fil_h y 3, fil_w x 3, pad_d $ 0, pad_h p 0, pad_w q 0,
    conv_stride_d # 1, conv_stride_h u 1, conv_stride_w v 1, dilation_d ^ 1, dilation_h l 1, dilation_w j 1,
    trans_output_pad_d % 0, trans_output_pad_h Y 0, trans_output_pad_w X 0, mode m conv, pad_mode z default,
    pad_val r 0, in_layout I, fil_layout f, out_layout O, tensor_vect Z 0, vector_length L 1,
    in_cast_type U -1, wei_cast_type R -1, out_cast_type T -1, bias b 0, search s 0, solution S -1, printconv P 1,
    dump_output o 0, in_data d, weights e, in_bias a, dout_data D, verification_cache C, gpualloc G 0,
    math_type M -1, init_output_nan N 0, tuning_policy & 0, gpubuffer_check ~ 0, use_hip_graph J 0"""
)
_POOLING = f"""{_COMMON}, forw F 0, win_d Z 3, win_h y 3, win_w x 3, pad_d o 0, pad_h p 0, pad_w q 0,
    pool_stride_d s 1, pool_stride_h v 1, pool_stride_w u 1, mode m max, pad_mode z default, index_position M 0,
    index_type I miopenIndexUint8, pad_val r 0, print P 1, in_data j, out_data k, dump_root l"""
POOL = _table(f"{_POOLING}, input W 100x3x32x32, dinput D, output O, doutput H")
OLD_POOL = _table(f"{_POOLING}, spatial_dim d 2, batchsize n 100, in_channels c 3, in_d D 32, in_h H 32, in_w W 32")
TENSOR_OP = _table(
    f"""{_COMMON}, forw F 1, batchsize n 64, in_channels c 3, in_h H 32, in_w W 32, tensor_op o 0,
    alpha1 A 1, alpha2 B 1, beta G 0, tensor_val v 1"""
)
# The fusion's mode was -F until 2024, and is -J since.
FUSION = _table(
    """iter i 1, verify V 1, time t 0, wall w 0, fusion_mode J 0, fusion_mode F 0, activMode m 3, alpha A 1, beta B 0,
    gamma G 1, bnMode M 0, spatial_dim _ 2, batchsize n 32, in_channels c 3, out_channels k 32, group_count g 1,
    in_d ! 1, in_h H 32, in_w W 32, fil_d @ 3, fil_h y 3, fil_w x 3, pad_d $ 0, pad_h p 0, pad_w q 0,
    conv_stride_d # 1, conv_stride_h u 1, conv_stride_w v 1, dilation_d ^ 1, dilation_h l 1, dilation_w j 1,
    pad_mode z conv, pad_val r 0, dot_graph D, in_layout I, fil_layout f, out_layout O"""
)
BATCH_NORM = _table(
    """iter i 1, verify V 1, time t 0, wall w 0, forw F 0, back b 0, batchsize n 32, in_channels c 3, in_d D 0,
    in_h H 32, in_w W 32, layout L, mode m 0, save s 0, run r 0, alpha A 1, beta B 0, printconv P 1,
    tuning_policy & 0"""
)
GROUP_NORM = _table(
    f"""{_COMMON}, forw F 1, batchsize n 32, in_channels c 32, in_d D 14, in_h H 14, in_w W 14, eps e 0.00001,
    num_groups g 4, mode m 0"""
)
HELP = ("-h", "--help", "-?")
# These steer only MIOpen's own workings, or nothing even there.
INERT = ("pad_val", "printconv", "print", "verification_cache", "gpualloc", "tuning_policy", "dot_graph")


def pool_table(arguments: Sequence[str]) -> tuple[Flag, ...]:
    """Until August 2022 the sizes were separate flags, and -D, -H and -W were plain numbers."""
    own = {spelling for flag in OLD_POOL[-6:] for spelling in (f"--{flag.long}", f"-{flag.short}")}
    old = any(flag in own and value.isdigit() for flag, value in zip(arguments[::2], arguments[1::2], strict=False))
    return OLD_POOL if old else POOL


class Flags:
    def __init__(self, table: Sequence[Flag], arguments: Sequence[str]) -> None:
        spellings = {f"--{flag.long}": flag.long for flag in table} | {f"-{flag.short}": flag.long for flag in table}
        self.given: dict[str, str] = {}
        self.spelled = list(arguments[::2])
        for i in range(0, len(arguments), 2):
            if arguments[i] not in spellings:
                raise ValueError(
                    f"{words.shown(arguments[i])} is not a flag of this command; each is a word before its value"
                )
            if i + 1 == len(arguments):
                raise ValueError(f"{arguments[i]} has no value")
            self.given[spellings[arguments[i]]] = arguments[i + 1]
        self.values = {flag.long: flag.default for flag in table} | self.given

    def __getitem__(self, name: str) -> str:
        return self.values[name]

    def whole(self, name: str) -> int:
        return words.whole(f"--{name}", self[name])

    def real(self, name: str) -> float:
        return words.real(f"--{name}", self[name])

    def choice(self, name: str, known: Iterable[object]) -> str:
        return words.one_of(f"--{name}", self[name], known)

    def per_axis(self, prefix: str, rank: int) -> tuple[int, ...]:
        return tuple(self.whole(f"{prefix}_{axis}") for axis in "dhw"[-rank:])
