"""The back end of `torch.compile`. It swaps in our calls; Inductor then folds them, and compiles the rest."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from .. import __version__
from ..problem import dtypes
from . import functional, rule
from .absorbing import absorb, example_of, upsampled_conv

aten = torch.ops.aten

_SWAPS: dict[Any, tuple[Callable[..., Any], dict[str, Any]]] = {}  # our function, and its further keywords
for _rank in (1, 2, 3):
    for _name, _swap_to in {
        f"conv{_rank}d": (functional.conv, {}),
        f"conv_transpose{_rank}d": (functional.conv_transpose, {}),
        f"avg_pool{_rank}d": (functional.avg_pool, {"rank": _rank}),
        f"max_pool{_rank}d": (functional.max_pool, {"rank": _rank}),
        f"max_pool{_rank}d_with_indices": (functional.max_pool_with_indices, {"rank": _rank}),
        "convolution": (functional.convolution, {}),
    }.items():
        # An exported graph has ATen's operators, whose arguments are the same.
        _overloads = (getattr(getattr(aten, _name), each, None) for each in ("default", "input", "padding"))
        _spellings = (getattr(F, _name, None), getattr(torch, _name, None), *_overloads)
        _SWAPS |= dict.fromkeys(filter(None, _spellings), _swap_to)


def _can_run(node: torch.fx.Node) -> bool:
    """Complex, integer and empty tensors, subclasses such as DTensor, and other devices stay PyTorch's."""
    tensors = [each for each in map(example_of, (node, *node.all_input_nodes)) if isinstance(each, torch.Tensor)]
    return all(
        type(tensor) is torch._subclasses.FakeTensor
        and tensor.dtype in dtypes.FLOATING
        and tensor.device.type in ("cpu", "cuda")
        and tensor.layout is torch.strided
        and not any(isinstance(size, int) and size == 0 for size in tensor.shape)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        for tensor in tensors
    )


def _refusal(node: torch.fx.Node) -> str | None:
    from ..ops.traced.nodes import hint  # late, since it loads Inductor

    function, more = _SWAPS[node.target]
    given = inspect.signature(function).bind(*node.args, **node.kwargs, **more).arguments
    result = tree_leaves(example_of(node))[0]  # which has autocast's type
    weight = [*map(hint, example_of(given["weight"]).shape)] if "weight" in given else None
    return rule.for_call(result.device, result.dtype, weight, hint(example_of(given.get("groups", 1))))


def in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """The model's views were traced on the strides of PyTorch's result, which in a few cases are not ours."""
    if tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.dim())])


def _swap(node: torch.fx.Node) -> None:
    node.target, more = _SWAPS[node.target]
    node.kwargs = {**node.kwargs, **more}
    if node.target is functional.conv:
        absorb(node)
    if isinstance(example := node.meta["example_value"], torch.Tensor):
        with node.graph.inserting_after(node):
            ordered = node.graph.call_function(in_order, (node, example.dim_order()))
        node.replace_all_uses_with(ordered, lambda user: user is not ordered, propagate_meta=True)


def _graphs(module: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    """Dynamo's graph, and those that it holds for checkpoints and branches."""
    return [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]


def swap_calls(module: torch.fx.GraphModule, report: Callable[[str], Any] | None = None) -> None:
    for part in _graphs(module):
        for node in [node for node in part.graph.nodes if node.target in _SWAPS and _can_run(node)]:
            if not (reason := _refusal(node)):
                _swap(node)
            elif report is not None:
                shape = tuple(example_of(node.all_input_nodes[0]).shape)
                report(f"{_SWAPS[node.target][0].__name__} {shape} is left to PyTorch: {reason}")
        part.recompile()


def backend(
    module: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """What `torch.compile(model, backend="convforge")` runs. `mode` and `options` are Inductor's.

    `options={"report": print}` also gets a line for each kernel, with what was fused into it, and one for each
    call that the fixed rule leaves to PyTorch.
    """
    from torch._inductor import config

    from ..ops.traced.overflow import is_guard
    from .report import Report

    options = dict(options or {})
    report = options.pop("report", None)
    last_pass = None if report is None else Report(report)
    if not rule.switched_off():
        swap_calls(module, report)
    if any(is_guard(node) for part in _graphs(module) for node in part.graph.nodes):
        options.setdefault("emulate_precision_casts", True)  # or Inductor's own kernels would hide the overflow
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    if last_pass is not None:
        inductor.config["post_grad_custom_post_pass"] = last_pass
    functions = (in_order, upsampled_conv, *(function for function, _ in _SWAPS.values()))
    cacheable = {f"{function.__module__}.{function.__name__}": __version__ for function in functions}
    inductor.config["unsafe_marked_cacheable_functions"] = config.unsafe_marked_cacheable_functions | cacheable
    return inductor(module, inputs)
