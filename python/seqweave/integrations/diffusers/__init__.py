"""`parallelize` for diffusers' transformers, VAEs and pipelines, and plans for other models."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.models import PLANS, sequence_tokens, video_tokens
from seqweave.integrations.diffusers.pipeline import synchronize_calls
from seqweave.integrations.diffusers.plan import Call, Plan, SelfAttention, Shard, Unsupported
from seqweave.integrations.diffusers.transformer import SplitTransformer
from seqweave.integrations.diffusers.vae import split_vae
from seqweave.integrations.installed import Install, apply, unwrap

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


def install(model: Any, split: Split, plan: Plan | None = None) -> None:
    if not isinstance(plan, Plan | None):
        raise TypeError(f"plan must be a seqweave Plan, not {type(plan).__name__}")
    if isinstance(model, nn.Module):
        _installer(model, plan)(model, split)
    else:
        _install_pipeline(model, split, plan)


def _install_pipeline(pipeline: Any, split: Split, plan: Plan | None) -> None:
    parts = {
        name: unwrap(part)
        for name, part in getattr(pipeline, "components", {}).items()
        if isinstance(part, nn.Module)
    }
    denoisers = [name for name in parts if "transformer" in name]
    if not denoisers:
        raise ValueError(f"{type(pipeline).__name__} has no transformer to split")
    with ExitStack() as on_failure:
        for name, part in parts.items():
            # Text encoders, ControlNets and other VAEs run whole on every rank.
            if name in denoisers or _known(part):
                installer = _installer(part, plan if name in denoisers else None)
                on_failure.callback(apply(part, split.branch(), installer))
        on_failure.pop_all()
    synchronize_calls(pipeline, split)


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
