"""The cost model. A family counts its work, and `seconds` prices that from the facts of the device.

The efficiencies are shares of a peak, and so have no units. All were fitted on an H100, with benchmarks/sweep.py.
"""

from typing import NamedTuple

from ..runtime.device import Device

_CACHE_BYTES_PER_CYCLE = 64  # from L2 into one processor
_GATHERS_PER_CYCLE = 32

# What a launch takes beside its work, much the same on any GPU.
PASS_SECONDS = 1.4e-6  # of a kernel that has next to nothing to do
HOPPER_LAUNCH_SECONDS = 2.1e-6
HOPPER_REDUCE_SECONDS = 1.6e-6  # its launch overlaps the main kernel's end
STACKED_SECONDS = 1.0e-6  # to fill the first slot of a tile with two halos
BANDED_SECONDS = 5.0e-6  # to gather its bands, and to wait for its first row
PLANAR_SECONDS = (2.0e-6, 5.5e-6)  # in backward weight: with one slice, and with a second kernel that adds several
SPLIT_SECONDS = 4.0e-6  # of a split sum's second kernel, and of sums that leave in 32 bits


class Work(NamedTuple):
    tensor: float = 0  # multiply-adds on the tensor cores, in 16 bits. One in TF32 counts twice
    fma: float = 0  # multiply-adds on the FMA units
    memory: float = 0  # bytes to or from DRAM
    cache: float = 0  # bytes from L2
    gathered: float = 0  # elements that are moved one at a time
    cycles: float = 0  # of a processor, where the family has counted them


class Efficiency(NamedTuple):
    """For each kind of work."""

    tensor: float = 1
    fma: float = 1
    memory: float = 1
    cache: float = 1
    gathered: float = 1
    cycles: float = 1
    overlaps: bool = False  # whether the slowest kind hides the others


HOPPER = Efficiency(memory=0.8412, cycles=0.8737)  # the tensor cores' power draw lowers the clock
HOPPER_REDUCE = Efficiency(memory=0.5817)
DIRECT = Efficiency(fma=0.3946)
# Where rows come through a ring, an element at a time, and so across the channels of groups.
BANDED = tuple(Efficiency(cache=share) for share in (0.37, 0.2, 0.08))
NAIVE = Efficiency(fma=0.03946)
THIN = Efficiency(gathered=0.263)
PORTABLE = Efficiency(tensor=0.4932, fma=0.4735, cache=0.2762, gathered=0.1052)
PORTABLE_TF32 = PORTABLE._replace(tensor=0.2466)  # its operands pass through registers to be rounded
# Forward, and in backward weight.
PLANAR = tuple(Efficiency(share, memory=0.7877, gathered=0.1052, overlaps=True) for share in (0.3946, 0.3206))
PLANAR_TF32 = tuple(PLANAR[0]._replace(tensor=share) for share in (0.08385, 0.1603))
STREAMING = Efficiency(memory=0.827)  # a pass that copies
PERMUTING = Efficiency(memory=0.5907, gathered=0.05261)  # one that permutes or adds up

# How many times dearer a thin kernel's gathers become.
THIN_SCATTERED = (3, 7)  # from a channels-first wide image in backward weight: up to 64 channels in a tile, and 128
THIN_WIDE_TYPE = (2, 3)  # with 32 bits, which take twice the registers: for few terms, and for many
THIN_SPILLS = (3, 6)  # in backward weight with many terms and too few rows for wgmma; more if both sides are gathered
THIN_LOOPED = 2  # with too many terms to unroll, whose addresses are then worked out in the loop
THIN_INTERLEAVED = 1.5  # with groups side by side, beyond what the portable kernel loses there and does not count


def seconds(work: Work, efficiency: Efficiency, device: Device) -> float:
    """For one processor, with its share of the memory's bandwidth."""
    clock = device.clock
    times = (
        work.tensor / (efficiency.tensor * device.tensor_products * clock),
        work.fma / (efficiency.fma * device.fma_products * clock),
        work.memory / (efficiency.memory * device.bandwidth / device.processors),
        work.cache / (efficiency.cache * _CACHE_BYTES_PER_CYCLE * clock),
        work.gathered / (efficiency.gathered * _GATHERS_PER_CYCLE * clock),
        work.cycles / (efficiency.cycles * clock),
    )
    return max(times) if efficiency.overlaps else sum(times)


def shared_seconds(work: Work, efficiency: Efficiency, device: Device) -> float:
    """For all the processors together."""
    return seconds(work, efficiency, device) / device.processors
