"""Hints on where to cut and gather a model's tokens. None of them can change its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from seqweave.sharded import SequenceGroup, cut_evenly


@dataclass
class Call:
    """A module that is about to run. A rule changes its `arguments`, which are keyed by name."""

    module: nn.Module
    arguments: dict[str, Any]
    ranks: SequenceGroup
    total: int | None = None  # by the plan's `tokens`, for the rules of the model itself


Rule = Callable[[Call], None]


@dataclass(frozen=True)
class Shard:
    """A rule: cut `argument`, which is a tensor, a list of them or None.

    ndim: for an input that is per token only at times. It is left whole with fewer dimensions.
    item: cut only this item of a list.
    """

    argument: str
    dim: int = 1
    ndim: int | None = None
    item: int | None = None

    def __call__(self, call: Call) -> None:
        value = call.arguments.get(self.argument)
        if isinstance(value, list | tuple):
            items = [
                self._cut(x, call) if self.item in (None, i) else x for i, x in enumerate(value)
            ]
            call.arguments[self.argument] = tuple(items) if isinstance(value, tuple) else items
        elif value is not None:
            call.arguments[self.argument] = self._cut(value, call)

    def _cut(self, x: Tensor | None, call: Call) -> Tensor | None:
        if x is None or x.dim() < (self.ndim or 0):
            return x
        return cut_evenly(x, self.dim, call.ranks)


@dataclass(frozen=True)
class Unsupported:
    """A rule: refuse a call that passes `argument`."""

    argument: str

    def __call__(self, call: Call) -> None:
        if call.arguments.get(self.argument) is not None:
            raise ValueError(
                f"{self.argument} cannot be split between ranks: leave it out, or call "
                "sw.unparallelize(model) first"
            )


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    """An attention module.

    fused: given the module, returns a faster `forward(module, attend, **arguments)` or None.
        `attend` is `sw.attention` without its group, for tensors that behave as the whole.
    """

    fused: Callable[[Any], Callable[..., Any] | None] | None = None


@dataclass(frozen=True)
class Plan:
    """Keys are module names, in which * stands for any child and "" for the model.

    inputs: the rules for each module's arguments.
    attention: the attention modules that have a fused form.
    outputs: the modules whose output is gathered.
    tokens: counts the tokens from the model and its arguments, for `Call.total`.
    rowwise: modules that treat each token by itself, and so may be given plain rows.
    is_strict: refuse a model that lacks one of these names.
    """

    inputs: Mapping[str, Sequence[Rule]] = field(default_factory=dict)
    attention: Mapping[str, SelfAttention] = field(default_factory=dict)
    outputs: Mapping[str, int] = field(default_factory=dict)
    tokens: Callable[[Any, Mapping[str, Any]], int] | None = None
    rowwise: Sequence[str] = ()
    is_strict: bool = True
