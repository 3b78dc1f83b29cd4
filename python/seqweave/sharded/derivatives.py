"""Rules for a model's own calls of the autograd engine.

The engine inherits this thread's state, and a checkpoint's rerun needs `__torch_function__`. So
these hand over plain tensors, where other rules would switch that off.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from seqweave.sharded.bypasses import Proxy
from seqweave.sharded.fallback import GatheredView, plain
from seqweave.sharded.runs import EVERY
from seqweave.sharded.tensor import (
    SequenceGroup,
    Sharded,
    as_stored,
    local,
    placed,
    rule,
    summed,
)
from seqweave.torch_private import in_backward, tree_leaves, tree_map


def _unwrapped(tree: Any) -> Any:
    """Inside a backward, gradients are this rank's rows. Outside, they are the whole's."""
    take = local if in_backward() else plain
    with torch.enable_grad():
        return tree_map(lambda x: take(x) if isinstance(x, Proxy) else x, tree)


def _edges(inputs: Any) -> Any:
    return tree_map(
        lambda x: as_stored(get_gradient_edge, x) if isinstance(x, Proxy) else x, inputs
    )


@rule("backward")
def _backward(func: Any, outputs: Any, inputs: Any = None, **options: Any) -> Any:
    return func(_unwrapped(outputs), inputs=_edges(inputs), **_unwrapped(options))


@rule("grad")
def _grad(func: Any, outputs: Any, inputs: Any = None, **options: Any) -> Any:
    if inputs is None:  # The attribute.
        return as_stored(func, outputs)
    wants_zeros = options.pop("materialize_grads", False)
    found = func(_unwrapped(outputs), _edges(inputs), **_unwrapped(options))
    if wants_zeros:
        pairs = zip(inputs, found, strict=True)
        found = tuple([torch.zeros_like(local(x)) if g is None else g for x, g in pairs])
    if in_backward():
        return found
    some: Any = next(x for x in tree_leaves((outputs, inputs)) if isinstance(x, Proxy))
    ranks = (some.source if isinstance(some, GatheredView) else some).cut.ranks
    pairs = zip(inputs, found, strict=True)
    return tuple([None if g is None else _mean_over_ranks(x, g, ranks) for x, g in pairs])


def _mean_over_ranks(x: Any, gradient: Tensor, ranks: SequenceGroup) -> Tensor:
    """The model goes on to compute with it, so it must be one process's on every rank."""
    if not isinstance(x, Sharded):
        return summed(gradient, ranks) / ranks.size
    held = [(length, owner) for length, owner in x.cut.runs if owner in (ranks.rank, EVERY)]
    if EVERY in [owner for _, owner in held]:
        pieces = gradient.split_with_sizes([length for length, _ in held], x.cut.dim)
        pairs = zip(pieces, held, strict=True)
        gradient = torch.cat(
            [summed(rows, ranks) if owner == EVERY else rows for rows, (_, owner) in pairs],
            x.cut.dim,
        )
    return placed(gradient / ranks.size, x.cut)
