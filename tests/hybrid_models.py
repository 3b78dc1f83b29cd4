"""Tiny models with recurrent and convolution layers, whose memory is long."""

import torch
import transformers

from language_models import tiny

_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 4,
    **_LAYERS,
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_MAMBA2 = {
    "mamba_n_heads": 4,
    "mamba_d_head": 12,
    "mamba_n_groups": 2,
    "mamba_d_state": 5,
    "mamba_chunk_size": 8,
}
HYBRIDS = {
    "qwen3_next": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 8},
    "qwen3_5_text": _DELTA,
    "olmo_hybrid": _DELTA,
    "kimi_linear": {
        **_LAYERS,
        "linear_num_heads": 2,
        "linear_head_dim": 4,
        "mlp_layer_types": ["dense", "dense"],
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 6,
        "n_groups": 2,
        "ssm_state_size": 5,
        "chunk_size": 8,
    },
    "granitemoehybrid": {
        **_LAYERS,
        **_MAMBA2,
        "num_local_experts": 2,
        "shared_intermediate_size": 8,
    },
    "bamba": {**_MAMBA2, "attn_layer_indices": [1]},
    "falcon_h1": {**_MAMBA2, "mamba_d_ssm": 48},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 3},
    "mamba": {"state_size": 3, "intermediate_size": 48},
    "falcon_mamba": {"state_size": 3, "intermediate_size": 48},
    "zamba": {  # one scan for each head
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_head_dim": 12,
        "head_dim": 12,
    },
    "mamba2": {"num_heads": 6, "n_groups": 2, "state_size": 5, "chunk_size": 8},
}


def hybrid(family, auto=transformers.AutoModelForCausalLM, **changes):
    """Its states last for tens of tokens and weigh much, so that a lost one shows."""
    model = tiny(family, auto, **HYBRIDS.get(family, {}) | changes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.normal_(-3, 0.2)
            elif name.endswith(("dt_bias", "dt_proj.bias", "conv1d.bias", "conv1d.weight")):
                weight.normal_(0, 0.5)
    return model.train()
