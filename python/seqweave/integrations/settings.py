"""What ranks must have in common in a model itself: its modes, its adapters and its weights."""

from collections import Counter

import torch
from torch import nn
from torch.distributed import ProcessGroup

from seqweave.integrations.fingerprint import fingerprints, number_of
from seqweave.integrations.randomness import is_dropout
from seqweave.ranks.agreement import share
from seqweave.torch_private import forward_hooks_on, own_parameters

# The attributes in which each of PEFT's layers keeps its state.
_ADAPTER_STATE = {
    "active adapters": "_active_adapter",
    "whether adapters are disabled": "_disable_adapters",
    "merged adapters": "merged_adapters",
    "adapter scales": "scaling",
}
_SAMPLE = 256  # values compared of each weight


def settings_of(model: nn.Module) -> dict[str, str]:
    modules = list(model.modules())
    weights = (p for module in modules for p in own_parameters(module).values() if p is not None)
    flags = {
        "training mode": [module.training for module in modules],
        "gradient checkpointing": [bool(vars(m).get("gradient_checkpointing")) for m in modules],
        "which parameters train": [p.requires_grad for p in weights if torch.is_grad_enabled()],
    }
    texts = {key: f"{sum(x)} of {len(x)} (pattern {hash(tuple(x)):x})" for key, x in flags.items()}
    texts["dropout"] = _summary([m.p for m in modules if m.training and is_dropout(m)])
    adapted = [vars(module) for module in modules if "_disable_adapters" in vars(module)]
    for name, attribute in _ADAPTER_STATE.items():
        texts[name] = _summary([layer.get(attribute) for layer in adapted])
    return texts


def hook_count(model: nn.Module) -> int:
    """Of those that may be handed sharded tensors."""
    _, *parts = model.modules()
    return sum(forward_hooks_on(part) for part in parts)


def compare_weights(model: nn.Module, group: ProcessGroup, operation: str) -> None:
    """Raise on every rank if a weight that all of them have at hand differs, by a sample of it."""
    samples = {
        name: weight.detach().flatten()[:: (weight.numel() // _SAMPLE) | 1].clone()
        for name, weight in _whole_weights(model).items()
    }
    ranks = share(group, fingerprints(samples))
    common = [name for name in ranks[0] if all(name in theirs for theirs in ranks)]
    for rank, theirs in enumerate(ranks):
        if unequal := [name for name in common if theirs[name] != ranks[0][name]]:
            raise ValueError(
                f"{operation}: ranks 0 and {rank} disagree on {len(unequal)} weights, such as "
                f"{unequal[0]}. Load the same weights, seed the ranks alike before new ones are "
                "made, or wrap the model in DDP before its first forward"
            )


def _whole_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    hooks = (getattr(vars(m).get("_diffusers_hook"), "hooks", ()) for m in model.modules())
    if any("group_offloading" in names for names in hooks):  # It may leave uninitialised stand-ins.
        return {}
    shard_marks = {"_fsdp_flattened", "_is_flat_param", "ds_id"}
    return {
        name: weight
        for name, weight in model.named_parameters()
        if type(weight) is nn.Parameter and not weight.is_meta and not shard_marks & {*vars(weight)}
    }


def _summary(values: list[object]) -> str:
    if not values:
        return "none"
    texts = [repr(value) for value in values]
    counts = ", ".join(f"{text} in {n} layers" for text, n in Counter(texts).most_common(3))
    return f"{counts} (pattern {number_of(texts):x})"
