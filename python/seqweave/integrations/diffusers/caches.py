"""diffusers' hooks on a split model: a step cache must decide alike on every rank."""

from typing import Any

import torch
from torch import Tensor, nn

from seqweave.collectives import all_reduce
from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.patching import Patch, diffusers_hooks

# These decide by step and timestep, or follow a hook that does. They keep only their own tokens.
_FOLLOW_A_SCHEDULE = {
    "FBCBlockHook",
    "FasterCacheBlockHook",
    "FasterCacheDenoiserHook",
    "MagCacheBlockHook",
    "MagCacheHeadHook",
    "PyramidAttentionBroadcastHook",
    "TaylorSeerCacheHook",
}
# Besides hooks with a state of unknown meaning, these would take a shard for the whole.
_NEED_ALL_TOKENS = {
    "ContextParallelGatherHook",
    "ContextParallelSplitHook",
    "SmoothedEnergyGuidanceHook",
}


def adapt_caches(model: nn.Module, split: Split) -> dict[str, Any]:
    """Make each cache decide for all ranks, or refuse it. Gives settings that ranks must share."""
    settings: dict[str, Any] = {}
    for hook in (hook for module in model.modules() for hook in diffusers_hooks(module)):
        name = type(hook).__name__
        calibrates = getattr(getattr(hook, "config", None), "calibrate", False)
        if name == "FBCHeadBlockHook":
            _FirstBlockDecision(model, split, hook)
        elif name not in _FOLLOW_A_SCHEDULE or calibrates:
            if name in _NEED_ALL_TOKENS or hook._is_stateful:
                raise ValueError(
                    f"{name} would see only one rank's tokens, so ranks could go wrong or part "
                    "ways. Remove it. FirstBlockCache, FasterCache, PyramidAttentionBroadcast, "
                    "TaylorSeer and a calibrated MagCache do work on a parallelized model"
                )
            continue
        settings.setdefault(name, vars(hook))
    return settings


class _FirstBlockDecision(Patch):
    """FirstBlockCache's test of how much the first residual has changed, over all tokens."""

    def __init__(self, model: nn.Module, split: Split, hook: Any) -> None:
        super().__init__(model, split)
        self.hook = hook
        self.replace(hook, "_should_compute_remaining_blocks", self.has_changed)

    @torch._disable_dynamo
    def has_changed(self, residual: Tensor) -> bool:
        if self.model is None:
            return bool(self.original(residual))
        previous = self.hook.state_manager.get_state().head_block_residual
        if previous is None:
            return True
        sums = [x.detach().abs().sum(dtype=torch.float32) for x in (residual - previous, previous)]
        change, size = all_reduce(torch.stack(sums), self.split.group, check=False)
        return bool(change / size > self.hook.threshold)
