"""diffusers' transformers and their ControlNets, built tiny."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models import transformers

from benchmarks.census import transformer_inputs as draw
from benchmarks.census.tiny import (
    Arguments,
    Tiny,
    accepted_by,
    class_named,
    classes_without_builder,
)
from benchmarks.census.transformer_inputs import (
    AUDIO,
    CHANNELS_LAST,
    FRAMES_FIRST,
    IMAGE,
    PATCHES,
    PIXELS,
    SEQUENCE,
    VIDEO,
    VOXELS,
    batch,
    noise_levels,
    rotation,
    text,
    text_mask,
)
from benchmarks.census.transformer_sizes import (
    BATCH,
    CHANNELS,
    HEAD_WIDTH,
    IMAGE_GRID,
    SMALL_VALUES,
    TEXT_TOKENS,
    TOKENS,
    VIDEO_GRID,
    WIDTH,
)

TRANSFORMERS: dict[str, Tiny] = {}


def add(
    name: str,
    sample: tuple[int, ...],
    own_inputs: Callable[[], Arguments] = dict,
    **own_config: Any,
) -> None:
    """`sample` is the shape of one of the batch's `hidden_states`."""
    model_class = class_named(name)
    TRANSFORMERS[name] = Tiny(
        model_class,
        accepted_by(model_class.__init__, SMALL_VALUES) | own_config,
        lambda: accepted_by(model_class.forward, draw.usual_inputs(sample)) | own_inputs(),
    )


def guidance() -> Arguments:
    return {"guidance": torch.tensor([3.5, 6.0])}


def rope() -> Arguments:
    return {"image_rotary_emb": rotation()}


def padded_text() -> Arguments:
    return {"attention_mask": text_mask()}


def per_frame_noise() -> Arguments:
    return {
        "timestep": torch.rand(BATCH, VIDEO_GRID[0]),
        "r_timestep": torch.rand(BATCH, VIDEO_GRID[0]),
    }


# Images whose patches the pipeline has cut.
add("FluxTransformer2DModel", SEQUENCE)
add("FluxControlNetModel", SEQUENCE)
add(
    "Flux2Transformer2DModel",
    SEQUENCE,
    lambda: draw.four_axis_ids() | guidance(),
    axes_dims_rope=(4,) * 4,
)
add("Flux3Transformer2DModel", SEQUENCE, draw.four_axis_ids, axes_dims_rope=(4,) * 4)
add("BriaTransformer2DModel", SEQUENCE)
add(
    "BriaFiboTransformer2DModel",
    SEQUENCE,
    lambda: {"text_encoder_layers": [text() for _ in range(4)]},
)
add("ChromaTransformer2DModel", SEQUENCE, lambda: {"attention_mask": draw.joint_mask()})
add("LongCatImageTransformer2DModel", SEQUENCE)
add("OvisImageTransformer2DModel", SEQUENCE)
add("QwenImageTransformer2DModel", PATCHES, in_channels=16)
add("QwenImageControlNetModel", PATCHES, in_channels=16)
# Its image comes in groups of 2 by 2 tokens, so their number cannot be odd.
add(
    "QwenImage21Transformer2DModel",
    (60, CHANNELS),
    lambda: {
        "img_shapes": [[(1, 6, 10)]] * BATCH,
        "img_mask": (torch.arange(TEXT_TOKENS + 15) >= TEXT_TOKENS).repeat(BATCH, 1),
    },
)
add(
    "NucleusMoEImageTransformer2DModel",
    PATCHES,
    lambda: {"img_shapes": [(1, *IMAGE_GRID)] * BATCH},
    in_channels=16,
    num_experts=4,
    capacity_factors=2.0,
    dense_moe_strategy="leave_first_block_dense",
)
add(
    "Krea2Transformer2DModel",
    SEQUENCE,
    lambda: {
        "encoder_hidden_states": batch(TEXT_TOKENS, 2, WIDTH),
        "position_ids": draw.text_then_image_positions(),
    },
)
add("Ideogram4Transformer2DModel", SEQUENCE, draw.ideogram_inputs, mrope_section=(4, 2, 2))
add("Ideogram46Transformer2DModel", SEQUENCE, draw.ideogram_inputs, mrope_section=(4, 2, 2))
add(
    "MiniMaxH3ImageTransformer2DModel",
    PATCHES,
    lambda: draw.minimax_inputs("image", 0) | {"pdd_step_index": 0},
    rope_freq_dim=2,
)
add(
    "JoyImageEditPlusTransformer3DModel",
    (TOKENS, CHANNELS, 1, 2, 2),
    lambda: {"shape_list": [[(1, *IMAGE_GRID)]] * BATCH},
)

# Whole images.
add("AuraFlowTransformer2DModel", IMAGE, sample_size=18, pos_embed_max_size=81)
add(
    "BriaFibo2Transformer2DModel",
    IMAGE,
    lambda: {"encoder_hidden_states": batch(2, TEXT_TOKENS, WIDTH)},
    injection_layer_ids=(1,),
    min_num_gist_tokens=4,
    max_num_gist_tokens=8,
    gist_step=2,
    gist_min_text_len=4,
    gist_max_text_len=8,
)
add("CogView3PlusTransformer2DModel", IMAGE)
add("CogView4Transformer2DModel", IMAGE, padded_text, rope_axes_dim=(32, 32))
add(
    "DiTTransformer2DModel",
    (CHANNELS, 18, 18),
    lambda: {"class_labels": torch.tensor([1, 2])},
    sample_size=18,
)
add(
    "ErnieImageTransformer2DModel",
    PIXELS,
    lambda: {"text_bth": text(), "text_lens": text_mask().sum(1)},
)
add(
    "GlmImageTransformer2DModel",
    IMAGE,
    lambda: (
        padded_text()
        | {
            "prior_token_id": torch.randint(WIDTH, (BATCH, TOKENS)),
            "prior_token_drop": torch.zeros(BATCH, TOKENS, dtype=torch.bool),
        }
    ),
)
add(
    "HiDreamImageTransformer2DModel",
    IMAGE,
    lambda: {
        "timesteps": noise_levels(),
        "encoder_hidden_states_t5": text(),
        "encoder_hidden_states_llama3": torch.stack([text(), text()]),
        "pooled_embeds": batch(WIDTH),
        "img_ids": None,
    },
    patch_size=2,
    caption_channels=[WIDTH, WIDTH],
    axes_dims_rope=(4, 6, 6),
    max_resolution=IMAGE[1:],
    llama_layers=[0, 1, 0, 1],
)
add(
    "HunyuanDiT2DModel",
    IMAGE,
    lambda: (
        rope()
        | {
            "text_embedding_mask": text_mask(),
            "encoder_hidden_states_t5": text(),
            "text_embedding_mask_t5": text_mask(),
        }
    ),
    patch_size=2,
    text_len=TEXT_TOKENS,
    text_len_t5=TEXT_TOKENS,
    use_style_cond_and_image_meta_size=False,
)
add("HunyuanImageTransformer2DModel", PIXELS, draw.second_text, rope_axes_dim=(8, 8))
add(
    "LuminaNextDiT2DModel",
    IMAGE,
    lambda: {
        "encoder_mask": text_mask(),
        "image_rotary_emb": torch.exp(1j * torch.randn(*IMAGE_GRID, HEAD_WIDTH // 2)),
        "cross_attention_kwargs": {},
    },
)
add("Lumina2Transformer2DModel", IMAGE)
add(
    "OmniGenTransformer2DModel",
    IMAGE,
    draw.omnigen_inputs,
    pad_token_id=0,
    rope_scaling={"long_factor": [1.0] * 8, "short_factor": [1.0] * 8},
)
add("PixArtTransformer2DModel", IMAGE, sample_size=18)
add("PRXTransformer2DModel", IMAGE, padded_text, axes_dim=[8, 8])
add("SanaTransformer2DModel", PIXELS)
add("SD3Transformer2DModel", IMAGE)
add(
    "SD3Transformer2DModel, with dual attention",
    IMAGE,
    dual_attention_layers=(0,),
    qk_norm="rms_norm",
)
add("SD3ControlNetModel", IMAGE)
add(
    "ZImageTransformer2DModel",
    IMAGE,
    lambda: {
        "x": list(batch(CHANNELS, 1, *IMAGE[1:])),
        "t": noise_levels(),
        "cap_feats": [prompt[kept] for prompt, kept in zip(text(), text_mask(), strict=True)],
    },
)

# Layers of UNets.
add("Transformer2DModel", PIXELS, num_embeds_ada_norm=None)
add("DreamLiteTransformer2DModel", PIXELS, num_embeds_ada_norm=None)
add(
    "DualTransformer2DModel",
    PIXELS,
    lambda: {"encoder_hidden_states": batch(77 + 257, WIDTH)},
    num_embeds_ada_norm=None,
)
add(
    "TransformerTemporalModel",
    PIXELS,
    lambda: {
        "encoder_hidden_states": None,
        "hidden_states": torch.randn(BATCH * VIDEO_GRID[0], *PIXELS),
    },
    cross_attention_dim=None,
)

# Videos.
add(
    "AllegroTransformer3DModel",
    VIDEO,
    draw.allegro_rotation,
    attention_head_dim=12,
    cross_attention_dim=24,
)
add("AnyFlowTransformer3DModel", FRAMES_FIRST, per_frame_noise)
add("ChronoEditTransformer3DModel", VIDEO)
COGVIDEOX_SIZE = {"sample_frames": 9, "sample_height": VIDEO[2], "sample_width": VIDEO[3]}
add("CogVideoXTransformer3DModel", FRAMES_FIRST, dict, **COGVIDEOX_SIZE)
add(
    "CogVideoXTransformer3DModel, with RoPE",
    FRAMES_FIRST,
    rope,
    use_rotary_positional_embeddings=True,
    **COGVIDEOX_SIZE,
)
add(
    "ConsisIDTransformer3DModel",
    FRAMES_FIRST,
    rope,
    use_rotary_positional_embeddings=True,
    **COGVIDEOX_SIZE,
)
# Resizing its padding mask would need torchvision.
add("CosmosTransformer3DModel", VIDEO, padded_text, concat_padding_mask=False, max_size=(4, 16, 16))
add(
    "Cosmos3OmniTransformer",
    VIDEO,
    draw.cosmos3_inputs,
    patch_latent_dim=16,
    rope_axes_dim=(4, 2, 2),
    dtype="float32",
)
add("EasyAnimateTransformer3DModel", VIDEO, patch_size=2)
add("HeliosTransformer3DModel", VIDEO)
add("HunyuanVideoTransformer3DModel", VIDEO, guidance)
add(
    "HunyuanVideo15Transformer3DModel",
    VOXELS,
    lambda: draw.second_text() | {"image_embeds": batch(2, WIDTH)},
)
add(
    "HunyuanVideoFramepackTransformer3DModel",
    VIDEO,
    lambda: guidance() | draw.framepack_history(),
    has_image_proj=True,
    image_proj_dim=WIDTH,
    has_clean_x_embedder=True,
)
add("JoyImageEditTransformer3DModel", VIDEO)
add(
    "Kandinsky5Transformer3DModel",
    CHANNELS_LAST,
    lambda: {
        "visual_rope_pos": [torch.arange(length) for length in VIDEO_GRID],
        "text_rope_pos": torch.arange(TEXT_TOKENS),
    },
)
add(
    "Kandinsky6Transformer3DModel",
    CHANNELS_LAST,
    lambda: {"audio_hidden_states": batch(5, CHANNELS)},
    visual_cond=False,
)
add(
    "LatteTransformer3DModel",
    (CHANNELS, 3, 10, 10),
    lambda: {"encoder_attention_mask": None},
    sample_size=10,
    patch_size=2,
    video_length=3,
    norm_type="ada_norm_single",
)
add("LTXVideoTransformer3DModel", SEQUENCE)
add(
    "LTX2VideoTransformer3DModel",
    SEQUENCE,
    lambda: {
        "audio_hidden_states": batch(5, CHANNELS),
        "audio_num_frames": 5,
        "audio_encoder_hidden_states": text(),
        "audio_encoder_attention_mask": text_mask(),
    },
)
add(
    "MiniMaxH3Transformer3DModel", PATCHES, lambda: draw.minimax_inputs("video", 4), rope_freq_dim=2
)
add("MochiTransformer3DModel", VIDEO)
add("MotifVideoTransformer3DModel", VIDEO)
add("PAN2Transformer3DModel", VIDEO)
add("SanaVideoTransformer3DModel", VIDEO)
add(
    "SanaWMTransformer3DModel",
    VOXELS,
    lambda: {"timestep": torch.rand(BATCH, 1, VIDEO_GRID[0])},
    softmax_every_n=2,
    use_chunk_plucker_post_attn=False,
)
add(
    "SanaWMLTX2RefinerTransformer3DModel",
    SEQUENCE,
    lambda: {
        "timestep": torch.rand(BATCH, TOKENS),
        "video_rotary_emb": tuple(part[None] for part in rotation(width=WIDTH)),
    },
)
add("SkyReelsV2Transformer3DModel", VIDEO)
add("WanTransformer3DModel", VIDEO)
add(
    "WanVACETransformer3DModel",
    VIDEO,
    lambda: {"control_hidden_states": batch(*VIDEO)},
    vace_layers=[0, 1],
    vace_in_channels=CHANNELS,
)
add(
    "WanAnimateTransformer3DModel",
    (12, *VIDEO[1:]),
    lambda: {
        "pose_hidden_states": batch(CHANNELS, 2, *VIDEO[2:]),
        "face_pixel_values": batch(3, 5, 8, 8),
    },
    in_channels=12,
    latent_channels=CHANNELS,
    image_dim=None,
    motion_encoder_channel_sizes={"4": 8, "8": 8},
    motion_encoder_size=8,
    motion_style_dim=8,
    motion_dim=4,
    motion_encoder_dim=8,
    face_encoder_hidden_dim=8,
    face_encoder_num_heads=2,
    inject_face_latents_blocks=1,
)

# Audio, and other plain sequences.
add(
    "AceStepTransformer1DModel",
    (2 * TOKENS, CHANNELS),
    lambda: {"timestep_r": noise_levels(), "context_latents": batch(2 * TOKENS, 2 * CHANNELS)},
    in_channels=3 * CHANNELS,
    sliding_window=8,
)
add("LongCatAudioDiTTransformer", SEQUENCE, lambda: {"latent_cond": batch(*SEQUENCE)})
add(
    "MiniMaxMusic3RVQDepthDecoder",
    SEQUENCE,
    lambda: {"inputs_embeds": batch(TOKENS, WIDTH)},
    max_position_embeddings=TOKENS,
    audio_vocab_size=8,
)
add(
    "MiniMaxMusic3Transformer1DModel",
    AUDIO,
    lambda: {"encoder_hidden_states": batch(*SEQUENCE)},
    rotary_dim=8,
)
add(
    "PriorTransformer",
    (WIDTH,),
    lambda: {"proj_embedding": batch(WIDTH), "encoder_hidden_states": batch(TOKENS, WIDTH)},
    num_embeddings=TOKENS,
)
add(
    "StableAudioDiTModel",
    AUDIO,
    lambda: {"global_hidden_states": batch(1, WIDTH), "rotary_embedding": rotation(TOKENS + 1, 8)},
)
add(
    "StableAudio3DiTModel",
    AUDIO,
    lambda: {"global_hidden_states": batch(WIDTH)},
    num_memory_tokens=2,
)
add(
    "T5FilmDecoder",
    SEQUENCE,
    lambda: {
        "encodings_and_masks": [(text(), text_mask())],
        "decoder_input_tokens": batch(*SEQUENCE),
        "decoder_noise_time": noise_levels(),
    },
)

TRANSFORMERS_WITHOUT_BUILDER = classes_without_builder(transformers, TRANSFORMERS.values())
