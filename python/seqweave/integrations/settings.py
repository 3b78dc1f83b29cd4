"""What ranks must have in common in a model's modules, found in one walk over them."""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import nn

from seqweave.integrations.fingerprint import number_of
from seqweave.torch_private import Dropout, children_of, hook_tables, own_parameters
from seqweave_ops import backend

Answer = TypeVar("Answer")

# The attributes in which each of PEFT's layers keeps its state.
_ADAPTER_STATE = {
    "active adapters": "_active_adapter",
    "whether adapters are disabled": "_disable_adapters",
    "merged adapters": "merged_adapters",
    "adapter scales": "scaling",
}


class Survey:
    """A model as it is now. It keeps its answers, and serves for as long as it `is_current`."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = modules_of(model)
        self._answers: dict[tuple[object, ...], Any] = {}
        processors = (x for x in self.ask(attributes, "processor") if hasattr(x, "__dict__"))
        self._holders = [*self.modules, *processors]
        self._state, self.writes = self._stamp()

    def is_current(self) -> bool:
        """Whether nothing but tensors' values has changed. Brings `writes` up to date.

        Attributes count to one level of containers, and other objects by identity.
        """
        state, self.writes = self._stamp()
        return state == self._state

    def ask(self, question: Callable[..., Answer], *arguments: object) -> Answer:
        """`question(modules, *arguments)`, which must read only what `is_current` covers."""
        key = question, *arguments
        if key not in self._answers:
            self._answers[key] = question(self.modules, *arguments)
        return cast(Answer, self._answers[key])

    def _stamp(self) -> tuple[object, object]:
        stamp = backend.native("stamp")
        return (object(), object()) if stamp is None else stamp(self._holders)


def attributes(modules: list[nn.Module], name: str) -> list[Any]:
    return [x for module in modules if (x := vars(module).get(name)) is not None]


def may_draw(modules: list[nn.Module]) -> tuple[bool, bool]:
    """Whether any module is in training mode, and whether any dropout is."""
    return any(module.training for module in modules), bool(_dropout(modules))


def hook_count(modules: list[nn.Module]) -> int:
    """Of those that may be handed sharded tensors, which the model's own are not."""
    return sum(len(table) for module in modules[1:] for table in hook_tables(module))


def settings(modules: list[nn.Module], has_gradients: bool) -> dict[str, str]:
    tables = list(map(vars, modules))
    weights = chain.from_iterable(map(dict.values, map(own_parameters, modules)))
    flags = {
        "training mode": [module.training for module in modules],
        "gradient checkpointing": [bool(x.get("gradient_checkpointing")) for x in tables],
        "which parameters train": [
            p.requires_grad for p in (weights if has_gradients else ()) if p is not None
        ],
    }
    texts = {k: f"{sum(x)} of {len(x)} (pattern {hash(tuple(x)):x})" for k, x in flags.items()}
    texts["dropout"] = _summary(_dropout(modules))
    adapted = [x for x in tables if "_disable_adapters" in x]
    for name, attribute in _ADAPTER_STATE.items():
        texts[name] = _summary([layer.get(attribute) for layer in adapted])
    return texts


def settings_of(model: nn.Module) -> dict[str, str]:
    return settings(modules_of(model), torch.is_grad_enabled())


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` by depth, at a fraction of the cost: it builds no names."""
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in children_of(module).values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def _dropout(modules: list[nn.Module]) -> list[float]:
    return [m.p for m in modules if m.training and isinstance(m, Dropout) and m.p]


def _summary(values: list[Any]) -> str:
    if not values:
        return "none"
    texts = [repr(value) for value in values]
    counts = ", ".join(f"{text} in {n} layers" for text, n in Counter(texts).most_common(3))
    return f"{counts} (pattern {number_of(texts):x})"
