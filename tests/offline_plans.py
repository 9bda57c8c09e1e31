"""What `test_compile` runs to survey many plans for a GPU. It compiles nothing."""

import collections
import random
import sys

import torch
from offline import layer, program

from convforge.kernels.family import Offer
from convforge.kernels.hopper import tap_plan
from convforge.planning.survey import survey
from convforge.runtime import compiler
from convforge.runtime import device as devices


def image_sizes():
    """For each layer, a line with the number of kernels on each route that it takes."""
    rng = random.Random(0)
    for c, k, first in ((64, 64, False), (4, 64, False), (64, 4, True), (256, 512, False), (96, 96, True)):
        for call in ("conv", "conv_backward_data", "conv_backward_weight"):
            sizes = [(rng.randint(1, 8), rng.randint(8, 700)) for _ in range(50)]
            plans = [layer(call, 2, torch.float16, c, k, size, batch, first, stride=1) for batch, size in sizes]
            routes = collections.defaultdict(set)
            for chosen in (program(plan, devices.H100) for plan in plans):
                routes[chosen.kernel.partition("_")[0]] |= {compiler.identity(s, devices.H100) for s in chosen.steps}
            print(*map(len, routes.values()))


def routes():
    """Of channels-first layers on which the next best route takes at least half as long again."""
    pointwise = {"taps": 1, "stride": 1, "padding": 0, "first": True}
    for plan in (
        layer("conv", 3, torch.float32, 16, 8, 64, 1, **pointwise),
        layer("conv_backward_weight", 2, torch.float16, 384, 384, 16, 2, **pointwise),
        layer("conv", 3, torch.float16, 3, 3, 128, 1, first=True, stride=1),
    ):
        print(program(plan, devices.H100).kernel.partition("_")[0])


def sizes_in_any_order():
    """Hopper's rates are kept for each layer. Prints the plans that differ from those made with none kept."""

    def summary(problem):
        offers = [offer for offer in survey(problem, devices.H100) if isinstance(offer, Offer)]
        return [(offer.name, offer.rate, offer.size_class, offer.total_seconds) for offer in offers]

    rng = random.Random(0)
    for _ in range(40):
        groups, first, taps = rng.choice((1, 1, 4)), rng.random() < 0.5, rng.choice((1, 3))
        c, k = (groups * rng.choice((3, 8, 20, 64, 96, 512)) for _ in "ck")
        kind = (
            rng.choice(("conv", "conv_backward_data")),
            rng.randint(1, 3),
            rng.choice((torch.half, torch.float)),
            c,
            k,
        )
        options = {"groups": groups, "stride": rng.choice((1, 1, 2)), "padding": taps // 2}
        sizes = [(rng.choice((1, 2, 7, 16, 30, 64)), rng.choice((1, 2, 32))) for _ in range(5)]
        problems = [layer(*kind, *size, first, taps, **options)._call.problem for size in sizes]
        for problem, kept in [(each, summary(each)) for each in problems]:
            tap_plan._fits.cache_clear()
            if summary(problem) != kept:
                print(problem)


def workspaces():
    """The most by which any of many large layers passes the size of its own tensors."""
    rng, excess = random.Random(0), []
    for _ in range(300):
        groups, taps = rng.choice((1, 1, 1, 8, 96)), rng.choice((1, 2, 3, 7))
        c, k = (groups * rng.choice((1, 3, 4, 9, 24, 58, 64, 320, 2048)[: 9 if groups == 1 else 5]) for _ in "ck")
        options = {"groups": groups, "taps": taps, "padding": taps // 2, "stride": rng.choice((1, 1, 2, 9))}
        options |= {"first": rng.random() < 0.5, "epilogue": rng.choice((None, torch.relu))}
        call = rng.choice(("conv", "conv_backward_data", "conv_backward_weight"))
        plan = layer(call, 2, torch.float16, c, k, rng.choice((7, 56, 500)), rng.choice((1, 64, 256)), **options)
        excess.append(program(plan, devices.H100).workspace_bytes - plan.bytes)
    print(max(excess))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
