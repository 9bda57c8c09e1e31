"""The public calls inside a graph: under `torch.compile`, `torch.export` and other tracers.

`inline` turns a call into an operator and the plain PyTorch code of its fusions, which the tracer then
guards and differentiates like any other. `folding` puts that code, and whatever else it finds around
the operator, back into the kernel.
"""
