"""Rules for operators that copy elements into a new arrangement."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.proxy import Proxy, Sharded
from seqweave.sharded.recipes import step
from seqweave.sharded.runs import EVERY
from seqweave.sharded.tensor import Cut, cut_evenly, fitted, local, operand, placed, rule

FEWEST_ROWS = 16  # on a rank
MOST_WASTED = 0.02  # of a rank's work


@rule("repeat")
def _repeat(func: Any, x: Sharded, *args: Any, **kwargs: Any) -> Any:
    counts = [*args, *kwargs.values()]
    counts = list(counts[0]) if isinstance(counts[0], list | tuple) else counts
    dim = x.cut.dim + len(counts) - x.ndim
    if len(counts) < x.ndim or any(isinstance(n, Tensor) for n in counts):
        return NotImplemented
    rows = step(Tensor.repeat, local(x), counts)
    return placed(rows, x.cut, dim, runs.repeated(x.cut.runs, counts[dim]))


@rule("repeat_interleave")
def _interleave(func: Any, x: Any, repeats: Any = None, dim: Any = None, **size: Any) -> Any:
    if not isinstance(x, Sharded) or isinstance(repeats, Tensor) or dim is None or repeats < 1:
        return NotImplemented
    held = runs.scaled(x.cut.runs, repeats if dim % x.ndim == x.cut.dim else 1)
    return placed(step(Tensor.repeat_interleave, local(x), repeats, dim), x.cut, None, held)


@rule("index_select")
def _index_select(func: Any, x: Any, dim: int, index: Tensor) -> Any:
    if not isinstance(x, Sharded) or isinstance(index, Proxy) or dim % x.ndim == x.cut.dim:
        return NotImplemented
    return placed(step(func, local(x), dim, index), x.cut)


def _lead(tensors: Sequence[Tensor]) -> Sharded:
    """The first of the largest."""
    lead, *others = (x for x in tensors if isinstance(x, Sharded))
    for x in others:
        lead = x if x.numel() > lead.numel() else lead
    return lead


@rule("cat concat concatenate")
def _cat(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lead = _lead(tensors)
    if any(x.ndim != lead.ndim for x in tensors) or not -lead.ndim <= dim < lead.ndim:
        return NotImplemented
    cut, dim = lead.cut, dim % lead.ndim
    if dim != cut.dim:
        if any(x.shape[cut.dim] != lead.shape[cut.dim] for x in tensors):
            return NotImplemented
        return placed(step(torch.cat, [fitted(x, cut.dim, cut) for x in tensors], dim), cut)
    pieces = []
    held: list[tuple[int, int]] = []
    for x in tensors:
        if _is_worth_cutting(x.shape[dim], cut):
            x = cut_evenly(x, dim, cut.ranks)
        own_runs = x.cut.runs if isinstance(x, Sharded) and x.cut.dim == dim else None
        pieces.append(operand(x, cut.ranks) if own_runs is None else local(x))
        held.extend(own_runs or [(x.shape[dim], EVERY)])
    return placed(step(torch.cat, pieces, dim), cut, dim, runs.tidy(held))


def _is_worth_cutting(length: int, cut: Cut) -> bool:
    """Of whole rows that join split ones, such as text: all that follows then splits them too."""
    size = cut.ranks.size
    return length >= FEWEST_ROWS * size and length * (size - 1) >= MOST_WASTED * runs.total(
        cut.runs
    )


@rule("stack")
def _stack(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lead = _lead(tensors)
    if any(x.shape != lead.shape for x in tensors):
        return NotImplemented
    cut = lead.cut
    rows = step(func, [fitted(x, cut.dim, cut) for x in tensors], dim)
    return placed(rows, cut, cut.dim + (dim % rows.dim() <= cut.dim))
