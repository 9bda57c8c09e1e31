"""The normalization family, in plain Triton: one launch where a program can walk whole sets, and else three."""

import functools

from ...problem.norm import NormProblem
from ...problem.strided import SECTOR_BYTES
from ...runtime.device import Device
from ..family import Offer, Refusal
from . import plan
from .tiling import NormTiling, tiling_for

_FEW_STEPS = 16  # take less time than two more launches would
_LEAST_STEPS = 4  # of a part, whose sums cost about as much again to fold and merge
_PROGRAMS = 4  # for each processor, that keep enough loads in flight


def _suits_whole(problem: NormProblem, tiling: NormTiling, device: Device) -> bool:
    """A group's channels may be too few to fill the sectors that a channels-last tile reads."""
    fills = tiling.sizes[-1] * problem.x.dtype.itemsize >= SECTOR_BYTES
    return tiling.steps <= _FEW_STEPS or (fills and tiling.blocks >= _PROGRAMS * device.processors)


def offers(problem: NormProblem, device: Device) -> list[Offer | Refusal]:
    """Both ways move the same bytes, so they are ranked by rule, and the rank stands in for an estimate."""
    wanted = [each for each in (problem.dbias, problem.dweight) if each and not problem.sets_are_channels]
    whole = split = tiling_for(problem, problem.summed, wanted)
    if 2 in problem.summed and 0 not in problem.summed:  # a group's channels are lines of their own
        split = tiling_for(problem, [axis for axis in problem.summed if axis != 2], wanted)
    # A thread that keeps columns folds and concludes a vector of lines, so fewer programs should each do more.
    programs = _PROGRAMS // (1 + split.keeps_columns) * device.processors
    parts = max(min(programs // split.blocks, split.steps // _LEAST_STEPS), 1)
    prefers_whole = plan.gathers(problem) and _suits_whole(problem, whole, device)
    ways = [("norm_whole", whole, None), ("norm_split", split, parts)]
    replies: list[Offer | Refusal] = []
    for rank, (name, tiling, count) in enumerate(ways if prefers_whole else ways[::-1]):
        if count and plan.lines(tiling) >= 2**28:
            replies.append(Refusal(name, "it counts its partial sums in 32 bits"))
        else:
            build = functools.partial(plan.build, problem=problem, name=name, tiling=tiling, parts=count)
            replies.append(Offer(name, build, rank, rank))
    return replies
