"""For the families that rewrite a problem as a layer which the general kernels run well."""

import torch

from ..problem.conv import ConvProblem
from ..runtime.device import Device
from . import hopper, portable
from .family import Offer, Recipe


def offers(layer: ConvProblem, device: Device) -> list[Offer]:
    found = [each for each in hopper.offers(layer, device) if isinstance(each, Offer)]
    return found or [each for each in portable.offers(layer, device) if isinstance(each, Offer)]


def build(recipe: Recipe, layer: ConvProblem, name: str) -> None:
    next(each for each in offers(layer, recipe.device) if each.name == name).build(recipe)


def is_plain(problem: ConvProblem) -> bool:
    """Whether the sum is the result."""
    return problem.epilogue.expression.is_identity and not problem.results[0].summed


def sum_type(problem: ConvProblem) -> torch.dtype:
    """In which the layer hands its sum on: it must be rounded only once."""
    return problem.written[0].dtype if is_plain(problem) else problem.accumulator
