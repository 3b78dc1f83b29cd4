"""Models that cannot run on plain rows run on sharded tensors, and say so once."""

import copy
import warnings
from functools import partial

import pytest
import torch

transformers = pytest.importorskip("transformers")

import seqweave as sw  # noqa: E402
from language_models import (  # noqa: E402
    assert_same_step,
    labelled,
    linear_inputs,
    padded,
    pair,
    tiny,
    token_ids,
)
from seqweave.integrations.transformers import token_scores  # noqa: E402

_HALVES = {"d_model": 24, "dropout": 0.0} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 16}.items()
}
_T5 = {"d_model": 24, "d_kv": 6, "d_ff": 16, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}


def _whisper_encoder():
    sizes = {"num_mel_bins": 5, "max_source_positions": 11, "decoder_start_token_id": 1}
    return tiny("whisper", transformers.AutoModel, **_HALVES, **sizes).get_encoder()


def _features():
    return {"input_features": torch.randn(2, 5, 22, generator=torch.Generator().manual_seed(0))}


def _text():
    return {name: x for name, x in padded().items() if name != "labels"}


seq2seq = partial(tiny, auto=transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=1)
MODELS = {
    "bloom": (partial(tiny, "bloom"), padded, "loss"),
    "mpt": (partial(tiny, "mpt"), padded, "loss"),
    "bart's decoder": (partial(tiny, "bart", **_HALVES), padded, "loss"),
    "bart": (partial(seq2seq, "bart", **_HALVES), padded, "loss"),
    "t5": (partial(seq2seq, "t5", **_T5), padded, "loss"),
    "t5's encoder": (
        partial(tiny, "t5", transformers.AutoModelForTextEncoding, **_T5),
        _text,
        "last_hidden_state",
    ),
    "whisper's encoder": (_whisper_encoder, _features, "last_hidden_state"),
    "doge": (partial(tiny, "doge"), padded, "loss"),
}


def _falls_back(group, name):
    make, inputs, output = MODELS[name]
    model, reference = make(), make()
    with warnings.catch_warnings(record=True, action="always") as said:
        sw.parallelize(model, group)
        assert_same_step(model, reference, group, inputs(), output=output)
        model.gradient_checkpointing_enable()
        with linear_inputs() as seen, torch.no_grad():
            model(**inputs())
        assert_same_step(copy.deepcopy(model), reference, group, inputs(), output=output)
    assert sum("on sharded tensors" in str(x.message) for x in said) == 1
    lengths = [x.shape[1] for calls in seen.values() for x, _ in calls]
    assert sum(length <= 6 for length in lengths) > 0.7 * len(lengths)
    if output == "loss":
        for use_cache in True, False:
            options = {"max_new_tokens": 3, "use_cache": use_cache}
            assert torch.equal(
                *(x.generate(token_ids(1, 6), **options) for x in (model, reference))
            )
    own = inputs() if name == "whisper's encoder" else {"input_ids": token_ids(1, 4 + group.rank())}
    own |= {"labels": own["input_ids"]} if output == "loss" else {}
    assert sw.unparallelize(model)(**own)[output].isfinite().all()


@pytest.mark.parametrize("name", MODELS)
def test_model_matches_one_process(ranks, name):
    ranks(2).run(_falls_back, name)


def _counting_from_three(forward, input_ids, position_ids=None, **inputs):
    return forward(input_ids, position_ids=torch.arange(input_ids.shape[1])[None] + 3, **inputs)


def _own_conventions(group):
    model, reference = (tiny("gpt2").eval() for _ in range(2))
    for each in model, reference:
        each.transformer.forward = partial(_counting_from_three, each.transformer.forward)
    with pytest.warns(match="its own forward is not the library's"):
        assert_same_step(sw.parallelize(model, group), reference, group, labelled(1, 9))

    models = pair(group)
    for each in models:
        each.loss_function = lambda logits, **_: logits.square().mean()
    assert_same_step(*models, group, labelled(1, 6))

    models = pair(group, "opt", ffn_dim=8, word_embed_proj_dim=24, dropout=0.0)
    for each in models:
        each.model.decoder.layerdrop = 1e-9
    with pytest.warns(match="layerdrop"):
        assert_same_step(*models, group, labelled(1, 9))

    model, reference = pair(group, "bloom")
    ids = token_ids(2, 9)
    expected = reference(ids).logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    torch.testing.assert_close(token_scores(model, ids, input_ids=ids).log_probs, expected)


def test_own_positions_loss_and_layerdrop(ranks):
    ranks(2).run(_own_conventions)
