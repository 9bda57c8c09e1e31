"""One direction of any case, exactly as its command line has it."""

from dataclasses import replace
from typing import TypeAlias

import torch

from ..cases import DIRECTIONS, NORMS, POOLS, Case, standard_layouts
from .fused import FusedLayer, FusedTensorOp
from .layers import Layer
from .machine import require_memory
from .norms import Norm
from .pools import Pool
from .tensors import TensorOp

Job: TypeAlias = Layer | Pool | Norm | TensorOp


def _untransposed(case: Case) -> Case:
    """The convolution whose backward data is this transposed one."""
    layouts = case.layouts and tuple(name.translate(str.maketrans("CK", "KC")) for name in case.layouts[::-1])
    swapped = replace(
        case, c=case.k, k=case.c, input=case.output, layouts=layouts, casts=case.casts and case.casts[::-1]
    )
    return replace(swapped, op="conv", output_padding=None)


def job_for(case: Case, direction: str, precision: str | None = None) -> Job:
    """`precision` is for a case that names none."""
    if case.op == "tensor_op":
        return FusedTensorOp(case) if case.epilogue else TensorOp(case)
    if case.op in NORMS:
        formats = [standard_layouts(case.op, len(case.input), last) for last in (False, True)]
        if case.layouts not in (None, *formats):
            raise ValueError(f"the layout is {','.join(case.layouts or ())}; expected {' or '.join(sum(formats, ()))}")
        return Norm(case, direction, case.layouts != formats[0])
    if case.op in POOLS:
        return Pool(case, direction, layout=",".join(case.layouts) if case.layouts else None)
    if case.op == "conv_transpose":
        case, direction = _untransposed(case), DIRECTIONS[(1, 0, 2)[DIRECTIONS.index(direction)]]
    return (FusedLayer if case.epilogue else Layer)(
        case, direction, layouts=case.layouts, precision=case.precision or precision
    )


def require_runnable(job: Job, device: torch.device, verify: bool, on_cpu: bool = False) -> None:
    """Raise whatever is wrong with the job, its size too, before any allocation. `on_cpu` is where it is verified."""
    problem = job.plan(*job.factors("meta"))._call.problem
    on_cpu |= device.type == "cpu" or not isinstance(job, Layer | Norm)
    read = problem.factors if hasattr(problem, "factors") else problem.function.operands
    results = sum(tensor.span for tensor in problem.written)
    held = sum(tensor.span * tensor.dtype.itemsize for tensor in (*read, *problem.written))
    # A copy of each tensor may be made as workspace. The expected result is fp32, and the reference works in float64.
    require_memory(2 * held + 4 * results * verify, device)
    if verify and on_cpu:
        require_memory(16 * sum(tensor.span for tensor in read) + 32 * results, torch.device("cpu"))
