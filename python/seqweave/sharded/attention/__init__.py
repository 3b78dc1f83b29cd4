"""Attention on sharded tensors, whichever function a model calls.

exchange    from sharded q, k and v to one call of `sw.attention`
documents   variable-length calls, as one or more of those
rules       torch's SDPA, FlexAttention and `varlen_attn`
libraries   FlashAttention and SageAttention, which ask no tensor subclass
declared    a user's own kernel
"""
