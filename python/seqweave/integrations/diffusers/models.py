"""The plan for each of diffusers' transformers, by class name."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

import torch

from seqweave.collectives import all_gather
from seqweave.integrations.diffusers.plan import (
    Call,
    Plan,
    SelfAttention,
    Shard,
    Unsupported,
    own_tokens,
)
from seqweave.integrations.diffusers.wan import fused_attention


def video_tokens(model: Any, arguments: Mapping[str, Any]) -> int:
    """The patches in `hidden_states` of [B, C, F, H, W]."""
    patch = model.config.patch_size
    if isinstance(patch, int):
        patch = model.config.get("patch_size_t", 1), patch, patch
    return prod(n // p for n, p in zip(arguments["hidden_states"].shape[2:], patch, strict=True))


def sequence_tokens(model: Any, arguments: Mapping[str, Any]) -> int:
    """The length of `hidden_states` of [B, S, C]."""
    return int(arguments["hidden_states"].shape[1])


def _positions(model: Any, arguments: Mapping[str, Any]) -> int:
    return len(arguments["position_ids"])


def _first_frame_in_shard(call: Call) -> None:
    """HunyuanVideo's image-to-video blocks modulate the first `num_tokens` apart."""
    named = call.arguments
    if named.get("num_tokens") is not None:
        cos, _ = named.get("freqs_cis") or named["image_rotary_emb"]
        start, length = own_tokens(len(cos), call.split)
        named["num_tokens"] = min(max(named["num_tokens"] - start, 0), length)


def _new_frames_in_shard(call: Call) -> None:
    """Helios' blocks take all but the last `original_context_length` tokens for history."""
    named = call.arguments
    total = named["rotary_emb"].shape[1]
    start, length = own_tokens(total, call.split)
    history = total - named["original_context_length"]
    named["original_context_length"] = length - min(max(history - start, 0), length)


def _no_amplified_training(call: Call) -> None:
    model: Any = call.module
    if model.config.is_amplify_history and torch.is_grad_enabled():
        raise ValueError(
            "with is_amplify_history only the ranks that hold history would get a gradient for its "
            "scale: run under torch.no_grad(), or call sw.unparallelize(model) to train"
        )


def _gather(call: Call, argument: str, total: int) -> None:
    sizes, tokens = call.split.sizes(total), call.arguments[argument]
    call.arguments[argument] = all_gather(tokens, 1, call.split.group, sizes=sizes, check=False)


def _whole_for_output_norm(call: Call) -> None:
    _gather(call, "hidden_states", call.arguments["temb"].shape[1])


def _whole_video_for_audio(call: Call) -> None:
    _gather(call, "encoder_hidden_states", call.arguments["key_rotary_emb"][0].shape[-2])


_TOKENS = Shard("hidden_states")
_TIMESTEP = Shard("timestep", ndim=2)
_OUTPUT = {"proj_out": 1}

_WAN_ATTENTION = SelfAttention(Shard("rotary_emb"), fused=fused_attention)
WAN = Plan(
    inputs={"": [_TIMESTEP], "blocks.0": [_TOKENS]},
    attention={"blocks.*.attn1": _WAN_ATTENTION},
    outputs=_OUTPUT,
    tokens=video_tokens,
)
WAN_VACE = Plan(
    inputs={"vace_blocks.0": [_TOKENS, Shard("control_hidden_states")], "blocks.0": [_TOKENS]},
    attention={"vace_blocks.*.attn1": _WAN_ATTENTION, "blocks.*.attn1": _WAN_ATTENTION},
    outputs=_OUTPUT,
    tokens=video_tokens,
)

# Mochi attends once for each sample, with that sample's valid text.
_MOCHI_ATTENTION = SelfAttention(
    Shard("image_rotary_emb", 0), text="last", later_calls={"MochiAttnProcessor2_0": "self"}
)
MOCHI = Plan(
    inputs={"transformer_blocks.0": [_TOKENS]},
    attention={"transformer_blocks.*.attn1": _MOCHI_ATTENTION},
    outputs=_OUTPUT,
    tokens=video_tokens,
)

_COSMOS_TIME = [Shard("embedded_timestep", ndim=3), Shard("temb", ndim=3)]
COSMOS = Plan(
    inputs={
        "": [Shard("block_controlnet_hidden_states", ndim=3)],
        "transformer_blocks.0": [_TOKENS],
        "transformer_blocks.*": [*_COSMOS_TIME, Shard("extra_pos_emb")],
        "norm_out": _COSMOS_TIME,
    },
    attention={"transformer_blocks.*.attn1": SelfAttention(Shard("image_rotary_emb", 0))},
    outputs=_OUTPUT,
    tokens=video_tokens,
)

_HUNYUAN_ATTENTION = SelfAttention(Shard("image_rotary_emb", 0), text="last")
HUNYUAN_VIDEO = Plan(
    inputs={
        "transformer_blocks.0": [_TOKENS],
        "transformer_blocks.*": [_first_frame_in_shard],
        "single_transformer_blocks.*": [_first_frame_in_shard],
    },
    attention={
        "transformer_blocks.*.attn": _HUNYUAN_ATTENTION,
        "single_transformer_blocks.*.attn": _HUNYUAN_ATTENTION,
    },
    outputs=_OUTPUT,
    tokens=video_tokens,
)

# Flux's RoPE has rows for the text too, so it does not tell how many tokens are split.
_FLUX_ATTENTION = SelfAttention(text="first", later_calls={"FluxIPAdapterAttnProcessor": "cross"})
_FLUX_TOKENS = [_TOKENS, Shard("img_ids", -2)]
_RESIDUALS = Shard("controlnet_block_samples", ndim=3)
FLUX = Plan(
    inputs={"": [*_FLUX_TOKENS, _RESIDUALS, Shard("controlnet_single_block_samples", ndim=3)]},
    attention={
        "transformer_blocks.*.attn": _FLUX_ATTENTION,
        "single_transformer_blocks.*.attn": _FLUX_ATTENTION,
    },
    outputs=_OUTPUT,
    tokens=sequence_tokens,
    carrier="joint_attention_kwargs",
)
FLUX2 = replace(FLUX, inputs={"": [*_FLUX_TOKENS, Unsupported("kv_cache_mode")]})

_QWEN_ATTENTION = SelfAttention(Shard("image_rotary_emb", 0, item=0), text="first", text_mask=True)
QWEN_IMAGE = Plan(
    inputs={"": [_TOKENS, _RESIDUALS], "transformer_blocks.*": [Shard("modulate_index")]},
    attention={"transformer_blocks.*.attn": _QWEN_ATTENTION},
    outputs=_OUTPUT,
    tokens=sequence_tokens,
)

LTX = Plan(
    inputs={"": [_TOKENS, _TIMESTEP]},
    attention={"transformer_blocks.*.attn1": SelfAttention(Shard("image_rotary_emb"))},
    outputs=_OUTPUT,
    tokens=sequence_tokens,
)
# Audio is short, and stays whole on every rank.
LTX2 = Plan(
    inputs={
        "": [
            _TOKENS,
            _TIMESTEP,
            Shard("video_keyframes_mask", ndim=2),
            Unsupported("video_self_attention_mask"),
        ],
        "transformer_blocks.*.audio_to_video_attn": [Shard("query_rotary_emb", -2)],
        "transformer_blocks.*.video_to_audio_attn": [_whole_video_for_audio],
    },
    attention={"transformer_blocks.*.attn1": SelfAttention(Shard("query_rotary_emb", -2))},
    outputs=_OUTPUT,
    tokens=sequence_tokens,
)

PAN2 = Plan(
    inputs={"transformer_blocks.0": [_TOKENS]},
    attention={"transformer_blocks.*.attn": SelfAttention(Shard("rotary_emb", 0), text="last")},
    outputs=_OUTPUT,
    tokens=video_tokens,
)

HELIOS = Plan(
    inputs={
        "": [_no_amplified_training],
        "blocks.0": [_TOKENS],
        "blocks.*": [Shard("temb", ndim=4), _new_frames_in_shard],
        "norm_out": [_whole_for_output_norm],
    },
    attention={"blocks.*.attn1": SelfAttention(Shard("rotary_emb"))},
)

MINIMAX_H3 = Plan(
    inputs={
        "transformer_blocks.0": [_TOKENS],
        "transformer_blocks.*": [Shard("adaln_indices", 0)],
        "norm_out": [Shard("timestep_indices", 0)],
    },
    attention={"transformer_blocks.*.attn": SelfAttention(Shard("rotary_emb", 0))},
    outputs={"proj_out": 1, "audio_proj_out": 1},
    tokens=_positions,
)

PLANS = {
    "ChronoEditTransformer3DModel": WAN,
    "CosmosTransformer3DModel": COSMOS,
    "Flux2Transformer2DModel": FLUX2,
    "FluxTransformer2DModel": FLUX,
    "HeliosTransformer3DModel": HELIOS,
    "HunyuanVideoTransformer3DModel": HUNYUAN_VIDEO,
    "LTX2VideoTransformer3DModel": LTX2,
    "LTXVideoTransformer3DModel": LTX,
    "MiniMaxH3ImageTransformer2DModel": replace(MINIMAX_H3, outputs={"pdd_proj_out.*": 1}),
    "MiniMaxH3Transformer3DModel": MINIMAX_H3,
    "MochiTransformer3DModel": MOCHI,
    "PAN2Transformer3DModel": PAN2,
    "QwenImageTransformer2DModel": QWEN_IMAGE,
    "WanTransformer3DModel": WAN,
    "WanVACETransformer3DModel": WAN_VACE,
}
