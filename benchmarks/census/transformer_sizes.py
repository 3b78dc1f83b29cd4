"""Small values for the arguments of a transformer's constructor, by name."""

BLOCKS, HEADS, HEAD_WIDTH, CHANNELS = 2, 2, 16, 4
WIDTH = HEADS * HEAD_WIDTH
BATCH, TEXT_TOKENS = 2, 6
IMAGE_GRID, VIDEO_GRID, TOKENS = (7, 9), (3, 3, 7), 63

_NAMES_BY_VALUE = [
    (
        BLOCKS,
        """num_layers num_single_layers num_hidden_layers num_mmdit_layers num_single_dit_layers
        n_layers depth dit_depth mmdit_layers num_refiner_layers num_text_blocks num_visual_blocks
        approximator_layers num_text_layers""",
    ),
    (
        HEADS,
        """num_attention_heads num_heads n_heads n_kv_heads num_kv_heads num_key_value_heads
        num_cross_attention_heads dit_heads audio_num_attention_heads text_num_attention_heads
        text_num_key_value_heads num_key_value_attention_heads""",
    ),
    (
        HEAD_WIDTH,
        """attention_head_dim head_dim cross_attention_head_dim audio_attention_head_dim d_kv
        linear_head_dim""",
    ),
    (
        CHANNELS,
        """in_channels out_channels in_visual_dim out_visual_dim io_channels latent_dim input_dims
        audio_in_channels audio_out_channels cond_in_channels in_audio_dim out_audio_dim
        audio_acoustic_hidden_dim latent_channel norm_num_groups condition_dim""",
    ),
    (
        WIDTH,
        """hidden_size dim model_dim dit_dim d_model embed_dim embedding_dim caption_projection_dim
        joint_attention_dim cross_attention_dim audio_cross_attention_dim caption_channels
        text_embed_dim text_embed_2_dim text_dim text_in_dim text_emb_dim text_encoder_dim
        text_hidden_dim in_text_dim in_text_dim2 dit_text_dim cap_feat_dim context_in_dim
        llm_features_dim cond_token_dim cross_attention_dim_t5 cross_attention_input_dim
        pooled_projection_dim global_cond_dim global_states_input_dim image_embed_dim
        time_embed_dim time_embed_hidden_dim time_dim time_proj_dim freq_dim adaln_dim
        adaln_lora_dim approximator_hidden_dim multiple_of vocab_size num_embeds_ada_norm
        prior_vq_quantizer_codebook_size pos_embed_max_size rope_max_seq_len""",
    ),
    (
        2 * WIDTH,
        """intermediate_size text_intermediate_size moe_intermediate_dim ffn_dim ff_dim d_ff
        ffn_hidden_size ff_inner_dim""",
    ),
    (
        (4, 6, 6),  # the head's width, shared between time, height and width
        "axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim rope_dim_list",
    ),
    (TEXT_TOKENS, "max_text_seq_length"),
]

SMALL_VALUES = {name: value for value, names in _NAMES_BY_VALUE for name in names.split()}
