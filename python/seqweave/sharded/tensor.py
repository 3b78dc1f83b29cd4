"""The ways between a proxy, its rows and the whole."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from seqweave.compiling import in_graph
from seqweave.sharded import runs
from seqweave.sharded.history import dense, gathered, local, shared
from seqweave.sharded.meter import note_new_cut
from seqweave.sharded.proxy import Proxy, Sharded, in_order, memory_order
from seqweave.sharded.ranks import BY_KEY, Cut, SequenceGroup, own
from seqweave.sharded.recipes import step
from seqweave.sharded.runs import Runs

__all__ = ["Cut", "cut_as", "cut_evenly", "fitted", "local", "operand", "placed", "rule", "whole"]

# Takes the operator and its arguments, and gives NotImplemented to leave them to the fallback.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
SomeRule = TypeVar("SomeRule", bound=Rule)


def rule(names: str) -> Callable[[SomeRule], SomeRule]:
    """For the functions, methods, attributes and aten operators of these names."""

    def register(function: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def placed(
    rows: Tensor,
    cut: Cut,
    dim: int | None = None,
    held: Runs | None = None,
    like: Tensor | None = None,
) -> Tensor:
    """The new tensor of which this rank has `rows`, cut as `cut` but for `dim` and `held`."""
    if held is not None and runs.is_whole(held):
        return rows
    if dim is not None or held is not None:
        cut = Cut(cut.dim if dim is None else dim, cut.runs if held is None else held, cut.ranks)
    return dense(rows, cut, like)


def cut_as(x: Tensor, cut: Cut) -> Tensor:
    """A copy, so that the plain whole `x` can be freed."""
    rows = in_order(shared(x, cut.ranks, cut).clone(), memory_order(x))
    return dense(rows, cut, x)


def cut_evenly(x: Tensor, dim: int, ranks: SequenceGroup, unit: int = 1) -> Tensor:
    """`x` itself if it is cut already, or is too short."""
    if isinstance(x, Sharded) or x.shape[dim] < unit * ranks.size or ranks.size == 1:
        return x
    return _cut_evenly(x, dim % x.dim(), ranks.key, unit)


@in_graph
def _cut_evenly(x: Tensor, dim: int, key: str, unit: int) -> Tensor:
    ranks = BY_KEY[key]
    return cut_as(gathered(x), Cut(dim, runs.even(x.shape[dim], ranks.size, unit), ranks))


def operand(x: Any, ranks: SequenceGroup) -> Any:
    """All of `x`, for an operator on this rank's rows."""
    if isinstance(x, Proxy):
        return gathered(x)
    return step(shared, x, ranks) if isinstance(x, Tensor) and _may_be_averaged(x) else x


def _may_be_averaged(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and type(x) is not nn.Parameter


def fitted(x: Any, dim: int, cut: Cut) -> Any:
    """An operand's rows along `dim` that go with `cut`. One that broadcasts there stays whole."""
    if not isinstance(x, Tensor):
        return x
    if isinstance(x, Sharded) and x.cut.dim == dim and runs.are_equal(x.cut.runs, cut.runs):
        return local(x)
    ranks, length = cut.ranks, runs.total(cut.runs)
    if dim < 0 or (x.shape[dim] == 1 and length != 1):
        return operand(x, ranks)
    if x.shape[dim] != length:  # Once cut, it could fit on some ranks.
        raise RuntimeError(
            f"a tensor of shape {list(x.shape)} must have length {length} in dimension {dim}, to "
            "match the other operand"
        )
    if not isinstance(x, Proxy) and _may_be_averaged(x):
        return step(shared, x, ranks, Cut(dim, cut.runs, ranks))
    if isinstance(x, Sharded):
        note_new_cut(x)
    x, spans = gathered(x), runs.spans(cut.runs, ranks.rank)
    if len(spans) == 1:
        return step(Tensor.narrow, x, dim, *spans[0])
    if len(spans) == 2 and not x.requires_grad:  # RoPE's tables for text and tokens
        return step(torch.cat, [step(Tensor.narrow, x, dim, *span) for span in spans], dim)
    return step(own, x, dim, cut.runs, ranks.rank)


def whole(x: Any) -> Any:
    """A plain tensor with the same bits on every rank, if `x` is cut. All ranks must call this."""
    return _whole(x) if isinstance(x, Proxy) else x


_whole = in_graph(gathered)
