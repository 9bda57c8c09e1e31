"""The public functions. Each one describes its problem, looks up its plan, and launches."""

from .. import signatures
from ..signatures import performed_by
from .execute import run
from .traced import operators  # noqa: F401  (a saved graph may name them)

conv = performed_by(run, signatures.conv)
conv_transpose = performed_by(run, signatures.conv_transpose)
conv_backward_data = performed_by(run, signatures.conv_backward_data)
conv_backward_weight = performed_by(run, signatures.conv_backward_weight)
max_pool = performed_by(run, signatures.max_pool)
avg_pool = performed_by(run, signatures.avg_pool)
max_pool_backward = performed_by(run, signatures.max_pool_backward)
avg_pool_backward = performed_by(run, signatures.avg_pool_backward)
batch_norm = performed_by(run, signatures.batch_norm)
instance_norm = performed_by(run, signatures.instance_norm)
group_norm = performed_by(run, signatures.group_norm)
channel_norm = performed_by(run, signatures.channel_norm)
elementwise = performed_by(run, signatures.elementwise)
tensor_op = performed_by(run, signatures.tensor_op)
set_tensor = performed_by(run, signatures.set_tensor)
scale_tensor = performed_by(run, signatures.scale_tensor)
