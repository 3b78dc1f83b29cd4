"""The most used transformers, with their options, against one process."""

from unittest import mock

import pytest
import torch

import seqweave as sw
from seqweave.attention import schedule, watch
from seqweave.integrations.diffusers import PLANS, Plan
from seqweave.ranks.agreement import round_number
from seqweave.sharded.tensor import local

models = pytest.importorskip("diffusers_models")


def _matches_one_process(group, make):
    model, reference, inputs = models.with_reference(group, make)
    assert model.state_dict().keys() == reference.state_dict().keys()
    leaves = torch.utils._pytree.tree_leaves(inputs)
    before = [x.clone() for x in leaves if isinstance(x, torch.Tensor)]
    lengths = {model: [], reference: []}
    for module, seen in lengths.items():
        for block in getattr(module, "blocks", None) or module.transformer_blocks:
            layer = next(getattr(block, n) for n in ("ffn", "ff", "img_mlp") if hasattr(block, n))
            layer.register_forward_pre_hook(
                lambda _, args, to=seen: to.append(local(args[0]).shape[1])
            )

    models.assert_same_step(model, reference, inputs, group)

    share = [sw.shard_sizes(whole, group.size())[group.rank()] for whole in lengths[reference]]
    assert lengths[model] == share and len(share) == 2
    after = [x for x in torch.utils._pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    assert all(torch.equal(a, b) for a, b in zip(before, after, strict=True))

    rounds = round_number(group)
    for module in model, reference:
        module.enable_gradient_checkpointing()
    with (
        mock.patch.object(watch, "agree", wraps=watch.agree) as asks,
        mock.patch.object(schedule, "forward", wraps=schedule.forward) as attentions,
    ):
        models.loss_of(models.forward(model, inputs)).backward()
    # Each block's rerun and backward also ask whether its kept attention was written to.
    assert round_number(group) == rounds + 1 + asks.call_count
    assert 0 < asks.call_count <= 2 * attentions.call_count
    models.assert_same_step(model, reference, inputs, group)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("make", models.TRANSFORMERS, ids=lambda make: make.__name__)
def test_output_and_gradients_match_one_process(ranks, size, make):
    ranks(size).run(_matches_one_process, make)


def test_every_plan_is_tested():
    assert {name for name, plan in PLANS.items() if plan != Plan()} <= {
        type(make()[0]).__name__ for make in models.TRANSFORMERS
    }


def _input_gradients(group):
    model, reference, inputs = models.with_reference(group, models.flux_controlnet)
    leaves = [inputs["hidden_states"], inputs["encoder_hidden_states"]]
    leaves += inputs["controlnet_block_samples"]
    for leaf in leaves:
        leaf.requires_grad_()
    got, expected = (
        torch.autograd.grad(models.loss_of(models.forward(module, inputs)), leaves)
        for module in (model, reference)
    )
    models.assert_near([sw.all_reduce(x, group, op="mean") for x in got], list(expected))


def test_input_gradients_are_right_as_the_mean_over_ranks(ranks):
    ranks(3).run(_input_gradients)


def _amplified_history(group):
    model, reference, inputs = models.with_reference(
        group, lambda: models.helios(is_amplify_history=True)
    )
    models.assert_same_step(model, reference, inputs, group)


def test_helios_amplifies_history(ranks):
    ranks(3).run(_amplified_history)
