"""token_scores against the whole logits of one process."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import seqweave as sw  # noqa: E402
from language_models import (  # noqa: E402
    assert_close,
    assert_same_gradients,
    labelled,
    linear_inputs,
    packed,
    padded,
    pair,
    tiny,
)
from seqweave.integrations.transformers import token_scores  # noqa: E402
from seqweave.sharded.tensor import local  # noqa: E402


@contextmanager
def saved_bytes(model):
    """Gives the size of each storage that autograd keeps, weights aside."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    sizes, alive = {}, []

    def note(tensor):
        storage = tensor.untyped_storage()
        alive.append(storage)  # or its address could be used again
        if storage.data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


def assert_same_scores(model, reference, group, batch, slice_tokens=5):
    inputs = dict(batch)
    targets = F.pad(inputs.pop("labels")[:, 1:], (0, 1), value=-100)
    ours = token_scores(model, targets, temperature=0.7, slice_tokens=slice_tokens, **inputs)
    logits = reference(**inputs).logits[:, -targets.shape[1] :]
    predicted = torch.distributions.Categorical(logits=logits / 0.7)
    theirs = [predicted.log_prob(targets.clamp(min=0)), predicted.entropy()]
    theirs = torch.stack(theirs) * (targets != -100)
    assert_close(torch.stack(ours), theirs)
    weights = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(1))
    for scores in torch.stack(ours), theirs:
        (scores * weights).sum().backward()
    if group is not None:
        sw.average_grads(model, group)
    assert_same_gradients(model, reference)


def _heads_and_batches(group):
    for family, changes in (
        ("gemma2", {}),  # soft-caps its logits
        ("granite", {"logits_scaling": 3.0}),
        ("mixtral", {}),
    ):
        assert_same_scores(*pair(group, family, **changes), group, padded())
    model, reference = pair(group, max_position_embeddings=256)
    for batch in packed([3, 6, 2], [5, 6]), labelled(2, 2):
        assert_same_scores(model, reference, group, batch)
    positions = []
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: positions.append(kwargs["position_ids"]), with_kwargs=True
    )
    assert_same_scores(model, reference, group, labelled(1, 250), slice_tokens=50)
    return group is not None and bool((local(positions[0]).diff() != 1).any())


def test_one_process():
    _heads_and_batches(None)


def test_three_ranks(ranks):
    assert any(ranks(3).run(_heads_and_batches))  # The long batch was reordered.


def _wrappers(group):
    for config in (
        peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ):
        model, reference = (peft.get_peft_model(tiny(), config) for _ in range(2))
        model = DistributedDataParallel(sw.parallelize(model, group), process_group=group)
        assert_same_scores(model, reference, None, labelled(2, 9))
    model, reference = pair(group)
    model.gradient_checkpointing_enable()
    for module in *model.model.layers, model.lm_head, model:
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    assert_same_scores(model, reference, None, labelled(1, 11))


def test_through_peft_ddp_and_fsdp(ranks):
    ranks(2).run(_wrappers)


def _norm_with_head(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    for reshards in True, False:
        model, reference = pair(group)
        for unit in *model.model.layers, [model.model.norm, model.lm_head], model:
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshards)
        for _ in range(2):
            assert_same_scores(model, reference, None, labelled(1, 23))


def test_with_fsdp_that_keeps_the_last_norm_with_the_head(ranks):
    ranks(2).run(_norm_with_head)


def _hooked_head(group):
    model, reference = pair(group)
    for one in model, reference:
        one.lm_head.register_forward_hook(lambda _, args, x: x * torch.arange(x.shape[1])[:, None])
    assert_same_scores(model, reference, group, labelled(2, 11))


def test_a_hook_on_the_head_sees_all_tokens(ranks):
    _hooked_head(None)
    ranks(2).run(_hooked_head)


def _memory_and_bad_calls(group):
    model, ids = sw.parallelize(tiny(vocab_size=8192), group), labelled(1, 40)["input_ids"]
    with saved_bytes(model) as saved, linear_inputs() as seen:
        token_scores(model, ids, slice_tokens=5, input_ids=ids)
    rows = [x.shape[1] for weight, calls in seen.items() if len(weight) == 8192 for x, _ in calls]
    assert [n for n in rows if n > 1] == [5] * 4
    assert sum(saved.values()) < 20 * 8192 * 4  # the size of this rank's logits

    for targets, keywords, reason in (
        (ids + group.rank(), {}, "ranks disagree"),
        (ids, {"temperature": 1.0 + group.rank()}, "ranks disagree"),
        (ids.index_fill(1, torch.tensor(0), 8192), {}, "reach 8192"),
        (ids[:, 1:], {}, "must be"),
        (ids, {"temperature": 0.0}, "must be positive"),
        (ids, {"labels": ids}, "takes no labels"),
    ):
        with pytest.raises(ValueError, match=reason):
            token_scores(model, targets, input_ids=ids, **keywords)
    assert model(ids).logits.shape == (1, 40, 8192)


def test_logits_are_held_in_slices_and_bad_calls_raise_everywhere(ranks):
    ranks(2).run(_memory_and_bad_calls)
