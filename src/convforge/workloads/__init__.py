"""A listed problem as tensors and calls, ours and PyTorch's. The commands, benchmarks and tests share these."""
