"""The way into eager PyTorch: our kernels in place of ATen's, below its dispatcher.

Autograd, autocast, tensor subclasses and the tracers all lie above, and so work as they always do.

    scopes        when a call is wanted: under `enable`, or inside a converted model
    override      the kernel that ATen calls, and the one that it replaced
    replay        a kernel in C++ on top of that, which repeats the calls that it has seen
    routes        what becomes of a call, worked out once for each description of its arguments
    translation   what the next three make of an operator's arguments
    convolutions, pools, norms
"""
