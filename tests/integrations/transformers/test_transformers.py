"""Parallelized language models against one process, in loss, logits and gradients."""

import itertools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

transformers = pytest.importorskip("transformers")

import seqweave as sw  # noqa: E402
from language_models import (  # noqa: E402
    FAMILIES,
    assert_close,
    assert_same_gradients,
    assert_same_step,
    labelled,
    linear_inputs,
    packed,
    padded,
    pair,
    tiny,
    tiny_config,
    token_ids,
)
from seqweave.attention.kernels.blockwise import Blockwise  # noqa: E402

on_two_and_three = pytest.mark.parametrize("size", [2, 3])


def prompt_masked():
    """The first rank's shard has no labels."""
    inputs = labelled(2, 11)
    return inputs | {"labels": inputs["labels"].masked_fill(torch.arange(11) < 8, -100)}


def _family(group, family):
    model, reference = pair(group, family)
    counting = {"input_ids": torch.arange(8)[None], "labels": torch.arange(8)[None]}
    for inputs in counting, prompt_masked(), padded(), labelled(2, 15):
        assert_same_step(model, reference, group, inputs)
    assert_same_step(model, reference, group, {"input_ids": token_ids(2, 9)}, output="logits")

    inputs = packed([3, 3, 2], [1, 7])
    del inputs["labels"]
    logits = model(**inputs).logits
    for sample, start, stop in (0, 0, 3), (0, 3, 6), (0, 6, 8), (1, 0, 1), (1, 1, 8):
        alone = reference(inputs["input_ids"][sample : sample + 1, start:stop]).logits
        assert_close(logits[sample, start:stop], alone[0])


@on_two_and_three
@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_one_process(ranks, size, family):
    ranks(size).run(_family, family)


def _documents(group):
    model, reference = pair(group, "mistral", sliding_window=2)
    for inputs in packed([3, 3, 2]), packed([3, 3, 2], [8], [1, 1, 6]):
        assert_same_step(model, reference, group, inputs)

    samples = [{"input_ids": token_ids(1, n, seed=n)[0].tolist()} for n in (3, 5, 2)]
    plain = transformers.DataCollatorWithFlattening()(samples)
    rich = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )(samples)
    assert_same_step(model, reference, group, rich, plain)
    del rich["position_ids"]  # RoPE is relative, so the boundaries alone give the same.
    assert_same_step(model, reference, group, rich, plain)

    two = packed([3, 5], [6, 2])
    edges = torch.tensor([0, 3, 8, 14, 16])
    marked = {"input_ids": two["input_ids"], "labels": two["labels"], "cu_seq_lens_q": edges}
    assert_same_step(model, reference, group, marked, two)


@on_two_and_three
def test_packed_documents_do_not_see_each_other(ranks, size):
    ranks(size).run(_documents)


def _gaps_in_positions(group):
    def at(*parts):
        positions = torch.tensor([[position for part in parts for position in part]])
        return labelled(*positions.shape) | {"position_ids": positions}

    gap, repeat = at(range(10), range(50, 60)), at(range(4), [3, 3], range(4, 7))

    def blind_to_documents(position_ids, **keywords):
        return transformers.masking_utils.create_causal_mask(**keywords)

    with mock.patch(
        "transformers.models.llama.modeling_llama.create_causal_mask", blind_to_documents
    ):
        assert_same_step(*pair(group), group, gap)

    model, reference = pair(group, use_cache=True)
    for inputs in gap, repeat, gap | {"use_cache": False}:
        assert_same_step(model, reference, group, inputs)
    assert_same_step(model.model, reference.model, group, gap, output="last_hidden_state")
    both = at([0], range(3), range(50, 53), range(4))
    logits = model(both["input_ids"], position_ids=both["position_ids"]).logits
    for document in slice(0, 1), slice(1, 7), slice(7, 11):
        alone = reference(**{name: x[:, document] for name, x in both.items()})
        assert_close(logits[:, document], alone.logits)

    for one in model, reference:
        one.gradient_checkpointing_enable()  # In training, this turns the cache off.
    assert_same_step(model, reference, group, gap)
    assert_same_step(model.eval(), reference.eval(), group, gap)

    # flash-attn starts documents only at the lowest position, with or without a cache.
    model.config._attn_implementation = "flash_attention_2"
    assert_same_step(model, reference, group, gap | {"use_cache": False}, gap)


def test_a_gap_in_positions_means_what_it_does_in_one_process(ranks):
    ranks(2).run(_gaps_in_positions)


def _rope_types(group):
    stretched = {"factor": 4.0, "original_max_position_embeddings": 8}
    for rope in (
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", **stretched},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **stretched},
        {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 4,
            "long_factor": [2.0, 3.0, 4.0, 5.0],
            **stretched,
        },
    ):
        limit = 8 if rope["rope_type"] == "dynamic" else 32
        model, reference = pair(
            group, rope_parameters={"rope_theta": 100.0, **rope}, max_position_embeddings=limit
        )
        for length in 13, 6, 15:  # At 13 only the last rank's positions pass the limit.
            assert_same_step(model, reference, group, labelled(1, length))


def test_every_rope_type_sees_the_whole_length(ranks):
    ranks(2).run(_rope_types)


def _loss_arguments(group):
    model, reference = pair(group)
    inputs = prompt_masked()
    for extra in (
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": token_ids(2, 11, seed=1)},
        {"shift_labels": token_ids(2, 3, seed=1), "logits_to_keep": 3},
        {"labels": inputs["labels"].clamp(min=0), "ignore_index": 0},
    ):
        assert_same_step(model, reference, group, inputs | extra)
    nothing = inputs | {"labels": torch.full((2, 11), -100)}
    assert model(**nothing).loss.isnan() and reference(**nothing).loss.isnan()
    assert model(**nothing, num_items_in_batch=5).loss == 0


@on_two_and_three
def test_loss_arguments(ranks, size):
    ranks(size).run(_loss_arguments)


def _logits_to_keep(group):
    model, reference = pair(group)
    ids = token_ids(2, 10)
    for keep in 1, 6, 50, torch.tensor([9, 0, -2, 0]), torch.tensor([[1, 8], [7, 2]]), ids > 30:
        inputs = {"input_ids": ids, "logits_to_keep": keep}
        assert_same_step(model, reference, group, inputs, output="logits")


@on_two_and_three
def test_logits_to_keep(ranks, size):
    ranks(size).run(_logits_to_keep)


def _only_own_tokens(group):
    model, _ = pair(group)
    with linear_inputs() as seen:
        assert model(**labelled(1, 11)).logits is None
        assert model(token_ids(1, 11)).logits.shape[1] == 11
    assert model.lm_head.weight in seen
    return {(x.shape[1], is_plain) for calls in seen.values() for x, is_plain in calls}


def test_modules_see_only_their_ranks_tokens(ranks):
    assert ranks(3).run(_only_own_tokens) == [{(4, True)}, {(4, True)}, {(3, True)}]


def _ways_to_call(group):
    model, reference = pair(group)
    for length in 2, 3, 4:  # from fewer tokens than ranks
        assert_same_step(model, reference, group, labelled(2, length))
    assert_same_step(model, reference, group, {"input_ids": token_ids(1, 1)}, output="logits")

    inputs = padded()
    ids, mask, labels = inputs.values()
    embeddings = [reference.model.embed_tokens(ids).detach().requires_grad_() for _ in range(2)]
    for one, given in zip((model, reference), embeddings, strict=True):
        one(inputs_embeds=given, attention_mask=mask, labels=labels).loss.backward()
    assert_close(sw.all_reduce(embeddings[0].grad, group, op="mean"), embeddings[1].grad)

    ours, theirs = (one(ids, mask, output_hidden_states=True) for one in (model, reference))
    assert len(ours.hidden_states) == 3
    real = (mask | F.pad(mask[:, 1:], (0, 1)))[..., None]  # or just before a real token
    for a, b in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        assert_close(a, b * real)
    (logits,) = model(ids, mask, return_dict=False)
    assert_close(logits, theirs.logits * real)
    (loss,) = model(**inputs, return_dict=False)
    assert_close(loss, reference(**inputs).loss)
    assert_close(model.model(ids, mask).last_hidden_state, theirs.hidden_states[-1] * real)

    options = {"attention_mask": mask[:1], "max_new_tokens": 3, "use_cache": False}
    assert torch.equal(model.generate(ids[:1], **options), reference.generate(ids[:1], **options))


def test_other_ways_to_call(ranks):
    ranks(3).run(_ways_to_call)


def _other_heads(group):
    ids = token_ids(2, 9)
    for auto, inputs, output in (
        (transformers.AutoModel, {}, "last_hidden_state"),
        (transformers.AutoModelForSequenceClassification, {"labels": torch.tensor([1, 0])}, "loss"),
    ):
        model, reference = pair(group, auto=auto)
        assert_same_step(model, reference, group, {"input_ids": ids, **inputs}, output=output)


def test_bare_decoder_and_classifier(ranks):
    ranks(2).run(_other_heads)


def _vision_language(group):
    def llava():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 4, "patch_size": 2}
        tower = transformers.CLIPVisionConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        torch.manual_seed(0)
        return transformers.LlavaForConditionalGeneration(
            transformers.LlavaConfig(
                vision_config=tower, text_config=tiny_config("llama"), image_token_index=63
            )
        )

    model, reference = sw.parallelize(llava(), group), llava()
    inputs = labelled(1, 11) | {"pixel_values": torch.randn(1, 3, 4, 4)}
    inputs["input_ids"][0, 4:8] = 63  # The image lies across the ranks' edge.
    assert_same_step(model, reference, group, inputs)


def test_vision_tower_runs_whole(ranks):
    ranks(2).run(_vision_language)


def _gemma_text_model(group, folder):
    manual = (Path(__file__).parents[3] / "docs" / "transformers.md").read_text()
    (recipe,) = (x for x in re.findall("```python\n(.*?)```", manual, re.S) if "Gemma3" in x)
    names = {"name": folder, "group": group, "sw": sw, "torch": torch}
    exec(recipe, names)
    whole = transformers.Gemma3ForConditionalGeneration.from_pretrained(folder)
    model, ids = names["model"], token_ids(2, 11)
    assert_close(model(ids).logits, whole(ids).logits)

    model.save_pretrained(folder / "text")
    torch.distributed.barrier(group)
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "text")
    assert saved.generation_config.eos_token_id == [2, 5]
    assert_same_step(model, saved, group, padded())


def test_the_manuals_way_to_gemma_3s_text_model(ranks, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 4, "patch_size": 2}
    tower = transformers.SiglipVisionConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text"), vision_config=tower, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.generation_config.eos_token_id = [2, 5]
    whole.save_pretrained(tmp_path)
    ranks(2).run(_gemma_text_model, tmp_path)


class _Maskless(Blockwise):
    abilities = Blockwise.abilities - {"mask", "mask_grad"}


def _padding_without_masks(group):
    model = sw.parallelize(tiny(), group, kernel=_Maskless(), chunks=2)
    assert_same_step(model, tiny(), group, padded())
    with pytest.raises(ValueError, match="between real tokens"):
        model(token_ids(1, 4), torch.tensor([[1, 0, 1, 1]]))


def test_padding_with_a_kernel_that_takes_no_mask(ranks):
    ranks(2).run(_padding_without_masks)


def _checkpointing(group):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    for reentrant in False, True:
        models = pair(group, "mistral", rope_parameters=rope, max_position_embeddings=8)
        models[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
        for model in models:
            losses = [model(**x).loss for x in (padded(), packed([4, 9]), labelled(1, 6))]
            for weight, loss in zip(itertools.count(1), losses):
                (weight * loss).backward()
        sw.average_grads(models[0], group)
        assert_same_gradients(*models)


def test_checkpointed_layers_rerun_with_their_own_batch(ranks):
    ranks(2).run(_checkpointing)
