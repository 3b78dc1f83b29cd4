"""The group that shares a tensor, and its exchanges of plain rows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqweave.collectives import all_gather, all_reduce
from seqweave.compiling import between_graphs, only_inlined
from seqweave.plan.orders import Order
from seqweave.ranks.failures import is_guarded
from seqweave.sharded import runs
from seqweave.sharded.runs import EVERY, Runs
from seqweave.torch_private import after_backward, in_backward, is_tracing

_MISMATCH = re.compile("ranks (disagree|are in different)")
BY_KEY: WeakValueDictionary[str, "SequenceGroup"] = WeakValueDictionary()


class SequenceGroup:
    """The ranks that share a tensor, and the options of its attention."""

    def __init__(self, group: ProcessGroup, check: bool, options: dict[str, Any]) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.check, self.options = check, options
        self.has_lone_hooks = False  # which some ranks have on the model, and others not
        # Stands for this object in a compiled graph. The graph has the rank and the options built
        # in, so no other process may find it in the compiler's cache.
        self.key = uuid4().hex
        BY_KEY[self.key] = self
        self.has_writing_graph = False  # a compiled one, that changes a proxy it is given
        self.held_by_graphs: list[object] = []  # which know them only by their ids
        self.forms: dict[tuple[Any, ...], Any] = {}
        self.recipes: dict[bytes, Any] = {}
        self.forwards: list[nn.Module] = []  # that are running
        self._averaging: list[Any] = []

    @only_inlined()
    def enter(self, module: nn.Module) -> None:
        """The forward of a model begins, or a checkpoint's rerun of a part."""
        self.forwards.append(module)

    @only_inlined()
    def leave(self) -> None:
        self.forwards.pop()
        self._stop_averaging()

    @contextmanager
    def running(self, module: nn.Module) -> Iterator[None]:
        """Around a model's forward."""
        _enter(self, module)
        try:
            yield
        except ValueError as error:
            if not (self.has_lone_hooks and _MISMATCH.search(str(error))):
                raise
            raise ValueError(
                f"{error}. The ranks have different hooks, and one may need the other ranks' "
                "tokens. Register it on every rank"
            ) from None
        finally:
            _leave(self)

    def before_backward(self, *_: object) -> None:
        """A forward computes with the gradients that it takes, so they must be one process's."""
        if self.forwards and not self._averaging and not is_tracing():
            weights = (x for x in self.forwards[0].parameters() if x.requires_grad)
            self._averaging = [x.register_hook(partial(averaged, ranks=self)) for x in weights]
            after_backward(self._stop_averaging)

    def _stop_averaging(self) -> None:
        while self._averaging:
            self._averaging.pop().remove()

    def __deepcopy__(self, memo: object) -> "SequenceGroup":
        return SequenceGroup(self.group, self.check, self.options)


_enter, _leave = between_graphs(SequenceGroup.enter), between_graphs(SequenceGroup.leave)


class Cut(NamedTuple):
    dim: int
    runs: Runs
    ranks: SequenceGroup


def will_check(ranks: SequenceGroup) -> bool:
    """For an exchange. A forward has agreed once, but not on a lone hook or what outlives it."""
    if is_tracing() or not ranks.check:
        return False
    return ranks.has_lone_hooks or not (is_guarded(ranks.group) or in_backward())


def own(x: Tensor, dim: int, held: Runs, rank: int) -> Tensor:
    """The rows of a plain whole tensor that `rank` holds."""
    spans = runs.spans(held, rank) or [(0, 0)]
    if len(spans) == 1:
        return x.narrow(dim, *spans[0])
    # Each narrow's backward would fill a tensor of the whole's size.
    pieces = zip(x.split_with_sizes([length for length, _ in held], dim), held, strict=True)
    return torch.cat([piece for piece, (_, owner) in pieces if owner in (rank, EVERY)], dim)


def once(rows: Tensor, dim: int, cut: Cut) -> tuple[Tensor, Runs]:
    """Without copies: the rows that every rank holds are left to the first."""
    rank = cut.ranks.rank
    if not runs.has_copies(cut.runs):
        return rows, cut.runs
    if rank != 0:
        mine = [(n, 0 if owner == EVERY else rank) for n, owner in runs.stored(cut.runs, rank)]
        rows = own(rows, dim, tuple(mine), rank)
    return rows, runs.tidy([(n, 0 if owner == EVERY else owner) for n, owner in cut.runs])


def joined(rows: Tensor, cut: Cut) -> Tensor:
    """The whole, contiguous and with the same bits on every rank."""
    if rows.dtype == torch.complex32:  # Torch cannot add up its gradients.
        return torch.view_as_complex(joined(torch.view_as_real(rows), cut))
    ranks = cut.ranks
    rows, held = once(rows, cut.dim, cut)
    owners = [owner for _, owner in held]
    order = None if owners == sorted(owners) else Order(*zip(*held, strict=True))
    sizes = [runs.held(held, rank) for rank in range(ranks.size)]
    check = will_check(ranks)
    return way_out(
        all_gather(rows, cut.dim, ranks.group, sizes=sizes, order=order, check=check), ranks
    )


def summed(term: Tensor, ranks: SequenceGroup, op: str = "sum") -> Tensor:
    return way_out(all_reduce(term, ranks.group, op=op, check=will_check(ranks)), ranks)


def averaged(gradient: Tensor, ranks: SequenceGroup) -> Tensor:
    return summed(gradient, ranks, "mean")


def way_out(x: Tensor, ranks: SequenceGroup) -> Tensor:
    """Marks a plain tensor that came from split rows: a backward reaches those only through it."""
    if ranks.forwards and x.grad_fn is not None and not is_tracing():
        x.grad_fn.register_prehook(ranks.before_backward)
    return x
