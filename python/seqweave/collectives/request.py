"""A collective as its caller asked for it: checked locally, agreed, then turned into a Move."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.collectives import moves
from seqweave.collectives.buffers import Shape, Sizes
from seqweave.collectives.halo import Pad
from seqweave.collectives.halo_plan import MODES
from seqweave.plan.orders import Order, check_order, check_sizes, held_sizes
from seqweave.plan.rows import shard_sizes
from seqweave.ranks.agreement import agree
from seqweave.tensors import unless_dense

REDUCTIONS = ("sum", "mean", "max", "min", "product")
_SCATTERS = ("reduce_scatter", "all_to_all", "shard")
_GATHERS = ("all_gather", "all_to_all", "halo_pad")


@dataclass(slots=True)
class Request:
    """The fields hold whatever the caller passed, until `normalize` has run."""

    name: str
    check: bool
    dim: Any = None  # along which the ranks' lengths may differ
    sizes: Any = None
    scatter_dim: Any = None
    scatter_sizes: Any = None
    multiple_of: Any = 1
    op: Any = "sum"
    padding: Any = (0, 0)
    mode: Any = "constant"
    value: Any = 0
    src: Any = 0
    order: Any = None

    def settle(self, x: Tensor, needs_grad: bool, group: ProcessGroup | None) -> Sizes:
        """Check the call, on all ranks together if asked. Give every rank's length along `dim`."""
        rank, ranks = place_in(group)
        try:
            self.normalize(x, rank, ranks)
        except (TypeError, ValueError) as error:
            raise refusal(self.name, str(error), group if self.check else None) from None
        if group is None or not self.check:
            return self.assumed_lengths(x.shape, ranks)
        own = [] if self.dim is None else [x.shape[self.dim]]
        agreed = agree(group, self.name, self._fields(x, needs_grad), own)
        lengths = tuple(length for theirs in agreed for length in theirs)
        if self.order is not None and own:
            try:
                check_sizes(self.order, lengths)
            except ValueError as error:  # All ranks have these lengths, so all raise.
                raise refusal(self.name, str(error), None) from None
        return lengths

    def normalize(self, x: Tensor, rank: int, ranks: int) -> None:
        if kind := unless_dense(x):
            raise TypeError(f"expected a dense tensor, not {kind}")
        name = self.name
        if name in _GATHERS:
            self.dim = _axis(self.dim, x)
            if self.sizes is not None:
                self.sizes = _lengths("sizes", self.sizes, ranks)
                if self.sizes[rank] != x.shape[self.dim]:
                    raise ValueError(
                        f"sizes gives rank {rank} a length of {self.sizes[rank]}, "
                        f"but it holds {x.shape[self.dim]}"
                    )
        if name in _SCATTERS:
            self._normalize_scatter(x, ranks)
        elif name == "halo_pad":
            self._normalize_padding(x)
        elif name == "all_reduce":
            _check_reduction(self.op, x.dtype)
        elif name == "broadcast":
            self.src = source_rank(self.src, ranks)
        if self.order is not None:
            self._normalize_order(x, rank, ranks)

    def assumed_lengths(self, shape: Shape, ranks: int) -> Sizes:
        if self.dim is None:
            return ()
        return (shape[self.dim],) * ranks if self.sizes is None else self.sizes

    def cut(self, length: int, ranks: int) -> Sizes:
        """The pieces into which `length` along `scatter_dim` is cut."""
        if self.scatter_sizes is not None:
            return tuple(self.scatter_sizes)
        return tuple(shard_sizes(length, ranks, multiple_of=self.multiple_of))

    def move(self, shape: Shape, lengths: Sizes, group: ProcessGroup | None) -> moves.Move:
        name, (rank, ranks) = self.name, place_in(group)
        if name == "halo_pad":
            before, after = self.padding
            return Pad(self.dim, lengths, rank, before, after, self.mode, self.value)
        if group is None:
            return moves.Copy()
        if name == "all_gather":
            return moves.Gather(self.dim, lengths, rank, self.order)
        if name == "broadcast":
            return moves.Broadcast(self.src)
        if self.scatter_dim is None:
            return moves.Reduce(self.op)
        leaving = self.cut(shape[self.scatter_dim], ranks)
        if name == "reduce_scatter":
            return moves.ReduceScatter(self.scatter_dim, leaving, rank)
        if self.scatter_dim == self.dim:
            lengths = tuple(self.cut(length, ranks)[rank] for length in lengths)
        return moves.AllToAll(self.scatter_dim, leaving, self.dim, lengths, rank)

    def _normalize_scatter(self, x: Tensor, ranks: int) -> None:
        self.scatter_dim, self.multiple_of = _axis(self.scatter_dim, x), index(self.multiple_of)
        if self.multiple_of < 1:
            raise ValueError(f"multiple_of must be at least 1, not {self.multiple_of}")
        if self.scatter_sizes is not None:
            label = "sizes" if self.name == "shard" else "scatter_sizes"
            self.scatter_sizes = _lengths(label, self.scatter_sizes, ranks)
            if sum(self.scatter_sizes) != x.shape[self.scatter_dim]:
                raise ValueError(
                    f"{label} {list(self.scatter_sizes)} must add up to "
                    f"{x.shape[self.scatter_dim]}, the length of dimension {self.scatter_dim}"
                )

    def _normalize_order(self, x: Tensor, rank: int, ranks: int) -> None:
        order = self.order
        check_order(order)
        if self.multiple_of != 1:
            raise ValueError("an order says where to cut, so it takes no multiple_of")
        if ranks == 1:
            return
        if (given := self.sizes or self.scatter_sizes) is not None:
            check_sizes(order, given)
        elif self.name == "shard":
            held_sizes(order, x.shape[self.scatter_dim], ranks)
        elif isinstance(order, Order):
            self.sizes = held_sizes(order, sum(order.lengths), ranks)
            if self.sizes[rank] != x.shape[self.dim]:
                raise ValueError(
                    f"in this order rank {rank} holds {self.sizes[rank]} tokens, but it has "
                    f"{x.shape[self.dim]}: cut the sequence with sw.shard and the same order"
                )

    def _normalize_padding(self, x: Tensor) -> None:
        self.padding = _lengths("padding", self.padding, 2)
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}")
        if self.value != 0:
            if self.mode != "constant":
                raise ValueError(f"{self.mode} padding takes no value")
            try:  # Only the ranks at the ends would find out otherwise.
                torch.empty(2, dtype=x.dtype, device="cpu").fill_(self.value)
            except RuntimeError:
                raise ValueError(f"value {self.value} does not fit in {x.dtype}") from None

    def _fields(self, x: Tensor, needs_grad: bool) -> dict[str, object]:
        fields: dict[str, object] = {
            "dtype": x.dtype,
            "device type": x.device.type,
            "shape": ["any" if dim == self.dim else n for dim, n in enumerate(x.shape)],
            "whether the input needs a gradient": needs_grad,
            "the dimension to join": self.dim,
            "the dimension to cut": self.scatter_dim,
            "sizes": self.sizes,
            "the pieces to cut": self.scatter_sizes,
            "multiple_of": self.multiple_of,
            "op": self.op,
            "padding": tuple(self.padding),  # a custom op hands over a list
            "mode": self.mode,
            "value": complex(self.value),
        }
        if self.order is not None:
            fields["order"] = self.order
        return fields


def place_in(group: ProcessGroup | None) -> tuple[int, int]:
    """This rank, and the number of ranks."""
    return (0, 1) if group is None else (group.rank(), group.size())


def refusal(name: str, problem: str, group: ProcessGroup | None) -> ValueError:
    """The error for a bad argument. With a `group`, it is raised here and on all its ranks."""
    if group is not None:
        agree(group, name, {}, error=problem)
    return ValueError(f"{name}: {problem}")


def source_rank(src: int, ranks: int) -> int:
    if not 0 <= index(src) < ranks:
        raise ValueError(f"src must be a rank within the group, 0 to {ranks - 1}, not {src}")
    return index(src)


def _axis(dim: int, x: Tensor) -> int:
    if not -x.ndim <= index(dim) < x.ndim:
        raise ValueError(f"a tensor of shape {list(x.shape)} has no dimension {dim}")
    return index(dim) % x.ndim


def _lengths(label: str, values: Sequence[int], count: int) -> Sizes:
    try:
        lengths = tuple(map(index, values))
    except TypeError:
        lengths = ()
    if len(lengths) != count or min(lengths) < 0:
        raise ValueError(f"{label} must be {count} integer(s), none negative, not {values!r}")
    return lengths


def _check_reduction(op: str, dtype: torch.dtype) -> None:
    if op not in REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(REDUCTIONS)}, not {op!r}")
    if op == "mean" and not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"a mean needs a floating-point or complex tensor, not {dtype}")
    if op in ("max", "min") and (dtype.is_complex or dtype == torch.uint64):
        raise ValueError(f"{dtype} has no {op}")
