"""Feed-forwards in tiles, and checkpointed blocks whose attention runs once."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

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
    with pytest.warns(match="FeedForward on all of a rank's tokens at once, because it has hooks"):
        models.assert_same_step(model, reference, inputs, group)


def test_one_with_a_hook_inside_does_not_and_says_so(ranks):
    ranks(2).run(_hooked)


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
