"""The token order that `parallelize` picks: when it does, that it is unseen, and what it saves."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter

transformers = pytest.importorskip("transformers")

import seqweave as sw  # noqa: E402
from language_models import (  # noqa: E402
    assert_close,
    assert_same_gradients,
    assert_same_step,
    labelled,
    packed,
    padded,
    pair,
    tiny,
    token_ids,
)
from seqweave.attention.kernels.blockwise import Blockwise  # noqa: E402
from seqweave.plan.machine import TYPICAL_CPU  # noqa: E402
from seqweave.ranks import transport  # noqa: E402
from seqweave.sharded.tensor import local  # noqa: E402

# With their tokens priced by the weights alone, these tiny models are reordered at this length.
LENGTH = 203
cheap_tokens = mock.patch("seqweave.integrations.transformers.layout._ELEMENTWISE_COST", 0)


def held_tokens(model, inputs):
    """The numbers of the tokens that reach this rank's embedding."""
    shape, seen = inputs["input_ids"].shape, []
    numbered = torch.arange(float(shape[1]))[:, None].expand(*shape, model.config.hidden_size)
    inputs = {name: x for name, x in inputs.items() if name != "input_ids"}
    layer = model.get_decoder().layers[0]
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])), torch.no_grad():
        model(inputs_embeds=numbered, **inputs)
    return local(seen[0])[0, :, 0].long().tolist()


def is_reordered(model, inputs, group):
    tokens = sw.all_gather(torch.tensor(held_tokens(model, inputs)), 0, group).tolist()
    assert sorted(tokens) == list(range(inputs["input_ids"].shape[1]))
    return tokens != sorted(tokens)


def assert_same_reordered_step(model, reference, group, inputs, **options):
    assert is_reordered(model, inputs, group)
    assert_same_step(model, reference, group, inputs, **options)


@cheap_tokens
def _families(group):
    batches = labelled(2, LENGTH), padded(LENGTH), packed([170, 3, 30], [LENGTH], [1, 22, 180])
    for family, changes in (
        ("llama", {}),
        ("mistral", {"sliding_window": 150}),
        ("gemma3_text", {}),
        ("mixtral", {}),  # with its auxiliary loss
    ):
        model, reference = pair(group, family, **changes)
        for inputs in batches:
            assert_same_reordered_step(model, reference, group, inputs)


@pytest.mark.parametrize("size", [2, 3])
def test_reordered_families_match_one_process(ranks, size):
    ranks(size).run(_families)


@cheap_tokens
def _outputs(group):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = sw.parallelize(tiny("mixtral"), group, chunks=sw.Pipeline(row_groups=group.size()))
    reference, ids = tiny("mixtral"), token_ids(2, LENGTH)
    picked, nothing = torch.tensor([200, 0, -2, 0, 90, 50]), torch.tensor([], dtype=torch.long)
    for keep in 0, 1, 150, picked, picked.view(2, 3):
        inputs = {"input_ids": ids, "logits_to_keep": keep}
        assert_same_reordered_step(model, reference, group, inputs, output="logits")
    assert model(ids, logits_to_keep=nothing).logits.shape[:2] == (2, 0)
    ours, theirs = (one(ids, output_hidden_states=True) for one in (model, reference))
    assert_close(ours.aux_loss, theirs.aux_loss)
    for name in "hidden_states", "router_logits":
        assert_close(torch.stack(ours[name]), torch.stack(theirs[name]))

    inputs = {"input_ids": ids}
    model, reference = pair(group, auto=transformers.AutoModel, rope_parameters=rope)
    assert_same_reordered_step(model, reference, group, inputs, output="last_hidden_state")

    # Positions that skip are one document here, and the jumps in a shard must not change that.
    skipping = torch.arange(LENGTH)[None] * 2
    inputs = labelled(1, LENGTH) | {"position_ids": skipping}
    assert_same_reordered_step(*pair(group, use_cache=True), group, inputs)


def test_outputs_come_in_the_sequences_order(ranks):
    ranks(3).run(_outputs)


@cheap_tokens
def _checkpointing(group):
    batches = labelled(1, LENGTH), packed([40, 163]), packed([10] * 20)
    for reentrant in False, True:
        models = pair(group)
        assert len({tuple(held_tokens(models[0], inputs)) for inputs in batches}) == 3
        models[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
        for model in models:
            for weight, loss in enumerate([model(**x).loss for x in batches], 1):
                (weight * loss).backward()
        sw.average_grads(models[0], group)
        assert_same_gradients(*models)


def test_checkpointed_layers_rerun_in_their_own_order(ranks):
    ranks(2).run(_checkpointing)


@cheap_tokens
def _compiled(group):
    model, reference = pair(group, num_hidden_layers=1)
    batches = packed([170, 33]), packed([40, 163])
    assert all(is_reordered(model, inputs, group) for inputs in batches)
    compiled = torch.compile(model, backend="eager")
    for inputs in batches:
        assert_same_step(compiled, reference, group, inputs)
    torch.compiler.reset()


def test_compiled(ranks):
    ranks(2).run(_compiled)


@cheap_tokens
def _twenty_batches(group, whole):
    model, reference = pair(group, "qwen3", max_position_embeddings=512)
    counter, rng, counts = CompileCounter(), random.Random(0), []
    for part in [model] if whole else model.model.layers:
        part.compile(backend=counter, fullgraph=not whole)
    for number in range(20):
        lengths = [rng.randint(2, 120) for _ in range(rng.randint(1, 4))]
        inputs = packed(lengths)
        if number % 4 == 3 and not whole:
            mask = torch.arange(125) < torch.tensor(lengths)[:, None]
            ids = token_ids(*mask.shape)
            inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask, -100)}
        assert_same_step(model, reference, group, inputs)
        counts.append(counter.frame_count)
    torch.compiler.reset()
    return counts


def test_packed_and_padded_batches_share_a_layers_graph(ranks):
    assert all(0 < counts[-1] <= 3 for counts in ranks(2).run(_twenty_batches, False))


def test_a_compiled_model_stops_compiling(ranks):
    assert all(0 < x[4] == x[-1] for x in ranks(2).run(_twenty_batches, True, timeout=300))


class _WholeRows(Blockwise):
    abilities = Blockwise.abilities - {"row_ranges"}


def _choices(group):
    long, documents = labelled(1, 512), packed([450, 62])
    first, second, third, fourth = (list(range(n, n + 128)) for n in range(0, 512, 128))
    zigzag = first + fourth, second + third
    assert held_tokens(pair(group)[0], long) == zigzag[group.rank()]

    ungrouped = {"num_attention_heads": 4, "num_key_value_heads": 4}
    for expected, inputs, changes, options in (
        (False, labelled(1, 11), {}, {}),
        (False, packed([64] * 4 + [16] * 16), {}, {}),
        (False, long, {"family": "mistral"}, {}),
        (False, long, {"intermediate_size": 4096}, {}),
        (False, long, {}, {"chunks": 2}),
        (False, long, {}, {"chunks": sw.Pipeline(2)}),
        (False, long, {}, {"kernel": _WholeRows()}),
        (True, long, {}, {"kernel": Blockwise()}),
        (False, long, ungrouped, {}),
        (True, long, ungrouped, {"chunks": sw.Pipeline(row_groups=2)}),
        (True, documents, ungrouped, {}),
        (True, long, {"num_key_value_heads": 3}, {}),
    ):
        model = sw.parallelize(tiny(**changes), group, **options)
        assert is_reordered(model, inputs, group) == expected, (changes, options)


def test_tokens_are_reordered_only_where_it_pays(ranks):
    ranks(2).run(_choices)


def bytes_sent(model, inputs, group):
    """To other ranks, in the forward and in both passes."""
    start, sent = transport.all_to_all, []

    def spy(group, recv, send, recv_counts, send_counts):
        sent.append((sum(send_counts) - send_counts[group.rank()]) * send.itemsize)
        return start(group, recv, send, recv_counts, send_counts)

    with mock.patch.object(transport, "all_to_all", spy):
        loss = model(**inputs).loss
        forward = sum(sent)
        loss.backward()
    return sw.all_reduce(torch.tensor([forward, sum(sent)]), group)


def _shares(group, family, changes, documents):
    group = dist.new_group()  # whose link has not been measured
    inputs = packed(documents) if documents else labelled(1, 4096)
    stock = tiny(family, num_hidden_layers=1, hidden_size=128, intermediate_size=256, **changes)
    slow = TYPICAL_CPU._replace(link=1e7)
    with mock.patch("seqweave.attention.probe._measure", return_value=slow):
        auto, serial = (
            bytes_sent(sw.parallelize(copy.deepcopy(stock), group, chunks=chunks), inputs, group)
            for chunks in ("auto", 1)
        )
    return (auto / serial).tolist()


ABOUT_256 = [231, 290, 204, 312, 260, 187, 275, 301, 222, 249, 330, 198, 266, 240, 283, 248]


@pytest.mark.parametrize(
    ("family", "heads", "changes", "documents", "limits"),
    [
        ("llama", (32, 2), {}, None, (0.25, 0.4)),
        ("mistral", (16, 4), {"sliding_window": 128}, None, (0.06, 0.08)),
        ("llama", (16, 4), {}, ABOUT_256, (0.12, 0.15)),
    ],
    ids=["grouped", "window", "packed"],
)
def test_share_of_the_serial_exchanges_bytes(ranks, family, heads, changes, documents, limits):
    changes = changes | {"num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    forward, both = ranks(4).run(_shares, family, changes, documents)[0]
    assert 0 < forward <= limits[0] and both <= limits[1]
