"""A pass of Inductor's that folds the code after each `call` into its kernel. It touches no other graph."""

import operator
from typing import Any, NamedTuple

import torch
from torch._inductor import lowering
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...fusion.sources import MAX_SOURCES
from ...problem import dtypes
from ...problem.geometry import Operation, Options, Role, resolve_with_order
from ...problem.layout import Layout, channels_last_order, parse_pool_layout
from ...problem.pool import result_order
from ...signatures import Request
from . import arranging, batching, ordering, overflow, prologues, reductions
from .ahead import compile_ahead, runs_prologue_inside
from .nodes import VAR_MEAN, aten, erase_unused, hint, in_memory, insert, replace, value
from .operators import CALL, FUSED, UNDISPATCHED
from .region import Region
from .spec import Spec
from .transcript import traces, transcribe

_LEAST_CALLS = 3  # with fewer, changing to channels-last and back costs what it gains, unless a call would anyway


def register() -> None:
    # The first match folds the whole graph, since each call needs to see what the earlier ones stored.
    register_graph_pattern(CallFunctionVarArgs(CALL), pass_dict=pass_patterns[0])(
        lambda match, *args, **kwargs: fold(match.graph)
    )
    lowering.add_needs_realized_inputs(FUSED)
    lowering.register_lowering(FUSED, type_promotion_kind=None)(_lower)
    lowering.register_lowering(arranging.CHANNELS_LAST, type_promotion_kind=None)(arranging.lower_channels_last)


def _lower(*args: Any) -> Any:
    """The generated code goes round the dispatcher, which would add half to the host's time for a call."""
    results = lowering.fallback_handler(FUSED, add_to_fallback_set=False)(*args)
    if not V.graph.cpp_wrapper:  # C++, as AOTInductor writes, finds the operator by its own name
        kernel: Any = next(each for each in V.graph.operations[::-1] if getattr(each, "op_overload", None) is FUSED)
        kernel.python_kernel_name = UNDISPATCHED
    return results


def _repacks(call: Any) -> bool:
    """Whether it is a dense layer with several taps, whose kernel reads only channels-last images."""
    spec, tensors = Spec.decoded(call.args[0], [*map(value, call.args[2])]), [*map(value, call.args[1])]
    if not isinstance((request := spec.request()).operation, Operation):
        return False
    geometry = resolve_with_order(request.operation, tensors[0], tensors[1], request.options).geometry
    return hint(geometry.channels) >= arranging.LEAST_CHANNELS and any(hint(a.filter) > 1 for a in geometry.window)


def fold(graph: Graph) -> None:
    calls = graph.find_nodes(op="call_function", target=CALL)
    rearranging = (len(calls) >= _LEAST_CALLS or any(map(_repacks, calls))) and arranging.free_strides(graph)
    with V.fake_mode:
        batching.batch_casts(graph)
        for call in calls:
            if not call._erased:
                _fold_call(call, rearranging)
        batching.batch_results(graph)
    ordering.hoist_partial_copies(graph)
    compile_ahead(graph.find_nodes(op="call_function", target=FUSED))


class _Result(NamedTuple):
    layout: Layout
    order: tuple[int, ...]  # of its axes in memory, as traced
    factors: int
    is_image: bool = True
    axes: reductions.Axes | None = None  # if sums over them are cheaper in the kernel than in a pass of their own


def _result(request: Request, tensors: list[torch.Tensor]) -> _Result:
    if not isinstance(request.operation, Operation):
        layout = parse_pool_layout(request.options.layout, "x", tensors[0].shape)
        return _Result(layout, result_order(request.options, tensors[-1]), 1)
    geometry, order = resolve_with_order(request.operation, tensors[0], tensors[1], request.options)
    layout = geometry.layouts[role := request.operation.direction.value[2]]
    axis_of = layout.letters.index
    axes = reductions.Axes(axis_of(layout.canonical[1]), tuple(sorted(map(axis_of, layout.canonical[3:]))))
    depthwise = hint(geometry.groups) > 1 and hint(geometry.channels * geometry.filters) < 16  # its tiles are tiny
    return _Result(layout, order, 2, role != Role.W, None if depthwise or role == Role.W else axes)


def _is_exact(result: torch.Tensor, tensors: list[torch.Tensor]) -> bool:
    """Whether an epilogue's input is the result but for rounding. A store to an integer or to fp8 saturates."""
    if result.is_floating_point():
        return result.dtype not in dtypes.FP8
    return result.dtype == torch.int32 and not any(tensor.is_floating_point() for tensor in tensors)


def _items(call: Node) -> list[Node]:
    """Exactly one node for each result, straight after the call."""
    following = call.next
    items = [insert(following, operator.getitem, call, i) for i in range(len(value(call)))]
    for user in [user for user in call.users if user not in items]:
        user.replace_all_uses_with(items[user.args[1]])  # type: ignore[index]
        call.graph.erase_node(user)
    return items


def _sources(x: Node, spec: Spec) -> tuple[list[Node], int]:
    """The tensors that a concatenation would only copy for this call, and its axis; or else just x."""
    if x.target is not aten.cat.default or len(x.users) > 1 or spec.name != "conv" or spec.resolved:
        return [x], 0
    parts: Any = x.args[0]
    options, dim = Options(*spec.options), (*x.args, 0)[1] % value(x).dim()
    alike = all((value(each).dtype, value(each).dim()) == (value(x).dtype, value(x).dim()) for each in parts)
    joinable = options.layouts is None and dim >= (1 if options.groups == 1 else 2) and len(parts) <= MAX_SOURCES
    filled = alike and all(statically_known_true(value(each).shape[dim] > 0) for each in parts)
    return (list(parts), dim) if joinable and filled and all(map(in_memory, parts)) else ([x], 0)


def _take_prologue(fused: Any, spec: Spec, own: int, watched: set[Node]) -> None:
    """Only where the plan runs it inside the kernel. Inductor makes as good a pass of its own."""
    before, tensors = fused.args, fused.args[1]
    if (prologue := prologues.find(fused, tensors[0], watched)) is None:
        return
    text, numbers = spec._replace(prologue=prologue.script).encoded()
    fused.args = (text, [prologue.image, *tensors[1:own], *prologue.operands, *tensors[own:]], numbers)
    if not runs_prologue_inside(fused):
        fused.args = before
    for node in (tensors[0], *prologue.operands):
        erase_unused(node)


def _fold_call(call: Any, rearranging: bool) -> None:
    text, tensors, numbers = call.args
    examples, traced = [*map(value, tensors)], Spec.decoded(text, [*map(value, numbers)])
    if "buffer" in traced.options:  # such indices depend on the strides
        return
    result, (first, *extras) = _result(traced.request(), examples), _items(call)
    rearranging &= result.layout.letters == result.layout.canonical[1:]  # named axes lie as the caller named them
    moved = rearranging and result.is_image and value(first).shape[1] >= arranging.LEAST_CHANNELS

    region = Region(call, first, keeps_strides=not moved)
    if _is_exact(value(first), examples):
        region.grow(result.axes)
    results, watched = region.results(), overflow.watched(call.graph)
    script, operands = transcribe(first, region.leaves, results, watched)
    if not traces(script, [value(each) for each in (first, *operands)]):  # the region stays Inductor's
        results, operands = {first: None}, []
    for operand in operands:
        region.hoist(operand)

    (x, *others), dim = _sources(tensors[0], traced)
    spec = Spec.decoded(text, numbers)._replace(
        joined=(dim, len(others)) if others else None,
        order=channels_last_order(value(first).dim()) if moved else result.order,
        types=tuple(value(node.args[0] if node.target is VAR_MEAN else node).dtype for node in results),
        keeps_taps=traced.keeps_taps and bool(extras[-1].users),
        script=None if list(results) == [first] else script,
    )
    text, numbers = spec.encoded()
    fused: Any = insert(call, FUSED, text, [x, *tensors[1:], *others, *operands], numbers)
    for i, old in enumerate([*results, *extras][: len(value(fused))]):
        item = insert(call, operator.getitem, fused, i)
        if old.target is VAR_MEAN:
            for user in list(old.users):
                replace(user, insert(call, aten.select.int, item, 0, user.args[1]))
        else:
            old.replace_all_uses_with(item)
    for old in (*results, first, *extras):
        erase_unused(old)
    if spec.name == "conv" and not (spec.resolved or spec.joined or Options(*spec.options).layouts):
        _take_prologue(fused, spec, len(tensors), watched)
    for slot in (*range(result.factors), *range(len(tensors), len(tensors) + len(others))) * rearranging:
        arranging.write_channels_last(fused.args[1][slot])
