"""Models with no plan, and changes to them that mix tokens or read their positions."""

import copy
import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from benchmarks.census.compare import compare, gathers
from seqweave.integrations.common import Split
from seqweave.integrations.diffusers import PLANS, Plan, SelfAttention, Shard
from seqweave.integrations.general.plan import Call
from seqweave.sharded.tensor import local

models = pytest.importorskip("diffusers_models")
wan = pytest.importorskip("diffusers.models.transformers.transformer_wan")

WIDTH = 8


class Block(nn.Module):
    def __init__(self, change=None):
        super().__init__()
        self.qkv, self.mlp = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.change = change

    def forward(self, x, scale):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) * scale
        return x + self.mlp(x if self.change is None else self.change(x)).tanh()


class Own(nn.Module):
    def __init__(self, change=None):
        super().__init__()
        self.blocks = nn.ModuleList(Block(change) for _ in range(3))
        self.run = lambda block, *args: block(*args)

    def forward(self, x):
        scale = torch.linspace(1, 2, x.shape[1])[:, None]
        for block in self.blocks:
            x = self.run(block, x, scale)
        return {"tokens": x, "pooled": x.mean(1)}


def _written_through_a_view(x):
    x = x.clone()
    x.view(2, 3, 7, WIDTH)[:, 1].mul_(3)
    return x


def _first_token_set(x):
    x = x.clone()
    x[:, 0] = x[:, -1]
    return x


def _by_value(x):
    return x * 2 if x[:, -5:].abs().max() > x[:, :5].abs().max() else x


CHANGES = {
    "the tokens' mean": lambda x: x - x.mean(1, keepdim=True),
    "their spread": lambda x: x / x.std(),
    "their largest": lambda x: x - x.amax(1, keepdim=True),
    "a softmax over them": lambda x: x.softmax(1) * 10,
    "a running sum": lambda x: x.cumsum(1) / 4,
    "a shift": lambda x: x.roll(1, 1),
    "a shift by padding": lambda x: F.pad(x, (0, 0, 1, -1)),
    "a reversal": lambda x: x.flip(1),
    "a convolution": lambda x: F.conv1d(x.mT, torch.ones(WIDTH, 1, 5), padding=2, groups=WIDTH).mT,
    "a Fourier transform": lambda x: torch.fft.fft(x, dim=1).real / 4,
    "a sort": lambda x: x.sort(1).values,
    "linear attention": lambda x: x @ (x.mT @ x) / 50,
    "attention by hand": lambda x: (x @ x.mT).softmax(-1) @ x,
    "a group norm": lambda x: F.group_norm(x.mT, 2).mT,
    "frames' means": lambda x: x.unflatten(1, (3, 7)).mean(2).repeat_interleave(7, 1),
    "the first token": lambda x: x + x[:, :1],
    "the last token, written to the first": _first_token_set,
    "a write through a view": _written_through_a_view,
    "positions": lambda x: x + torch.arange(x.shape[1])[:, None].sin(),
    "positions by a sum of ones": lambda x: x * torch.ones_like(x).cumsum(1).cos(),
    "the length": lambda x: x * math.log(x.size(1)),
    "halves": lambda x: torch.cat([x[:, : len(x[0]) // 2] * 2, x[:, len(x[0]) // 2 :]], 1),
    "a branch on values": _by_value,
    "a draw": lambda x: x + torch.randn_like(x),
}


def _tokens():
    return torch.randn(2, 21, WIDTH, generator=torch.Generator().manual_seed(1))


def _in_a_subclass(group, name):
    torch.manual_seed(0)
    return compare(Own(CHANGES.get(name)).eval(), lambda model: model(_tokens()), group)


@pytest.mark.parametrize("name", [None, *CHANGES])
def test_a_change_in_a_block_is_exact_and_still_split(ranks, name):
    verdict, _, detail = ranks(3).run(_in_a_subclass, name)[0]
    assert verdict == "split", detail


@pytest.mark.parametrize("name", [None, "the tokens' mean", "their spread", "a convolution"])
def test_reductions_and_convolutions_gather_nothing(ranks, name):
    assert ranks(3).run(_in_a_subclass, name)[0].detail == ""


class _CentredKeys(wan.WanAttnProcessor):
    def __call__(self, attn, x, *args):
        with attn.norm_k.register_forward_hook(lambda m, _, k: k - k.mean(1, keepdim=True)):
            return super().__call__(attn, x, *args)


class _SecondAttention(wan.WanTransformerBlock):
    def forward(self, *args):
        x = super().forward(*args)
        return x + F.scaled_dot_product_attention(x, x, x)


def _changed_later(group):
    changes = [
        lambda model: setattr(model.blocks[0], "__class__", _SecondAttention),
        lambda model: model.blocks[1].ffn.register_forward_hook(lambda *x: x[-1].roll(2, 1)),
        lambda model: model.blocks[1].attn1.to_v.register_forward_hook(lambda *x: x[-1].flip(1)),
        lambda model: model.proj_out.register_forward_pre_hook(lambda _, x: x[0] - x[0][:, :1]),
        lambda model: model.set_attn_processor(_CentredKeys()),
    ]
    model, reference, inputs = models.with_reference(group, models.wan)
    for change in changes:
        before = models.forward(model, inputs)[0]
        change(model), change(reference)
        models.assert_same_step(model, reference, inputs, group)
        assert not torch.allclose(before, models.forward(model, inputs)[0], atol=1e-3)


def test_processors_subclasses_and_hooks_that_come_after_the_first_forward(ranks):
    ranks(2).run(_changed_later)


def _halve_the_timestep(call):
    assert call.total == models.TOKENS
    call.arguments["timestep"] = call.arguments["timestep"] / 2


def _wrong_plans(group):
    from seqweave.integrations.diffusers import video_tokens

    stock = PLANS["WanTransformer3DModel"]
    for plan in (
        replace(stock, attention={"blocks.0.attn1": SelfAttention()}),
        replace(stock, inputs={"blocks.0": [Shard("hidden_states", dim=2)]}),
        replace(stock, inputs={"": [Shard("hidden_states", 3), Shard("encoder_hidden_states")]}),
        replace(stock, inputs={"blocks.*": [Shard("rotary_emb", item=0), Shard("temb")]}),
        replace(stock, outputs={"blocks.0.ffn": 2}),
        PLANS["FluxTransformer2DModel"],
    ):
        model, reference, inputs = models.with_reference(group, models.wan, plan=plan)
        models.assert_same_step(model, reference, inputs, group)

    sw.parallelize(model, group, plan=Plan({"": [_halve_the_timestep]}, tokens=video_tokens))
    halved = inputs | {"timestep": inputs["timestep"] / 2}
    models.assert_near(models.forward(model, inputs), models.forward(reference, halved))


def test_a_wrong_plan_changes_no_result(ranks):
    ranks(2).run(_wrong_plans)


def _residual_cache(model, threshold, runs):
    """Skips the blocks while their input has changed little, and adds what they added before."""
    blocks, kept = list(model.blocks), {}

    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.ModuleList(blocks)

        def forward(self, x, *args):
            probe = self.inner[0](x, *args)
            if kept and (probe - kept["probe"]).abs().mean() / probe.abs().mean() < threshold:
                return x + kept["residual"]
            output = self.inner[1](probe, *args)
            kept.update(probe=probe, residual=output - x)
            runs.append(len(runs))
            return output

    model.blocks = nn.ModuleList([Cached()])


@torch.no_grad()
def _step_cache(group):
    model, reference, inputs = models.with_reference(group, models.wan)
    results = []
    for module in model, reference:
        runs, outputs = [], []
        _residual_cache(module, 0.02, runs)
        for change in 0, 0.01, 3, 3.01:
            x = inputs["hidden_states"].clone()
            x[:, :, -1] += change  # the last rank's tokens alone
            outputs += models.forward(module, inputs | {"hidden_states": x})
        assert len(runs) == 2
        results.append(outputs)
    models.assert_near(*results)


def test_a_cache_of_residuals_skips_the_steps_that_one_process_does(ranks):
    ranks(2).run(_step_cache)


def _pair(group, change=None):
    torch.manual_seed(0)
    reference = Own(change)
    return sw.parallelize(copy.deepcopy(reference), group), reference


def _outputs(model, x):
    return list(model(x).values())


def _offloaded_reruns(group):
    model, reference = _pair(group, CHANGES["the tokens' mean"])

    def run(module, x):
        with torch.autograd.graph.save_on_cpu() if module is model else nullcontext():
            return _outputs(module, x) + _outputs(module, x[:, :20])

    for use_reentrant in False, True:
        model.run = partial(checkpoint, use_reentrant=use_reentrant)
        models.assert_same_step(model, reference, _tokens().requires_grad_(), group, run)


def test_checkpoints_whose_inputs_are_offloaded(ranks):
    ranks(2).run(_offloaded_reruns)


@torch.no_grad()
def _in_place_block(group):
    for module in (pair := _pair(group)):
        module.blocks[0].qkv.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
        module.run = lambda block, x, scale: block(x, scale) + x
    models.assert_near(*(_outputs(module, _tokens()) for module in pair))
    pair[0].blocks[0].compile(backend="aot_eager")
    models.assert_near(*(_outputs(module, _tokens()) for module in pair))


def test_a_block_that_writes_to_its_input_writes_to_the_callers(ranks):
    ranks(2).run(_in_place_block)


class _Kernel(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.weight, self.change = nn.Parameter(torch.rand(WIDTH)), change

    def forward(self, x):
        assert x.data_ptr()
        return self.change(x) * self.weight


def _rowwise(group):
    plan = Plan(rowwise=["blocks.*.change"])
    model, reference = _pair(group, _Kernel(torch.sin))
    models.assert_same_step(
        sw.parallelize(model, group, plan=plan), reference, _tokens(), group, _outputs
    )
    for name in "the tokens' mean", "a shift by padding", "positions", "the length", "a draw":
        model = sw.parallelize(_pair(group, _Kernel(CHANGES[name]))[0], group, plan=plan)
        with pytest.raises(ValueError, match="calls _Kernel rowwise, but"):
            model(_tokens())


def test_a_plan_gives_a_kernel_plain_rows_if_it_mixes_none(ranks):
    ranks(2).run(_rowwise)


class _Force(Own):
    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(super().forward(x)["pooled"].sum(), x)[0]


def _inner_gradient(group):
    torch.manual_seed(0)
    reference = _Force()
    model = sw.parallelize(copy.deepcopy(reference), group)
    models.assert_near(model(_tokens()), reference(_tokens()))


def test_a_gradient_of_the_blocks_inside_the_forward(ranks):
    ranks(2).run(_inner_gradient)


def _torchs_encoder(group):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    reference, padding = (
        nn.TransformerEncoder(layer, 2).eval(),
        torch.arange(21) >= torch.tensor([[21], [15]]),
    )
    return compare(reference, lambda model: model(_tokens()), group), [
        torch.no_grad()(module)(_tokens(), src_key_padding_mask=padding)
        for module in (sw.parallelize(copy.deepcopy(reference), group), reference)
    ]


def test_torchs_own_encoder(ranks):
    finding, padded = ranks(2).run(_torchs_encoder)[0]
    assert finding.verdict in ("split", "exact"), finding
    models.assert_near(*padded)


def _features(group):
    losses = []
    for module in (pair := _pair(group)):
        kept = []
        module.blocks[1].register_forward_hook(lambda *call, to=kept: to.append(call[-1]))
        module(_tokens())
        losses.append(F.cosine_similarity(kept[0], _tokens(), dim=-1).mean())
        losses[-1].backward()
        assert kept[0].shape == sw.whole(kept[0]).shape == (2, 21, WIDTH)
        assert (local(kept[0]).shape[1] < 21) == (module is pair[0])
    models.assert_near(*losses)
    models.assert_same_grads(*pair, group)

    model = pair[0]
    if group.rank() == 0:
        model.blocks[0].mlp.register_forward_hook(lambda *call: str(call[-1]) and None)
    model(_tokens())
    if group.rank() == 0:
        model.blocks[0].mlp.register_forward_hook(lambda *call: call[-1].max().item() and None)
    with pytest.raises((ValueError, sw.PeerError), match="Register it on every rank"):
        model(_tokens())


def test_hooks_see_whole_tensors(ranks):
    ranks(2).run(_features)


def _logged(group):
    with gathers() as names:
        _pair(group, CHANGES["a sort"])[0](_tokens())
    assert names == ["sort"] * 3


def test_each_gather_is_logged(ranks):
    ranks(2).run(_logged)


def _held_shapes(group):
    arguments = {"per sample": torch.ones(2, 6), "per token": torch.ones(2, 6, 4)}
    call = Call(nn.Identity(), arguments, Split(group).ranks)
    for name in arguments:
        Shard(name, ndim=3)(call)
    return [
        tuple(local(x).shape) if type(x) is not torch.Tensor else "whole"
        for x in call.arguments.values()
    ]


def test_a_rule_cuts_only_inputs_with_enough_dimensions(ranks):
    """No result would show it, since a plan is only a hint."""
    assert ranks(2).run(_held_shapes) == [["whole", (2, 3, 4)]] * 2
