"""What ties a denoiser's passes to each other, or to other ranks, and so limits where they run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from seqweave.host_generators import host_states
from seqweave.integrations.diffusers.models import diffusers_hooks
from seqweave.integrations.diffusers.noise import random_state
from seqweave.integrations.diffusers.private import context_of, is_stateful
from seqweave.integrations.diffusers.reachable import Reachable, Reading
from seqweave.integrations.installed import is_a
from seqweave.integrations.settings import modules_of
from seqweave.torch_private import children_of, tree_leaves, writes_to

ALL_PASSES = ""  # in the place of a cache context's name, for state that is not kept by context

_STATELESS_WRAPPERS = "accelerate", "diffusers", "seqweave", "torch"
USE_ONE_DIMENSION = "Pass a 1-D group, which splits only the sequence"


def stateful_hooks(model: nn.Module) -> list[Any]:
    return [hook for m in modules_of(model) for hook in diffusers_hooks(m) if is_stateful(hook)]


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


def processors(model: nn.Module) -> frozenset[type]:
    found = (vars(m).get("processor") or children_of(m).get("processor") for m in modules_of(model))
    return frozenset(type(processor) for processor in found if processor is not None)


def treats_samples_by_place(processor: type) -> bool:
    """PAG's do so too slightly for a trial in bf16 to show."""
    from diffusers.models import attention_processor as stock

    kinds = (
        *(stock.PAGIdentitySelfAttnProcessor2_0, stock.PAGCFGIdentitySelfAttnProcessor2_0),
        *(stock.PAGJointAttnProcessor2_0, stock.PAGCFGJointAttnProcessor2_0),
        *(stock.PAGHunyuanAttnProcessor2_0, stock.PAGCFGHunyuanAttnProcessor2_0),
        *(stock.PAGIdentitySanaLinearAttnProcessor2_0, stock.PAGCFGSanaLinearAttnProcessor2_0),
    )
    return issubclass(processor, kinds)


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
def leaving_no_trace(model: nn.Module, inputs: Any, device: torch.device) -> Iterator[None]:
    """Refuse a forward with effects on the pipeline, which the lanes that skip it would miss."""
    noise, versions = (random_state(device), host_states()), _versions(inputs)
    yield
    name = type(model).__name__
    if (random_state(device), host_states()) != noise:
        raise ValueError(
            f"{name} draws random numbers, so its guidance passes cannot run side by side. "
            f"Call .eval() on it if that is dropout. {USE_ONE_DIMENSION}"
        )
    if _versions(inputs) != versions:
        raise ValueError(
            f"{name} changes its arguments in place, so its guidance passes cannot run side by "
            f"side. {USE_ONE_DIMENSION}"
        )


class Writes:
    """Tells whether a pass has left anything behind that a later one could read."""

    def __init__(self, denoiser: nn.Module) -> None:
        self._denoiser = denoiser
        self.place: str | None = None  # where the last pass wrote, if it did
        self._found: Reading | None = None  # at the last search, unless a pass has written since
        self._search()

    def code(self) -> int:
        """Changes when the denoiser is given other code, such as a hook."""
        self._read()
        return self._reachable.code

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = self._read()
        yield
        self.place = self._reachable.change(before, self._reachable.read())
        if self.place is not None:
            self._found = None

    def _read(self) -> Reading:
        reading = self._reachable.read()
        # A search is slow, and is not needed while the places that are known show a write.
        if self.place is None and (not self._found or self._reachable.change(self._found, reading)):
            return self._search()
        return reading

    def _search(self) -> Reading:
        self._reachable = Reachable(self._denoiser)
        reading = self._reachable.read()
        self._found = reading
        return reading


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
