"""`parallelize` for diffusers' models and pipelines, and for any other nn.Module."""

from functools import partial
from typing import Any

from torch import nn

from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.models import install_model
from seqweave.integrations.diffusers.pipeline import split_pipeline
from seqweave.integrations.diffusers.plans import PLANS, sequence_tokens, video_tokens
from seqweave.integrations.general.blocks import stacks_in
from seqweave.integrations.general.model import is_autoencoder
from seqweave.integrations.general.plan import Call, Plan, SelfAttention, Shard, Unsupported
from seqweave.integrations.guidance_mesh import GuidanceMesh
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
        install_model(model, split, plan)
    else:
        split_pipeline(model, split, mesh, partial(_part_installer, plan))


def _part_installer(plan: Plan | None, part: nn.Module, is_denoiser: bool) -> Install | None:
    if is_denoiser:
        return partial(install_model, plan=plan)
    return install_model if is_autoencoder(part) or any(stacks_in(part)) else None
