"""Diffusers' autoencoders and a vocoder in bf16, with random weights, by the clock on the wall.

The error is against the same weights in fp32 without TF32. The first call's time holds whatever is compiled for it, so
run with an empty TRITON_CACHE_DIR to see a new user's wait.
"""

import copy
import functools
import statistics
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
import typer
from unchanged import DEVICE, SD_VAE, WORKLOADS, elapsed, from_diffusers

import convforge as cf


class Coder(NamedTuple):
    build: Callable[[], torch.nn.Module]
    shape: tuple[int, ...]
    half: str = "decoder"  # the submodule that runs; empty for a whole model

    def run(self, vae: Any, x: torch.Tensor) -> torch.Tensor:
        if not self.half:
            return vae(x)
        return vae.decode(x).sample if self.half == "decoder" else vae.encode(x).latent_dist.mean


_WAN_22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
_WAN_22 |= {"in_channels": 12, "out_channels": 12, "patch_size": 2}
_SD, _WAN = from_diffusers("AutoencoderKL", **SD_VAE), from_diffusers("AutoencoderKLWan")
CODERS = {
    "wan": Coder(_WAN, (1, 16, 5, 60, 104)),
    "wan-81-frames": Coder(_WAN, (1, 16, 21, 60, 104)),
    "wan-encoder": Coder(_WAN, (1, 3, 17, 480, 832), "encoder"),
    "wan-2.2": Coder(from_diffusers("AutoencoderKLWan", **_WAN_22), (1, 48, 5, 30, 52)),
    "qwen-image": Coder(from_diffusers("AutoencoderKLQwenImage"), (1, 16, 1, 128, 128)),
    "sd": Coder(_SD, (1, 4, 128, 128)),
    "sd-encoder": Coder(_SD, (1, 3, 1024, 1024), "encoder"),
}
UNFUSED = {  # that `fuse_vae` does not know
    "cogvideox": Coder(from_diffusers("AutoencoderKLCogVideoX"), (1, 16, 3, 60, 90)),
    "hifigan": Coder(WORKLOADS["hifigan"].build, (16, 500, 80), ""),
}
WAYS: dict[str, Callable[[Any, str], Any]] = {
    "eager": lambda vae, half: None,
    "inductor": lambda vae, half: vae.get_submodule(half).compile(),
    "back-end": lambda vae, half: vae.get_submodule(half).compile(backend=cf.nn.backend),
    "fuse_vae": lambda vae, half: cf.nn.fuse_vae(vae),
}


def _figures(call: Callable[[], torch.Tensor], exact: torch.Tensor) -> str:
    first = elapsed(call)
    error = (call() - exact).norm() / exact.norm()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    seconds = statistics.median(elapsed(call) for _ in range(3))
    peak = f", peak {(torch.cuda.max_memory_allocated() - resting) / 2**30:.2f} GiB" if DEVICE == "cuda" else ""
    return f"{seconds * 1e3:8.1f} ms, error {error:.2e}, first call {first:.1f} s{peak}"


@torch.no_grad()
def _compare(name: str, ways: list[str], shrink: int) -> None:
    coder = (CODERS | UNFUSED)[name]
    with torch.device(DEVICE):
        vae = coder.build().bfloat16().eval()
        x = torch.randn(*coder.shape[:-2], *(size // shrink for size in coder.shape[-2:])).bfloat16()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = coder.run(copy.deepcopy(vae).float(), x.float())
    for way in ways:
        WAYS[way](twin := copy.deepcopy(vae), coder.half)
        print(f"{name:14} {way:9} {_figures(functools.partial(coder.run, twin, x), exact)}", flush=True)
        if way == "fuse_vae":
            smaller = x[..., : x.shape[-2] * 3 // 4, : x.shape[-1] * 3 // 4].contiguous()
            print(f"{'':24} a new size: first call {elapsed(functools.partial(coder.run, twin, smaller)):.1f} s")


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    ways: Annotated[str, typer.Option(help=f"Of {', '.join(WAYS)}. Compiling Wan takes minutes.")] = "eager,fuse_vae",
    shrink: Annotated[int, typer.Option(help="Divide the height and the width by this.")] = 1,
) -> None:
    """cuDNN has its search on."""
    torch.backends.cudnn.benchmark = True
    for name in names or CODERS:
        _compare(name, ways.split(","), shrink)


if __name__ == "__main__":
    typer.run(main)
