"""What would be wrong when split is refused with the reason, on every rank."""

from functools import partial

import pytest
import torch

transformers = pytest.importorskip("transformers")

import seqweave as sw  # noqa: E402
from language_models import (  # noqa: E402
    Before,
    assert_same_step,
    labelled,
    packed,
    padded,
    pair,
    tiny,
    token_ids,
)

ARCHITECTURES = [
    ("minimax", {"num_local_experts": 2}, "layers of type linear_attention"),
    ("bloom", {}, "attention code of its own"),
    ("doge", {}, "failed on 8 tokens with seqweave's attention and masks"),
]


def _architectures(group):
    for family, changes, reason in ARCHITECTURES:
        model = tiny(family, **changes)
        with pytest.raises(ValueError, match=reason):
            sw.parallelize(model, group)
        assert model(token_ids(1, 4 + group.rank())).logits.isfinite().all()  # left as it was


def test_unfit_architectures(ranks):
    ranks(2).run(_architectures)


def _hidden_mixing(group):
    def indexed(x):
        return x + torch.arange(x.shape[1])[:, None]

    for dtype in torch.float32, torch.bfloat16:
        for name, change, reason in (
            # A recurrent branch whose gate starts at zero.
            ("model.layers.1.mlp", lambda x: x + 0 * x.cumsum(1), "mixes tokens"),
            ("lm_head", lambda x: x + x.roll(1, 1), "mixes tokens"),
            ("model.layers.0.mlp", indexed, "neighbours or index"),
        ):
            model = tiny().to(dtype)
            sw.unparallelize(sw.parallelize(model, group))
            model.set_submodule(name, Before(model.get_submodule(name), change))
            with pytest.raises(ValueError, match=reason):
                sw.parallelize(model, group)


def test_mixing_that_no_config_shows(ranks):
    ranks(2).run(_hidden_mixing)


def _counting_from_three(forward, input_ids, position_ids=None, **inputs):
    if position_ids is None:
        position_ids = torch.arange(input_ids.shape[1])[None] + 3
    return forward(input_ids, position_ids=position_ids, **inputs)


def _own_conventions(group):
    model, reference = (tiny("gpt2").eval() for _ in range(2))
    for each in model, reference:
        each.transformer.forward = partial(_counting_from_three, each.transformer.forward)
    inputs = labelled(1, 9)
    with pytest.raises(ValueError, match="pass position_ids"):
        sw.parallelize(model, group)(**inputs)
    assert_same_step(model, reference, group, inputs | {"position_ids": torch.arange(9)[None]})

    model = sw.parallelize(tiny("gemma", use_bidirectional_attention=True), group)
    with pytest.raises(ValueError, match="its mask says otherwise"):
        model(**inputs)

    model, reference = pair(group)
    model.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.raises(ValueError, match="would not add up"):
        model(**labelled(1, 6))
    assert_same_step(model, reference, group, {"input_ids": token_ids(1, 6)}, output="logits")


def test_own_positions_and_own_loss(ranks):
    ranks(2).run(_own_conventions)


def _bad_calls(group):
    model, reference = pair(group)
    good = labelled(1, 6)
    for change, reason in (
        (labelled(1, 6, seed=group.rank()), "ranks disagree on input_ids"),
        (labelled(1, 6 + group.rank()), "ranks disagree on input_ids"),
        ({"labels": None if group.rank() else good["labels"]}, "ranks disagree on labels"),
        ({"labels": token_ids(1, 5)}, "labels must be"),
        ({"input_ids": None}, "pass input_ids"),
        ({"position_ids": torch.arange(5)[None]}, "there are 6 tokens"),
        ({"use_cache": True}, "no key/value cache"),
        ({"past_key_values": transformers.DynamicCache()}, "no key/value cache"),
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.ones(1, 1, 6, 6)}, "attention_mask must be"),
        (packed([2, 4]) | {"attention_mask": torch.ones(1, 6)}, "Leave the mask out"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 5])}, "cu_seq_lens_q must"),
        ({"temperature": 2.0}, "unknown meaning: temperature"),
        ({"position_bias": torch.ones(1, 3, 6, 6)}, "its input position_bias"),
    ):
        with pytest.raises(ValueError, match=reason):
            model(**good | change)
    assert_same_step(model, reference, group, good)  # The group is still usable.


def test_bad_calls(ranks):
    ranks(2).run(_bad_calls)


def _faults_of_one_rank(group):
    model, reference = pair(group)
    for name, value in ("input_ids", 64), ("input_ids", -1), ("labels", 64), ("labels", -1):
        inputs = labelled(1, 10) | {name: token_ids(1, 10)}
        inputs[name][0, -1] = value
        with pytest.raises(ValueError, match=f"{name} reach {value}, .* 0 to 63"):
            model(**inputs)
    for change, undo, message in (
        (model.model.requires_grad_, True, "which parameters train"),
        (model.model.layers[1].train, True, "training mode"),
        (lambda on: setattr(model.model, "gradient_checkpointing", on), False, "checkpointing"),
    ):
        change(group.rank() == 0)
        with pytest.raises(ValueError, match=message):
            model(**padded())
        change(undo)
    assert_same_step(model, reference, group, padded())

    for family, changes in ("gpt2", {}), ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 24}):
        model = sw.parallelize(tiny(family, **changes), group)
        model(token_ids(1, 64), position_ids=torch.arange(64)[None])
        given = {"position_ids": torch.arange(65)[None]} if family == "opt" else {}
        with pytest.raises(ValueError, match="position_ids reach 64"):
            model(token_ids(1, 65), **given)
    model.model.decoder.layerdrop = 0.5
    inputs = {"input_ids": token_ids(1, 9), "position_ids": torch.arange(9)[None]}
    with pytest.raises(ValueError, match="layerdrop"):
        model(**inputs)
    assert model.eval()(**inputs).logits.isfinite().all()


def test_what_would_stop_one_rank_raises_on_all(ranks):
    ranks(2).run(_faults_of_one_rank)
