"""The declaration of where a transformer's tokens are split, exchanged and gathered."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from seqweave.integrations.common import Split


@dataclass
class Call:
    """A module that is about to run. A rule changes its `arguments`, which are keyed by name."""

    module: nn.Module
    arguments: dict[str, Any]
    split: Split
    total: int | None = None  # all ranks' tokens; known to the rules of the model itself


Rule = Callable[[Call], None]


@dataclass(frozen=True)
class Shard:
    """A rule: keep this rank's tokens of `argument`, which is a tensor, a list of them or None.

    ndim: for an input that is per token only at times. It is left whole if it has fewer dimensions
        than this, or a length of 1 that broadcasts.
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

    def length(self, arguments: Mapping[str, Any]) -> int:
        """The argument's length before the cut."""
        value = arguments.get(self.argument)
        if value is None:
            raise ValueError(f"{self.argument} is needed to count the tokens, but was not passed")
        tensor: Tensor = value if isinstance(value, Tensor) else value[self.item or 0]
        return tensor.shape[self.dim]

    def _cut(self, tensor: Tensor | None, call: Call) -> Tensor | None:
        if tensor is None:
            return None
        if self.ndim is not None and (tensor.ndim < self.ndim or tensor.shape[self.dim] == 1):
            return tensor
        length = tensor.shape[self.dim]
        # Once cut, a wrong length could fit on some ranks, and they would wait for the others.
        if call.total is not None and length != call.total:
            raise ValueError(f"{self.argument} has {length} tokens, but the input has {call.total}")
        return tensor.narrow(self.dim, *own_tokens(length, call.split)).contiguous()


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


@dataclass(frozen=True)
class SelfAttention:
    """A module whose call to `scaled_dot_product_attention` is to see all ranks' tokens.

    rope: the argument with a row for each of all ranks' tokens. It is cut for the module, and gives
        every rank's share. So a layer depends on its arguments alone, and is still right when
        checkpointing reruns it after a forward of another length.
    text: where q, k and v have further tokens that every rank holds.
    text_mask: the module builds its mask from its own tokens, and hides only text with it. Any
        other mask must cover all ranks' tokens.
    later_calls: whether a second call is "self" or "cross" attention, by the class name of the
        processor, or of a module that has none. Others may make only one.
    fused: given the module, returns a faster `forward(module, attend, **arguments)` or None.
        `attend` is `sw.attention` with the group and sizes filled in.
    """

    rope: Shard | None = None
    text: Literal["first", "last"] | None = None
    text_mask: bool = False
    later_calls: Mapping[str, Literal["self", "cross"]] = field(default_factory=dict)
    fused: Callable[[Any], Callable[..., Any] | None] | None = None


@dataclass(frozen=True)
class Plan:
    """How to split a transformer. Keys are module names, in which * stands for any child.

    inputs: the rules for each module's arguments. "" is the model itself.
    attention: the self-attention modules. Cross-attention needs no entry.
    outputs: the modules whose output is gathered, and along which dimension.
    tokens: counts all ranks' tokens from the model and its arguments.
    carrier: the model's dict of keywords for its attention modules, if it has one. The count then
        travels in it, for attention that has no `rope`.

    Where neither `rope` nor `tokens` gives the lengths, ranks ask each other, in one round a layer.
    """

    inputs: Mapping[str, Sequence[Rule]]
    attention: Mapping[str, SelfAttention]
    outputs: Mapping[str, int] = field(default_factory=dict)
    tokens: Callable[[Any, Mapping[str, Any]], int] | None = None
    carrier: str | None = None

    def __post_init__(self) -> None:
        if not (self.inputs and self.attention):
            raise ValueError("a Plan needs at least one entry in inputs and in attention")
        if self.carrier and self.tokens is None:
            raise ValueError("a Plan with a carrier needs tokens")
        for name, spec in self.attention.items():
            if spec.text not in (None, "first", "last"):
                raise ValueError(f'text must be "first", "last" or None, not {spec.text!r}')
            if spec.text and not (spec.rope or self.carrier):
                raise ValueError(f"{name} needs a rope or a carrier to tell its text from the rest")


def own_tokens(total: int, split: Split) -> tuple[int, int]:
    """Where this rank's share of `total` tokens starts, and its length."""
    # Stock layers reshape with -1, which fails on an empty shard, and so on some ranks only.
    if total < split.size:
        raise ValueError(f"{total} tokens are too few to split between {split.size} ranks")
    sizes = split.sizes(total)
    return sum(sizes[: split.rank]), sizes[split.rank]
