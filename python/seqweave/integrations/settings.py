"""What ranks must have in common in a model's modules, found in one walk over them."""

from collections import Counter
from itertools import chain
from typing import Any

import torch
from torch import nn

from seqweave.integrations.fingerprint import number_of
from seqweave.torch_private import Dropout, children_of, forward_hooks_on, own_parameters

# The attributes in which each of PEFT's layers keeps its state.
_ADAPTER_STATE = {
    "active adapters": "_active_adapter",
    "whether adapters are disabled": "_disable_adapters",
    "merged adapters": "merged_adapters",
    "adapter scales": "scaling",
}


class Survey:
    """A model as it is now. Every forward makes one, so it does little for each module."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = modules_of(model)
        self._attributes = list(map(vars, self.modules))
        self._modes = [module.training for module in self.modules]
        self._dropout = [m.p for m in self.modules if m.training and isinstance(m, Dropout) and m.p]

    def drawing(self) -> tuple[bool, bool]:
        """Whether any module is in training mode, and whether any dropout is."""
        return any(self._modes), bool(self._dropout)

    def hook_count(self) -> int:
        """Of those that may be handed sharded tensors, which the model's own are not."""
        return sum(map(forward_hooks_on, self.modules[1:]))

    def settings(self) -> dict[str, str]:
        tables = map(own_parameters, self.modules if torch.is_grad_enabled() else ())
        weights = chain.from_iterable(map(dict.values, tables))
        flags = {
            "training mode": self._modes,
            "gradient checkpointing": [
                bool(x.get("gradient_checkpointing")) for x in self._attributes
            ],
            "which parameters train": [p.requires_grad for p in weights if p is not None],
        }
        texts = {k: f"{sum(x)} of {len(x)} (pattern {hash(tuple(x)):x})" for k, x in flags.items()}
        texts["dropout"] = _summary(self._dropout)
        adapted = [x for x in self._attributes if "_disable_adapters" in x]
        for name, attribute in _ADAPTER_STATE.items():
            texts[name] = _summary([layer.get(attribute) for layer in adapted])
        return texts


def settings_of(model: nn.Module) -> dict[str, str]:
    return Survey(model).settings()


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` by depth, at a fraction of the cost: it builds no names."""
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in children_of(module).values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def _summary(values: list[Any]) -> str:
    if not values:
        return "none"
    texts = [repr(value) for value in values]
    counts = ", ".join(f"{text} in {n} layers" for text, n in Counter(texts).most_common(3))
    return f"{counts} (pattern {number_of(texts):x})"
