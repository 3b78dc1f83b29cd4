"""What holds round every split forward: generators, interrupts, adapters and weights."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.checkpoint import checkpoint

import seqweave as sw

models = pytest.importorskip("diffusers_models")
language = pytest.importorskip("language_models")
vaes = pytest.importorskip("test_diffusers_vae")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def _is_shared(x, group):
    return torch.equal(*sw.all_gather(x.detach()[None], 0, group))


def _interrupt(*_):
    torch.rand(3)
    raise KeyboardInterrupt


def _interrupted(layer, run):
    before, hook = torch.get_rng_state(), layer.register_forward_hook(_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run()
    hook.remove()
    assert torch.equal(torch.get_rng_state(), before)


def _interrupts(group):
    for is_compiled in False, True:
        model, reference, inputs = models.with_reference(group, models.wan)
        if is_compiled:
            sw.unparallelize(model).compile(backend="eager")
            sw.parallelize(model, group)
        with torch.compiler.set_stance("force_eager"):
            _interrupted(model.blocks[0], partial(model, **inputs))
            with pytest.raises(ValueError, match="call a parallelized model as"):
                model.forward(**inputs)
            models.assert_same_step(model, reference, inputs, group)

    vae, reference, _ = models.with_reference(group, vaes.wan_2_1)
    latents = torch.randn(1, 4, 1, 3, 2)
    _interrupted(vae.decoder.mid_block, partial(vae.decode, latents))
    models.assert_near(vae.decoder.conv_in(latents), reference.decoder.conv_in(latents))

    pipe = sw.parallelize(vaes._pipeline(), group)
    _interrupted(pipe.transformer.blocks[0], partial(vaes._generate, pipe))

    model, reference = language.pair(group)
    _interrupted(model.lm_head, partial(model, **language.labelled(1, 9)))
    language.assert_same_step(model, reference, group, language.labelled(1, 9))


def test_an_interrupt_leaves_nothing_behind(ranks):
    ranks(2).run(_interrupts)


def _record_masks(*layers):
    masks = {}
    for layer in layers:
        layer.register_forward_hook(lambda m, args, output: masks.update({m: output == 0}))
    return masks


def _whole_parts_of_language_models(group):
    vision = transformers.CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
        attention_dropout=0.5,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=language.tiny_config("llama"), image_token_index=63
    )
    torch.manual_seed(0)
    model, features = transformers.LlavaForConditionalGeneration(config), []
    ids, pixels = language.token_ids(1, 10), torch.randn(1, 3, 8, 8)
    ids[0, 2:6] = 63
    model.lm_head = nn.Sequential(nn.Dropout(0.5), model.lm_head)
    sw.parallelize(model, group)
    masks = _record_masks(model.lm_head[0])
    model.model.multi_modal_projector.register_forward_hook(lambda *call: features.append(call[-1]))
    for seed in 0, group.rank():
        torch.manual_seed(seed)
        model(input_ids=ids, pixel_values=pixels, labels=ids)
        assert _is_shared(features[-1], group)
        assert not torch.equal(*sw.whole(masks[model.lm_head[0]]).chunk(2, 1))

    model = language.tiny(auto=transformers.AutoModelForTokenClassification, classifier_dropout=0.5)
    sw.parallelize(model, group)
    torch.manual_seed(group.rank())
    assert _is_shared(model(input_ids=ids).logits, group)


def test_a_vision_tower_and_a_classifier_get_one_mask(ranks):
    ranks(2).run(_whole_parts_of_language_models)


def _adapters(group):
    config = partial(peft.LoraConfig, r=2, init_lora_weights=False)
    stock, inputs = models.build(models.wan)
    for name in "ab":
        stock.add_adapter(config(target_modules=["to_q"]), name)
    for message, change in {
        "whether adapters are disabled": lambda model: model.disable_lora(),
        "adapter scales": lambda model: model.set_adapters("b", 0.5),
        "active adapters": lambda model: model.set_adapters("a"),
        "merged adapters": lambda model: model.fuse_lora(),
    }.items():
        model = sw.parallelize(copy.deepcopy(stock), group)
        for ranks_changed in 1, 2:
            if group.rank() == ranks_changed - 1:
                change(model)
            with torch.no_grad():
                if ranks_changed == 2:
                    model(**inputs)
                    continue
                with pytest.raises(ValueError, match=f"disagree on {message}"):
                    model(**inputs)

    model = sw.parallelize(peft.get_peft_model(language.tiny(), config()), group)
    with torch.no_grad(), pytest.raises(ValueError, match="disagree on whether adapters are"):
        if group.rank():
            with model.disable_adapter():
                model(**language.labelled(1, 9))
        else:
            model(**language.labelled(1, 9))


def test_adapters_that_differ_raise_on_every_rank(ranks):
    ranks(2).run(_adapters)


def _weights(group):
    model, reference, inputs = models.with_reference(group, models.wan)
    model.proj_out.bias.data += group.rank()
    with pytest.raises(ValueError, match=r"disagree on 1 weights, such as proj_out\.bias"):
        model(**inputs)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
    models.assert_near(models.forward(wrapped, inputs), models.forward(reference, inputs))

    torch.manual_seed(group.rank())
    model.add_adapter(peft.LoraConfig(target_modules=["to_q"]))
    with pytest.raises(ValueError, match=r"such as .*lora_A"):
        model(**inputs)

    model = sw.parallelize(copy.deepcopy(reference), group)
    for index, block in enumerate(model.blocks):  # Its shards pass for plain parameters.
        options = {"device_id": torch.device("cpu"), "use_orig_params": bool(index)}
        model.blocks[index] = FullyShardedDataParallel(block, group, **options)
    with torch.no_grad():
        models.assert_near(models.forward(model, inputs), models.forward(reference, inputs))


def test_weights_that_differ_raise_but_shards_do_not(ranks):
    ranks(2).run(_weights)


def _checkpointed_vae(group, kinds, reentrant):
    vae, reference, _ = models.with_reference(group, vaes.wan_2_1)
    for layer in (*vae.encoder.modules(), *vae.decoder.modules()):
        if type(layer).__name__ in kinds:
            layer._call_impl = partial(checkpoint, layer._call_impl, use_reentrant=reentrant)

    def run(model, latents):
        # Even shards, a frame that stays whole and is as high as one of them, and uneven shards.
        videos = [model.decode(latents[..., :rows, :]).sample for rows in (2, 1, 3)]
        return [*videos, model.encode(videos[-1]).latent_dist.parameters]

    models.assert_same_step(vae, reference, torch.randn(1, 4, 1, 3, 2), group, run)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "kinds", [("WanCausalConv3d", "Conv2d"), ("WanAttentionBlock", "Sequential")]
)
def test_checkpointing_anywhere_in_the_vae(ranks, kinds, reentrant):
    ranks(2).run(_checkpointed_vae, kinds, reentrant)
