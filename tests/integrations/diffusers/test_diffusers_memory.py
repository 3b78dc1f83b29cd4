"""Feed-forwards in tiles, and checkpointed blocks whose attention runs once."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import seqweave as sw
from seqweave.attention import schedule
from seqweave.sharded.tensor import local

models = pytest.importorskip("diffusers_models")

TILE = 6
small_tiles = mock.patch("seqweave.integrations.row_tiles.most_rows", lambda *_: TILE)


def wan():
    config = models.WAN | {"ffn_dim": 50}
    return models.diffusers.WanTransformer3DModel(**config), models.wan_inputs()


def _most_rows(layer, run):
    seen, linear = [], F.linear

    def spy(x, weight, bias=None):
        seen.extend([local(x).shape[:2].numel()] * (weight is layer.weight))
        return linear(x, weight, bias)

    with mock.patch.object(F, "linear", spy):
        run()
    return max(seen)


@small_tiles
def _tiled(group, make, blocks):
    model, reference, inputs = models.with_reference(group, make)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "seqweave")
        models.assert_same_step(model, reference, inputs, group)
        model.enable_gradient_checkpointing()
        models.assert_same_step(model, reference, inputs, group)
        with torch.inference_mode():
            models.assert_near(models.forward(model, inputs), models.forward(reference, inputs))
    last = model.get_submodule(blocks).net[2]
    assert _most_rows(last, lambda: models.forward(model, inputs)[0].sum().backward()) <= TILE


@pytest.mark.parametrize(
    ("make", "name"), [(wan, "blocks.0.ffn"), (models.flux, "transformer_blocks.0.ff")]
)
def test_a_feed_forward_runs_in_tiles(ranks, make, name):
    ranks(2).run(_tiled, make, name)


@small_tiles
def _hooked(group):
    model, reference, inputs = models.with_reference(group, wan)
    for one in model, reference:
        one.blocks[0].ffn.net[0].register_forward_hook(lambda *call: call[-1].roll(1, 1))
    model.enable_gradient_checkpointing()
    with pytest.warns(match="FeedForward on all of a rank's tokens at once, because it has hooks"):
        models.assert_same_step(model, reference, inputs, group)


def test_one_with_a_hook_inside_does_not_and_says_so(ranks):
    ranks(2).run(_hooked)


@small_tiles
def _scaled_lora(group):
    import peft

    reference, inputs = models.build(wan)
    reference.add_adapter(peft.LoraConfig(init_lora_weights=False, target_modules=["net.2"]))
    model = sw.parallelize(copy.deepcopy(reference), group)
    models.assert_same_step(model, reference, inputs | {"attention_kwargs": {"scale": 0.5}}, group)


def test_a_scale_that_is_taken_back_before_backward(ranks):
    pytest.importorskip("peft")
    ranks(2).run(_scaled_lora)


class Block(nn.Module):
    def __init__(self, *parts, first=None, last=None):
        super().__init__()
        ends = (x or nn.Identity() for x in (first, last))
        self.ff = nn.Sequential(next(ends), nn.Linear(8, 16), *parts, nn.Linear(16, 8), next(ends))

    def forward(self, x):
        x = x * 2
        return self.ff(x)[0] + x


def _batch_norm(**options):
    return Block(nn.Flatten(0, 1), nn.BatchNorm1d(16, **options), nn.Unflatten(0, (2, -1)))


LOOKALIKES = (
    _batch_norm,
    lambda: _batch_norm(track_running_stats=False),
    lambda: Block(nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))),
    lambda: Block(nn.LayerNorm([21, 16])),
    lambda: Block(nn.Softmax(1)),
    lambda: Block(first=nn.SiLU(inplace=True)),
    lambda: Block(last=nn.GRU(8, 8)),
)


class Stack(nn.Module):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(make() for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@small_tiles
@torch.no_grad()
def _lookalikes(group):
    for make in LOOKALIKES:
        model, reference, x = sw.parallelize(Stack(make), group), Stack(make), torch.randn(2, 21, 8)
        with pytest.warns(match="Sequential on all of a rank's tokens"):
            ours = model(x), model.state_dict()
        torch.testing.assert_close(ours, (reference(x), reference.state_dict()))


def test_what_only_looks_like_a_feed_forward_is_exact(ranks):
    ranks(2).run(_lookalikes)


class Attention(nn.Linear):
    def forward(self, x):
        q = super().forward(x)[:, None]
        y = F.scaled_dot_product_attention(q, q, q)[:, 0]
        if self.differentiates:
            return y + torch.autograd.grad(y.square().sum(), y, retain_graph=True)[0]
        return y


class Residual(nn.Module):
    def __init__(self, differentiates):
        super().__init__()
        inner = Attention(8, 8)
        inner.differentiates, self.attention = differentiates, checkpoint_wrapper(inner)

    def forward(self, x):
        return self.attention(x).add_(x)


def _kept(group, differentiates):
    model, reference = (Stack(lambda: Residual(differentiates)) for _ in range(2))
    x = torch.randn(2, 21, 8)
    for one in sw.parallelize(model, group), reference:
        one(x).sin().mean().backward()
    sw.average_grads(model, group)
    torch.testing.assert_close(*([x.grad for x in one.parameters()] for one in (model, reference)))


@pytest.mark.parametrize("differentiates", [False, True])
def test_a_write_to_a_kept_output_and_a_gradient_inside_the_checkpoint(ranks, differentiates):
    ranks(2).run(_kept, differentiates)


def _forwards_of_attention(group, keeps):
    model, reference, inputs = models.with_reference(group, models.wan, keep_attention=keeps)
    models.forward(model, inputs)
    model.enable_gradient_checkpointing()
    with mock.patch.object(schedule, "forward", wraps=schedule.forward) as forward:
        models.assert_same_step(model, reference, inputs, group)
    sw.unparallelize(model)
    models.assert_near(*(models.forward(one, inputs) for one in (model, reference)))
    return forward.call_count


def test_a_checkpointed_block_runs_attention_once(ranks):
    assert [ranks(2).run(_forwards_of_attention, keeps)[0] for keeps in (True, False)] == [2, 4]
