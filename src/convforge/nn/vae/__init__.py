"""`fuse_vae`: Diffusers' own autoencoders, with each block's `forward` replaced. Diffusers is never imported here."""

from ..enabling import Model, convert
from .blocks import FORWARDS, Forward, contiguous, is_wrapped, other_release, say
from .coding import Coding

_AUTOENCODERS = ("AutoencoderKL", "AutoencoderKLWan", "AutoencoderKLQwenImage")


def fuse_vae(vae: Model) -> Model:
    """`convert` one of Diffusers' autoencoders, and run its blocks as fused, channels-last calls. Returns it.

    Its classes and state dict stay as they are. What it does not know is only converted, with a warning.
    """
    convert(vae)
    stock = any(kind.__name__ in _AUTOENCODERS and kind.__module__.startswith("diffusers.") for kind in type(vae).mro())
    if reason := other_release() if stock else f"it knows Diffusers' {', '.join(_AUTOENCODERS)}":
        say(f"this {type(vae).__name__}", reason)
        return vae
    for half in filter(None, (vae._modules.get("encoder"), vae._modules.get("decoder"))):
        for block in half.modules():
            if type(block).__name__ in FORWARDS and is_wrapped(block):
                say(f"a {type(block).__name__}", "its `forward` has been replaced")
            elif type(block).__name__ in FORWARDS:
                block.forward = Forward(block)
        if contiguous not in half._forward_hooks.values():
            half.register_forward_hook(contiguous)
    for method in {"_encode", "_decode"} - vars(vae).keys():
        setattr(vae, method, Coding(vae, method))
    return vae
