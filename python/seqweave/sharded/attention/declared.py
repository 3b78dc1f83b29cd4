"""A user's own attention kernel."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor

from seqweave.attention.kernels.plain import HEAD_RANGE, takes_heads
from seqweave.compiling import between_graphs
from seqweave.sharded.attention.exchange import attend
from seqweave.sharded.fallback import on_whole_tensors
from seqweave.sharded.proxy import Proxy
from seqweave.sharded.tensor import whole
from seqweave.torch_private import tree_leaves, tree_map


def split_by_heads(
    function: Callable[..., Tensor], *, heads_first: bool = False
) -> Callable[..., Tensor]:
    """Declare `function(q, k, v, ...)` as attention, so that `parallelize` splits it.

    Each rank then calls it on all tokens of some heads, with the other arguments whole. If it
    treats heads differently, give it a parameter `head_range`: that gets the query heads which it
    has. Outside a split model it runs as before, with all heads.

    Args:
        function: takes and gives [B, S, H, D]. It may read tensors' addresses.
        heads_first: its tensors are [B, H, S, D].
    """
    is_told = takes_heads(function)

    def usual(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if heads_first else x

    @between_graphs
    def split(q: Tensor, k: Tensor, v: Tensor, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map(whole, (args, kwargs))
        if any(getattr(x, "requires_grad", False) for x in tree_leaves((args, kwargs))):
            return NotImplemented

        def kernel(q: Tensor, k: Tensor, v: Tensor, head_range: range) -> Tensor:
            told = {HEAD_RANGE: head_range} if is_told else {}
            return usual(
                function(*(usual(x).contiguous() for x in (q, k, v)), *args, **kwargs | told)
            )

        q, k, v = (usual(x).transpose(1, 2) for x in (q, k, v))
        out = attend(q, k, v, enable_gqa=True, knows_places=True, kernel=kernel)
        return out if out is NotImplemented else usual(out.transpose(1, 2))

    @wraps(function)
    def declared(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_told:
            kwargs = {**kwargs, HEAD_RANGE: range(q.shape[1 if heads_first else 2])}
        if not any([isinstance(x, Proxy) for x in (q, k, v)]):
            return function(q, k, v, *args, **kwargs)
        out = split(q, k, v, args, kwargs)
        return (
            on_whole_tensors(function, (q, k, v, *args), kwargs) if out is NotImplemented else out
        )

    return declared
