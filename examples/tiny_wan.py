"""A whole Wan pipeline with tiny random weights, for the examples to run anywhere."""

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import ByT5Tokenizer, UMT5Config, UMT5EncoderModel

CHANNELS, TEXT_WIDTH = 16, 16


def transformer() -> WanTransformer3DModel:
    torch.manual_seed(0)  # The same weights on every rank.
    return WanTransformer3DModel(
        num_attention_heads=3,
        attention_head_dim=12,
        text_dim=TEXT_WIDTH,
        freq_dim=16,
        ffn_dim=64,
        num_layers=2,
    )


def pipeline() -> WanPipeline:
    denoiser = transformer()
    encoder = UMT5Config(
        vocab_size=384, d_model=TEXT_WIDTH, d_kv=4, d_ff=16, num_layers=1, num_heads=2
    )
    return WanPipeline(
        tokenizer=ByT5Tokenizer(),
        text_encoder=UMT5EncoderModel(encoder).eval(),
        transformer=denoiser.eval(),
        vae=AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval(),
        scheduler=UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    )
