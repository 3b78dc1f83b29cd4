"""Parallelized language models under PEFT, DDP, FSDP2 and torch.compile; saved, copied, undone."""

import copy
import functools
import inspect

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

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
    tiny_config,
    token_ids,
)


def _peft(group):
    import peft

    def adapted(model, config):
        torch.manual_seed(1)
        return peft.get_peft_model(model, copy.deepcopy(config))

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False
    )
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    for config in lora, prompt:
        before = sw.parallelize(adapted(tiny(), config), group)
        after = adapted(sw.parallelize(tiny(), group), config)
        for model in before, after:
            if config is lora:
                model.gradient_checkpointing_enable()
            assert_same_step(model, adapted(tiny(), config), group, padded())

    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    activated = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5])
    for config, reason in (prefix, "cache"), (activated, "activated LoRA"):
        with pytest.raises(ValueError, match=reason):
            adapted(sw.parallelize(tiny(), group), config)(**labelled(1, 6))


def test_peft_before_or_after(ranks):
    pytest.importorskip("peft")
    ranks(2).run(_peft)


def _fsdp(model, group):
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    return model


def _data_parallel(group):
    for wrap in (
        lambda model: DistributedDataParallel(sw.parallelize(model, group)),
        lambda model: sw.parallelize(DistributedDataParallel(model), group),
        lambda model: _fsdp(sw.parallelize(model, group), group),
        lambda model: sw.parallelize(_fsdp(model, group), group),
    ):
        model, reference = tiny("mistral"), tiny("mistral")
        model.gradient_checkpointing_enable()
        model = wrap(model)
        for one in model, reference:
            (one(**padded()).loss + 2 * one(**packed([4, 9])).loss).backward()
        assert_same_gradients(model, reference)


def test_ddp_and_fsdp2_before_or_after(ranks):
    ranks(2).run(_data_parallel)


def _weights_loaded_later(group):
    with torch.device("meta"):
        model = tiny()
    sw.parallelize(model, group).to_empty(device="cpu")
    reference = tiny()
    model.load_state_dict(reference.state_dict())
    for name, buffer in reference.named_buffers():
        model.get_buffer(name).copy_(buffer)
    # The rehearsal now runs inside the first forward's autocast, and must leave it no stale casts.
    with torch.autocast("cpu", torch.bfloat16):
        losses = [one(**labelled(2, 11)).loss for one in (model, reference)]
    sum(losses).backward()
    assert model.training
    sw.average_grads(model, group)
    assert_same_gradients(model, reference, tolerance=0.1)


def test_weights_loaded_after_the_call(ranks):
    ranks(2).run(_weights_loaded_later)


def _compiled(group):
    model, reference = pair(group)
    compiled = torch.compile(model, backend="aot_eager")
    assert_same_step(compiled, reference, group, packed([4, 7]))
    torch.compiler.reset()


def test_compiled(ranks):
    ranks(2).run(_compiled)


def _others_are_unaffected(group, folder):
    config = tiny_config("llama")
    torch.manual_seed(0)
    model, sibling = (transformers.LlamaForCausalLM(config) for _ in range(2))
    sibling.load_state_dict(model.state_dict())
    settings = config.to_dict(), config._attn_implementation
    signature = inspect.signature(model.forward)
    sw.parallelize(model, group)
    assert model.config is config
    assert (config.to_dict(), config._attn_implementation) == settings
    assert inspect.signature(model.forward) == signature

    own = token_ids(1, 5 + group.rank())  # Any exchange would refuse these.
    expected = sibling(own, use_cache=True).logits
    model.save_pretrained(folder)  # Rank 0 writes.
    torch.distributed.barrier(group)
    assert "seqweave" not in (folder / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(loaded(own).logits, expected)

    wrapped = model.forward  # as accelerate does for mixed precision
    model.forward = functools.wraps(wrapped)(lambda *args, **kwargs: wrapped(*args, **kwargs))
    sw.unparallelize(model)
    assert_close(model(own, use_cache=True).logits, expected)
    assert all(vars(module).get("config", config) is config for module in model.modules())


def test_config_saving_and_undo(ranks, tmp_path):
    ranks(2).run(_others_are_unaffected, tmp_path)


def _copied(group):
    model, reference = pair(group)
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.model.norm.weight)
    sw.unparallelize(model)
    assert twin(**padded()).logits is None
    assert_same_step(twin, reference, group, padded())
    assert_same_step(sw.parallelize(twin, group, chunks=2), reference, group, padded())


def test_deep_copy_is_a_model_of_its_own(ranks):
    ranks(2).run(_copied)


def _randomness(group):
    model, _ = pair(group)
    before = torch.get_rng_state()
    model(**labelled(1, 9))
    assert torch.equal(torch.get_rng_state(), before)

    model, rerun = (sw.parallelize(tiny("gpt2"), group) for _ in range(2))
    rerun.gradient_checkpointing_enable()
    for module in model, rerun:
        module.lm_head = torch.nn.Sequential(torch.nn.Dropout(0.1), module.lm_head)
        torch.manual_seed(0)
        first, second = (module(**labelled(1, 9)).loss for _ in range(2))
        assert first != second
        (first + second).backward()
        states = sw.all_gather(torch.get_rng_state()[None], 0, group)
        assert torch.equal(*states)
    for ours, theirs in zip(model.parameters(), rerun.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    model.transformer.h[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(**labelled(1, 9))
    assert torch.equal(torch.get_rng_state(), states[0])

    from transformers.integrations.neftune import activate_neftune

    model, ids = sw.parallelize(tiny(), group), token_ids(2, 40)
    activate_neftune(model, 5.0)
    embedding = model.get_input_embeddings()
    for _ in "on plain rows", "and beside a hook":
        noise = model(ids, output_hidden_states=True).hidden_states[0] - embedding.weight[ids]
        assert noise.abs().max().item() == pytest.approx(5 / (40 * 24) ** 0.5, rel=0.02)
        assert not torch.allclose(*noise.chunk(2, 1), atol=1e-3)
        assert embedding.neftune_noise_alpha == 5.0
        embedding.register_forward_hook(lambda *_: None)


def test_dropout_and_neftune_keep_the_ranks_in_step(ranks):
    ranks(2).run(_randomness)


def _bare_config(group):
    model = sw.parallelize(tiny(auto=transformers.AutoModel), group)
    output = model(token_ids(1, 8))[0]
    twin = transformers.AutoModel.from_config(model.config)
    twin.load_state_dict(model.state_dict())
    torch.testing.assert_close(output, twin(token_ids(1, 8))[0], rtol=0, atol=1e-4)


def test_a_bare_decoders_config_builds_a_stock_model(ranks):
    ranks(2).run(_bare_config)
