"""Models with recurrent and convolution layers give one process's loss and gradients."""

import copy
import sys
import threading
from functools import partial
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers

transformers = pytest.importorskip("transformers")

import seqweave as sw  # noqa: E402
from hybrid_models import HYBRIDS, hybrid  # noqa: E402
from language_models import (  # noqa: E402
    Before,
    assert_close,
    assert_same_gradients,
    assert_same_step,
    labelled,
    packed,
    padded,
    token_ids,
)
from seqweave.integrations.transformers import decoder, token_scores  # noqa: E402
from seqweave.integrations.transformers.layout import TokenLayout  # noqa: E402
from stand_in_gpu import trusting_rehearsals  # noqa: E402

# On 3 ranks of 5 tokens: a document over all ranks, ones shorter than a convolution, and an edge
# that is a rank's too.
DOCUMENTS = [2, 12, 1], [5, 4, 6]


def twins(group, family, **changes):
    return sw.parallelize(hybrid(family, **changes), group), hybrid(family, **changes)


def assert_documents_run_alone(model, reference, group, samples, inputs=None, output="logits"):
    batch = packed(*samples)
    ids = batch["input_ids"]
    ours = model(ids, **inputs or {"position_ids": batch["position_ids"]})[output]
    theirs = torch.cat(
        [
            torch.cat([reference(document[None])[output] for document in row.split(lengths)], 1)
            for row, lengths in zip(ids, samples, strict=True)
        ]
    )
    assert_close(ours, theirs)
    for result in ours, theirs:
        F.cross_entropy(result.mT, ids % result.shape[-1]).backward()
    sw.average_grads(model, group)
    assert_same_gradients(model, reference)


def _family(group, family):
    model, reference = twins(group, family)
    for inputs in labelled(2, 17), padded():
        assert_same_step(model, reference, group, inputs)
    model.gradient_checkpointing_enable()
    assert_documents_run_alone(model, reference, group, DOCUMENTS)


@pytest.mark.parametrize("family", HYBRIDS)
def test_plain_padded_packed_and_checkpointed(ranks, family):
    ranks(3).run(_family, family)


def _generation_and_scores(group):
    for family in "qwen3_5_text", "mamba":
        model, reference = (x.eval() for x in twins(group, family, use_cache=True))
        prompts = {"input_ids": token_ids(2, 7), "max_new_tokens": 5, "output_logits": True}
        ours, theirs = (
            x.generate(**prompts, return_dict_in_generate=True) for x in (model, reference)
        )
        assert torch.equal(ours.sequences, theirs.sequences)
        assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))

        ids, targets = token_ids(2, 11), token_ids(2, 11, seed=1)
        ours = token_scores(model, targets, input_ids=ids, slice_tokens=4).log_probs
        theirs = -F.cross_entropy(reference(ids).logits.mT, targets, reduction="none")
        assert_close(ours, theirs)
        (ours.sum() + theirs.sum()).backward()
        sw.average_grads(model, group)
        assert_same_gradients(model, reference)


def test_cached_generation_and_token_scores(ranks):
    ranks(3).run(_generation_and_scores)


def _orders(group):
    order = sw.Order((3, 1, 4, 2, 1, 4), (0, 1, 2, 0, 2, 1))
    for family in "qwen3_5_text", "bamba", "jamba":
        model, reference = twins(group, family)
        with mock.patch.object(decoder, "choose_layout", return_value=TokenLayout.of(order, group)):
            assert_same_step(model, reference, group, padded(15))
            assert_documents_run_alone(model, reference, group, DOCUMENTS)


def test_several_runs_a_rank(ranks):
    ranks(3).run(_orders)


def _other_inputs(group):
    model, reference = twins(group, "bamba")
    one_token_each = labelled(2, 3) | {"attention_mask": torch.tensor([[0, 1, 1], [1, 1, 1]])}
    one_token_each["labels"] = one_token_each["labels"].index_fill(1, torch.tensor(1), -100)
    for inputs in one_token_each, labelled(1, 2):
        assert_same_step(model, reference, group, inputs)
    edges = {"cu_seq_lens_q": torch.tensor([0, 2, 14, 15, 20, 24, 30])}
    edges["position_ids"] = packed(*DOCUMENTS)["position_ids"]
    assert_documents_run_alone(model, reference, group, DOCUMENTS, edges)

    model, reference = twins(group, "mamba2", auto=transformers.AutoModel)
    numbers = {"seq_idx": (packed(*DOCUMENTS)["position_ids"] == 0).cumsum(1)}
    assert_documents_run_alone(model, reference, group, DOCUMENTS, numbers, "last_hidden_state")


def test_short_shards_and_other_marks_of_documents(ranks):
    ranks(3).run(_other_inputs)


def _checkpointing(group):
    for by_torch in False, True:
        model, reference = twins(group, "jamba")
        model = copy.deepcopy(model)
        if by_torch:
            layers, reentrant = model.model.layers, wrappers.CheckpointImpl.REENTRANT
            layers[0] = wrappers.checkpoint_wrapper(layers[0], reentrant)
        else:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        for module in model, reference:  # Each layer must rerun with its own forward's layout.
            (module(**labelled(1, 9)).loss + module(**padded()).loss).backward()
        sw.average_grads(model, group)
        assert_same_gradients(model, reference)


def test_two_forwards_before_a_checkpointed_backward(ranks):
    ranks(3).run(_checkpointing)


def _fused(group):
    for family, name in (
        ("mamba", "mamba_inner_fn"),
        ("mamba2", "mamba2_split_conv1d_scan_combined"),
    ):
        model, reference = twins(group, family)
        expected = reference(**labelled(1, 9)).loss
        fused = mock.Mock(return_value=torch.zeros(1, 9, 24))
        with mock.patch.object(sys.modules[type(model).__module__], name, fused):
            assert_close(model(**labelled(1, 9)).loss, expected)
            fused.assert_not_called()
            reference(**labelled(1, 9))
            fused.assert_called()


def test_fused_kernels_give_way_only_in_a_split_model(ranks):
    ranks(3).run(_fused)


def _hub_kernels(group):
    model, reference = twins(group, "qwen3_5_text")
    mixer = model.model.layers[0].linear_attn
    # These are the three things that kernelize does: reset a layer, or replace a function or it.
    del mixer.forward
    scan, lengths = mixer._kernel_funcs["chunk_gated_delta_rule"], []

    def hub_scan(self, q, *args, **kwargs):
        lengths.append(q.shape[1])
        return type(self).forward(self, q, *args, **kwargs)

    scan.forward = MethodType(hub_scan, scan)
    assert_same_step(model, reference, group, labelled(1, 9))
    assert lengths == [3]

    for one in model, reference:
        one.model.layers[0].linear_attn.forward = lambda hidden_states, **_: hidden_states.cumsum(1)
    with pytest.warns(match="ran without causal_conv1d_fn and torch_chunk_gated"):
        assert_same_step(model, reference, group, labelled(1, 9))


def test_hub_kernels_do_the_local_work_or_fall_back(ranks):
    pytest.importorskip("kernels")
    ranks(3).run(_hub_kernels)


def _kernels_and_documents(group):
    model, reference = twins(group, "qwen3_5_text")
    scan, calls = model.model.layers[0].linear_attn._kernel_funcs["chunk_gated_delta_rule"], []
    stock = partial(type(scan).forward, scan)

    def ignoring(self, *args, **kwargs):
        return stock(*args, **kwargs | {"cu_seqlens": None})

    def packing(self, q, k, v, g, beta, cu_seqlens=None, **kwargs):
        calls.append(cu_seqlens is not None)
        lengths = [q.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        documents = zip(*(x.split(lengths, 1) for x in (q, k, v, g, beta)), strict=True)
        outs, states = zip(*(stock(*x, **kwargs) for x in documents), strict=True)
        return torch.cat(outs, 1), None if states[0] is None else torch.cat(states)

    for kernel in ignoring, packing:
        scan.forward = MethodType(kernel, scan)
        assert_documents_run_alone(model, reference, group, DOCUMENTS)
    return any(calls)


def test_only_a_kernel_that_names_the_boundaries_gets_several_documents(ranks):
    pytest.importorskip("kernels")
    assert ranks(3).run(_kernels_and_documents) == [True, True, True]


def _others_stay_stock(group):
    model, reference = twins(group, "bamba")
    source = vars(sys.modules[type(model).__module__])
    before, ids = dict(source), token_ids(1, 9)
    expected, meanwhile = reference(ids).logits, []

    def run_reference(*_):
        thread = threading.Thread(target=lambda: meanwhile.append(reference(ids).logits))
        thread.start()
        thread.join()

    mixer, states = model.model.layers[0].mamba, torch.randn(1, 5, 24)
    with mixer.in_proj.register_forward_hook(run_reference):
        model(ids)
    assert torch.equal(meanwhile[0], expected)
    assert all(source[name] is value for name, value in before.items())
    assert torch.equal(mixer(states), reference.model.layers[0].mamba(states))
    assert torch.equal(sw.unparallelize(model)(ids).logits, expected)
    assert "forward" not in vars(mixer)


def test_everything_outside_a_split_forward_is_stock(ranks):
    ranks(3).run(_others_stay_stock)


def _mixing_inside_a_mixer(group):
    for name in "in_proj", "out_proj":
        models = twins(group, "lfm2")
        for model in models:
            mixer = model.model.layers[0].conv
            setattr(mixer, name, Before(getattr(mixer, name), lambda x: x + x.cumsum(1)))
        assert_same_step(*models, group, labelled(1, 10))


def test_added_mixing_in_a_recurrent_layer(ranks):
    ranks(3).run(_mixing_inside_a_mixer)


def _on_gpus(group, dtype, device="cuda"):
    from test_gpu_models import assert_same_step

    for family in "qwen3_5_text", "bamba", "jamba":
        with trusting_rehearsals():
            model = sw.parallelize(hybrid(family, num_experts=1).to(device, dtype), group)
        reference = hybrid(family, num_experts=1).to(device, dtype)
        assert_same_step(group, model, reference, padded(), "loss")
        model.gradient_checkpointing_enable()
        assert_same_step(group, model, reference, labelled(2, 15), "loss")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_hybrids_on_gpus(cuda_ranks, dtype):
    cuda_ranks(2).run(_on_gpus, dtype)
