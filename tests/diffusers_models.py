"""Tiny diffusers models and their inputs, and the comparison with one process.

Every transformer has 3 heads, a batch of 2, 5 tokens of text and 35 of video, so that nothing
divides evenly between 2 ranks, nor the tokens between 3.
"""

import copy

import diffusers
import torch
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import seqweave as sw

TOKENS, TEXT = 35, 5
HEADS = {"num_attention_heads": 3, "attention_head_dim": 12, "num_layers": 2}
WAN = {**HEADS, "in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
STEPS = torch.tensor([300.0, 700.0])
TEXT_MASK = torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]]).bool()


def video(channels=4, frames=5, height=2, width=14):
    return torch.randn(2, channels, frames, height, width)


def text(width=8):
    return torch.randn(2, TEXT, width)


def tokens(width=4):
    return torch.randn(2, TOKENS, width)


def wan_inputs(frames=5):
    return {
        "hidden_states": video(frames=frames),
        "timestep": STEPS,
        "encoder_hidden_states": text(),
    }


def wan():
    return diffusers.WanTransformer3DModel(**WAN), wan_inputs()


def wan_per_token_timesteps():
    model, inputs = wan()
    return model, inputs | {"timestep": 1000 * torch.rand(2, TOKENS)}


def wan_image_to_video():
    model = diffusers.WanTransformer3DModel(**WAN, image_dim=6, added_kv_proj_dim=36)
    context = {
        "encoder_hidden_states": torch.randn(2, 512, 8),
        "encoder_hidden_states_image": torch.randn(2, 3, 6),
    }
    return model, wan_inputs() | context


def wan_fused_projections():
    model, inputs = wan()
    model.fuse_qkv_projections()
    return model, inputs


def wan_vace():
    model = diffusers.WanVACETransformer3DModel(**WAN, vace_layers=[0, 1], vace_in_channels=6)
    return model, wan_inputs() | {"control_hidden_states": video(6, frames=4)}


def chrono_edit():
    return diffusers.ChronoEditTransformer3DModel(**WAN), wan_inputs()


def mochi():
    model = diffusers.MochiTransformer3DModel(
        **HEADS, pooled_projection_dim=16, in_channels=4, text_embed_dim=16, time_embed_dim=8
    )
    masked = {"encoder_hidden_states": text(16), "encoder_attention_mask": TEXT_MASK}
    return model, wan_inputs() | masked


def cosmos(**config):
    model = diffusers.CosmosTransformer3DModel(
        **HEADS,
        in_channels=4,
        out_channels=4,
        text_embed_dim=8,
        adaln_lora_dim=4,
        max_size=(8, 16, 16),
        concat_padding_mask=False,
        **config,
    )
    return model, wan_inputs() | {"attention_mask": TEXT_MASK, "fps": 24}


def cosmos_controlled_per_frame():
    model, inputs = cosmos(controlnet_block_every_n=1, extra_pos_embed_type=None)
    return model, inputs | {
        "timestep": torch.rand(2, 1, 5, 1, 1),
        "block_controlnet_hidden_states": [tokens(36), tokens(36)],
    }


def hunyuan_video(**config):
    model = diffusers.HunyuanVideoTransformer3DModel(
        **HEADS,
        in_channels=4,
        out_channels=4,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=8,
        pooled_projection_dim=6,
        rope_axes_dim=(4, 4, 4),
        **config,
    )
    pooled = {"pooled_projections": torch.randn(2, 6), "guidance": STEPS}
    return model, wan_inputs() | pooled | {"encoder_attention_mask": TEXT_MASK}


def hunyuan_image_to_video():
    model, inputs = hunyuan_video(image_condition_type="token_replace")
    # On 3 ranks the first frame covers one shard, a part of the next, and none of the last.
    return model, inputs | {"hidden_states": video(frames=2, height=2, width=34)}


def _flux_inputs(axes):
    return {
        "hidden_states": tokens(),
        "encoder_hidden_states": text(),
        "timestep": STEPS / 1000,
        "img_ids": 9 * torch.rand(TOKENS, axes),
        "txt_ids": 9 * torch.rand(TEXT, axes),
    }


def flux(single_layers=1):
    model = diffusers.FluxTransformer2DModel(
        **HEADS,
        in_channels=4,
        num_single_layers=single_layers,
        joint_attention_dim=8,
        pooled_projection_dim=6,
        axes_dims_rope=(4, 4, 4),
    )
    return model, _flux_inputs(3) | {"pooled_projections": torch.randn(2, 6)}


def flux_controlnet():
    model, inputs = flux()
    return model, inputs | {
        "controlnet_block_samples": [tokens(36), tokens(36)],
        "controlnet_single_block_samples": [tokens(36)],
    }


def flux_key_mask():
    model, inputs = flux(single_layers=0)
    mask = torch.cat([TEXT_MASK, torch.rand(2, TOKENS) > 0.3], 1)
    return model, inputs | {"joint_attention_kwargs": {"attention_mask": mask}}


def flux_ip_adapter():
    model, inputs = flux()
    for block in model.transformer_blocks:
        block.attn.set_processor(FluxIPAdapterAttnProcessor(hidden_size=36, cross_attention_dim=8))
    # As many keys as one of 2 ranks has queries.
    return model, inputs | {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(2, 18, 8)]}}


def flux2():
    model = diffusers.Flux2Transformer2DModel(
        **HEADS,
        in_channels=4,
        num_single_layers=1,
        joint_attention_dim=8,
        timestep_guidance_channels=8,
        axes_dims_rope=(4, 4, 2, 2),
    )
    return model, _flux_inputs(4) | {"guidance": STEPS / 1000}


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        **HEADS,
        in_channels=4,
        out_channels=1,
        joint_attention_dim=8,
        axes_dims_rope=(4, 4, 4),
        zero_cond_t=True,
    )
    return model, {
        "hidden_states": tokens(),
        "encoder_hidden_states": text(),
        "encoder_hidden_states_mask": TEXT_MASK,
        "timestep": STEPS / 1000,
        "img_shapes": [[(1, 3, 5), (1, 4, 5)]] * 2,
        "controlnet_block_samples": [tokens(36)],
    }


LTX = {**HEADS, "in_channels": 4, "out_channels": 4, "cross_attention_dim": 36}


def _ltx_inputs():
    return {
        "hidden_states": tokens(),
        "encoder_hidden_states": text(),
        "timestep": 1000 * torch.rand(2, TOKENS),
        "encoder_attention_mask": TEXT_MASK,
        "num_frames": 5,
        "height": 1,
        "width": 7,
    }


def ltx():
    return diffusers.LTXVideoTransformer3DModel(**LTX, caption_channels=8), _ltx_inputs()


def ltx2(rope_type="interleaved"):
    model = diffusers.LTX2VideoTransformer3DModel(
        **LTX,
        caption_channels=8,
        audio_in_channels=4,
        audio_out_channels=4,
        audio_num_attention_heads=3,
        audio_attention_head_dim=4,
        audio_cross_attention_dim=12,
        rope_type=rope_type,
        use_keyframes_abs_pos_embedding=True,
    )
    return model, _ltx_inputs() | {
        "audio_hidden_states": torch.randn(2, 6, 4),
        "audio_encoder_hidden_states": text(),
        "audio_timestep": STEPS,
        "audio_num_frames": 6,
        "video_keyframes_mask": tokens(1),
    }


def ltx2_split_rope():
    return ltx2("split")


def pan2():
    model = diffusers.PAN2Transformer3DModel(
        **HEADS,
        in_channels=4,
        out_channels=4,
        num_refiner_layers=1,
        text_embed_dim=8,
        rope_axes_dim=(4, 4, 4),
    )
    return model, wan_inputs()


def helios(**config):
    model = diffusers.HeliosTransformer3DModel(**WAN, rope_dim=(4, 4, 4), **config)
    return model, wan_inputs(frames=2) | {
        "indices_hidden_states": torch.tensor([[3, 4]] * 2),
        "latents_history_short": video(frames=3),
        "indices_latents_history_short": torch.tensor([[0, 1, 2]] * 2),
    }


def _minimax(name, **config):
    return getattr(diffusers, name)(
        **HEADS,
        hidden_size=16,
        num_refiner_layers=1,
        ffn_dim=16,
        in_channels=1,
        text_dim=8,
        freq_dim=8,
        time_embed_hidden_dim=8,
        time_embed_dim=8,
        rope_freq_dim=1,
        **config,
    ), {
        "encoder_hidden_states": text(),
        "timestep": STEPS / 1000,
        "timestep_indices": torch.randint(2, (TOKENS,)),
        "token_tags": torch.randint(2, (TOKENS,)),
        "position_ids": 9 * torch.rand(TOKENS, 3),
        "text_indices": torch.arange(TEXT),
    }


def minimax_h3():
    model, inputs = _minimax("MiniMaxH3Transformer3DModel", audio_in_channels=4)
    return model, inputs | {
        "hidden_states": torch.randn(2, 24, 4),
        "audio_hidden_states": torch.randn(2, 6, 4),
        "audio_indices": torch.arange(TEXT, 11),
        "video_indices": torch.arange(11, TOKENS),
    }


def minimax_h3_image():
    model, inputs = _minimax("MiniMaxH3ImageTransformer2DModel", num_pdd_heads=2)
    return model, inputs | {
        "hidden_states": torch.randn(2, 30, 4),
        "image_indices": torch.arange(TEXT, TOKENS),
        "pdd_step_index": 1,
    }


TRANSFORMERS = [
    wan,
    wan_per_token_timesteps,
    wan_image_to_video,
    wan_fused_projections,
    wan_vace,
    chrono_edit,
    mochi,
    cosmos,
    cosmos_controlled_per_frame,
    hunyuan_video,
    hunyuan_image_to_video,
    flux,
    flux_controlnet,
    flux_key_mask,
    flux_ip_adapter,
    flux2,
    qwen_image,
    ltx,
    ltx2,
    ltx2_split_rope,
    pan2,
    helios,
    minimax_h3,
    minimax_h3_image,
]


def build(make, *args, **kwargs):
    """The same on every rank, with no weight left at 0 or 1, where it would hide a mistake."""
    torch.manual_seed(0)
    model, inputs = make(*args, **kwargs)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model, inputs


def with_reference(group, make, **options):
    """A parallelized model, a stock twin of it, and their inputs."""
    reference, inputs = build(make)
    return sw.parallelize(copy.deepcopy(reference), group, **options), reference, inputs


def loss_of(outputs):
    """Weighs each place differently, so that a permutation shows."""
    return sum((x * torch.linspace(-1, 2, x.numel()).view(x.shape)).mean() for x in outputs)


def forward(model, inputs):
    return list(model(**inputs, return_dict=False))


def assert_near(got, expected, name="output"):
    """To 1e-4 of the tensor's size. Gradients that are 0 in theory are noise of about 1e-8."""
    for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        tolerance = 1e-4 * float(b.detach().abs().max()) + 1e-6
        assert_close(a, b, rtol=0, atol=tolerance, msg=lambda text: f"{name}: {text}")


def assert_same_grads(model, reference, group):
    pairs = list(zip(model.named_parameters(), reference.parameters(), strict=True))
    # DDP and FSDP need a gradient from every rank, so look before they are averaged.
    assert [name for (name, p), q in pairs if (p.grad is None) != (q.grad is None)] == []
    assert any(q.grad is not None for _, q in pairs)
    sw.average_grads(model, group)
    for (name, p), q in pairs:
        if q.grad is not None:
            assert_near(p.grad, q.grad, name)


def assert_same_step(model, reference, inputs, group, run=forward):
    for module in model, reference:
        module.zero_grad()
    got, expected = run(model, inputs), run(reference, inputs)
    assert_near(got, expected)
    loss_of(got).backward()
    loss_of(expected).backward()
    assert_same_grads(model, reference, group)
