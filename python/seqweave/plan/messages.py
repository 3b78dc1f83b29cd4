"""What travels. Each rank is the owner of some rows, and the worker on some heads and rows.

A message is one all-to-all. Inbound ones carry q, k and v from owners to workers; outbound ones
carry the output back. In backward, gradients take the same messages the other way.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from seqweave.plan.problem import Problem
from seqweave.plan.rows import NOTHING, Rows, count, intersect, locate
from seqweave.plan.shards import Sharding
from seqweave.plan.timeline import Slot, Timeline
from seqweave.plan.work import Chunk


class Slab(NamedTuple):
    """What one worker holds of a message. Output heads count as q heads."""

    rows: Rows = ()
    q_heads: range = NOTHING
    kv_heads: range = NOTHING


@dataclass(frozen=True, eq=False)
class Message:
    slot: Slot
    sharding: Sharding
    slabs: tuple[Slab, ...]  # by worker

    @property
    def inbound(self) -> bool:
        return self.slot.inbound

    @cached_property
    def stays(self) -> list[bool]:
        """By worker, whether its slab is all its own and nobody else's."""
        if len(self.slabs) == 1:
            return [True]
        at_home = self.sharding.held if self.inbound else self.sharding.shards
        pairs = zip(self.slabs, at_home, strict=True)
        return [not slab.rows or intersect(slab.rows, rows) == slab.rows for slab, rows in pairs]

    @cached_property
    def remote(self) -> bool:
        """False where no collective is needed."""
        return not all(self.stays)

    @cached_property
    def has_keys(self) -> bool:
        return any(slab.kv_heads for slab in self.slabs)

    @cached_property
    def has_queries(self) -> bool:
        return any(slab.q_heads for slab in self.slabs)

    def reversed(self) -> "Message":
        """An outbound message's slabs on their way in, where replicated rows come only once."""
        return replace(self, slot=self.slot._replace(inbound=True))

    def between(self, owner: int, worker: int) -> Rows:
        """The rows that pass between two ranks.

        A worker takes replicated rows from its own copy, and returns their output to everyone.
        """
        sources = self.sharding.shards if self.inbound and owner != worker else self.sharding.held
        return intersect(self.slabs[worker].rows, sources[owner])

    def owner_side(self, rank: int) -> list[list[range]]:
        """By worker, the rows of `rank`'s own tensors that belong to this message."""
        held = self.sharding.held[rank]
        return [
            [locate(run, held) for run in self.between(rank, worker)]
            for worker in range(len(self.slabs))
        ]

    def worker_side(self, rank: int) -> list[list[range]]:
        """By owner, the rows of `rank`'s slab."""
        rows = self.slabs[rank].rows
        return [
            [locate(run, rows) for run in self.between(owner, rank)]
            for owner in range(len(self.slabs))
        ]

    def elements(self, owner: int, worker: int, problem: Problem) -> int:
        """That pass between two ranks."""
        slab, (q, k, v) = self.slabs[worker], problem.widths
        width = len(slab.q_heads) * (q if self.inbound else v) + len(slab.kv_heads) * (k + v)
        return count(self.between(owner, worker)) * problem.batch * width

    def sent_by(self, rank: int, problem: Problem) -> int:
        """Elements that leave `rank` in forward."""
        peers = (peer for peer in range(len(self.slabs)) if peer != rank)
        pairs = ((rank, peer) if self.inbound else (peer, rank) for peer in peers)
        return sum(self.elements(*pair, problem) for pair in pairs)


def messages(
    problem: Problem, work: list[list[Chunk]], line: Timeline, keys_apart: bool
) -> dict[Slot, list[Message]]:
    """Those of each slot: at most one for keys and one for queries, each with a twin that stays."""
    query_parts, key_parts = cache(problem.queries.parts), cache(problem.keys.parts)

    def of_queries(chunks: Sequence[Chunk], parts: int) -> Iterator[tuple[Slab, ...]]:
        by_rank = (
            [Slab(rows, c.heads) if rows else Slab() for rows in query_parts(c.rows, rank, parts)]
            for rank, c in enumerate(chunks)
        )
        return zip(*by_rank, strict=True)

    def of_keys(chunks: Sequence[Chunk], parts: int) -> Iterator[tuple[Slab, ...]]:
        by_rank = (
            [Slab(x, NOTHING, c.kv_heads) if x else Slab() for x in key_parts(c.keys, rank, parts)]
            for rank, c in enumerate(chunks)
        )
        return zip(*by_rank, strict=True)

    loads: dict[Slot, list[tuple[Sharding, tuple[Slab, ...]]]] = {}
    may_fuse = not keys_apart and problem.queries == problem.keys
    for chunks, ins, outs in zip(zip(*work, strict=True), line.inbound, line.outbound, strict=True):
        parts = zip(ins, of_queries(chunks, len(ins)), of_keys(chunks, len(ins)), strict=True)
        for slot, q, kv in parts:
            fused = _fuse(q, kv) if may_fuse else None
            apart = [(problem.keys, kv), (problem.queries, q)]
            loads[slot] = [(problem.queries, fused)] if fused else apart
        for slot, slabs in zip(outs, of_queries(chunks, len(outs)), strict=True):
            loads[slot] = [(problem.queries, slabs)]
    return {
        slot: [message for pair in pairs for message in _staying_apart(Message(slot, *pair))]
        for slot, pairs in loads.items()
    }


def _staying_apart(message: Message) -> Iterator[Message]:
    """Slabs that need no link go in a message of their own, and so through no buffer."""
    stays = message.stays
    for kind in False, True:
        slabs = tuple(
            x if at_home == kind else Slab()
            for x, at_home in zip(message.slabs, stays, strict=True)
        )
        if any(slab.rows for slab in slabs):
            yield message if slabs == message.slabs else replace(message, slabs=slabs)


def _fuse(q: tuple[Slab, ...], kv: tuple[Slab, ...]) -> tuple[Slab, ...] | None:
    """One buffer serves q, k and v if every worker wants the same rows of all three."""
    pairs = list(zip(q, kv, strict=True))
    if any(a.rows and b.rows and a.rows != b.rows for a, b in pairs):
        return None
    return tuple(Slab(a.rows or b.rows, a.q_heads, b.kv_heads) for a, b in pairs)
