"""The oracle: the public calls worked out in float64 NumPy, sharing no arithmetic with any kernel.

Results are CPU tensors in float64, not yet rounded to the type that the call would store. Integer
results are rounded and saturated as a store is, and fp8 ones are saturated. `out` gives only its
type and, where it is an operand, its old values: it is never written.
"""

from .. import signatures
from ..signatures import performed_by
from .checking import check
from .oracle import work_out

conv = performed_by(work_out, signatures.conv)
conv_transpose = performed_by(work_out, signatures.conv_transpose)
conv_backward_data = performed_by(work_out, signatures.conv_backward_data)
conv_backward_weight = performed_by(work_out, signatures.conv_backward_weight)
max_pool = performed_by(work_out, signatures.max_pool)
avg_pool = performed_by(work_out, signatures.avg_pool)
max_pool_backward = performed_by(work_out, signatures.max_pool_backward)
avg_pool_backward = performed_by(work_out, signatures.avg_pool_backward)
elementwise = performed_by(work_out, signatures.elementwise)
tensor_op = performed_by(work_out, signatures.tensor_op)
set_tensor = performed_by(work_out, signatures.set_tensor)
scale_tensor = performed_by(work_out, signatures.scale_tensor)

__all__ = [
    "avg_pool",
    "avg_pool_backward",
    "check",
    "conv",
    "conv_backward_data",
    "conv_backward_weight",
    "conv_transpose",
    "elementwise",
    "max_pool",
    "max_pool_backward",
    "scale_tensor",
    "set_tensor",
    "tensor_op",
]
