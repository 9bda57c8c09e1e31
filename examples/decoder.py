"""Wan's video decoder, as Diffusers builds it, with one line added. This one is small, and has random weights."""

import torch
from diffusers import AutoencoderKLWan

import convforge as cf

device = "cuda" if torch.cuda.is_available() else "cpu"
vae = AutoencoderKLWan(base_dim=8, num_res_blocks=1).to(device).eval()
latents = torch.randn(1, 16, 3, 4, 6, device=device)

with torch.no_grad():
    expected = vae.decode(latents).sample
    cf.nn.fuse_vae(vae)
    video = vae.decode(latents).sample

torch.testing.assert_close(video, expected, rtol=0, atol=0.02)  # on a GPU, both multiply in TF32
print(f"The {video.shape[2]} frames match Diffusers' own.")
