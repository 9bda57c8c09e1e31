"""The back end of `torch.compile`. It swaps in our calls; Inductor then folds them, and compiles the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .. import __version__
from ..problem import dtypes
from . import functional

_SWAPS: dict[Any, tuple[Callable[..., Any], dict[str, Any]]] = {}  # our function, and its further keywords
for _rank in (1, 2, 3):
    _SWAPS |= {
        getattr(F, f"conv{_rank}d"): (functional.conv, {}),
        getattr(F, f"conv_transpose{_rank}d"): (functional.conv_transpose, {}),
        getattr(F, f"avg_pool{_rank}d"): (functional.avg_pool, {"rank": _rank}),
        getattr(F, f"max_pool{_rank}d"): (functional.max_pool, {"rank": _rank}),
        getattr(torch, f"max_pool{_rank}d"): (functional.max_pool, {"rank": _rank}),
        getattr(F, f"max_pool{_rank}d_with_indices"): (functional.max_pool_with_indices, {"rank": _rank}),
    }


def _is_ours(node: torch.fx.Node) -> bool:
    """Complex, integer and empty tensors, subclasses such as DTensor, and other devices stay PyTorch's."""
    examples = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    return node.target in _SWAPS and all(
        type(tensor) is torch._subclasses.FakeTensor
        and tensor.dtype in dtypes.FLOATING
        and tensor.device.type in ("cpu", "cuda")
        and tensor.layout is torch.strided
        and not any(isinstance(size, int) and size == 0 for size in tensor.shape)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        for tensor in tensors
    )


def in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """The model's views were traced on the strides of PyTorch's result, which in a few cases are not ours."""
    if tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.dim())])


def _swap(node: torch.fx.Node) -> None:
    node.target, more = _SWAPS[node.target]
    node.kwargs = {**node.kwargs, **more}
    if isinstance(example := node.meta["example_value"], torch.Tensor):
        with node.graph.inserting_after(node):
            ordered = node.graph.call_function(in_order, (node, example.dim_order()))
        node.replace_all_uses_with(ordered, lambda user: user is not ordered, propagate_meta=True)


def _graphs(module: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    """Dynamo's graph, and those that it holds for checkpoints and branches."""
    return [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]


def swap_calls(module: torch.fx.GraphModule) -> None:
    for part in _graphs(module):
        for node in filter(_is_ours, part.graph.nodes):
            _swap(node)
        part.recompile()


def backend(
    module: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """What `torch.compile(model, backend="convforge")` runs. `mode` and `options` are Inductor's.

    `options={"report": print}` also gets a line for each kernel, with what was fused into it.
    """
    from torch._inductor import config

    from ..ops.traced.overflow import is_guard
    from .report import Report

    swap_calls(module)
    options = dict(options or {})
    if any(is_guard(node) for part in _graphs(module) for node in part.graph.nodes):
        options.setdefault("emulate_precision_casts", True)  # or Inductor's own kernels would hide the overflow
    report = options.pop("report", None)
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    if report is not None:
        inductor.config["post_grad_custom_post_pass"] = Report(report)
    functions = (in_order, *(function for function, _ in _SWAPS.values()))
    cacheable = {f"{function.__module__}.{function.__name__}": __version__ for function in functions}
    inductor.config["unsafe_marked_cacheable_functions"] = config.unsafe_marked_cacheable_functions | cacheable
    return inductor(module, inputs)
