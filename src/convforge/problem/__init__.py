"""What is asked, as plain immutable data: windows, layouts, types and expressions."""

from typing import TypeAlias

from .conv import ConvProblem
from .expression import ElementwiseProblem
from .norm import NormProblem
from .pool import PoolProblem

Problem: TypeAlias = ConvProblem | PoolProblem | NormProblem | ElementwiseProblem
