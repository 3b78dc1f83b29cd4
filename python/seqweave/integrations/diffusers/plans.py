"""The built-in plans: only those that make a model faster than it is with none."""

from collections import defaultdict
from collections.abc import Mapping
from math import prod
from typing import Any

from seqweave.integrations.diffusers.wan import fused_attention
from seqweave.integrations.general.plan import Plan, SelfAttention, Shard


def video_tokens(model: Any, arguments: Mapping[str, Any]) -> int:
    """The patches in `hidden_states` of [B, C, F, H, W]."""
    patch = model.config.patch_size
    if isinstance(patch, int):
        patch = model.config.get("patch_size_t", 1), patch, patch
    return prod(n // p for n, p in zip(arguments["hidden_states"].shape[2:], patch, strict=True))


def sequence_tokens(model: Any, arguments: Mapping[str, Any]) -> int:
    """The length of `hidden_states` of [B, S, C]."""
    return int(arguments["hidden_states"].shape[1])


# A timestep for each token makes a table several times as large as the tokens, before the blocks.
_TIMESTEPS = {"": [Shard("timestep", ndim=2)]}
_FUSED = SelfAttention(fused=fused_attention)
_WAN = Plan(_TIMESTEPS, {"blocks.*.attn1": _FUSED})

PLANS: dict[str, Plan] = defaultdict(
    Plan,
    LTX2VideoTransformer3DModel=Plan(_TIMESTEPS),
    LTXVideoTransformer3DModel=Plan(_TIMESTEPS),
    WanTransformer3DModel=_WAN,
    WanVACETransformer3DModel=Plan({}, {"blocks.*.attn1": _FUSED, "vace_blocks.*.attn1": _FUSED}),
    ChronoEditTransformer3DModel=_WAN,
)
