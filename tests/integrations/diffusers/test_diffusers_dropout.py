"""Dropout in a split diffusers model, against one process that is given the ranks' masks."""

import copy
from collections import defaultdict
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import seqweave as sw
from seqweave.sharded.tensor import local

models = pytest.importorskip("diffusers_models")
peft = pytest.importorskip("peft")
vaes = pytest.importorskip("test_diffusers_vae")


def _with_lora(make):
    model, inputs = models.build(make)
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    config = peft.LoraConfig(r=2, lora_dropout=0.5, init_lora_weights=False, target_modules=names)
    return peft.inject_adapter_in_model(config, model), inputs


def _dropouts(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Dropout) and m.p}


def _record_masks(model):
    """Each layer's masks in the forwards with gradients. An input of 0 counts as kept."""
    masks = defaultdict(list)

    def record(name, layer, args, output):
        if torch.is_grad_enabled():
            masks[name].append((local(output) != 0) | (local(args[0]) == 0))

    for name, layer in _dropouts(model).items():
        layer.register_forward_hook(partial(record, name))
    return masks


def _joined(parts, shape, text_first):
    """One process's mask. What every rank holds must have one mask, and shards their own."""
    if parts[0].shape == shape:
        assert all(torch.equal(part, parts[0]) for part in parts)
        return parts[0]
    dim = next(dim for dim, length in enumerate(shape) if parts[0].shape[dim] != length)
    if dim == 0:  # the tokens of both samples, flattened
        return torch.cat([part.unflatten(0, (2, -1)) for part in parts], 1).flatten(0, 1)
    text = (sum(part.shape[dim] for part in parts) - shape[dim]) // (len(parts) - 1)
    cuts = [x.tensor_split([text if text_first else x.shape[dim] - text], dim) for x in parts]
    texts, shards = zip(*(cut if text_first else cut[::-1] for cut in cuts), strict=True)
    assert all(torch.equal(mask, texts[0]) for mask in texts)
    assert not torch.equal(*(shard.flatten()[:40] for shard in shards[:2]))
    return torch.cat([texts[0], *shards] if text_first else [*shards, texts[0]], dim)


def _replay(reference, masks, group, text_first):
    ranks = [None] * group.size()
    dist.all_gather_object(ranks, dict(masks), group)

    def apply(name, layer, args, output):
        parts = [theirs[name].pop(0) for theirs in ranks]
        return 2 * args[0] * _joined(parts, output.shape, text_first)

    for name, layer in _dropouts(reference).items():
        layer.register_forward_hook(partial(apply, name))


def flux_as_much_text_as_a_shard():
    model, inputs = models.flux()
    short = {"hidden_states": inputs["hidden_states"][:, :10], "img_ids": inputs["img_ids"][:10]}
    return model, inputs | short


def _matches_one_process(group, make, check=True):
    reference, inputs = _with_lora(make)
    model = sw.parallelize(copy.deepcopy(reference), group, check=check)
    masks = _record_masks(model)
    torch.manual_seed(group.rank())
    got = models.forward(model, inputs)
    _replay(reference, masks, group, "flux" in make.__name__ or "qwen" in make.__name__)
    expected = models.forward(reference, inputs)
    models.assert_near(got, expected)
    for outputs in got, expected:
        models.loss_of(outputs).backward()
    models.assert_same_grads(model, reference, group)
    wholes = [x for calls in masks.values() for x in calls if x.numel() > 100 and not x.all()]
    assert len({mask.numpy().tobytes() for mask in wholes}) == len(wholes)


@pytest.mark.parametrize(
    "make",
    [
        flux_as_much_text_as_a_shard,
        models.flux2,
        models.wan,
        models.wan_per_token_timesteps,
        models.wan_vace,
        models.mochi,
        models.cosmos_controlled_per_frame,
        models.hunyuan_image_to_video,
        models.qwen_image,
        models.ltx2,
        models.pan2,
        models.helios,
        models.minimax_h3,
    ],
)
def test_lora_dropout_on_every_layer_with_ranks_seeded_apart(ranks, make):
    ranks(2).run(_matches_one_process, make)


def test_lora_dropout_without_the_check(ranks):
    ranks(2).run(_matches_one_process, models.flux, False)


def _two_steps(model, inputs):
    """Two forwards, of other lengths of text and image, before one backward."""
    torch.manual_seed(0)
    short = {name: inputs[name][:, :4] for name in ("hidden_states", "encoder_hidden_states")}
    short |= {name: inputs[name][:4] for name in ("img_ids", "txt_ids")}
    outputs = models.forward(model, inputs) + models.forward(model, inputs | short)
    models.loss_of(outputs).backward()
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    grads = [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]
    return outputs, grads, torch.rand(3)


def _reruns(group):
    stock, inputs = _with_lora(models.flux)
    plain = sw.parallelize(copy.deepcopy(stock), group)
    expected = _two_steps(plain, inputs)
    assert torch.equal(*sw.all_gather(expected[-1][None], 0, group))
    assert not torch.equal(models.forward(plain, inputs)[0], expected[0][0])
    for kind in CheckpointImpl:
        model = sw.parallelize(copy.deepcopy(stock), group)
        for block in *model.transformer_blocks, *model.single_transformer_blocks:
            for name in {"ff_context", "proj_mlp"} & set(block._modules):
                setattr(block, name, checkpoint_wrapper(getattr(block, name), kind))
        models.assert_near(_two_steps(model, inputs), expected)

    model = sw.parallelize(copy.deepcopy(stock), group)
    model.enable_gradient_checkpointing()
    for module in *model.transformer_blocks, *model.single_transformer_blocks, model:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    means = [sw.all_reduce(grad, group, op="mean") for grad in expected[1]]
    models.assert_near(_two_steps(model, inputs)[1], means)

    plain = sw.parallelize(copy.deepcopy(stock), group)
    with torch.autocast("cpu", torch.bfloat16):
        models.loss_of(models.forward(plain, inputs)).backward()
    assert all(p.grad is not None for p in plain.parameters() if p.requires_grad)


def test_checkpointing_and_fsdp_draw_the_same_masks_and_ranks_stay_in_step(ranks):
    ranks(2).run(_reruns)


def _compiled(group):
    torch._dynamo.reset()
    stock, inputs = _with_lora(models.flux)
    results = []
    for is_compiled in False, True:
        model = sw.parallelize(copy.deepcopy(stock), group)
        if is_compiled:
            model.single_transformer_blocks[0].proj_mlp.compile(fullgraph=True, backend="aot_eager")
            model.enable_gradient_checkpointing()
        torch.manual_seed(0)
        outputs = models.forward(model, inputs)
        models.loss_of(outputs).backward()
        sw.average_grads(model, group)
        results.append([outputs, [p.grad for p in model.parameters() if p.requires_grad]])
    models.assert_near(*results)


def test_a_compiled_layer_draws_the_same_masks(ranks):
    ranks(2).run(_compiled)


def _vae(group):
    vae = sw.parallelize(models.build(vaes.wan_2_1)[0], group)
    vae.post_quant_conv = nn.Sequential(nn.Dropout(0.5), vae.post_quant_conv)
    vae.decoder.mid_block.resnets[0].dropout.p = 0.5
    masks = _record_masks(vae)
    for rows in 1, 4:  # too few to split, and even shards
        masks.clear()
        torch.manual_seed(group.rank())
        video = vae.decode(torch.ones(1, 4, 1, rows, 4)).sample.detach()
        assert torch.equal(*sw.all_gather(video[None], 0, group))
    for name, is_whole in (
        ("post_quant_conv.0", True),
        ("decoder.mid_block.resnets.0.dropout", False),
    ):
        (mask,) = masks[name]
        assert torch.equal(*sw.all_gather(mask[None], 0, group)) == is_whole


def test_the_vae_has_one_mask_for_what_is_whole(ranks):
    ranks(2).run(_vae)


def _other_kinds(group):
    model, _, inputs = models.with_reference(group, models.wan)
    embedder, block = model.condition_embedder, model.blocks[1]
    embedder.text_embedder = nn.Sequential(nn.AlphaDropout(0.1), embedder.text_embedder)
    block.ffn = nn.Sequential(nn.Dropout1d(0.3), block.ffn)
    outputs = []
    for seed in 0, 1:
        torch.manual_seed(2 * seed + group.rank())
        outputs.append(models.forward(model, inputs)[0].detach())
        assert torch.equal(*sw.all_gather(outputs[-1][None], 0, group))
    assert not torch.equal(*outputs)


def test_other_kinds_of_dropout_give_all_ranks_one_result(ranks):
    ranks(2).run(_other_kinds)
