"""Diffusers' autoencoders give the same results fused, and what has been added to them still runs."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F

import convforge as cf
from convforge import ops
from convforge.nn.eager import scopes
from convforge.nn.vae import attention, coding
from convforge.ops import lookup
from convforge.ops.call import Launcher, dry_run
from convforge.runtime import workers

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("error:convforge does not fuse")

KL = {"block_out_channels": (4, 8), "norm_num_groups": 2}
KL |= {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
WAN = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1}
MODELS = {
    "kl": ("AutoencoderKL", KL, (2, 3, 10, 14)),
    "wan-2.1": ("AutoencoderKLWan", WAN, (2, 3, 9, 16, 24)),
    "wan-2.2": (
        "AutoencoderKLWan",
        WAN | {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12},
        (1, 3, 9, 32, 32),
    ),
    "qwen-image": ("AutoencoderKLQwenImage", WAN, (1, 3, 1, 16, 24)),
}


def made(name, where, dtype=torch.float64):
    kind, config, shape = MODELS[name]
    vae = getattr(diffusers, kind)(**config).eval()
    for key, parameter in vae.named_parameters():
        if "norm" in key:
            torch.nn.init.normal_(parameter, 1, 0.3)
    vae = torch.nn.Module.to(vae, where, dtype)
    return vae, cf.nn.fuse_vae(copy.deepcopy(vae)), torch.randn(shape, device=where, dtype=dtype)


def round_trip(vae, x):
    latents = vae.encode(x).latent_dist.parameters
    return latents, vae.decode(latents.chunk(2, 1)[0]).sample


def assert_same(ours, theirs):
    """Diffusers upsamples Wan's frames in fp32, whatever their type."""
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.fixture
def fused_calls(monkeypatch):
    calls, conv = [], ops.conv
    monkeypatch.setattr(ops, "conv", lambda *args, **more: calls.append(more.get("epilogue")) or conv(*args, **more))
    return calls


@pytest.mark.parametrize("name", MODELS)
def test_encoding_and_decoding_are_diffusers_own(name, where, fused_calls):
    vae, fused, x = made(name, where)
    with torch.inference_mode():
        assert_same(results := round_trip(fused, x), round_trip(vae, x))
    assert any(fused_calls) and all(each.is_contiguous() for each in results)
    assert [*map(type, fused.modules())] == [*map(type, vae.modules())]
    torch.testing.assert_close(fused.state_dict(), vae.state_dict(), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("name", ["kl", "wan-2.1"])
def test_tiles_and_gradients(name, where):
    vae, fused, x = made(name, where)
    results = []
    for model in (fused, vae):
        if name == "kl":
            model.use_tiling, model.tile_sample_min_size, model.tile_latent_min_size = True, 8, 4
        else:
            model.enable_tiling(16, 16, 16, 16)
        y = round_trip(model, x[:1])[1]
        results.append((y.detach(), torch.autograd.grad(y.square().mean(), [*model.parameters()])))
    assert_same(*results)


@pytest.mark.parametrize("name", ["kl", "wan-2.1"])
def test_a_second_call_plans_nothing(name, where, monkeypatch):
    _, fused, x = made(name, where)
    with torch.no_grad():
        first = round_trip(fused, x)
        monkeypatch.delattr(lookup, "describe")
        assert all(map(torch.equal, first, round_trip(fused, x)))


@pytest.mark.parametrize("name", ["kl", "wan-2.1"])
def test_a_new_size_starts_every_compile_before_it_runs_a_block(name, where, monkeypatch):
    _, fused, x = made(name, where)
    events, launch = [], Launcher.__call__
    monkeypatch.setattr(scopes, "in_converted_model", lambda: False)
    monkeypatch.setattr(workers, "start", lambda *args: events.append("start") or [])
    monkeypatch.setattr(Launcher, "__call__", lambda *args: events.append("launch") or launch(*args))
    with torch.no_grad():
        for image in (x, x, x[..., :8]):
            fused.encode(image)
    calls = events.count("launch") // 3
    assert calls and events == ["start"] * calls + ["launch"] * 2 * calls + ["start"] * calls + ["launch"] * calls


def test_precompile_keeps_the_dry_run(where, monkeypatch):
    vae, fused, x = made("kl", where)
    events = []
    monkeypatch.setattr(coding, "dry_run", lambda: events.append("dry") or dry_run())
    with torch.no_grad():
        cf.precompile(fused.encode, x)
        assert events == ["dry"]
        assert_same(round_trip(fused, x), round_trip(vae, x))


def test_hooks_and_dropout_meet_no_dry_run(where):
    vae, fused, x = made("kl", where)
    seen = []
    with torch.no_grad(), fused.encoder.mid_block.register_forward_hook(lambda layer, inputs, y: seen.append(y)):
        fused.encode(x)
    assert len(seen) == 1
    results = []
    for model in (fused, vae):
        model.decoder.mid_block.resnets[0].dropout = torch.nn.Dropout(0.5)
        torch.manual_seed(0)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            results.append((model.decode(x[:, [0, 1, 2, 0]]).sample.shape, torch.rand(4, device=where).tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["kl", "wan-2.1"])
def test_bf16_is_as_accurate_as_diffusers(name, autocast, where):
    vae, fused, x = made(name, where, torch.float32 if autocast else torch.bfloat16)
    with torch.no_grad():
        latents = torch.randn_like(vae.encode(x).latent_dist.mean)
        exact = copy.deepcopy(vae).double().decode(latents.double()).sample
        with torch.autocast(where, torch.bfloat16, enabled=autocast):
            ours, theirs = (model.decode(latents).sample for model in (fused, vae))
    assert ours.dtype == theirs.dtype and (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


def test_a_block_runs_on_the_kernels(device):
    vae, fused, _ = made("wan-2.1", device, torch.float16)
    results = []
    for model in (fused, vae.double()):
        block, cache, chunks = model.decoder.mid_block.resnets[0], [None, None], []
        torch.manual_seed(0)
        for frames in (1, 1, 3):
            x = torch.randn(2, 8, frames, 2, 3, device=device).half().to(model.dtype)
            with torch.no_grad():
                chunks.append(block(x, cache, [0]).double())
        results.append((chunks, [each.double() for each in cache]))
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


def test_copies_and_pickles_use_their_own_weights(where, fused_calls):
    vae, fused, x = made("kl", where)
    twins = copy.deepcopy(fused), pickle.loads(pickle.dumps(cf.nn.fuse_vae(fused)))
    torch.nn.init.zeros_(fused.decoder.mid_block.resnets[0].conv1.weight)
    with torch.no_grad():
        for twin in twins:
            fused_calls.clear()
            assert_same(round_trip(twin, x), round_trip(vae, x))
            assert any(fused_calls)


def _hook(block):
    block.conv1.register_forward_hook(lambda layer, inputs, y: 2 * y)


def _wrap(block):
    block.norm2.forward = torch.tanh


def _adapt(block):
    torch.nn.utils.parametrize.register_parametrization(block.conv2, "weight", torch.nn.Tanh())


def _activate(block):
    block.nonlinearity = torch.nn.ReLU()


def _drop(block):
    block.dropout = torch.nn.Dropout(1.0)


@pytest.mark.parametrize("change", [_hook, _wrap, _adapt, _activate, _drop])
@pytest.mark.parametrize("name", ["kl", "qwen-image"])
def test_a_changed_block_runs_as_before(name, change, where):
    vae, fused, x = made(name, where)
    for model in (vae, fused):
        change(model.decoder.mid_block.resnets[0])
    with torch.no_grad(), pytest.warns(UserWarning, match="does not fuse a"):
        assert_same(round_trip(fused, x), round_trip(vae, x))


def test_a_patched_class_runs_as_patched(where, monkeypatch):
    vae, fused, x = made("qwen-image", where)
    kind = type(vae.decoder.conv_in)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda *args: forward(*args).tanh()))
    with torch.no_grad(), pytest.warns(UserWarning, match="does not fuse"):
        assert_same(round_trip(fused, x), round_trip(vae, x))


def test_what_it_does_not_know_is_only_converted(where, fused_calls, monkeypatch):
    with pytest.warns(UserWarning, match="does not fuse this Conv1d: it knows Diffusers' AutoencoderKL"):
        cf.nn.fuse_vae(torch.nn.Conv1d(1, 1, 1))
    monkeypatch.setattr(diffusers, "__version__", "1.0.0")
    with pytest.warns(UserWarning, match="this is 1.0.0"):
        vae, fused, x = made("kl", where)
    with torch.no_grad():
        assert_same(round_trip(fused, x), round_trip(vae, x))
    assert not fused_calls


def test_tracers_see_diffusers_own_code(where, fused_calls, fresh_dynamo):
    vae, fused, _ = made("kl", where)
    latents = torch.randn(1, 4, 3, 3, device=where, dtype=torch.float64)
    with torch.no_grad():
        compiled = torch.compile(fused.decoder, backend="eager", fullgraph=True)
        whole = torch.compile(lambda z: fused.decode(z).sample, backend="eager", fullgraph=True)
        assert_same(whole(latents), vae.decode(latents).sample)
        for traced in (compiled, torch.export.export(fused.decoder, (latents,)).module()):
            assert_same(traced(latents), vae.decoder(latents))
    assert not fused_calls


@pytest.mark.parametrize("size", [1, 300])
def test_a_wide_head_attends_through_pointwise_layers(size, fastest, monkeypatch):
    """In three runs of queries, and with scores so large that only their differences can be raised."""
    monkeypatch.setattr(attention, "_LEAST_PIXELS", 1)
    monkeypatch.setattr(attention, "_QUERIES", 16)
    q, k, v = (torch.randn(2, 40, 264, device=fastest).half().mT for _ in "qkv")
    expected = F.scaled_dot_product_attention(*(each.double().mT for each in (q * size, k, v))).mT
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    torch.testing.assert_close(attention._attend(q * size, k, v).double(), expected, rtol=3e-3, atol=3e-3)
