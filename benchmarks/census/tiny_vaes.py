"""diffusers' autoencoders, built tiny."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models import autoencoders

from benchmarks.census.tiny import (
    Arguments,
    TinyVae,
    accepted_by,
    class_named,
    classes_without_builder,
)

BATCH, LATENT_CHANNELS = 2, 4
LATENT_GRID = (9, 4)
LATENT_SAMPLES = 45

_NAMES_BY_VALUE = [
    (1, "layers_per_block num_res_blocks num_layers num_enc_blocks num_dec_blocks"),
    (2, "norm_num_groups decoder_num_layers decoder_num_attention_heads"),
    (LATENT_CHANNELS, "latent_channels z_dim z_channels"),
    (8, "base_dim decoder_base_dim base_channels"),
    (16, "decoder_attention_head_dim"),
    ((8, 8, 8, 8), "block_out_channels encoder_block_out_channels decoder_block_out_channels"),
]
SMALL_VALUES = {name: value for value, names in _NAMES_BY_VALUE for name in names.split()}

VAES: dict[str, TinyVae] = {}

Shapes = tuple[tuple[int, ...], tuple[int, ...]]  # one sample, and its latent


def image(stride: int, channels: int = 3) -> Shapes:
    return (channels, *(stride * side for side in LATENT_GRID)), (LATENT_CHANNELS, *LATENT_GRID)


def video(stride: int, frames: int = 9, latent_frames: int = 3, channels: int = 3) -> Shapes:
    (_, *pixels), _ = image(stride)
    return (channels, frames, *pixels), (LATENT_CHANNELS, latent_frames, *LATENT_GRID)


def audio(stride: int, channels: int = 1) -> Shapes:
    return (channels, stride * LATENT_SAMPLES), (LATENT_CHANNELS, LATENT_SAMPLES)


def add(
    name: str,
    shapes: Shapes,
    *,
    to_encode: Arguments | None = None,
    to_decode: Arguments | None = None,
    batch: int = BATCH,
    **own_config: Any,
) -> None:
    """`to_encode` and `to_decode` hold what those methods need besides their first argument."""
    model_class: Any = class_named(name)
    sample, latent = shapes
    VAES[name] = TinyVae(
        model_class,
        accepted_by(model_class.__init__, SMALL_VALUES) | own_config,
        lambda: _first_argument(model_class.encode, (batch, *sample)) | (to_encode or {}),
        lambda: _first_argument(model_class.decode, (batch, *latent)) | (to_decode or {}),
    )


def _first_argument(method: Callable[..., Any], shape: tuple[int, ...]) -> Arguments:
    _, name, *_ = inspect.signature(method).parameters
    return {name: torch.randn(shape)}


DOWN, UP = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
TWO_LEVELS: Arguments = {
    "down_block_types": DOWN,
    "up_block_types": UP,
    "block_out_channels": (8, 8),
}
STATISTICS: Arguments = {
    "latents_mean": [0.0] * LATENT_CHANNELS,
    "latents_std": [1.0] * LATENT_CHANNELS,
}
MINIMAX: Arguments = {
    "spatial_downsample_factors": (2, 2, 1, 1),
    "temporal_downsample_factors": (2, 2, 1, 1),
    "decoder_rope_dim_ratio": 0.75,
    **STATISTICS,
}
LTX: Arguments = {"layers_per_block": (1,) * 5, "patch_size": 1}

# Images.
add("AutoencoderKL", image(2), **TWO_LEVELS)
add("AutoencoderKLFlux2", image(2), decoder_block_out_channels=None, **TWO_LEVELS)
add("VQModel", image(2), **TWO_LEVELS)
add(
    "AsymmetricAutoencoderKL",
    image(2),
    down_block_types=DOWN,
    up_block_types=UP,
    down_block_out_channels=(8, 8),
    up_block_out_channels=(8, 8),
)
add(
    "AutoencoderDC",
    image(2),
    attention_head_dim=4,
    encoder_block_types=("ResBlock", "EfficientViTBlock"),
    decoder_block_types=("ResBlock", "EfficientViTBlock"),
    encoder_block_out_channels=(8, 8),
    decoder_block_out_channels=(8, 8),
    encoder_layers_per_block=(1, 1),
    decoder_layers_per_block=(1, 1),
    encoder_qkv_multiscales=((), (5,)),
    decoder_qkv_multiscales=((), (5,)),
)
add(
    "AutoencoderKLHunyuanImage",
    image(2),
    in_channels=3,
    out_channels=3,
    block_out_channels=(32, 32),
    spatial_compression_ratio=2,
    sample_size=32,
)
add("AutoencoderKLKVAE", image(2), channels=32, ch_mult=(1, 1))
add("AutoencoderKLMiniMaxH3Image", image(4), **MINIMAX)
add("AutoencoderKLPH3Image", video(4, 1, 1), **MINIMAX)
add("AutoencoderKLPImageOSS", video(4, 1, 1), **MINIMAX)
add(
    "AutoencoderKLTemporalDecoder",
    image(2),
    to_decode={"num_frames": BATCH},
    down_block_types=DOWN,
    block_out_channels=(32, 32),
)
add("AutoencoderTiny", image(8), num_encoder_blocks=(1,) * 4, num_decoder_blocks=(1,) * 4)

# Videos.
add(
    "AutoencoderKLWan",
    video(4),
    dim_mult=[1, 1, 1],
    temperal_downsample=[True, True],
    scale_factor_spatial=4,
)
add(
    "AutoencoderKLWan, with residuals and patches",
    video(8),
    dim_mult=[1, 1, 1],
    temperal_downsample=[True, True],
    is_residual=True,
    patch_size=2,
    in_channels=12,
    out_channels=12,
)
add("AutoencoderKLQwenImage", video(4), dim_mult=[1, 1, 1], temperal_downsample=[True, True])
add(
    "AutoencoderKLQwenImage21",
    video(4, 1, 1, channels=4),
    dim_mult=[1, 1, 1],
    temperal_downsample=[False, True],
    scale_factor_spatial=4,
)
add("AutoencoderKLCogVideoX", video(8))
add(
    "AutoencoderKLCosmos",
    video(8),
    decode_block_out_channels=(8,) * 4,
    temporal_compression_ratio=4,
    patch_size=2,
)
add("AutoencoderKLHunyuanVideo", video(8))
add(
    "AutoencoderKLHunyuanVideo15",
    video(4),
    batch=1,
    block_out_channels=(8,) * 3,
    spatial_compression_ratio=4,
)
add(
    "AutoencoderKLHunyuanImageRefiner",
    video(4, 1, 1),
    block_out_channels=(8,) * 3,
    spatial_compression_ratio=4,
)
add("AutoencoderKLKVAEVideo", video(4), ch=32, ch_mult=(1, 1, 1))
add(
    "AutoencoderKLLTXVideo",
    video(4),
    decoder_layers_per_block=(1,) * 5,
    spatio_temporal_scaling=(True, True, False, False),
    decoder_spatio_temporal_scaling=(True, True, False, False),
    **LTX,
)
add(
    "AutoencoderKLLTX2Video",
    video(8, latent_frames=2),
    decoder_block_out_channels=(8, 16, 32),
    decoder_layers_per_block=(1,) * 4,
    **LTX,
)
add("AutoencoderKLMagvit", video(8))
add("AutoencoderKLMiniMaxH3", video(4, 22, 7), **MINIMAX)
add(
    "AutoencoderKLMochi",
    video(4, 5),
    encoder_block_out_channels=(32,) * 3,
    decoder_block_out_channels=(32,) * 3,
    layers_per_block=(1,) * 4,
    temporal_expansions=(1, 2),
    spatial_expansions=(2, 2),
    add_attention_block=(False, True, True, True),
)
add("AutoencoderVidTok", video(4, 8, 2), ch=8, ch_mult=[1, 1, 1], tempo_ds=[0, 1], tempo_us=[1, 2])
add("Kandinsky6SRVAE", video(8))

# Audio.
add("AutoencoderKLLTX2Audio", ((2, 33, 8), (LATENT_CHANNELS, 9, 2)), mel_bins=8)
add(
    "AutoencoderOobleck",
    audio(4, 2),
    encoder_hidden_size=8,
    downsampling_ratios=[2, 2],
    channel_multiples=[1, 2],
    decoder_channels=8,
    decoder_input_channels=LATENT_CHANNELS,
)
add(
    "AutoencoderKLKVAEAudio",
    audio(4),
    encoder_dim=4,
    encoder_rates=[2, 2],
    latent_dim=16,
    codebook_dim=LATENT_CHANNELS,
    decoder_dim=16,
    decoder_rates=[2, 2],
    attn_num_heads=2,
)
add(
    "AutoencoderKLMiniMaxH3Audio",
    audio(4),
    encoder_dim=4,
    encoder_rates=(2, 2),
    latent_dim=16,
    num_attention_heads=2,
    decoder_dim=16,
    decoder_rates=(2, 2),
    decoder_kernel_sizes=(4, 4),
    resblock_kernel_sizes=(3,),
    resblock_dilation_sizes=((1, 3),),
    **STATISTICS,
)
add(
    "AutoencoderSAME",
    audio(8, 2),
    patch_size=2,
    encoder_channels=16,
    encoder_c_mults=(2,),
    encoder_strides=(4,),
    encoder_transformer_depths=(2,),
    latent_dim=LATENT_CHANNELS,
    dim_heads=16,
)
add(
    "LongCatAudioDiTVae",
    audio(4),
    to_encode={"sample_posterior": False},
    channels=8,
    c_mults=[1, 2],
    strides=[2, 2],
    latent_dim=LATENT_CHANNELS,
    encoder_latent_dim=2 * LATENT_CHANNELS,
    downsampling_ratio=4,
)

VAES_WITHOUT_BUILDER = classes_without_builder(autoencoders, VAES.values())
