"""Draw convolution layers at random from real models, as a list for `convforge bench`.

It needs timm, Diffusers, transformers and MONAI, and no GPU or weights: the models run on meta tensors.
"""

import csv
import math
import sys
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

import diffusers
import monai.networks.nets as monai
import timm
import torch
import transformers
import typer
from torch.utils._python_dispatch import TorchDispatchMode

_LAYERS_OF_A_MODEL = 4
_MAX_ELEMENTS, _MAX_FLOPS = 3e8, 2e12  # so that a list takes minutes to time


class Run(NamedTuple):
    name: str
    dtype: str
    call: Callable[[], Any]


def _vision(rng: Random) -> Run:
    name = rng.choice(timm.list_models(module=rng.choice(timm.list_modules())) or ["resnet50"])
    model = timm.create_model(name).eval()
    x = torch.empty(rng.choice((1, 2, 8, 32, 64, 128)), *model.pretrained_cfg["input_size"])
    return Run(name, rng.choice(("fp32", "fp16", "bf16")), lambda: model(x))


def _diffusion(rng: Random) -> Run:
    batch, side, frames = rng.choice((1, 2, 4)), rng.choice((32, 64, 96, 128)), rng.choice((1, 3, 5))
    vae = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
    vae |= {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    latent, image = torch.empty(batch, 4, side, side), torch.empty(batch, 3, 8 * side, 8 * side)
    calls = {
        "sd-unet": lambda: diffusers.UNet2DConditionModel()(latent, 1, torch.empty(batch, 77, 1280)),
        "ddpm-unet": lambda: diffusers.UNet2DModel()(torch.empty(4 * batch, 3, side, side), 1),
        "sd-vae": lambda: diffusers.AutoencoderKL(**vae)(image),
        "tiny-vae": lambda: diffusers.AutoencoderTiny().decode(latent),
        "wan-vae": lambda: diffusers.AutoencoderKLWan().decode(torch.empty(1, 16, frames, side // 2, side)),
        "cogvideox-vae": lambda: diffusers.AutoencoderKLCogVideoX().decode(torch.empty(1, 16, frames, side // 2, 32)),
        "oobleck-vae": lambda: diffusers.AutoencoderOobleck().decode(torch.empty(batch, 64, 2 * side)),
    }
    return Run(name := rng.choice(list(calls)), rng.choice(("fp16", "bf16")), calls[name])


def _audio(rng: Random) -> Run:
    batch, samples = rng.choice((1, 2, 8, 16)), rng.randint(16_000, 240_000)
    wave, t = torch.empty(batch, samples), transformers
    calls = {
        "wav2vec2": lambda: t.Wav2Vec2Model(t.Wav2Vec2Config()).eval()(wave),
        "conformer": lambda: t.Wav2Vec2ConformerModel(t.Wav2Vec2ConformerConfig()).eval()(wave),
        "whisper": lambda: t.WhisperModel(t.WhisperConfig()).eval().encoder(torch.empty(batch, 80, 3000)),
        "hifigan": lambda: t.SpeechT5HifiGan(t.SpeechT5HifiGanConfig())(torch.empty(batch, samples // 256, 80)),
        "dac": lambda: (model := t.DacModel(t.DacConfig())).decoder(model.encoder(wave[:, None])),
        "ast": lambda: t.ASTModel(t.ASTConfig()).eval()(torch.empty(batch, 1024, 128)),
    }
    return Run(name := rng.choice(list(calls)), rng.choice(("fp32", "fp32", "fp16")), calls[name])


def _medical(rng: Random) -> Run:
    side, channels, classes = rng.choice((64, 96, 128)), rng.choice((1, 2, 4)), rng.choice((2, 3, 14))
    makers = {
        "unet3d": lambda: monai.UNet(3, channels, classes, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2),
        "basic-unet3d": lambda: monai.BasicUNet(3, channels, classes),
        "segresnet": lambda: monai.SegResNet(3, rng.choice((8, 16, 32)), channels, classes),
        "vnet": lambda: monai.VNet(3, channels, classes),
        "dynunet": lambda: monai.DynUNet(3, channels, classes, [3] * 5, [1, 2, 2, 2, 2], [2] * 4),
        "densenet3d": lambda: monai.DenseNet121(3, channels, classes),
    }
    x, name = torch.empty(rng.choice((1, 2, 4)), channels, side, side, side), rng.choice(list(makers))
    return Run(name, rng.choice(("fp32", "fp16")), lambda: makers[name]().eval()(x))


class Recorder(TorchDispatchMode):
    """A transposed layer is listed as the one whose backward data it is."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[tuple[Any, ...], None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **kwargs or {})
        if func is torch.ops.aten.convolution.default:
            x, w, _, stride, padding, dilation, transposed, _, groups = args
            big, small = (y, x) if transposed else (x, y)
            if max(x.numel(), y.numel()) <= _MAX_ELEMENTS and 2 * small.numel() * w[0].numel() <= _MAX_FLOPS:
                window = (big.shape[2:], w.shape[2:], stride, dilation, padding, padding)
                self.layers[(*big.shape[:2], small.shape[1], groups, *map(tuple, window))] = None
        return y


def _family(c: int, k: int, groups: int, taps: tuple[int, ...]) -> str:
    if groups > 1:
        return "depthwise" if groups == c else "grouped"
    if min(c, k) < 8:
        return "thin"
    return "pointwise" if math.prod(taps) == 1 else ("sequence", "dense", "volume")[len(taps) - 1]


def _rows(rng: Random) -> Iterator[list[Any]]:
    while True:
        recorder = Recorder()
        try:
            with torch.device("meta"), torch.no_grad():
                run = rng.choice((_vision, _vision, _vision, _diffusion, _audio, _medical))(rng)
                with recorder:
                    run.call()
        except (RuntimeError, NotImplementedError) as error:  # the model reads a value; its earlier layers stand
            print(f"Stopped early: {str(error)[:80]}", file=sys.stderr)
        layers = list(recorder.layers)
        for n, c, k, groups, *window in rng.sample(layers, min(len(layers), _LAYERS_OF_A_MODEL)):
            axes = ("x".join(map(str, each)) for each in window)
            yield [_family(c, k, groups, window[1]), run.name, run.dtype, n, c, k, groups, *axes]


def main(seed: int, layers: int = 300) -> None:
    """Prints the list."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow("family name dtype n c k groups input filter stride dilation pad_left pad_right".split())
    for number, (family, name, *rest) in zip(range(layers), _rows(Random(seed)), strict=False):
        writer.writerow([family, f"{name}-{number}", *rest])


if __name__ == "__main__":
    typer.run(main)
