"""Wan's self-attention with its RMS norm and RoPE done as q and k are packed."""

import inspect
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from seqweave.attention.norm_rope import NormRope
from seqweave.integrations.diffusers.backends import kernel_of
from seqweave.torch_private import forward_hooks_on


def fused_attention(attn: Any) -> Callable[..., Tensor] | None:
    """The fused forward, unless it would pass over something that the user has put there."""
    processor = type(attn.processor)
    is_stock = processor.__name__ == "WanAttnProcessor" and all(
        method.__code__.co_filename == inspect.getfile(processor)
        for method in (processor.__call__, type(attn).forward)
    )
    is_stock = is_stock and processor.__module__.startswith("diffusers.")
    return _forward if is_stock and _is_plain(attn.norm_q) and _is_plain(attn.norm_k) else None


def _is_plain(norm: nn.Module) -> bool:
    # An offloaded or separately sharded norm has its weight only while it is being called.
    is_hooked = "forward" in vars(norm) or forward_hooks_on(norm)
    return type(norm) is nn.RMSNorm and not is_hooked


def _forward(
    attn: Any,
    attend: Callable[..., Tensor],
    hidden_states: Tensor,
    rotary_emb: tuple[Tensor, Tensor] | None = None,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    kernel = kernel_of(attn.processor)
    has_kernel = kernel == "sdpa" or (kernel is not None and attention_mask is None)
    if rotary_emb is None or encoder_hidden_states is not None or not has_kernel:
        arguments = hidden_states, encoder_hidden_states, attention_mask, rotary_emb
        return cast(Tensor, attn.processor(attn, *arguments))
    if attn.fused_projections:
        projections = attn.to_qkv(hidden_states).chunk(3, dim=-1)
    else:
        projections = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
    q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in projections)
    # Wan's tables are [1, s, 1, D], of which it reads every other column.
    cos, sin = rotary_emb[0][0, :, 0, ::2], rotary_emb[1][0, :, 0, 1::2]
    transform = NormRope(attn.norm_q.weight, attn.norm_k.weight, attn.norm_q.eps, cos, sin)
    kernel = None if kernel == "sdpa" else kernel  # diffusers' default leaves the choice open.
    output = attend(
        q, k, v, attn_mask=attention_mask, qk_transform=transform, kernel=kernel
    ).flatten(2)
    for layer in attn.to_out:
        output = layer(output)
    return output
