"""Choose a kernel by estimated cost. Nothing here times anything or touches a device."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..kernels.family import Offer, Refusal
from ..problem import Problem
from ..problem.conv import ConvProblem
from ..problem.geometry import Direction

_NEAR = 4  # times the best rate, within which another route may win at some size


def _family(name: str) -> str:
    return name.partition("_")[0]


def _may_win(offer: Offer, best: Offer) -> bool:
    """At some size. The banded and planar kernels are slow to start."""
    if best.route[1] == "banded":
        return offer.route in (("direct",) * 2, ("thin",) * 2, ("hopper",) * 2)
    return offer.counts_tiles and best.route[1] in ("hopper", "planar") and offer.rate < _NEAR * best.rate


def _cheapest(offers: Sequence[Offer]) -> Offer:
    """The layer alone picks a family, and one tile of each size on each route to it; the image picks among those few.

    However many image sizes a layer meets, it therefore compiles a handful of kernels.
    """
    best = min(offers, key=lambda offer: (offer.by_size, offer.rate - offer.fusion_rate))
    routes = {best.route, *(offer.route for offer in offers if _may_win(offer, best))}
    shortlist: dict[object, Offer] = {}
    rivals = (offer for offer in offers if offer.route in routes)
    for offer in sorted(rivals, key=lambda offer: offer.total_seconds if offer.by_size else offer.rate):
        shortlist.setdefault(None if offer.by_size else (offer.route, offer.size_class), offer)
    return min(shortlist.values(), key=lambda offer: offer.total_seconds)


def preferences(replies: Sequence[Offer | Refusal]) -> Iterator[Offer]:
    """Each family's choice, the cheapest first."""
    offers = [reply for reply in replies if isinstance(reply, Offer)]
    while offers:
        yield (best := _cheapest(offers))
        offers = [offer for offer in offers if offer.route != best.route]


def cut_as_named(problem: Problem, kernel: str | None) -> tuple[Problem, str | None]:
    """A `kernel` that ends as in "/4" says into how many slices backward weight cuts its sum."""
    name, slash, slices = (kernel or "").partition("/")
    if not slash:
        return problem, kernel
    if not isinstance(problem, ConvProblem) or problem.direction is not Direction.BACKWARD_WEIGHT:
        raise ValueError(f"kernel is {kernel!r}; expected no slash, since only backward weight cuts its sum")
    if not re.fullmatch("[1-9][0-9]{0,3}", slices):
        raise ValueError(f"kernel is {kernel!r}; expected 1 to 9999 slices after the slash")
    return replace(problem, slices=int(slices)), name


def choose(replies: Sequence[Offer | Refusal], kernel: str) -> Offer:
    """`kernel` names a candidate, or a family to choose within."""
    named = [reply for reply in replies if kernel in (reply.name, _family(reply.name))]
    if not named:
        raise ValueError(f"kernel is {kernel!r}; expected one of {', '.join(reply.name for reply in replies)}")
    offers = [reply for reply in named if isinstance(reply, Offer)]
    if not offers:
        reason = next(reply.reason for reply in named if isinstance(reply, Refusal))
        raise ValueError(f"kernel is {kernel!r}, which cannot run this problem: {reason}")
    return _cheapest(offers)
