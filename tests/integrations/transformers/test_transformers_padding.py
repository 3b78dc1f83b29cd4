"""A padded batch runs as its real tokens alone, and these get one process's values."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

transformers = pytest.importorskip("transformers")

import seqweave as sw  # noqa: E402
from language_models import (  # noqa: E402
    Before,
    assert_close,
    assert_same_step,
    linear_inputs,
    pair,
    tiny,
    token_ids,
)
from seqweave.integrations.transformers import share_samples, token_scores  # noqa: E402
from seqweave.integrations.transformers.packing import Packing  # noqa: E402
from test_transformers_trainer import as_torchrun  # noqa: E402

RIGHT = "1111111111111", "1110000000000", "1111111000000"
BOTH_SIDES = "0001111111100", "1100000000000", "0000000000000", "0000001111111"
HOLES = "0110011111100", "1011100000000"


def batch_of(*samples):
    """No padding has a label, or predicts one."""
    mask = torch.tensor([[*map(int, sample)] for sample in samples])
    ids = token_ids(*mask.shape).masked_fill(mask == 0, 2)  # The embedding of 0 is all zeros.
    labels = ids.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def unlabelled(inputs):
    return {name: x for name, x in inputs.items() if name != "labels"}


def tokens_run(model, group, inputs):
    """By all ranks together, in the first linear layer."""
    with linear_inputs() as seen, torch.no_grad():
        model(**inputs)
    rows, _ = next(iter(seen.values()))[-1]
    return int(sw.all_reduce(torch.tensor(rows.shape[:-1].numel()), group))


def _families(group, family, changes):
    model, reference = pair(group, family, **changes)
    for samples, count in (RIGHT, 23), (BOTH_SIDES, 17), (HOLES, 15), (RIGHT[1:2], 3):
        assert_same_step(model, reference, group, batch_of(*samples))
        assert tokens_run(model, group, batch_of(*samples)) == count
        model.gradient_checkpointing_enable()


_DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
_LLAMA4 = {"attention_chunk_size": 4, "floor_scale": 3, "attn_scale": 1.0, "no_rope_layers": [1, 0]}
FAMILIES = {
    "windows": ("gemma2", {}),
    "experts": ("mixtral", {}),
    "a rotation by the length": (
        "llama",
        {"rope_parameters": _DYNAMIC, "max_position_embeddings": 6},
    ),
    "chunks": ("llama4_text", _LLAMA4 | {"intermediate_size_mlp": 8, "moe_layers": []}),
    "learned positions": ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 24, "dropout": 0.0}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_only_real_tokens_run(ranks, name):
    ranks(3).run(_families, *FAMILIES[name])


def _labelled_padding(group):
    model, reference = pair(group)
    inputs = batch_of(*RIGHT)
    inputs["labels"][1, 3:6] = 2
    assert_same_step(model, reference, group, inputs)
    assert tokens_run(model, group, inputs) == 25
    targets = F.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
    scores = (token_scores(x, targets, **unlabelled(inputs)) for x in (model, reference))
    for ours, theirs in zip(*scores, strict=True):
        assert_close(ours, theirs)


def test_padding_that_predicts_a_label_runs(ranks):
    ranks(2).run(_labelled_padding)


def _smoothed(group, folder):
    model, reference, inputs = *pair(group), batch_of(*RIGHT)
    inputs["labels"] = inputs["input_ids"]
    with as_torchrun(group):
        settings = {"use_cpu": True, "ddp_backend": "gloo", "label_smoothing_factor": 0.1}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **settings))
        ours = share_samples(trainer).compute_loss(model, dict(inputs))
        assert_close(ours, trainer.label_smoother(reference(**inputs), inputs["labels"], True))


def test_labels_that_trainer_keeps_from_the_model(ranks, tmp_path):
    ranks(2).run(_smoothed, str(tmp_path))


def _outputs(group):
    model, reference = pair(group)
    inputs = unlabelled(batch_of(*BOTH_SIDES))
    mask, whole = inputs["attention_mask"], reference(**inputs).logits
    read = whole * (mask | F.pad(mask[:, 1:], (0, 1)))[..., None]  # by a loss outside the model
    for keep in 0, 5, 9:
        assert_close(model(**inputs, logits_to_keep=keep).logits, read[:, -keep:])
    named = torch.tensor([10, 1, 4, 4, -4])
    assert_close(model(**inputs, logits_to_keep=named).logits, whole[:, named])
    inputs = unlabelled(batch_of(*RIGHT))
    assert_same_step(model, reference, group, inputs | {"logits_to_keep": 1}, output="logits")
    sw.parallelize(model, group, skip_padding=False)
    assert_same_step(copy.deepcopy(model), reference, group, inputs, output="logits")


def test_outputs_have_the_callers_shape(ranks):
    ranks(3).run(_outputs)


def _classifiers(group):
    other_padding = unlabelled(batch_of(*RIGHT))
    inputs = other_padding | {"input_ids": token_ids(3, 13) * other_padding["attention_mask"]}
    for auto, count in (
        (transformers.AutoModelForSequenceClassification, 23),
        (transformers.AutoModelForQuestionAnswering, 39),
    ):
        model, reference = pair(group, auto=auto)
        output = "logits" if count == 23 else "start_logits"
        assert_same_step(model, reference, group, inputs, output=output)
        assert tokens_run(model, group, inputs) == count
        assert_same_step(model, reference, group, other_padding, output=output)
    model, reference = pair(group, auto=transformers.AutoModelForSequenceClassification)
    for each in model, reference:
        each.score = Before(each.score, lambda x: x + x.mean(1, keepdim=True))
    assert_same_step(model, reference, group, inputs, output="logits")


def test_what_a_classifier_reads_runs(ranks):
    ranks(2).run(_classifiers)


def _recurrent(group):
    model, reference = pair(group, "lfm2", layer_types=["conv", "full_attention"], conv_bias=True)
    for samples, count in (RIGHT, 23), (BOTH_SIDES, 52):
        assert_same_step(model, reference, group, batch_of(*samples))
        assert tokens_run(model, group, batch_of(*samples)) == count


def test_recurrent_layers_skip_only_padding_on_the_right(ranks):
    ranks(2).run(_recurrent)


def _indexed(group):
    widths = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
    heads = {"v_head_dim": 6, "head_dim": 4, "num_key_value_heads": 4, "first_k_dense_replace": 2}
    index = {"index_topk": 3, "index_head_dim": 8, "index_n_heads": 32}
    model, reference = pair(group, "deepseek_v32", **widths | heads | index)
    for samples, count in (RIGHT[:2], 16), (RIGHT[::2], 26):
        assert_same_step(model, reference, group, batch_of(*samples))
        assert tokens_run(model, group, batch_of(*samples)) == count


def test_an_indexer_never_scores_more_pairs(ranks):
    ranks(2).run(_indexed)


class Masking(sw.Kernel):
    name, abilities = "masking", frozenset({"causal", "mask", "scale"})

    def forward(self, q, k, v, options):
        mask = options.mask
        if options.causal:
            mask = mask + torch.full((q.shape[1], k.shape[1]), -torch.inf).triu(1)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=options.scale)
        return sw.KernelResult(out.transpose(1, 2))


@torch.no_grad()
def _own_kernel(group):
    model, inputs = sw.parallelize(tiny(), group, kernel=Masking()), batch_of(*RIGHT)
    assert_close(model(**inputs).loss, tiny()(**inputs).loss)


def test_a_kernel_that_takes_no_documents(ranks):
    ranks(2).run(_own_kernel)


def _hooks(group, check):
    model, reference, shapes = sw.parallelize(tiny(), group, check=check), tiny(), []
    if group.rank() == 0:
        model.model.layers[0].register_forward_hook(lambda *call: shapes.append(call[-1].shape))
    assert_same_step(model, reference, group, batch_of(*RIGHT))
    return shapes


@pytest.mark.parametrize("check", [True, False])
def test_a_hook_sees_the_callers_batch(ranks, check):
    assert ranks(2).run(_hooks, check)[0] == [(3, 13, 24)]


def _adapters(group):
    import peft

    def adapted():
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(tiny(), config).eval()

    model, reference = sw.parallelize(adapted(), group), adapted()
    inputs = batch_of(*RIGHT)
    assert tokens_run(model, group, inputs) == 23
    inputs["adapter_names"] = ["default", "__base__", "default"]
    assert_close(model(**inputs).loss, reference(**inputs).loss)


def test_an_adapter_for_each_sample(ranks):
    pytest.importorskip("peft")
    ranks(2).run(_adapters)


@given(st.data())
def test_a_packing_keeps_what_is_needed_and_selects_columns(data):
    length = data.draw(st.integers(1, 6))
    row = st.lists(st.booleans(), min_size=length, max_size=length)
    needed = torch.tensor(data.draw(st.lists(row, min_size=1, max_size=4)))
    packing, x = Packing.around(needed), torch.arange(1, needed.numel() + 1).view(needed.shape)
    kept = (needed.cumsum(1) > 0) & (needed.flip(1).cumsum(1).flip(1) > 0)
    rows = packing.packed(x, 1)
    assert rows.tolist() == [x[kept].tolist()]
    assert torch.equal(packing.padded(rows, 1), x * kept)
    columns = torch.tensor(sorted(data.draw(st.lists(st.integers(0, length - 1))))).long()
    tokens, selected = packing.select(columns)
    assert torch.equal(selected.padded(rows[:, tokens], 1), (x * kept)[:, columns])
