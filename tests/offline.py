"""What `test_compile` runs: plan meta tensors for a GPU, and compile the steps."""

import itertools
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import large
import torch
import torch.nn.functional as F
from expressions import BINARY, UNARY
from problems import draw_pool, hooks
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.compiler import get_ptxas

import convforge as cf
from convforge.cases import DIRECTIONS, NORMS, unwindowed
from convforge.fusion.script import SerializedFusion
from convforge.kernels import usable
from convforge.nn.eager import pools as eager_pools
from convforge.ops.lookup import look_up
from convforge.planning.program import program_for
from convforge.runtime import compiler, cuda
from convforge.runtime import device as devices
from convforge.sampling.convolutions import CALLS
from convforge.sampling.kinds import KINDS, kind_of
from convforge.sampling.pools import CALLS as POOL_CALLS
from convforge.workloads.norms import Norm

# What a masked load leaves in a register, where its sign has spread over the neighbouring elements.
SMEARED_FILLER = re.compile(r"mov\.u(16|32) %\w+, 0xffffffff[0-9a-f]{8};")


def last(*shape, dtype=torch.float16):
    return torch.empty(shape[0], *shape[2:], shape[1], dtype=dtype, device="meta").movedim(-1, 1)


def program(plan, device, kernel=None):
    return program_for(plan._call.problem, device, kernel)


def idle_barriers(text):
    """Those that are set up and never reach a role. Triton would hand their memory on."""
    setup, _, roles = text.partition("ttg.warp_specialize")
    roles = roles.partition("partition0")[0]  # the workers' arguments, and the body of the first role
    idle = []
    for name in re.findall(r"(%\w+) = ttg.local_alloc.*x1xi64", setup):
        views = re.findall(rf"(%\w+) = ttg.memdesc_index {name}\[", setup)
        idle += [name] * (not any(re.search(rf"{each}\b", roles) for each in (name, *views)))
    return idle


def compiled(program):
    kernels = [compiler.compile_launch(step, program.device) for step in program.steps]
    for step, kernel in zip(program.steps, kernels, strict=True):
        assert kernel.metadata.shared <= program.device.shared_bytes, step.label
        if program.device.backend == "cuda":
            assert cuda.can_launch(step, kernel), step.label
            assert not (program.device.hopper and idle_barriers(kernel.asm["ttgir"])), step.label
            assert not SMEARED_FILLER.search(kernel.asm["ptx"]), step.label
    return kernels


def layer(call, rank, dtype, c=256, k=256, size=12, batch=4, first=False, taps=3, **options):
    options = {"stride": 2, "padding": 1, "precision": "tf32", "groups": 1} | options
    x, w = last(batch, c, *[size] * rank, dtype=dtype), last(k, c // options["groups"], *[taps] * rank, dtype=dtype)
    y = last(batch, k, *[(size + 2 * options["padding"] - taps) // options["stride"] + 1] * rank, dtype=dtype)
    x, w, y = (t.contiguous() if first else t for t in (x, w, y))
    args = {"conv": (x, w), "conv_backward_data": (y, w, x.shape), "conv_backward_weight": (x, y, w.shape)}
    return cf.plan(getattr(cf, call), *args[call], **options)


def ptxas_log(ptx, arch):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(arch).path, "-v", "--gpu-name=" + re.search(r"\.target (\w+)", ptx)[1], "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def hopper_tiles(call):
    sizes = ((256, 256, 2, 3), (96, 96, 1, 3), (128, 128, 1, 3), (32, 256, 1, 1))
    plans, seen = [layer(call, 2, torch.float16, c, k, stride=s, taps=f) for c, k, s, f in sizes], set()
    for plan, name in [(p, each) for p in plans for each in program(p, devices.H100).accepted]:
        if name.startswith("hopper") and name not in seen:
            seen.add(name)
            kernels = compiled(program(plan, devices.H100, name))
            ptx = next(kernel.asm["ptx"] for kernel in kernels if "gemm" in kernel.name)
            log = ptxas_log(ptx, 90)
            assert "wgmma.mma_async" in ptx and "serialized" not in log, (name, log)
            assert re.search(r"\b0 bytes spill stores", log), (name, log)
    print(len(seen))


def signals():
    """A codec's layer on one clip: the pixels that its tiles cover, over those that it has."""
    for call in ("conv", "conv_backward_data"):
        plan = layer(call, 1, torch.float16, size=8192, batch=1, taps=16, stride=8, padding=4)
        for name in ("hopper_64x64", "hopper_128x256", "hopper_256x64_pingpong"):
            compiled(forced := program(plan, devices.H100, name))
            job, tile = forced.steps[0].args
            pixels = 1024 if call == "conv" else 8192
            print(job.items * tile.m.value * tile.n.value / (256 * pixels))


def sources():
    kept, x, w = last(1, 96, 2, 240, 416), last(1, 96, 4, 240, 416), last(96, 96, 3, 3, 3)
    skip, wide = last(8, 128, 64, 64), last(128, 256, 3, 3)
    calls = [(cf.cat((kept, x), 2), w), (cf.cat((skip, skip)), wide), (cf.upsample(skip, 2), wide[:, :128])]
    for image, filters in (*calls, (cf.cat((skip.contiguous(), skip)), wide)):
        compiled(chosen := program(cf.plan(cf.conv, image, filters, padding=1), devices.H100))
        print(chosen.kernel.split("_")[0], chosen.workspace_bytes >> 20)


def prologues():
    """A norm's scale and shift with SiLU, before a pointwise layer and before a 3x3 one."""
    x, gate = last(32, 256, 56, 56), last(32, 256, 1, 1)
    for taps in (1, 3):
        x_op = cf.fuse(lambda value, a, b: F.silu(value * a + b), gate, gate.float())
        chosen = program(cf.plan(cf.conv, x, last(256, 256, taps, taps), padding=taps // 2, x_op=x_op), devices.H100)
        assert not spilled_bytes(compiled(chosen)[-1], devices.H100)
        print(chosen.kernel.endswith("_prologue"), len(chosen.steps))


def block(total, scale, skip):
    y = F.silu(total.float() * scale) + skip
    return y, y.sum([axis for axis in range(y.dim()) if axis != 1])


def variety(target, family):
    types = (
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.int8,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.float64,
    )
    calls, device = ("conv", "conv_backward_data", "conv_backward_weight"), getattr(devices, target)
    cases = [(call, rank, types[rank % 2]) for call in calls for rank in (1, 2, 3)]
    cases += [(calls[i % (2 if family == "hopper" else 3)], 2, dtype) for i, dtype in enumerate(types[2:])]
    cases += [(calls[2], 2, torch.float32)] * (family == "hopper")
    for i, (call, rank, dtype) in enumerate(cases):
        if dtype == torch.float64 and family == "hopper":
            continue
        options = {"first": i % 4 == 3}
        if i % 2 == 0:
            shape = layer(call, rank, dtype).output_shape
            options["epilogue"] = cf.fuse(block, last(1, 256, *[1] * rank), last(*shape))
            options["dy_op" if call == "conv_backward_data" else "x_op"] = lambda value: value * 2 + 1
            options["out_dtype"] = dtype
        elif i % 4 == 1:  # an operand that no vector can load
            shape = layer(call, rank, dtype).output_shape
            options["epilogue"] = cf.fuse(torch.mul, last(shape[0], shape[1] + 1, *shape[2:])[:, 1:])
        compiled(program(layer(call, rank, dtype, **options), device, family))
    print(compiler.compiled_count())


def moments():
    """A result that leaves through TMA, and then its moments, as the back end asks for them."""
    script = SerializedFusion(0, (("add.Tensor", torch.float32, ((0,), 1.0), ()),), ((0, None), (1, (0, 2, 3))), (1,))
    first = [torch.empty(shape, dtype=torch.float16, device="meta") for shape in ((4, 64, 12, 12), (64, 64, 1, 1))]
    for family, factors in (("hopper_256x128", (last(4, 64, 12, 12), last(128, 64, 3, 3))), ("swapped", first)):
        plan = cf.plan(cf.conv, *factors, epilogue=script, out_dtype=torch.float16)
        compiled(chosen := program(plan, devices.H100, family))
        print(chosen.kernel)


def early_roundings():
    """Prints each tile whose wgmmas are serialised, where an accumulator's first use is to be rounded alone."""
    x, w = last(8, 64, 56, 56, dtype=torch.bfloat16), last(64, 64, 3, 3, dtype=torch.bfloat16)
    plans = [cf.plan(cf.conv, x, w, padding=1, epilogue=lambda y: (y.bfloat16(), y.bfloat16().float().sum((0, 2, 3))))]
    plans.append(layer("conv", 3, torch.bfloat16, 96, 96, 32, first=True, stride=1))
    for plan, name in zip(plans, ("hopper_128x64_pingpong_halo", "hopper_128x96_pingpong_halo"), strict=True):
        ptx = next(each.asm["ptx"] for each in compiled(program(plan, devices.H100, name)) if "gemm" in each.name)
        if "serialized" in ptxas_log(ptx, 90):
            print(name)


def lines():
    """Prints the steps after a channels-first layer's copies, and the widths of its stores."""
    for dtype, size in ((torch.float16, 48), (torch.float32, 56), (torch.float16, 56)):
        plan = layer("conv", 2, dtype, 64, 64, size, 128, first=True, stride=1)
        kernels = compiled(chosen := program(plan, devices.H100, "hopper_128x64_pingpong_halo"))
        assert not spilled_bytes(kernels[2], devices.H100)
        print(len(chosen.steps) - 2, *set(re.findall(r"st\.global\.(\S+)", kernels[2].asm["ptx"])))


def stems():
    """Prints the main kernel of each, and the bytes that a thread loads at a time."""
    for call, first in itertools.product(("conv", "conv_backward_weight"), (False, True)):
        chosen = program(layer(call, 2, torch.float16, 3, 64, 224, first=first, taps=7, padding=3), devices.H100)
        ptx = (kernel := compiled(chosen)[0]).asm["ptx"]
        assert "serialized" not in ptxas_log(ptx, 90) and not spilled_bytes(kernel, devices.H100)
        print(chosen.kernel, max(map(int, re.findall(r"ld\.global\.b(\d+)", ptx))) // 8)


def large_filters(target):
    """Prints the instruction that multiplies a run of bands."""
    device = getattr(devices, target)
    for rank, taps in ((2, 31), (1, 2000)):
        plan = layer("conv", rank, torch.float16, 8, 8, 2048, first=True, taps=taps, stride=1, groups=8)
        kernels = compiled(program(plan, device, f"banded_1x64x32x{32 // rank}"))
        kernel = next(each for each in kernels if each.name == "banded")
        assert "serialized" not in ptxas_log(kernel.asm["ptx"], device.arch)
        print(*set(re.findall(r"wgmma|mma\.sync", kernel.asm["ptx"])))


def spilled_bytes(kernel, device):
    if device.backend == "hip":
        return 4 * int(re.search(r"vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    return int(re.search(r"(\d+) bytes spill stores", ptxas_log(kernel.asm["ptx"], device.arch))[1])


def chips(*names):
    """Prints each kernel that spills. A family that refuses is passed over, but some other must take its layer."""
    forward, weight, half = "conv", "conv_backward_weight", torch.float16
    plans = [layer(call, 2, dtype, size=56) for call, dtype in ((forward, half), (weight, half), (forward, torch.int8))]
    plans += [layer(weight, 2, torch.float64), layer(weight, 2, half, 3, 64, 56, taps=7)]
    plans += [layer(forward, 2, half, size=56, batch=64, first=True, taps=1, stride=1, padding=0)]
    plans += [layer(forward, 2, half, groups=256), cf.plan(cf.max_pool, last(2, 16, 9, 9), 3)]
    plans += [layer(forward, 2, half, size=56, batch=32, taps=5, stride=1, groups=256)]
    plans += [cf.plan(cf.channel_norm, last(2, 96, 9, 9))]
    for name, plan in itertools.product(names, plans):
        chosen = program(plan, device := devices.CHIPS[name])
        assert chosen.kernel != "naive"
        for step, kernel in zip(chosen.steps, compiled(chosen), strict=True):
            if spilled := spilled_bytes(kernel, device):
                print(name, step.label, spilled)


def stand_in():
    """An H100 as an A100, and then as itself."""
    plan = layer("conv", 1, torch.float16)
    for device in (devices.standing_in(devices.H100, devices.A100), devices.H100):
        ptx = compiled(program(plan, device, "portable_128x128"))[-1].asm["ptx"]
        print(*re.findall(r"\.target (\w+)", ptx), *set(re.findall(r"wgmma|mma\.sync", ptx)))


def primitives(target):
    def everything(value, other):
        return sum(f(value) for f in UNARY.values()) + sum(f(value, other) for f in BINARY.values())

    device = getattr(devices, target)
    for dtype in (torch.float32, torch.float64):
        compiled(
            program(cf.plan(cf.elementwise, everything, last(2, 8, 4, dtype=dtype), last(2, 8, 4, dtype=dtype)), device)
        )
    if device.hopper:  # Gluon takes the same text
        plan = layer("conv", 1, torch.float16, epilogue=cf.fuse(everything, last(1, 256, 1)))
        compiled(program(plan, device, "hopper_64x32"))
    print(compiler.compiled_count())


def special_layers(target):
    """The default choice for each kind of layer that has kernels of its own."""
    device, families = getattr(devices, target), set()
    layers = (
        {"groups": 256, "stride": 1},
        {"groups": 256, "first": True},
        {"groups": 64, "stride": 1},
        {"groups": 256, "stride": 1, "taps": 7, "padding": 3, "size": 56, "batch": 32},
        {"c": 3, "stride": 1},
        {"k": 3, "stride": 1, "size": 224},
        {"c": 3, "taps": 14, "stride": 14, "padding": 0, "size": 224, "first": True},
        {"c": 12, "taps": 4, "stride": 4, "padding": 0, "size": 56},
        {"taps": 1, "stride": 1, "padding": 0, "first": True},
        {"taps": 1, "stride": 1, "padding": 0, "c": 36, "k": 36},
    )
    for call in ("conv", "conv_backward_data", "conv_backward_weight"):
        for options in layers:
            chosen = program(layer(call, 2, torch.float16, **options), device)
            compiled(chosen)
            families.add(chosen.kernel.partition("_")[0])
    print(*sorted(families))


def pools(target):
    device = getattr(devices, target)
    for seed in range(20):
        problem = draw_pool(seed, "cpu", POOL_CALLS[seed % 4], wide=seed % 8 < 2)
        plan = problem.plan(**hooks(problem, seed) if seed % 3 == 0 else {})
        compiled(program(plan, device, program(plan, device).accepted[-1]))
    for kernel in ("pool_patch_1x1x8", "pool_wide_4x32x16"):
        compiled(program(cf.plan(cf.max_pool, last(2, 16, 9, 9, dtype=torch.int8), 7, padding=1), device, kernel))
    x, aten = last(2, 8, 70, 50), torch.ops.aten
    for name, counts in (("adaptive_max_pool2d", [3, 2]), ("_adaptive_avg_pool2d", [9, 7])):
        y, *indices = tree_leaves(getattr(aten, name)(x, counts))
        for suffix, args in (("", (x, counts)), ("_backward", (y, x, *indices))):
            with mock.patch.object(eager_pools, "describe", lambda _: device):
                (part,) = eager_pools.OPERATORS[name + suffix](*args).parts
            compiled(program_for(look_up(part.request)[0].problem, device))
    print(compiler.compiled_count())


def norms(target):
    """Each schedule, forward and backward."""
    device, shapes = getattr(devices, target), ((2, 32, 70, 50), (64, 640, 7, 7))
    for i, (op, direction) in enumerate(itertools.product(NORMS, DIRECTIONS[:2])):
        n, c, *lengths = shapes[i % 3 % 2]
        case = unwindowed(op, ("bf16", "fp32")[i % 5 % 2], n, c, tuple(lengths), 4 if op == "group_norm" else 1)
        job = Norm(case, direction, channels_last=i % 3 < 2)
        compiled(program(job.plan(*job.factors("meta")), device, ("norm_whole", "norm_split")[i // 4 == i % 2]))
    print(compiler.compiled_count())


def narrow_groups():
    """Without the tiles that read a box once, the wider ones are estimated to gain nothing by merging."""
    for width in (3, 5, 7):
        plan = layer("conv_backward_weight", 2, torch.float16, 32 * width, 32 * width, groups=32, stride=1)
        compiled(chosen := program(plan, devices.H100))
        print(chosen.kernel.partition("_")[0])


def selftest_kinds():
    """How many kernels the self-test draws on an H100, and of which families."""
    programs = [kind_of(0, number, devices.H100).program() for number in range(KINDS)]
    print(len({compiler.identity(step, devices.H100) for program in programs for step in program.steps}))
    found = {program.kernel.partition("_")[0] for program in programs}
    print(*{*usable(devices.H100), "patches", "folded", "merged", "unrolled", "swapped"} - found)


def large_layers():
    """Each family's integers fit the types that it gives them, and none builds an im2col buffer."""
    for layer, call in itertools.product(large.LAYERS.values(), CALLS):
        args, options, out = layer.arguments(call, *layer.tensors("meta"), layer.window)
        plan = cf.plan(getattr(cf, call), *args, out=out, **options)
        assert program(plan, devices.H100).workspace_bytes < plan.bytes + 64e6
        for each in large.families(layer, call, devices.H100).values():
            print(each.kernel.partition("_")[0], len({compiler.identity(step, devices.H100) for step in each.steps}))


if __name__ == "__main__":
    warnings.filterwarnings("always", ".*convforge")
    globals()[sys.argv[1]](*sys.argv[2:])
