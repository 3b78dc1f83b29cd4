"""What ties a denoiser's passes to each other, or to other ranks, and so limits where they run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from seqweave.integrations.diffusers.models import diffusers_hooks
from seqweave.integrations.diffusers.noise import random_state
from seqweave.integrations.diffusers.private import context_of, is_stateful
from seqweave.integrations.installed import is_a
from seqweave.torch_private import children_of, forward_hooks_on, tree_leaves, writes_to

ALL_PASSES = ""  # in the place of a cache context's name, for state that is not kept by context

_STATELESS_WRAPPERS = "accelerate", "diffusers", "seqweave", "torch"
_USE_ONE_DIMENSION = "Pass a 1-D group, which splits only the sequence"


def stateful_hooks(model: nn.Module) -> list[Any]:
    return [hook for m in model.modules() for hook in diffusers_hooks(m) if is_stateful(hook)]


def state_key(model: nn.Module) -> str | None:
    """Calls with the same key share state, and so must run on one lane. None if there is none."""
    if _has_foreign_forward(model):
        return ALL_PASSES
    keys = set()
    for hook in stateful_hooks(model):
        managers = [
            x for x in vars(hook).values() if is_a(x, "diffusers.hooks.hooks", "StateManager")
        ]
        if not managers or not type(hook).__module__.startswith("diffusers."):
            return ALL_PASSES
        # Outside any context, the hooks name one themselves on the lane that runs them.
        keys |= {x.name if x else "inference" for x in map(context_of, managers)}
    return ALL_PASSES if len(keys) > 1 else next(iter(keys), None)


def processors(model: nn.Module) -> frozenset[str]:
    found = (vars(m).get("processor") or children_of(m).get("processor") for m in model.modules())
    return frozenset(type(processor).__name__ for processor in found if processor is not None)


def count_hooks(model: nn.Module) -> int:
    return sum(forward_hooks_on(m) for m in model.modules())


def refuse_weights_outside(lane: ProcessGroup, name: str, model: nn.Module) -> None:
    """A forward that calls on another lane's ranks would wait for a pass that they skip."""
    groups = (vars(module).get("process_group") for module in model.modules())
    ranks = {
        r for g in groups if isinstance(g, ProcessGroup) for r in dist.get_process_group_ranks(g)
    }
    for mesh in {x.device_mesh for x in model.parameters() if hasattr(x, "device_mesh")}:
        ranks.update(mesh.mesh.flatten().tolist())
    if not ranks <= set(dist.get_process_group_ranks(lane)):
        raise ValueError(
            f"{name} is sharded or wrapped over ranks that run different guidance passes. Do that "
            "over the mesh's sequence dimension only, or pass a 1-D group"
        )


@contextmanager
def leaving_no_trace(
    model: nn.Module, inputs: Any, device: torch.device, may_count: bool
) -> Iterator[None]:
    """Refuse a forward with effects that the lanes which skip it would miss."""
    noise, numbers, versions = random_state(device), _numbers(model), _versions(inputs)
    yield
    name = type(model).__name__
    if random_state(device) != noise:
        raise ValueError(
            f"{name} draws random numbers, so its guidance passes cannot run side by side. "
            f"Call .eval() on it if that is dropout. {_USE_ONE_DIMENSION}"
        )
    if _versions(inputs) != versions:
        raise ValueError(
            f"{name} changes its arguments in place, so its guidance passes cannot run side by "
            f"side. {_USE_ONE_DIMENSION}"
        )
    changed = [key for key, value in _numbers(model).items() if numbers.get(key) != value]
    if changed and not may_count:
        raise ValueError(
            f"{name} carries {changed[0]!r} from call to call, as a step cache does, so its "
            f"guidance passes cannot run side by side. {_USE_ONE_DIMENSION}"
        )


def _numbers(model: nn.Module) -> dict[str, Any]:
    return {key: x for key, x in vars(model).items() if isinstance(x, int | float)}


def _versions(inputs: Any) -> list[tuple[int, int | None]]:
    return [
        (id(x), writes_to(x) if isinstance(x, torch.Tensor) else 0) for x in tree_leaves(inputs)
    ]


def _has_foreign_forward(model: nn.Module) -> bool:
    """Step caches from other libraries put their own in, and count the calls in a closure."""
    forward = vars(model).get("forward", type(model).forward)
    function = getattr(forward, "func", None) or getattr(forward, "__func__", forward)
    # Not __module__, which functools.wraps overwrites.
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return function is not type(model).forward and package not in _STATELESS_WRAPPERS
