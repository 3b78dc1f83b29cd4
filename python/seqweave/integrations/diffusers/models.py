"""What diffusers adds to the general route: built-in plans, backends, and settings to compare."""

import sys
from dataclasses import replace
from typing import Any

from torch import nn

from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.backends import route_backends
from seqweave.integrations.diffusers.plans import PLANS
from seqweave.integrations.diffusers.private import HOOK_REGISTRY, backend_set_on, hook_registry
from seqweave.integrations.general.model import split_module
from seqweave.integrations.general.plan import Plan
from seqweave.integrations.installed import is_a
from seqweave.integrations.settings import Survey, attributes

_CONTEXT_PARALLEL = "ContextParallelSplitHook", "ContextParallelGatherHook"
_OFFLOADING = "GroupOffloadingHook", "LazyPrefetchGroupOffloadingHook", "LayerExecutionTrackerHook"


def install_model(model: nn.Module, split: Split, plan: Plan | None = None) -> None:
    if plan is None:
        # A class of the user's that has such a name may work otherwise.
        stock = (x for x in type(model).__mro__ if x.__name__ in PLANS and _is_diffusers(x))
        plan = next((PLANS[base.__name__] for base in stock), Plan())
        plan = replace(plan, is_strict=False)  # A subclass or a cache may have moved the parts.
    split_module(model, split, plan, _settings)
    route_backends()


def diffusers_hooks(module: nn.Module) -> list[Any]:
    registry = hook_registry(module)
    return [] if registry is None else list(registry.hooks.values())


def _is_diffusers(kind: type) -> bool:
    return getattr(sys.modules.get("diffusers"), kind.__name__, None) is kind


def _settings(survey: Survey) -> dict[str, Any]:
    """Processors, and hooks such as step caches: they decide which exchanges take place."""
    kinds = {(type(x), backend_set_on(x)) for x in survey.ask(attributes, "processor")}
    processors = sorted({f"{kind.__name__} on {backend}" for kind, backend in kinds})
    hooks: dict[str, Any] = {}
    for registry in survey.ask(attributes, HOOK_REGISTRY):
        for hook in registry.hooks.values():
            if any(is_a(hook, "diffusers.hooks.context_parallel", x) for x in _CONTEXT_PARALLEL):
                raise ValueError(
                    "diffusers' own context parallelism is on: use only one of the two"
                )
            if not any(is_a(hook, "diffusers.hooks.group_offloading", x) for x in _OFFLOADING):
                hooks.setdefault(type(hook).__name__, vars(hook))
    return {"processors": ", ".join(processors), "hooks": hooks}
