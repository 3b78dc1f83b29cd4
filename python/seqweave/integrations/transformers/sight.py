"""Which keys a query sees, read from the rules that transformers would build a mask from."""

import inspect
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

from torch import Tensor


class Sight(NamedTuple):
    """Padding and documents aside. None leaves a side open."""

    left: int | None = None
    right: int | None = None  # outside a span
    chunk: int | None = None  # no query sees past a multiple of this
    spans: Tensor | None = None  # [B, S]; tokens with one number, unless it is -1, see each other
    outreached: int | None = None  # a `left` that does not hold inside a span
    reads_positions: bool = False  # to find documents
    unknown: tuple[str, ...] = ()  # rules that none of this describes

    @property
    def is_causal(self) -> bool:
        return self.right == 0 and self.spans is None


def sight_of(rule: Callable[..., Any]) -> Sight:
    if getattr(rule, "__module__", None) != "transformers.masking_utils":
        return Sight(unknown=(repr(getattr(rule, "__qualname__", rule)),))
    captured = inspect.getclosurevars(rule).nonlocals
    match name := rule.__qualname__.partition(".")[0]:
        case "bidirectional_mask_function":
            return Sight()
        case "causal_mask_function":
            return Sight(right=0)
        case "sliding_window_overlay":
            return Sight(left=captured["sliding_window"] - 1)
        case "sliding_window_bidirectional_overlay":
            return Sight(left=captured["sliding_window"], right=captured["sliding_window"])
        case "chunked_overlay":
            return Sight(chunk=captured["chunk_size"])
        case "packed_sequence_mask_function":  # Tokens finds documents in the whole batch.
            return Sight(reads_positions=True)
        case "remap_positions_for_packed_sequence":
            return sight_of(captured["mask_function"])
        case "and_masks":
            return reduce(_both, map(sight_of, captured["mask_functions"]))
        case "or_masks":
            return _either(*captured["mask_functions"])
    return Sight(unknown=(name,))


def _both(a: Sight, b: Sight) -> Sight:
    unknown = a.unknown + b.unknown
    if b.spans is not None:
        a, b = b, a
    if (a.spans is not None and b.right is not None) or (a.chunk and b.chunk):
        unknown += ("and_masks",)
    return a._replace(
        left=_least(a.left, b.left),
        right=_least(a.right, b.right),
        chunk=a.chunk or b.chunk,
        reads_positions=a.reads_positions or b.reads_positions,
        unknown=unknown,
    )


def _either(first: Callable[..., Any], *others: Callable[..., Any]) -> Sight:
    sight = sight_of(first)
    if sight.is_causal and not sight.chunk and _names(others) == ["blockwise_overlay"]:
        spans = inspect.getclosurevars(others[0]).nonlocals["block_sequence_ids"]
        return sight._replace(spans=spans, outreached=sight.left)
    return sight._replace(unknown=(*sight.unknown, "or_masks"))


def _names(rules: Iterable[Callable[..., Any]]) -> list[str]:
    return [getattr(rule, "__qualname__", "").partition(".")[0] for rule in rules]


def _least(a: int | None, b: int | None) -> int | None:
    return min((x for x in (a, b) if x is not None), default=None)
