"""Whole models: `enable`, `convert`, `precompile`, modules like PyTorch's, and the back end of `torch.compile`."""

from .compiling import backend
from .enabling import convert, disable, enable
from .modules import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from .precompiling import precompile
from .usage import Usage
from .vae import fuse_vae

__all__ = [
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Usage",
    "backend",
    "convert",
    "disable",
    "enable",
    "fuse_vae",
    "precompile",
]
