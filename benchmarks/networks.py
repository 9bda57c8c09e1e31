"""Seven well-known networks, built from PyTorch's own layers, with random weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, skip: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.skip = nn.Sequential(*layers), skip or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.skip(x)


def _normed(c: int, k: int, taps: int = 1, stride: int = 1, groups: int = 1, then: type | None = None) -> nn.Module:
    conv = nn.Conv2d(c, k, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(k), *[then(inplace=True)] if then else [])


def _classifier(c: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(c, 1000)]


def resnet(groups: int = 1, width: int = 64) -> nn.Module:
    layers, c = [_normed(3, 64, 7, 2, then=nn.ReLU), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        inner, k = width << stage, 256 << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            body = (_normed(c, inner, then=nn.ReLU), _normed(inner, inner, 3, stride, groups, nn.ReLU))
            skip = None if block else _normed(c, k, 1, stride)
            layers += [Residual(*body, _normed(inner, k), skip=skip), nn.ReLU(inplace=True)]
            c = k
    return nn.Sequential(*layers, *_classifier(c))


class Excite(nn.Module):
    def __init__(self, c: int, inner: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(c, inner, 1), nn.SiLU(), nn.Conv2d(inner, c, 1), nn.Sigmoid()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gate(x)


def _inverted(stages: list[tuple[int, ...]], activation: type, excites: bool) -> nn.Module:
    """A stage gives its expansion, channels, blocks, stride and filter."""
    layers, c = [_normed(3, 32, 3, 2, then=activation)], 32
    for expansion, k, blocks, stride, taps in stages:
        for step in (stride, *[1] * (blocks - 1)):
            inner = c * expansion
            body = [_normed(c, inner, then=activation)] if expansion > 1 else []
            body.append(_normed(inner, inner, taps, step, inner, activation))
            body += [Excite(inner, c // 4)] if excites else []
            body.append(_normed(inner, k))
            layers.append(Residual(*body) if step == 1 and c == k else nn.Sequential(*body))
            c = k
    return nn.Sequential(*layers, _normed(c, 1280, then=activation), *_classifier(1280))


def mobilenet() -> nn.Module:
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    return _inverted([(*stage, 3) for stage in stages], nn.ReLU6, excites=False)


def efficientnet() -> nn.Module:
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3), (6, 112, 3, 1, 5)]
    return _inverted([*stages, (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)], nn.SiLU, excites=True)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c, c, 7, padding=3, groups=c)
        self.mix = nn.Sequential(nn.LayerNorm(c, 1e-6), nn.Linear(c, 4 * c), nn.GELU(), nn.Linear(4 * c, c))
        self.scale = nn.Parameter(torch.full((c, 1, 1), 0.1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.scale * self.mix(self.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 96, 4, 4), ChannelNorm(96, 1e-6)]
    for stage, blocks in enumerate((3, 3, 9, 3)):
        c = 96 << stage
        layers += [ChannelNorm(c // 2, 1e-6), nn.Conv2d(c // 2, c, 2, 2)] if stage else []
        layers += [ConvNeXtBlock(c) for _ in range(blocks)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(768, 1e-6), nn.Linear(768, 1000))


def _twice(c: int, k: int) -> nn.Module:
    layers = ((nn.Conv3d(n, k, 3, padding=1, bias=False), nn.BatchNorm3d(k), nn.ReLU(inplace=True)) for n in (c, k))
    return nn.Sequential(*(layer for three in layers for layer in three))


class Level(nn.Module):
    """Of a 3-D U-Net, with those below it."""

    def __init__(self, c: int, k: int, below: int) -> None:
        super().__init__()
        inner = Level(k, 2 * k, below - 1) if below > 1 else _twice(k, 2 * k)
        self.before, self.after = _twice(c, k), _twice(2 * k, k)
        self.below = nn.Sequential(nn.MaxPool3d(2), inner, nn.ConvTranspose3d(2 * k, k, 2, 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.before(x)
        return self.after(torch.cat([x, self.below(x)], 1))


def unet() -> nn.Module:
    return nn.Sequential(Level(1, 32, 3), nn.Conv3d(32, 3, 1))


class Attention(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.norm, self.inward, self.outward = nn.GroupNorm(32, c, 1e-6), nn.Linear(c, 3 * c), nn.Linear(c, c)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.inward(self.norm(x).flatten(2).mT)[:, None].chunk(3, -1)
        return x + self.outward(F.scaled_dot_product_attention(*parts)[:, 0]).mT.unflatten(2, x.shape[2:])


def _activated(c: int, k: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, c, 1e-6), nn.SiLU(), nn.Conv2d(c, k, 3, padding=1)]


def vae_decoder() -> nn.Module:
    """Stable Diffusion's."""

    def block(c: int, k: int) -> nn.Module:
        return Residual(*_activated(c, k), *_activated(k, k), skip=None if c == k else nn.Conv2d(c, k, 1))

    layers = [nn.Conv2d(4, 512, 3, padding=1), block(512, 512), Attention(512), block(512, 512)]
    for c, k in ((512, 512), (512, 512), (512, 256), (256, 128)):
        layers += [block(c, k), block(k, k), block(k, k)]
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(k, k, 3, padding=1)] if k > 128 else []
    return nn.Sequential(*layers, *_activated(128, 3))


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of a batch


NETWORKS = {
    "ResNet-50": Network(resnet, (128, 3, 224, 224)),
    "ResNeXt-50": Network(lambda: resnet(32, 128), (128, 3, 224, 224)),
    "MobileNetV2": Network(mobilenet, (128, 3, 224, 224)),
    "EfficientNet-B0": Network(efficientnet, (128, 3, 224, 224)),
    "ConvNeXt-T": Network(convnext, (128, 3, 224, 224)),
    "U-Net-3D": Network(unet, (2, 1, 128, 128, 128)),
    "VAE-decoder": Network(vae_decoder, (2, 4, 64, 64)),
}
