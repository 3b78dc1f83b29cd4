"""Tiny diffusers pipelines. Each maker gives a pipeline and a function that runs such a one."""

import contextlib
import functools
from unittest import mock

import diffusers
import torch
from torch.distributed.device_mesh import init_device_mesh

import diffusers_models as models
from seqweave.integrations.diffusers import guidance
from test_diffusers_vae import wan_2_1

STEPS = 4
NO_TEXT_ENCODER = {"tokenizer": None, "text_encoder": None}


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape)


def _model(make):
    return models.build(make)[0].eval()


def _prompts(batch, tokens=5, width=8):
    text = torch.randn(2, batch, tokens, width, generator=torch.Generator().manual_seed(1))
    return {"prompt_embeds": text[0], "negative_prompt_embeds": text[1]}


def _with_runner(pipe, **defaults):
    diffusers.logging.set_verbosity_error()
    pipe.set_progress_bar_config(disable=True)

    def run(pipe, **keywords):
        common = {"num_inference_steps": STEPS, "output_type": "latent", "return_dict": False}
        return pipe(**common | defaults | keywords, generator=torch.Generator().manual_seed(2))[0]

    return pipe, run


def wan_transformer(sign=1):
    model = _model(models.wan)
    model.proj_out.weight.data *= sign
    return model


def wan(batch=1, two_transformers=False):
    second = {"transformer_2": wan_transformer(-1), "boundary_ratio": 0.6}
    pipe = diffusers.WanPipeline(
        **NO_TEXT_ENCODER,
        transformer=wan_transformer(),
        vae=_model(wan_2_1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **(second if two_transformers else {}),
    )
    return _with_runner(pipe, **_prompts(batch), height=48, width=16, num_frames=5)


def ltx(batch=1):
    pipe = diffusers.LTXPipeline(
        **NO_TEXT_ENCODER,
        transformer=_model(models.ltx),
        vae=None,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    masks = {
        "prompt_attention_mask": torch.ones(batch, 5),
        "negative_prompt_attention_mask": (torch.arange(5) < 2).float().expand(batch, -1),
    }
    return _with_runner(pipe, **_prompts(batch), **masks, height=96, width=32, num_frames=17)


def cogvideox():
    def make():
        sizes = {"sample_width": 4, "sample_height": 4, "sample_frames": 5}
        return diffusers.CogVideoXTransformer3DModel(
            2, 16, 4, 4, time_embed_dim=4, text_embed_dim=8, num_layers=1, **sizes,
            max_text_seq_length=5, use_rotary_positional_embeddings=True,
        ), None  # fmt: skip

    pipe = diffusers.CogVideoXPipeline(
        **NO_TEXT_ENCODER,
        transformer=_model(make),
        vae=None,
        scheduler=diffusers.CogVideoXDDIMScheduler(),
    )
    return _with_runner(pipe, **_prompts(1), height=32, width=32, num_frames=5)


def _pooled(width):
    prompts = _prompts(1, 1, width)
    return {key.replace("prompt", "pooled_prompt"): x[:, 0] for key, x in prompts.items()}


def sd3():
    def make():
        return diffusers.SD3Transformer2DModel(
            4, 2, 4, 2, 4, 2, joint_attention_dim=8, caption_projection_dim=8,
            pooled_projection_dim=6, out_channels=4,
        ), None  # fmt: skip

    absent = {f"{key}{n}": None for key in NO_TEXT_ENCODER for n in ("", "_2", "_3")}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.StableDiffusion3Pipeline(_model(make), scheduler, None, **absent)
    return _with_runner(pipe, **_prompts(1), **_pooled(6), height=32, width=32)


def flux():
    pipe = diffusers.FluxPipeline(
        **NO_TEXT_ENCODER,
        tokenizer_2=None,
        text_encoder_2=None,
        transformer=_model(models.flux),
        vae=None,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    return _with_runner(pipe, **_prompts(1), **_pooled(6), true_cfg_scale=3, height=48, width=48)


def qwen_image():
    def make():
        return diffusers.QwenImageTransformer2DModel(
            **models.HEADS, in_channels=4, out_channels=1, joint_attention_dim=8,
            axes_dims_rope=(4, 4, 4),
        ), None  # fmt: skip

    pipe = diffusers.QwenImagePipeline(
        **NO_TEXT_ENCODER,
        transformer=_model(make),
        vae=None,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    prompts = _prompts(1) | {"negative_prompt_embeds": _prompts(1, 3)["negative_prompt_embeds"]}
    masks = {f"{key}_mask": torch.ones(x.shape[:2]) for key, x in prompts.items()}
    return _with_runner(pipe, **prompts, **masks, height=48, width=48)


def pixart():
    def make():
        return diffusers.PixArtTransformer2DModel(
            2, 4, num_layers=1, cross_attention_dim=8, sample_size=4, caption_channels=8
        ), None

    pipe = diffusers.PixArtAlphaPipeline(None, None, None, _model(make), diffusers.DDIMScheduler())
    masks = {f"{x}prompt_attention_mask": torch.ones(1, 5) for x in ("", "negative_")}
    return _with_runner(
        pipe, **_prompts(1), **masks, negative_prompt=None, use_resolution_binning=False
    )


def modular_wan():
    """With no transformer yet."""
    diffusers.logging.set_verbosity_error()
    pipe = diffusers.WanBlocks().sub_blocks["denoise"].init_pipeline()
    pipe.update_components(scheduler=diffusers.UniPCMultistepScheduler())
    pipe.vae = _model(wan_2_1)  # The blocks read its latents' width.
    diffusers.modular_pipelines.insert_step_callback(pipe)
    pipe.set_progress_bar_config(disable=True)

    def run(pipe, **keywords):
        sizes = {"height": 48, "width": 16, "num_frames": 5, "num_inference_steps": STEPS}
        generator = torch.Generator().manual_seed(2)
        return pipe(**_prompts(1), **sizes, **keywords, generator=generator, output="latents")

    return pipe, run


@contextlib.contextmanager
def counting_samples(*transformers):
    """The batch size of each guidance pass that runs on this rank's lane."""
    seen, run = [], guidance._Diversion.run

    def note(diversion, inputs):
        output = run(diversion, inputs)
        if diversion.model in transformers:
            seen.append(len(output[0]))
        return output

    # Not a hook, whose list would be state that the passes share.
    with mock.patch.object(guidance._Diversion, "run", note):
        yield seen
