"""Gather the candidates for a problem: from every family, on the problem itself and on each of its rewrites."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from ..kernels import Family, families, families_to_ask, inner_families
from ..kernels.family import Offer, PlanBuilder, Refusal
from ..problem import Problem
from ..problem.conv import ConvProblem
from ..runtime.device import Device

if TYPE_CHECKING:  # they need Triton, and the CPU back end does not
    from ..rewrites import Rewriter
    from ..rewrites.rewrite import Rewrite


def _cheapest_by_name(replies: Iterable[Offer | Refusal], cost: str) -> list[Offer | Refusal]:
    found: dict[str, Offer | Refusal] = {}
    price = attrgetter(cost)
    for reply in replies:
        held = found.setdefault(reply.name, reply)
        if held is not reply and isinstance(reply, Offer) and (isinstance(held, Refusal) or price(reply) < price(held)):
            found[reply.name] = reply
    return list(found.values())


def _build(builder: PlanBuilder, rewrite: "Rewrite", family: Family, again: Sequence["Rewriter"], name: str) -> None:
    """The inner problem is made anew, since its scratch tensors lie wherever this plan has room."""
    with rewrite.around(builder) as inner:
        replies = _replies(inner, builder.device, (family,), again)
        next(each for each in replies if isinstance(each, Offer) and each.name == name).build(builder)


def _offers(
    rewrite: "Rewrite", problem: ConvProblem, device: Device, among: Sequence[Family], again: Sequence["Rewriter"]
) -> Iterator[Offer]:
    with rewrite.around(PlanBuilder(device)) as inner:
        able = [family for family in inner_families(inner, device) if family in among]
    for family in able:
        for offer in _replies(inner, device, (family,), again):
            if isinstance(offer, Offer):
                yield Offer(
                    rewrite.name.format(offer.name),
                    functools.partial(_build, rewrite=rewrite, family=family, again=again, name=offer.name),
                    offer.seconds,
                    offer.rate * rewrite.scale + rewrite.rate,
                    offer.size_class,
                    offer.fusion_rate * rewrite.scale,
                    offer.by_size or rewrite.by_size,
                    "" if rewrite.name.startswith("{}") else offer.route[1],
                    offer.passes + rewrite.rate * problem.pixels + rewrite.seconds,
                    offer.counts_tiles,
                )


def _replies(
    problem: ConvProblem, device: Device, among: Sequence[Family], rewriters: Sequence["Rewriter"]
) -> list[Offer | Refusal]:
    from ..rewrites import again_after

    replies = [reply for family in families_to_ask(problem, among) for reply in family(problem, device)]
    for rewriter in rewriters:
        found: list[Offer | Refusal] = []
        again = again_after(rewriter)
        for each in rewriter(problem, device):
            found += [each] if isinstance(each, Refusal) else _offers(each, problem, device, among, again)
        replies += _cheapest_by_name(found, "total_seconds")
    return _cheapest_by_name(replies, "rate")


def survey(problem: Problem, device: Device) -> tuple[Offer | Refusal, ...]:
    among = families(type(problem), device)
    if not isinstance(problem, ConvProblem) or device.backend == "cpu":
        return tuple(reply for family in among for reply in family(problem, device))
    from ..rewrites import rewriters_for

    return tuple(_replies(problem, device, among, rewriters_for(problem)))
