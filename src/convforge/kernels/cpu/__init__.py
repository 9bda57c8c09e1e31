"""The CPU family: PyTorch's own primitives, with the same meaning as the GPU kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...problem.conv import ConvProblem
from ...problem.expression import ElementwiseProblem
from ...problem.norm import NormProblem
from ...problem.pool import PoolProblem
from ...runtime.device import Device
from ...runtime.steps import HostStep
from ..family import Offer
from .conv import convolve
from .fused import finish, tensor_of
from .norm import normalize
from .pool import pool


def _offer(run: Callable[[Sequence[Any]], None]) -> list[Offer]:
    def plainly(arguments: Sequence[Any]) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            run(arguments)

    return [Offer("cpu", lambda builder: builder.steps.append(HostStep("cpu", plainly)), 0, 0)]


def conv_offers(problem: ConvProblem, device: Device) -> list[Offer]:
    def run(arguments: Sequence[Any]) -> None:
        finish(arguments, problem.epilogue, problem.sizes, problem.results, convolve(problem, arguments))

    return _offer(run)


def pool_offers(problem: PoolProblem, device: Device) -> list[Offer]:
    if problem.adaptive:
        raise ValueError("the CPU back end has no adaptive windows")

    def run(arguments: Sequence[Any]) -> None:
        value, indices = pool(problem, arguments)
        finish(arguments, problem.epilogue, problem.sizes, problem.results, value)
        for target, found in zip(problem.indices, indices, strict=False):
            tensor_of(arguments, target.tensor).copy_(found)

    return _offer(run)


def norm_offers(problem: NormProblem, device: Device) -> list[Offer]:
    return _offer(lambda arguments: normalize(problem, arguments))


def elementwise_offers(problem: ElementwiseProblem, device: Device) -> list[Offer]:
    return _offer(lambda arguments: finish(arguments, problem.function, problem.sizes, problem.results))
