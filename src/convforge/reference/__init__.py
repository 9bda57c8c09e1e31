"""The oracle: the public calls worked out in float64 NumPy, sharing no arithmetic with any kernel.

Results are CPU tensors in float64, not yet rounded to the type that the call would store. Integer
results are rounded and saturated as a store is, and fp8 ones are saturated. `out` gives only its
type and, where it is an operand, its old values: it is never written. Nor are running statistics.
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
batch_norm = performed_by(work_out, signatures.batch_norm)
instance_norm = performed_by(work_out, signatures.instance_norm)
group_norm = performed_by(work_out, signatures.group_norm)
channel_norm = performed_by(work_out, signatures.channel_norm)
elementwise = performed_by(work_out, signatures.elementwise)
tensor_op = performed_by(work_out, signatures.tensor_op)
set_tensor = performed_by(work_out, signatures.set_tensor)
scale_tensor = performed_by(work_out, signatures.scale_tensor)

__all__ = [
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "channel_norm",
    "check",
    "conv",
    "conv_backward_data",
    "conv_backward_weight",
    "conv_transpose",
    "elementwise",
    "group_norm",
    "instance_norm",
    "max_pool",
    "max_pool_backward",
    "scale_tensor",
    "set_tensor",
    "tensor_op",
]
