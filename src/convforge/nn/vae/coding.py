"""Give each new size a dry run first, or its kernels would compile one after another."""

import collections
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from ...ops.call import dry_run
from .. import rule
from ..rehearsal import is_rehearsing
from .blocks import is_eager, is_stock, is_untouched
from .images import drops_nothing

_MAX_SIZES = 256


def _is_plain(layer: nn.Module) -> bool:
    processor = getattr(layer, "processor", None)
    known = processor is None or type(processor).__module__.startswith("diffusers.")
    return known and is_untouched(layer) and (type(layer) is not nn.Dropout or drops_nothing(layer))


def _runs_unseen(vae: nn.Module, x: Tensor) -> bool:
    """Whether a further run would show nothing to the user's code, and draw no random numbers."""
    captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    watched = (_has_any_global_hook() or torch._C._len_torch_dispatch_stack()) and not is_rehearsing()
    return not (captured or watched) and all(map(_is_plain, list(vae.modules())[1:]))


class Coding:
    """An attribute of the autoencoder, in place of the `method` that encodes or decodes a whole image or video."""

    def __init__(self, vae: nn.Module, method: str) -> None:
        self.vae, self.method = vae, method
        self.met: collections.deque[Hashable] = collections.deque(maxlen=_MAX_SIZES)

    def __reduce__(self) -> tuple[Any, ...]:  # another process has met nothing
        return Coding, (self.vae, self.method)

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        vae, run = self.vae, getattr(type(self.vae), self.method)
        if is_eager(x) and not rule.switched_off():
            modes = (torch.is_grad_enabled(), torch.is_autocast_enabled(x.device.type), vae.use_tiling)
            if (key := (x.shape, x.dtype, x.device, *modes)) not in self.met:
                self.met.append(key)
                if is_stock(vae, self.method) and _runs_unseen(vae, x):
                    with dry_run():
                        run(vae, x, *args, **kwargs)
        return run(vae, x, *args, **kwargs)
