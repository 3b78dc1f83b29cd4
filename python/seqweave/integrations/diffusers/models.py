"""What diffusers adds to the general route: built-in plans, backends, and settings to compare."""

from dataclasses import replace
from typing import Any

from torch import nn

from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.backends import route_backends
from seqweave.integrations.diffusers.plans import PLANS
from seqweave.integrations.diffusers.private import backend_set_on, hook_registry
from seqweave.integrations.general.model import split_module
from seqweave.integrations.general.plan import Plan


def install_model(model: nn.Module, split: Split, plan: Plan | None = None) -> None:
    if plan is None:
        names = (base.__name__ for base in type(model).__mro__)
        plan = next((PLANS[name] for name in names if name in PLANS), Plan())
        plan = replace(plan, is_strict=False)  # A subclass or a cache may have moved the parts.
    split_module(model, split, plan, _settings)
    route_backends()


def diffusers_hooks(module: nn.Module) -> list[Any]:
    registry = hook_registry(module)
    return [] if registry is None else list(registry.hooks.values())


def _settings(model: nn.Module) -> dict[str, Any]:
    """Processors, and hooks such as step caches: they decide which exchanges take place."""
    processors = set()
    hooks: dict[str, Any] = {}
    for module in model.modules():
        if (processor := vars(module).get("processor")) is not None:
            backend = backend_set_on(processor)
            processors.add(f"{type(processor).__name__} on {backend}")
        for hook in diffusers_hooks(module):
            if type(hook).__name__.startswith("ContextParallel"):
                raise ValueError(
                    "diffusers' own context parallelism is on: use only one of the two"
                )
            if "Offload" not in type(hook).__name__:
                hooks.setdefault(type(hook).__name__, vars(hook))
    return {"processors": ", ".join(sorted(processors)), "hooks": hooks}
