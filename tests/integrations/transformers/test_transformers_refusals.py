"""What would be wrong when split is refused with the reason, on every rank."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

import seqweave as sw  # noqa: E402
from language_models import (  # noqa: E402
    assert_same_step,
    labelled,
    packed,
    padded,
    pair,
    tiny,
    token_ids,
)


def _contradiction(group):
    inputs = labelled(1, 9)
    model = sw.parallelize(tiny("gemma", use_bidirectional_attention=True), group)
    with pytest.raises(ValueError, match="its mask says otherwise"):
        model(**inputs)


def test_a_mask_that_contradicts_its_attention(ranks):
    ranks(2).run(_contradiction)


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


def test_what_would_stop_one_rank_raises_on_all(ranks):
    ranks(2).run(_faults_of_one_rank)
