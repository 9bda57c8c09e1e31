"""MIOpenDriver's data files: a tensor's bytes as they lie in memory."""

from pathlib import Path

import numpy as np
import torch

from ...problem.strided import extent


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,)).view(torch.uint8)


def load(name: str, tensor: torch.Tensor) -> None:
    """Without a `name`, the tensor keeps its values."""
    if name:
        if (size := Path(name).stat().st_size) != len(memory := _memory(tensor)):
            raise ValueError(
                f"{name} has {size} bytes; expected {len(memory)}, {tuple(tensor.shape)} of {tensor.dtype}"
            )
        memory.copy_(torch.from_numpy(np.fromfile(name, np.uint8)))


def dump(path: Path, tensor: torch.Tensor) -> None:
    _memory(tensor).cpu().numpy().tofile(path)
