"""Capped, chunked, two-way and indexed attention, and models with images, against one process."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

transformers = pytest.importorskip("transformers")

import seqweave as sw  # noqa: E402
from language_models import (  # noqa: E402
    VOCABULARY,
    assert_close,
    assert_same_gradients,
    assert_same_step,
    labelled,
    packed,
    padded,
    pair,
    tiny,
    tiny_config,
    token_ids,
)
from seqweave.integrations.transformers import decoder, token_scores  # noqa: E402
from seqweave.integrations.transformers.layout import TokenLayout  # noqa: E402
from stand_in_gpu import trusting_rehearsals  # noqa: E402

DOCUMENTS = [2, 12, 1], [5, 4, 6]
CAPPED = {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1}
_LLAMA4 = {"attention_chunk_size": 4, "floor_scale": 3, "attn_scale": 1.0, "no_rope_layers": [1, 0]}
_LATENT = {
    **{"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
    **{"v_head_dim": 6, "head_dim": 4, "num_key_value_heads": 4, "first_k_dense_replace": 2},
    **{"index_topk": 3, "index_head_dim": 8, "index_n_heads": 16},
}
_GEMMA4 = {
    **{"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4},
    **{"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4},
    **{"sliding_window": 3, "global_head_dim": 8, "num_kv_shared_layers": 2},
}


def in_pieces(group):
    def choose(split, config, layers, length, documents):
        return TokenLayout.of(sw.Order((3, 1, 4, 2, 1, length - 11), (0, 1, 2, 0, 2, 1)), group)

    return mock.patch.object(decoder, "choose_layout", choose)


def _dense(group, family, changes):
    model, reference = pair(group, family, **changes)
    assert_same_step(model, reference, group, labelled(2, 17))
    model.gradient_checkpointing_enable()
    with in_pieces(group):
        for inputs in padded(15), packed(*DOCUMENTS):
            assert_same_step(model, reference, group, inputs)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gemma2", CAPPED), ("llama4_text", _LLAMA4 | {"intermediate_size_mlp": 8, "moe_layers": []})],
    ids=["capped", "chunked and tuned"],
)
def test_causal_attention(ranks, family, changes):
    ranks(3).run(_dense, family, changes)


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen |= {x.shape for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result


def _indexed(group, family, changes):
    model, reference = pair(group, family, **changes)
    for each, is_square in (model, False), (reference, True):
        with Shapes() as shapes:
            each(**labelled(1, 37))
        assert any(shape.count(37) > 1 for shape in shapes.seen) == is_square
    assert_same_step(model, reference, group, labelled(2, 17))
    model.gradient_checkpointing_enable()
    with in_pieces(group):
        assert_same_step(model, reference, group, padded(15))
        # One process keeps these documents apart only when they are run one by one.
        batch = packed(*DOCUMENTS)
        ids = batch["input_ids"]
        ours = model(ids, position_ids=batch["position_ids"]).logits
    rows = (row.split(lengths) for row, lengths in zip(ids, DOCUMENTS, strict=True))
    theirs = torch.stack([torch.cat([reference(x[None]).logits[0] for x in row]) for row in rows])
    assert_close(ours, theirs)
    (F.cross_entropy(ours.mT, ids) + F.cross_entropy(theirs.mT, ids)).backward()
    sw.average_grads(model, group)
    assert_same_gradients(model, reference)

    with pytest.raises(ValueError, match="padding or packed documents, but not both"):
        model(**padded(), cu_seq_lens_q=torch.tensor([0, 9, 11, 22]))
    prompt = {"input_ids": ids, "max_new_tokens": 2, "use_cache": True}
    assert torch.equal(model.eval().generate(**prompt), reference.eval().generate(**prompt))


INDEXED = {
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT | {"indexer_types": ["full", "shared"]},
    "qwen4_text": {
        "layer_types": ["linear_attention", "indexed_attention"],
        **{"linear_key_head_dim": 4, "linear_value_head_dim": 4, "hc_lowrank": 4},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2, "indexer_head_dim": 8},
        **{"indexer_n_heads": 16, "indexer_budget": 4, "indexer_compress_ratio": 2},
    },
}


@pytest.mark.parametrize("family", INDEXED)
def test_indexed_attention(ranks, family):
    ranks(3).run(_indexed, family, INDEXED[family])


def _encoders(group):
    inputs = padded(15)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    classes = {"labels": torch.tensor([1, 0])}
    local = {
        "local_attention": 4,
        "hidden_size": 32,
        "cls_token_id": 1,
        "sep_token_id": 2,
        "classifier_pooling": "mean",
    }
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    for family, changes in ("modernbert", local), ("bert", still), ("roberta", still):
        model, reference = pair(group, family, auto=transformers.AutoModelForMaskedLM, **changes)
        assert_same_step(model, reference, group, labelled(1, 11))
        model.gradient_checkpointing_enable()
        with in_pieces(group):
            assert_same_step(model, reference, group, inputs)
            auto = transformers.AutoModelForSequenceClassification
            twins = pair(group, family, auto=auto, **changes)
            assert_same_step(*twins, group, inputs | classes)

    model, reference = pair(group, "modernbert", auto=transformers.AutoModel, **local)
    assert_same_step(model, reference, group, {"input_ids": token_ids(1, 200)}, output=0)
    batch = packed([4, 7])
    ours = model(batch["input_ids"], position_ids=batch["position_ids"])[0]
    assert_close(ours, torch.cat([reference(x)[0] for x in batch["input_ids"].split([4, 7], 1)], 1))


def test_encoders(ranks):
    ranks(3).run(_encoders)


IMAGE = VOCABULARY - 1
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
_SIGLIP["vision_use_head"] = False
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 24, "num_position_embeddings": 16}
_MROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
WITH_IMAGES = {  # the text model, its settings, the tower's, and the whole model's
    "qwen3_vl": (
        "qwen3_vl_text",
        {"rope_parameters": _MROPE},
        _QWEN | {"deepstack_visual_indexes": [0, 1]},
        {},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {"rope_parameters": _MROPE, "layer_types": ["linear_attention", "full_attention"]}
        | {"linear_key_head_dim": 4, "linear_value_head_dim": 4},
        _QWEN,
        {},
    ),
    "gemma3": ("gemma3_text", {"sliding_window": 3}, _SIGLIP, {"mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text",
        _GEMMA4 | {"use_bidirectional_attention": "vision"},
        _TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        | {"head_dim": 4, "pooling_kernel_size": 2, "position_embedding_size": 4},
        {},
    ),
    "paligemma": (
        "gemma",
        {"use_bidirectional_attention": True},
        _SIGLIP,
        {"projection_dim": 24, "hidden_size": 24},
    ),
}


def with_images(family, text=None):
    usual, changes, tower, settings = WITH_IMAGES[family]
    name = "image_token_index" if family in ("gemma3", "paligemma") else "image_token_id"
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tiny_config(text or usual, **changes).to_dict(),
        vision_config=dict(tower),
        **settings | {name: IMAGE},
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not name.endswith("k_proj.bias"))  # Its gradient is only rounding.
        if not weight.any():  # Gemma 3's projection of images starts at zero.
            torch.nn.init.normal_(weight, std=0.2)
    return model


def images_in(family, inputs, starts):
    """An image of 4 tokens at each of every sample's `starts`."""
    marks = torch.zeros_like(inputs["input_ids"])
    for row, own in zip(marks, starts, strict=True):
        for start in own:
            row[start : start + 4] = 1
    count, generator = sum(map(len, starts)), torch.Generator().manual_seed(0)
    inputs = inputs | {"input_ids": inputs["input_ids"].masked_fill(marks == 1, IMAGE)}
    if family.startswith("qwen"):
        shape, grid = (count * 16, 24), torch.tensor([[1, 4, 4]] * count)
        inputs |= {"mm_token_type_ids": marks, "image_grid_thw": grid}
    elif family == "gemma4":
        shape = (count, 16, 12)
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(count, 1, 1)
        inputs |= {"mm_token_type_ids": marks, "image_position_ids": places}
    else:
        shape, is_after_prefix = (count, 3, 4, 4), marks.flip(1).cumsum(1).flip(1) == 0
        inputs["token_type_ids"] = marks if family == "gemma3" else is_after_prefix.long()
    return inputs | {"pixel_values": torch.rand(shape, generator=generator)}


def _images(group, family):
    model, reference = sw.parallelize(with_images(family), group), with_images(family)
    if family != "paligemma":  # Without a prefix, its mask and its attention disagree.
        assert_same_step(model, reference, group, labelled(1, 7))
    # The last rank holds no part of this image.
    assert_same_step(model, reference, group, images_in(family, labelled(1, 17), [[4]]))
    model = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    inputs = images_in(family, padded(15), [[8], [1, 6]])
    with in_pieces(group):
        assert_same_step(model, reference, group, inputs)
    prompt = images_in(family, {"input_ids": token_ids(1, 9)}, [[2]])
    ours, theirs = (x.eval().generate(**prompt, max_new_tokens=2) for x in (model, reference))
    assert torch.equal(ours, theirs)
    assert not isinstance(model.model.config, decoder.ConfigView)


@pytest.mark.parametrize("family", WITH_IMAGES)
def test_images(ranks, family):
    ranks(3).run(_images, family)


def _packed_images(group):
    model, reference = sw.parallelize(with_images("gemma3"), group), with_images("gemma3")
    inputs = images_in("gemma3", packed([6, 9]), [[1, 8]])
    ours = model(**inputs | {"labels": None}).logits
    parts = [inputs[name].split([6, 9], 1) for name in ("input_ids", "token_type_ids")]
    theirs = [
        reference(ids, token_type_ids=marks, pixel_values=image[None]).logits
        for ids, marks, image in zip(*parts, inputs["pixel_values"], strict=True)
    ]
    assert_close(ours, torch.cat(theirs, 1))

    bare = sw.parallelize(with_images("gemma3").model, group), with_images("gemma3").model
    inputs = images_in("gemma3", {"input_ids": token_ids(2, 11)}, [[2], [5]])
    assert_same_step(*bare, group, inputs, output="last_hidden_state")


def test_images_in_packed_documents_and_without_a_head(ranks):
    ranks(3).run(_packed_images)


def _prefix_and_window(group):
    model, reference = (with_images("paligemma", "gemma2") for _ in range(2))
    sw.parallelize(model, group)
    assert_same_step(model, reference, group, images_in("paligemma", labelled(1, 13), [[1]]))
    with pytest.raises(ValueError, match="longer than the sliding window"):
        model(**images_in("paligemma", labelled(1, 13), [[2]]))


def test_a_prefix_must_fit_the_window(ranks):
    ranks(3).run(_prefix_and_window)


def _shared_keys(group):
    model, reference = pair(group, "gemma4_text", **_GEMMA4)
    ids = token_ids(2, 11)
    for keep in 2, torch.tensor([0, 7]):
        inputs = {"input_ids": ids, "logits_to_keep": keep}
        assert_close(model(**inputs).logits, reference(**inputs).logits)
    expected = -F.cross_entropy(reference(ids).logits.mT, ids, reduction="none")
    for each in model, reference:
        assert_close(token_scores(each, ids, input_ids=ids).log_probs, expected)


def test_a_decoder_that_drops_tokens_for_its_head(ranks):
    ranks(3).run(_shared_keys)


def _census(group):
    from benchmarks.census import language

    for model_type in "vaultgemma", "llama4_text", "axk2", "bamba", "gemma3", "opt":
        finding = language.causal_model(group, model_type)
        assert (finding.verdict, finding.detail) == ("split", ""), model_type
    for model_type in "gpt2", "deepseek_v3", "olmo2":
        finding = language.causal_model(group, model_type, checkpoints=True)
        assert finding.verdict in ("split", "exact") and not finding.detail, model_type
    assert "shares shared_kv" in language.causal_model(group, "gemma4_text", True).detail
    assert "attention code of its own" in language.causal_model(group, "bloom").detail


def test_part_of_the_census(ranks):
    ranks(2).run(_census)


def _on_gpus(group, dtype, device="cuda"):
    from test_gpu_models import assert_same_step

    for build, inputs in (
        (lambda: tiny("gemma2", **CAPPED), padded(15)),
        (
            lambda: with_images("gemma3").requires_grad_(),
            images_in("gemma3", padded(15), [[8], [1, 6]]),
        ),
    ):
        with trusting_rehearsals():
            model = sw.parallelize(build().to(device, dtype), group)
        # transformers counts the image tokens, and a stand-in GPU holds no values.
        with mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
            assert_same_step(group, model, build().to(device, dtype), inputs, "loss")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_capped_scores_and_images_on_gpus(cuda_ranks, dtype):
    cuda_ranks(2).run(_on_gpus, dtype)
