"""A parallelized transformer among adapters, wrappers, checkpointing and the compiler."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import seqweave as sw
from seqweave.integrations.diffusers import wan

models = pytest.importorskip("diffusers_models")
peft = pytest.importorskip("peft")


def _shorter(inputs):
    x = inputs["hidden_states"]
    if x.ndim == 5:
        return inputs | {"hidden_states": x[:, :, :2, :, :4]}
    return inputs | {"hidden_states": x[:, :4], "img_ids": inputs["img_ids"][:4]}


def _two_lengths(model, inputs):
    return models.forward(model, inputs) + models.forward(model, _shorter(inputs))


def _rerun_after_other_lengths(group):
    for make in models.wan, models.flux, models.hunyuan_image_to_video:
        model, reference, inputs = models.with_reference(group, make)
        model.enable_gradient_checkpointing()
        models.assert_same_step(model, reference, inputs, group, _two_lengths)

    for kind in CheckpointImpl:
        model, reference, inputs = models.with_reference(group, models.wan)
        for index, block in enumerate(model.blocks):
            model.blocks[index] = checkpoint_wrapper(block, kind)
        models.assert_same_step(model, reference, inputs, group, _two_lengths)


def test_checkpointing_reruns_a_block_after_forwards_of_other_lengths(ranks):
    ranks(3).run(_rerun_after_other_lengths)


def _add_lora(model, **config):
    torch.manual_seed(1)
    targets = config.pop("targets", ["to_q", "to_v", "to_out.0", "proj_out"])
    lora = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=targets, **config)
    return peft.get_peft_model(model, lora)


def _lora(group):
    saved = {"targets": ["to_q"], "modules_to_save": ["proj_out", "norm_k"]}
    for make, config in (models.wan, {}), (models.wan, saved), (models.flux, {}):
        model, reference, inputs = models.with_reference(group, make)
        models.forward(model, inputs)
        after = _add_lora(model, **config)
        reference = _add_lora(reference, **config)
        before = sw.parallelize(copy.deepcopy(reference), group)
        for adapted in before, after:
            models.assert_same_step(adapted, reference, inputs, group)
        merged = [models.forward(m.merge_and_unload(), inputs) for m in (after, reference)]
        models.assert_near(*merged)


def test_lora_added_before_or_after_and_merged(ranks):
    ranks(2).run(_lora)


def _sgd_step(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for inputs in batches:
        (models.loss_of(_two_lengths(model, inputs)) / len(batches)).backward()
    optimizer.step()


def _data_and_sequence_parallel(group, wrapper):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "sequence"))
    reference, inputs = models.build(models.wan)
    _add_lora(reference)
    reference.enable_gradient_checkpointing()
    model, start = copy.deepcopy(reference), copy.deepcopy(reference)
    batches = [inputs, models.wan_inputs(frames=3)]

    if wrapper == "fsdp after":
        sw.parallelize(model, mesh["sequence"])
    if wrapper == "ddp":
        wrapped = sw.parallelize(torch.nn.parallel.DistributedDataParallel(model), mesh["sequence"])
    else:
        for module in *model.blocks, model:
            wrapped = fully_shard(module, mesh=init_device_mesh("cpu", (4,)))
    if wrapper == "fsdp before":
        sw.parallelize(model, mesh["sequence"])

    _sgd_step(wrapped, [batches[mesh["data"].get_local_rank()]])
    _sgd_step(reference, batches)
    triples = zip(model.named_parameters(), reference.parameters(), start.parameters(), strict=True)
    for (name, got), expected, old in triples:
        got = got if wrapper == "ddp" else got.full_tensor()
        assert torch.equal(expected, old) != expected.requires_grad
        models.assert_near(got - old, expected - old, name)


@pytest.mark.parametrize("wrapper", ["fsdp before", "fsdp after", "ddp"])
def test_one_sgd_step_on_2_data_by_2_sequence_ranks(ranks, wrapper):
    ranks(4).run(_data_and_sequence_parallel, wrapper)


def _compiled_blocks(group, make, backend, run):
    torch._dynamo.reset()
    model, reference, inputs = models.with_reference(group, make)
    for module in model, reference:  # The stock one must not get the other's graphs.
        module.compile_repeated_blocks(fullgraph=True, backend=backend)
    model.enable_gradient_checkpointing()
    models.assert_same_step(model, reference, inputs, group, run)


def test_compiled_blocks_with_fused_attention_at_two_lengths(ranks):
    ranks(2).run(_compiled_blocks, models.wan, "eager", _two_lengths)


def test_compiled_blocks_with_a_stock_processor(ranks):
    ranks(2).run(_compiled_blocks, models.flux_key_mask, "aot_eager", models.forward)


def _compiled_model(group):
    torch._dynamo.reset()
    # Mochi's processor breaks the graph between its calls to SDPA.
    model, reference, inputs = models.with_reference(group, models.mochi)
    model = torch.compile(model, backend="eager")
    models.assert_same_step(model, reference, inputs, group)
    with pytest.raises(ValueError, match="disagree on timestep"):
        model(**inputs | {"timestep": inputs["timestep"] + group.rank()})


def test_compiled_model_is_still_checked(ranks):
    ranks(2).run(_compiled_model)


def _fusion(group):
    model, reference, inputs = models.with_reference(group, models.wan)
    made = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wan, "NormRope", lambda *args: made.append(args) or sw.NormRope(*args))
        models.forward(model, inputs)
        assert len(made) == 2
        for module in model, reference:
            module.blocks[0].attn1.norm_q.register_forward_hook(lambda *args: 2 * args[-1])
        models.assert_same_step(model, reference, inputs, group)
        assert len(made) == 3


def test_wan_fuses_norm_and_rope_unless_that_would_skip_a_hook(ranks):
    ranks(2).run(_fusion)


@torch.no_grad()
def _half_precision(group):
    for make in models.wan, models.flux:
        model, reference, inputs = models.with_reference(group, make)
        exact = models.forward(reference, inputs)[0]
        with torch.autocast("cpu", torch.bfloat16):
            got, expected = (models.forward(module, inputs)[0] for module in (model, reference))
        assert got.dtype == expected.dtype
        assert (got - exact).norm() < 1.5 * (expected - exact).norm()


def test_autocast_is_as_accurate_as_in_one_process(ranks):
    ranks(2).run(_half_precision)
