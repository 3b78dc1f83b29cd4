"""`parallelize` for diffusers' transformers, VAEs and pipelines, and plans for other models."""

from functools import partial
from typing import Any

from torch import nn

from seqweave.group import GuidanceMesh
from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.models import PLANS, sequence_tokens, video_tokens
from seqweave.integrations.diffusers.pipeline import split_pipeline
from seqweave.integrations.diffusers.plan import Call, Plan, SelfAttention, Shard, Unsupported
from seqweave.integrations.diffusers.transformer import SplitTransformer
from seqweave.integrations.diffusers.vae import split_vae
from seqweave.integrations.installed import Install

__all__ = [
    "PLANS",
    "Call",
    "Plan",
    "SelfAttention",
    "Shard",
    "Unsupported",
    "install",
    "sequence_tokens",
    "video_tokens",
]


def install(
    model: Any, split: Split, plan: Plan | None = None, mesh: GuidanceMesh | None = None
) -> None:
    if not isinstance(plan, Plan | None):
        raise TypeError(f"plan must be a seqweave Plan, not {type(plan).__name__}")
    if isinstance(model, nn.Module):
        _installer(model, plan)(model, split)
    else:
        split_pipeline(model, split, mesh, partial(_part_installer, plan))


def _part_installer(plan: Plan | None, part: nn.Module, is_denoiser: bool) -> Install | None:
    """What splits a pipeline's denoiser, ControlNet or VAE. None leaves it whole."""
    return _installer(part, plan) if is_denoiser else _known(part)


def _installer(model: nn.Module, plan: Plan | None) -> Install:
    installer = partial(SplitTransformer, plan=plan) if plan else _known(model)
    if installer is None:
        raise ValueError(
            f"parallelize has no plan for {type(model).__name__}. Pass one as plan= (see "
            "docs/diffusers.md), or call sw.shard, sw.attention and sw.all_gather in its forward. "
            f"It knows AutoencoderKLWan, {', '.join(PLANS)}"
        )
    return installer


def _known(model: nn.Module) -> Install | None:
    for name in (base.__name__ for base in type(model).__mro__):
        if name == "AutoencoderKLWan":
            return split_vae
        if name in PLANS:
            return partial(SplitTransformer, plan=PLANS[name])
    return None
