"""What `parallelize` checks, refuses and undoes; step caches; plans of the user's own."""

import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seqweave as sw
from seqweave.attention.kernels import libraries
from seqweave.attention.kernels.blockwise import Blockwise
from seqweave.integrations import fingerprint
from seqweave.integrations.diffusers import PLANS, Plan, SelfAttention, Shard
from seqweave.integrations.installed import split_of

models = pytest.importorskip("diffusers_models")
diffusers = pytest.importorskip("diffusers")
transformer_wan = pytest.importorskip("diffusers.models.transformers.transformer_wan")


def test_importing_seqweave_imports_no_model_library():
    code = (
        "import sys, seqweave, seqweave.integrations.diffusers; seqweave.parallelize;"
        "assert not {'diffusers', 'transformers', 'peft'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_fingerprint_sees_values_and_order_but_not_strides(monkeypatch, dtype):
    monkeypatch.setattr("seqweave.checksum._PIECE", 8)
    x = torch.arange(1, 25).view(4, 6).to(dtype)
    changed = [x.clone() for _ in range(3)]
    changed[0][0, :2] *= -1
    changed[1][0, :2] = x[0, :2].flip(0)
    changed[2].view(-1)[[0, 8]] = x.view(-1)[[8, 0]]  # the same place in two pieces
    others = [*changed, x.flip(0), x.view(6, 4), x[:0], np.ones(2), np.zeros(2), 1, 1.0, "1", None]
    texts = fingerprint.fingerprints({"x": x, "same": x.t().contiguous().t(), "others": others})
    assert texts.pop("same") == texts["x"]
    assert len(set(texts.values())) == len(others) + 1


def test_no_group_leaves_the_model_as_it_was():
    model, inputs = models.build(models.wan)
    expected = models.forward(model, inputs)[0]
    assert sw.parallelize(model, None) is model and sw.unparallelize(model) is model
    assert torch.equal(models.forward(model, inputs)[0], expected)


def _disagreements(group):
    model, reference, inputs = models.with_reference(group, models.flux_controlnet)
    x, residuals = inputs["hidden_states"], inputs["controlnet_block_samples"]
    for message, on_one_rank in {
        "disagree on hidden_states: .* same whole inputs": {"hidden_states": x.flip(1)},
        r"disagree on controlnet_block_samples\[0\]": {"controlnet_block_samples": residuals[::-1]},
        "disagree on joint_attention_kwargs.scale": {"joint_attention_kwargs": {"scale": 0.5}},
        r"\(needs a gradient\) .* on rank 1": {"hidden_states": x.clone().requires_grad_()},
        "disagree on hidden_states: .*34": {"hidden_states": x[:, 1:]},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(**inputs | (on_one_rank if group.rank() == 1 else {}))
    with pytest.raises(RuntimeError, match="must have length 35"):  # Cut, it would fit on rank 0.
        model(**inputs | {"controlnet_block_samples": [torch.ones(2, 36, 36)]})
    too_few = {"hidden_states": x[:, :1], "img_ids": inputs["img_ids"][:1]}
    too_few["controlnet_block_samples"] = too_few["controlnet_single_block_samples"] = None
    models.assert_near(*(models.forward(m, inputs | too_few) for m in (model, reference)))
    with torch.set_grad_enabled(group.rank() == 0), pytest.raises(ValueError, match="grad mode"):
        model(**inputs)
    with (
        torch.autocast("cpu", enabled=group.rank() == 0),
        pytest.raises(ValueError, match="disagree on autocast"),
    ):
        model(**inputs)
    model.x_embedder.requires_grad_(group.rank() == 0)
    with pytest.raises(ValueError, match="which parameters train"):
        model(**inputs)
    model.requires_grad_()
    models.assert_same_step(model, reference, inputs, group)


def test_ranks_that_differ_all_raise_and_carry_on(ranks):
    ranks(2).run(_disagreements)


def _state(model):
    return [
        (set(vars(m)) - {"_is_torch_compile"}, len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]


def _undo(group):
    model, reference, inputs = models.with_reference(group, models.wan)
    with pytest.raises(ValueError, match=r"call a parallelized model as model\("):
        model.forward(**inputs)
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(model)
    sw.parallelize(torch.compile(model), group, chunks=2)
    earlier = split_of(model)
    assert earlier.options["chunks"] == 2

    wan = PLANS["WanTransformer3DModel"]
    for message, plan in {
        "names 'blocks.*.attn9'": replace(wan, attention={"blocks.*.attn9": SelfAttention()}),
        "argument 'x'": replace(wan, inputs={"blocks.0": [Shard("x")]}),
    }.items():
        with pytest.raises(ValueError, match=message):
            sw.parallelize(model, group, plan=plan)
    assert split_of(model) is earlier
    models.assert_same_step(model, reference, inputs, group)

    twin = copy.deepcopy(model)
    for module in twin, (other := copy.deepcopy(reference)):
        module.blocks[0].attn1.to_v.weight.data.neg_()
    assert sw.parallelize(model, None) is model and _state(model) == _state(reference)
    own = inputs | {"timestep": inputs["timestep"] + group.rank()}
    assert torch.equal(models.forward(model, own)[0], models.forward(reference, own)[0])
    models.assert_same_step(twin, other, inputs, group)
    assert _state(sw.unparallelize(twin)) == _state(reference)

    with pytest.raises(ValueError, match=r"no blocks in Linear.*plan="):
        sw.parallelize(nn.Linear(1, 1), group)


def test_second_call_failure_copy_and_undo(ranks):
    ranks(2).run(_undo)


@torch.no_grad()
def _options(group):
    calls = []

    def kernel(q, k, v):
        calls.append(q.shape[1:3])
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(
            1, 2
        )

    model, reference, inputs = models.with_reference(group, models.wan, kernel=kernel, chunks=2)
    exact = models.forward(reference, inputs)[0]
    models.assert_near(models.forward(model, inputs)[0], exact)
    assert calls == [(models.TOKENS, 1)] * (4 if group.rank() == 0 else 2)
    sw.parallelize(model, group, wire_dtype=torch.bfloat16, check=False)
    assert 1e-5 < (models.forward(model, inputs)[0] - exact).abs().max() < 5e-2


def test_attention_options_pass_through(ranks):
    ranks(2).run(_options)


class _Halved(transformer_wan.WanAttnProcessor):
    def __call__(self, attn, hidden_states, *args):
        return super().__call__(attn, hidden_states, *args) / 2


class _Twice(_Halved):
    def __call__(self, *args):
        return super().__call__(*args) + super().__call__(*args)


class _ByHand:
    def __call__(self, attn, x, *args):
        return (x @ x.mT).softmax(-1) @ x


def _processors(group):
    model, reference, inputs = models.with_reference(group, models.wan)
    for processor in _Twice(), _ByHand(), _Halved():
        for module in model, reference:
            module.set_attn_processor(processor)
        models.assert_same_step(model, reference, inputs, group)
    model.set_attn_processor(_Twice() if group.rank() else _Halved())
    with pytest.raises(ValueError, match="disagree on processors"):
        model(**inputs)


def test_processors_swapped_later_work(ranks):
    ranks(2).run(_processors)


@torch.no_grad()
def _offloading(group):
    from accelerate import cpu_offload, hooks

    for hooked_first in True, False:
        reference, inputs = models.build(models.wan)
        model = copy.deepcopy(reference)
        if not hooked_first:
            sw.parallelize(model, group)
        cpu_offload(model, torch.device("cpu"))
        if hooked_first:
            sw.parallelize(model, group)
        assert model.blocks[0].attn1.norm_q.weight.is_meta
        models.assert_near(models.forward(model, inputs), models.forward(reference, inputs))
        hooks.remove_hook_from_submodules(model)
        models.assert_near(models.forward(model, inputs), models.forward(reference, inputs))
        copied = pickle.loads(pickle.dumps(sw.unparallelize(model)))
        assert torch.equal(models.forward(copied, inputs)[0], models.forward(reference, inputs)[0])


def test_offloading_comes_and_goes(ranks):
    ranks(2).run(_offloading)


def _denoise(model, inputs):
    """Only the last rank's tokens change: a little, then much. Gives the outputs and work done."""
    outputs, runs = [], []
    layer = model.transformer_blocks[1].attn.to_q
    hook = layer.register_forward_hook(lambda *_: runs.append(len(outputs)))
    for change in 0, 0.01, 0.02, 3, 3.01, 3.02:
        x = inputs["hidden_states"].clone()
        x[:, -10:] += change
        with model.cache_context("cond", timestep=500):
            outputs += models.forward(model, inputs | {"hidden_states": x})
    hook.remove()
    return outputs, runs


@torch.no_grad()
def _caches(group):
    reference, inputs = models.build(models.flux)
    model = copy.deepcopy(reference)
    for index, config in enumerate(
        [
            diffusers.PyramidAttentionBroadcastConfig(spatial_attention_block_skip_range=2),
            diffusers.FirstBlockCacheConfig(threshold=0.05),
            diffusers.MagCacheConfig(num_inference_steps=6, mag_ratios=torch.ones(6)),
            diffusers.TaylorSeerCacheConfig(
                cache_interval=2, disable_cache_before_step=1, taylor_factors_dtype=torch.float32
            ),
            diffusers.FasterCacheConfig(
                is_guidance_distilled=True, attention_weight_callback=lambda _: 0.5
            ),
        ]
    ):
        for module in model, reference:
            module.enable_cache(config)
        if index == 0:  # Removing this cache will put back the forward from before seqweave's.
            sw.parallelize(model, group)
        (got, runs), (expected, expected_runs) = (
            _denoise(model, inputs),
            _denoise(reference, inputs),
        )
        assert runs == expected_runs and 1 < len(runs) < 6, (config, runs, expected_runs)
        models.assert_near(got, expected)
        for module in model, reference:
            module.disable_cache()
    models.assert_near(models.forward(model, inputs), models.forward(reference, inputs))

    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=group.rank()))
    with pytest.raises(ValueError, match=r"FBCHeadBlockHook\.threshold"):
        model(**inputs)


def test_step_caches_decide_for_all_ranks(ranks):
    ranks(2).run(_caches)


class _Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 1, 4)).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]


class _Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.Sequential(_Attention(), _Attention()), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.layers(x))


def _backends(group, make):
    from diffusers.models import attention_dispatch as dispatch

    model, reference, inputs = models.with_reference(group, make)
    used = []

    class Noting(Blockwise):
        module = "torch"

        def forward(self, q, *others):
            used.append(q.shape[1])
            return super().forward(q, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(libraries.BY_NAME, "flash2", Noting())
        patch.setattr(dispatch, "_check_attention_backend_requirements", lambda _: None)
        patch.setattr(dispatch._AttentionBackendRegistry, "set_active_backend", lambda _: None)
        for backend, is_flash in ("xformers", False), ("flash", True):
            model.set_attention_backend(backend)
            models.assert_same_step(model, reference, inputs, group)
            assert bool(used) == is_flash


@pytest.mark.parametrize("make", [models.flux, models.wan])
def test_a_backend_picks_the_matching_kernel(ranks, make):
    ranks(2).run(_backends, make)


def _own_plan(group):
    plan = Plan(
        inputs={"": [Shard("x")]}, attention={"layers.*": SelfAttention()}, outputs={"head": 1}
    )
    model, reference, x = models.with_reference(group, lambda: (_Own(), models.tokens()), plan=plan)
    models.assert_same_step(model, reference, x, group, lambda module, x: [module(x)])


def test_a_plan_for_a_model_of_ones_own(ranks):
    ranks(3).run(_own_plan)


class _Fickle(_Halved):
    by_hand = False

    def __call__(self, attn, x, *args):
        return _ByHand()(attn, attn.to_q(x)) if self.by_hand else super().__call__(attn, x, *args)


@torch.no_grad()
def _every_call(group):
    from diffusers.hooks.layer_skip import AttentionProcessorSkipHook, HookRegistry

    model, reference, inputs = models.with_reference(group, models.wan)
    processor = _Fickle()
    for module in model, reference:
        module.set_attn_processor(processor)
    for processor.by_hand in False, True:
        models.assert_near(models.forward(model, inputs), models.forward(reference, inputs))

    model, reference, inputs = models.with_reference(group, models.ltx2)
    inputs |= {"spatio_temporal_guidance_blocks": [0]}
    models.assert_near(models.forward(model, inputs), models.forward(reference, inputs))
    model, reference, inputs = models.with_reference(group, models.wan)
    for module in model, reference:
        registry = HookRegistry.check_if_exists_or_initialize(module.blocks[0].attn1)
        registry.register_hook(AttentionProcessorSkipHook(None, skip_attention_scores=True), "skip")
    models.assert_near(models.forward(model, inputs), models.forward(reference, inputs))


def test_attention_that_changes_or_is_skipped_between_calls(ranks):
    ranks(2).run(_every_call)


def _dropout(group):
    from peft import LoraConfig

    model, _, inputs = models.with_reference(group, models.wan)
    before = torch.get_rng_state()
    model(**inputs)
    assert torch.equal(torch.get_rng_state(), before)
    model.add_adapter(LoraConfig(lora_dropout=0.1, target_modules=["to_q"]))
    for _ in range(3):  # Ranks whose generators had drifted would draw different inputs.
        model(**models.wan_inputs())
    before = torch.get_rng_state()
    model.blocks[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(**inputs)
    assert torch.equal(torch.get_rng_state(), before)


def test_dropout_keeps_generators_in_step(ranks):
    ranks(2).run(_dropout)
