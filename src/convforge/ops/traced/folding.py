"""A pass of Inductor's that folds the code after each `call` into its kernel. It touches no other graph."""

import operator

import torch
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg

from ...problem import dtypes
from ...problem.geometry import Direction, Operation, resolve_with_order
from ...problem.layout import Layout, channels_last_order, parse_pool_layout
from ...problem.pool import result_order
from . import arranging, reductions
from .ahead import compile_ahead
from .nodes import erase_unused, insert, replace, value
from .operators import CALL, FUSED
from .region import Region
from .spec import Spec
from .transcript import transcribe

_LEAST_CALLS = 3  # with fewer, changing to channels-last and back costs what it gains


def register() -> None:
    # The first match folds the whole graph, since each call needs to see what the earlier ones stored.
    register_graph_pattern(CallFunctionVarArgs(CALL), pass_dict=pass_patterns[0])(
        lambda match, *args, **kwargs: fold(match.graph)
    )


def fold(graph: Graph) -> None:
    calls = graph.find_nodes(op="call_function", target=CALL)
    rearranged = len(calls) >= _LEAST_CALLS and arranging.free_strides(graph)
    with V.fake_mode:
        for call in calls:
            if not call._erased:
                _fold_call(call, rearranged)
    compile_ahead(graph.find_nodes(op="call_function", target=FUSED))


def _result(spec: Spec, tensors: list[torch.Tensor]) -> tuple[Layout, tuple[int, ...], Direction | None]:
    """Its axes, their order in memory, and the direction of a convolution."""
    request = spec.request()
    if not isinstance(request.operation, Operation):
        layout = parse_pool_layout(request.options.layout, "x", tensors[0].shape)
        return layout, result_order(request.options, tensors[-1]), None
    direction = request.operation.direction
    geometry, order = resolve_with_order(request.operation, tensors[0], tensors[1], request.options)
    return geometry.layouts[direction.value[2]], order, direction


def _is_exact(result: torch.Tensor, tensors: list[torch.Tensor]) -> bool:
    """Whether an epilogue's input is the result but for rounding. A store to an integer or to fp8 saturates."""
    if result.is_floating_point():
        return result.dtype not in dtypes.FP8
    return result.dtype == torch.int32 and not any(tensor.is_floating_point() for tensor in tensors)


def _fold_call(call: Node, rearranged: bool) -> None:
    text, tensors, numbers = call.args  # type: ignore[misc]
    examples, traced = map_arg(tensors, value), Spec.decoded(text, map_arg(numbers, value))  # type: ignore[arg-type]
    if "buffer" in traced.options:  # such indices depend on the strides
        return
    layout, order, direction = _result(traced, examples)
    items = [insert(call.next, operator.getitem, call, i) for i in reversed(range(len(value(call))))][::-1]
    for user in [user for user in call.users if user not in items]:
        replace(user, items[user.args[1]])  # type: ignore[index]
    first, extras, result = items[0], items[1:], value(items[0])

    is_image = direction is not Direction.BACKWARD_WEIGHT
    rearranged &= layout.letters == layout.canonical[1:]
    moved = rearranged and is_image and result.shape[1] >= arranging.LEAST_CHANNELS
    region = Region(call, first, keeps_strides=not moved)
    if _is_exact(result, examples):
        axis_of = layout.letters.index
        axes = reductions.Axes(axis_of(layout.canonical[1]), tuple(sorted(map(axis_of, layout.canonical[3:]))))
        region.grow(axes if direction and is_image else None)
    results = region.results()
    script, operands = transcribe(first, region.leaves, results)
    for operand in operands:
        region.hoist(operand)

    keeps_taps = traced.keeps_taps and bool(extras[-1].users)
    spec = Spec.decoded(text, numbers)._replace(  # type: ignore[arg-type]
        order=channels_last_order(result.dim()) if moved else order,
        types=tuple(value(node).dtype for node in results),
        keeps_taps=keeps_taps,
        script=None if list(results) == [first] else script,
    )
    text, numbers = spec.encoded()
    fused = insert(call, FUSED, text, [*tensors, *operands], numbers)
    made = [insert(call, operator.getitem, fused, i) for i in range(len(value(fused)))]
    for old, new in zip((*results, *extras), made, strict=False):
        old.replace_all_uses_with(new)
    for old in (*results, *items):
        erase_unused(old)
    for slot in range(2 if direction else 1) if rearranged else ():
        arranging.write_channels_last(fused.args[1][slot])  # type: ignore[index]
