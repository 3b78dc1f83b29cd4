"""A user's own attention kernel."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from seqweave.attention.kernels.plain import HEAD_RANGE, parameters_of, takes_heads
from seqweave.compiling import between_graphs
from seqweave.sharded.attention.exchange import attend
from seqweave.sharded.fallback import on_whole_tensors
from seqweave.sharded.proxy import Proxy
from seqweave.sharded.tensor import whole
from seqweave.torch_private import tree_leaves, tree_map

_Given = dict[int | str, Any]  # a call's arguments, by place or by name


def split_by_heads(
    function: Callable[..., Tensor], *, heads_first: bool = False
) -> Callable[..., Tensor]:
    """Declare `function(q, k, v, ...)` as attention, so that `parallelize` splits it.

    Each rank then calls it on all tokens of some heads, with the other arguments whole. If it
    treats heads differently, give it a parameter `head_range`: that gets the query heads which it
    has. Outside a split model it runs as before, with all heads.

    Args:
        function: its first three tensors and its result are [B, S, H, D]. It may read addresses.
        heads_first: its tensors are [B, H, S, D].
    """
    is_told = takes_heads(function)
    order = parameters_of(function) or ["query", "key", "value"]

    def usual(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if heads_first else x

    def call(given: _Given, head_range: range) -> Tensor:
        named = {name: x for name, x in given.items() if isinstance(name, str)}
        named |= {HEAD_RANGE: head_range} if is_told else {}
        return function(*[x for place, x in given.items() if isinstance(place, int)], **named)

    @between_graphs
    def split(given: _Given, places: list[int | str]) -> Any:
        others = {place: tree_map(whole, x) for place, x in given.items() if place not in places}
        is_learned = any(getattr(x, "requires_grad", False) for x in tree_leaves(others))
        if is_learned and torch.is_grad_enabled():
            return NotImplemented

        def kernel(q: Tensor, k: Tensor, v: Tensor, head_range: range) -> Tensor:
            own = {place: usual(x).contiguous() for place, x in zip(places, (q, k, v), strict=True)}
            return usual(call(given | others | own, head_range))

        q, k, v = (usual(given[place]).transpose(1, 2) for place in places)
        out = attend(q, k, v, enable_gqa=True, knows_places=True, kernel=kernel)
        return out if out is NotImplemented else usual(out.transpose(1, 2))

    @wraps(function)
    def declared(*args: Any, **kwargs: Any) -> Any:
        given: _Given = dict(enumerate(args))
        given |= {name: kwargs[name] for name in [*order, *kwargs] if name in kwargs}
        places = [place for place, x in given.items() if isinstance(x, Tensor)][:3]
        if len(places) < 3:
            raise TypeError("a function under split_by_heads takes q, k and v as its first tensors")
        heads = range(given[places[0]].shape[1 if heads_first else 2])
        if not any([isinstance(given[place], Proxy) for place in places]):
            return call(given, heads)
        if (out := split(given, places)) is not NotImplemented:
            return out
        return on_whole_tensors(function, args, kwargs | ({HEAD_RANGE: heads} if is_told else {}))

    return declared
