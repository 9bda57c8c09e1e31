"""A back end that runs Inductor's passes, ours among them, and then the graph as it stands. It needs no compiler."""

import torch
from functorch.compile import make_boxed_func
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, fake_tensor_prop
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V

from convforge.nn.compiling import swap_calls
from convforge.nn.report import Report
from convforge.ops.traced.operators import FUSED


def folded(lines=None, calls=None):
    """`lines` collects the report, and `calls` the arguments that the fused operator is run with."""

    class Runner(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if calls is not None and target is FUSED:
                calls.append((args[0], [tensor.detach() for tensor in args[1]], list(args[2])))
            return super().call_function(target, args, kwargs)

    def inner(module, examples, is_inference=False, **_):
        view_to_reshape(module)
        with torch.no_grad(), V.set_fake_mode(fake_tensor_prop(module, examples)):
            post_grad_passes(module, is_inference)
        Report(([] if lines is None else lines).append)(module.graph)
        return make_boxed_func(Runner(module).run)

    def backend(module, examples):
        swap_calls(module)
        with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(module, examples, inner_compile=inner)

    return backend
