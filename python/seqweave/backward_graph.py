"""Walks autograd's graph, and takes gradients that are only a part of a weight's."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from seqweave.torch_private import gradient_hooks


def nodes_from(roots: Iterable[Node | None], stop: Node | None = None) -> Iterator[Any]:
    """Those that a backward from `roots` would reach without passing `stop`."""
    seen, unvisited = {stop, None}, list(roots)
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            unvisited += [parent for parent, _ in node.next_functions]


def leaves_from(root: Node | None, stop: Node | None = None) -> list[Tensor]:
    return [node.variable for node in nodes_from([root], stop) if hasattr(node, "variable")]


def gradients_past_hooks(roots: Any, leaves: Sequence[Tensor], starts: Any) -> list[Tensor | None]:
    """As `torch.autograd.grad`, without the weights' hooks, which are for their whole gradient."""
    tables = [(table, dict(table)) for table in map(gradient_hooks, leaves) if table]
    try:
        for table, _ in tables:
            table.clear()
        return list(torch.autograd.grad(roots, leaves, starts, allow_unused=True))
    finally:
        for table, hooks in tables:
            table.update(hooks)


def refuse_graph(what: str) -> None:
    """For a backward. `once_differentiable` lets a second derivative go missing in silence."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{what} has no second derivative, so pass create_graph=False")
