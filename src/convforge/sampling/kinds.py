"""Many cases over few kernels. A kind settles what is compiled, and its cases vary whatever needs no other kernel."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from random import Random
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from ..planning.program import Program, program_for
from ..problem import Problem, dtypes
from ..runtime.device import Device
from . import convolutions, norms, pools, tensors
from .convolutions import long_stride, long_window, one_tap, patches, plain_window, signal, stem, unstrided, wide_window
from .fusions import FUSIONS, affine, converted, residual, statistics
from .samples import ARRANGEMENTS, TYPES, Dice, Sample

KINDS = 172
_NEW_LAYERS, _NEW_IMAGES = 4, 20  # that a case tries before it keeps its kind's own sizes
_ARRANGED = ("last", "last", "named", *ARRANGEMENTS)
WIDE = (3, 20, 8, 24, 32, 64, 72, 96, 128, 192, 264)
HALO = (16, 24, 32, 64, 96)

Draw = Callable[[Dice, str, int, bool], Sample]  # its device, which of four calls, and whether it may be large


def _fused(sample: Sample, rng: Random) -> Sample:
    averages = sample.call.startswith("avg")
    if rng.random() < 0.5:
        sample = sample.given(divisor_override=4) if averages else sample  # which divides exactly
        return sample.given(**rng.choice(FUSIONS)(sample, rng))
    # Shares of several windows can add up to either side of a tie.
    return sample.given(out_dtype=torch.float32) if averages and sample.args[0].itemsize == 1 else sample


def _convolution(**fixed: Any) -> Draw:
    def draw(dice: Dice, device: str, call: int, large: bool) -> Sample:
        kind = dice.kind
        drawn: dict[str, Any] = {"call": convolutions.CALLS[call], "arrangement": kind.choice(_ARRANGED)}
        drawn |= {"dtype": kind.choice((*TYPES, *dtypes.HALF * 2))}
        drawn |= {"large": kind.random() < 0.25 and large, "spoilt": dice.image.random() < 0.3}
        return _fused(convolutions.draw(dice, device, **drawn | fixed), kind)

    return draw


def _with_prologue(**fixed: Any) -> Draw:
    def draw(dice: Dice, device: str, call: int, large: bool) -> Sample:
        drawn: dict[str, Any] = {"large": dice.kind.random() < 0.5 and large, "spoilt": dice.image.random() < 0.3}
        sample = convolutions.draw(dice, device, convolutions.CALLS[call % 3], **drawn | fixed)
        return sample.given(**affine(sample, dice.kind))

    return draw


def _half(source: Callable[..., Draw], **fixed: Any) -> Draw:
    return lambda dice, *rest: source(dtype=dice.kind.choice(dtypes.HALF), **fixed)(dice, *rest)


def _assembled(how: str, arrangements: Sequence[str], **fixed: Any) -> Draw:
    def draw(dice: Dice, device: str, call: int, large: bool) -> Sample:
        kind, joins = dice.kind, how == "cat"  # adding taps first may keep an infinity where the reference has NaN
        drawn: dict[str, Any] = {"dtype": kind.choice((*TYPES, *dtypes.HALF * 2)), "window": plain_window}
        drawn |= {"large": kind.random() < 0.25 and large and joins, "spoilt": dice.image.random() < 0.3 and joins}
        arrangement = kind.choice(arrangements)
        sample = convolutions.draw(
            dice, device, "conv", arrangement="last" if arrangement == "last" else "first", **drawn | fixed
        )
        sample = sample.given(**kind.choice((residual, statistics, converted))(sample, kind)) if joins else sample
        return convolutions.joined(sample, dice, arrangement) if joins else convolutions.upsampled(sample, dice)

    return draw


def _pool(wide: bool) -> Draw:
    def draw(dice: Dice, device: str, call: int, large: bool) -> Sample:
        sample = pools.draw(dice, device, pools.CALLS[call], wide=wide, arrangement=dice.kind.choice(_ARRANGED))
        return _fused(sample, dice.kind)

    return draw


def _tensor_op(dice: Dice, device: str, call: int, large: bool) -> Sample:
    return tensors.draw(dice, device, tensors.CALLS[call], dice.kind.choice([*ARRANGEMENTS]), dice.image.random() < 0.3)


def _norm(dice: Dice, device: str, call: int, large: bool) -> Sample:
    arrangement = dice.kind.choice(("last", *ARRANGEMENTS))
    return norms.draw(dice, device, norms.CALLS[call], arrangement, large, dice.image.random() < 0.3)


_NARROW = _convolution(channels=(1, 3, 8, 20, 40))
# A part of a candidate's name, and problems that such candidates often take. A new family adds a line.
# Their count is odd, so that each meets all four calls in turn.
_SOURCES: tuple[tuple[str, Draw], ...] = (
    ("hopper", _convolution(channels=WIDE)),
    ("hopper", _convolution(channels=WIDE, arrangement="first", window=plain_window, lines=16)),
    ("packed", _convolution(channels=(3, 8, 16, 19), groups=(1,), call="conv_backward_weight")),
    ("hopper", _convolution(channels=WIDE, call="conv_backward_weight")),
    ("hopper", _convolution(channels=WIDE, window=one_tap, tiled=True)),
    ("hopper", _convolution(channels=(2, 4, 6, 8, 24), groups=(4, 8, 24))),
    ("hopper", _convolution(channels=(3, 8, 40, 64), groups=(1, 1, 2), window=long_stride)),
    ("_halo", _convolution(channels=HALO, window=plain_window)),
    ("direct", _convolution(channels=(1, 1, 1, 1, 2, 3), groups=(2, 4, 8, 12))),
    ("direct", _convolution(channels=(1,), groups=(3, 4, 16), window=long_window)),
    ("thin", _convolution(channels=(1, 3, 4, 24), groups=(1, 1, 2))),
    ("planar", _convolution(channels=(3, 24, 72), arrangement="first", window=one_tap, tiled=True)),
    ("patches", _convolution(channels=(1, 3, 16), groups=(1,), window=patches, tiled=True)),
    ("folded", _convolution(channels=(1, 3, 4, 16), groups=(1,), window=plain_window)),
    ("merged", _convolution(channels=(3, 10, 19, 36), groups=(1,), arrangement="last", window=one_tap, tiled=True)),
    ("unrolled", _convolution(channels=(1, 3, 4, 7), groups=(1,), window=plain_window)),
    ("unrolled", _convolution(channels=(1, 3, 24), groups=(1,), window=long_stride)),
    ("swapped", _convolution(channels=(3, 24, 72, 160), groups=(1,), arrangement="first", window=one_tap, tiled=True)),
    ("_split", _convolution(channels=(128, 256), groups=(1,), large=False)),
    *[("hopper", _assembled("cat", ("last", "sliced"), channels=(32, 96, 128, 192), groups=(1,)))] * 2,
    ("copied", _assembled("cat", tuple(ARRANGEMENTS), channels=(3, 8, 20))),
    ("upsampled", _assembled("upsample", ("first", "last"), channels=(3, 8, 24))),
    *[("portable", _NARROW)] * 2,
    ("naive", _convolution(channels=(1, 2, 3), large=False)),
    *[("pool_patch", _pool(False))] * 2,
    ("pool_wide", _pool(True)),
    ("norm_whole", _norm),
    ("norm_split", _norm),
    *[("elementwise", _tensor_op)] * 2,
    *[("banded", _half(_convolution, channels=(1,), groups=(3, 16, 20, 40), window=wide_window))] * 2,
    ("banded", _half(_convolution, channels=(4,), groups=(3, 16, 24))),
    ("_prologue", _half(_with_prologue, channels=WIDE, groups=(1,), arrangement="last")),
    ("banded_1x", _half(_convolution, channels=(1,), groups=(1, 3), window=wide_window)),
    ("_wgmma", _half(_convolution, channels=(1, 3, 4, 10, 19, 24, 64, 136), groups=(1, 1, 2), window=stem)),
    ("_stacked_halo", _convolution(channels=HALO, window=unstrided)),
    ("_stacked_halo", _convolution(channels=(8, 16, 24), groups=(2, 4, 6), window=unstrided, arrangement="last")),
    ("hopper", _convolution(channels=WIDE, window=signal)),
    ("hopper", _convolution(channels=WIDE, window=signal, rank=1, arrangement="last")),
)


def _with_outs(sample: Sample, rng: Random) -> Sample:
    """Every result gets a place. A third of the samples have the first one sliced or misaligned."""
    if sample.call in ("set_tensor", "scale_tensor"):
        return sample
    device = next(arg for arg in tree_leaves(sample.args) if isinstance(arg, torch.Tensor)).device
    call = sample.plan()._call
    outs = [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in call.outputs]
    arrange = ARRANGEMENTS[rng.choice(("scattered", "sliced", "misaligned"))]
    if "out" in sample.options:
        outs[0] = sample.options["out"]
    elif rng.random() < 1 / 3 and sample.options.get("index_mode") != "buffer":  # which counts in the strides of dx
        outs[0] = arrange(outs[0], rng)
    return sample.given(out=tuple(outs) if len(outs) > 1 else outs[0])


class Kind(NamedTuple):
    seed: str
    draw: Draw
    call: int
    device: Device
    kernel: str | None = None

    def sample(self, layer: object, image: object, place: str) -> Sample:
        dice = Dice.seeded(self.seed, layer, image)
        return _with_outs(self.draw(dice, place, self.call, self.device.backend != "interpreter"), dice.kind)

    def problem(self, layer: object = 0, image: object = 0) -> Problem:
        return self.sample(layer, image, "meta").plan()._call.problem

    def program(self) -> Program:
        return program_for(self.problem(), self.device, self.kernel)


def _binaries(program: Program) -> set[Hashable]:
    if program.device.backend in ("cpu", "interpreter"):
        return set()
    from ..runtime.compiler import identity

    return {identity(launch, program.device) for launch in program.launches}


@functools.lru_cache(maxsize=KINDS)
def kind_of(seed: int, number: int, device: Device) -> Kind:
    """Where the device has no such candidate, another stands in."""
    wanted, draw = _SOURCES[number % len(_SOURCES)]
    if wanted.endswith(("hopper", "_halo", "_prologue", "_wgmma")) and not device.hopper:
        wanted, draw = "portable", _NARROW if device.backend == "interpreter" else draw
    for attempt in range(1 if device.backend == "cpu" else 80):
        kind = Kind(f"{seed} {number} {attempt}", draw, (seed + number + attempt // 20) % 4, device)
        names = kind.program().accepted
        if matches := [name for name in names if name.startswith(wanted) or name.endswith(wanted)]:
            break
    return kind._replace(kernel=Random(kind.seed).choice(matches or [name for name in names if name != "naive"]))


@functools.lru_cache(maxsize=KINDS)
def _binaries_of(kind: Kind) -> set[Hashable]:
    return _binaries(kind.program())


def case(seed: int, number: int, device: Device) -> tuple[Sample, str | None]:
    """A sample on the CPU, and the candidate that must run it."""
    kind = kind_of(seed, number % KINDS, device)
    found: tuple[object, object] = (0, 0)
    layers = itertools.chain((f"{number} {i}" for i in range(_NEW_LAYERS)), [0] * _NEW_IMAGES)
    for attempt, layer in enumerate(layers if number >= KINDS else ()):
        problem = kind.problem(layer, image := f"{number} {attempt}")
        accepts = kind.kernel in program_for(problem, device, None).accepted
        if accepts and _binaries(program_for(problem, device, kind.kernel)) <= _binaries_of(kind):
            found = (layer, image)
            break
    torch.manual_seed(Random(f"{seed} {number}").getrandbits(63))
    return kind.sample(*found, "cpu"), kind.kernel
