"""What travels. Each rank is the owner of some rows and the worker on some heads.

A message is one all-to-all. Inbound ones carry q, k and v from owners to workers; outbound ones
carry the output back. In backward, gradients take the same messages the other way.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from seqweave.plan.shards import NOTHING, Rows, Sharding, clip, count, locate
from seqweave.plan.work import Chunk, Pipeline, Problem


class Slab(NamedTuple):
    """What one worker holds of a message. Output heads count as q heads."""

    rows: Rows = ()
    q_heads: range = NOTHING
    kv_heads: range = NOTHING


@dataclass(frozen=True, eq=False)
class Message:
    inbound: bool
    chunk: int
    part: int | None  # None where the chunk travels whole
    sharding: Sharding
    slabs: tuple[Slab, ...]  # by worker

    @property
    def remote(self) -> bool:
        """False where every rank keeps its slab, so that no collective is needed."""
        return len(self.slabs) > 1 and any(
            clip(slab.rows, shard) != slab.rows
            for slab, shard in zip(self.slabs, self.sharding.shards, strict=True)
        )

    def between(self, owner: int, worker: int) -> Rows:
        """The rows that pass between two ranks.

        A worker takes replicated rows from its own copy, and returns their output to everyone.
        """
        if self.inbound and owner != worker:
            return clip(self.slabs[worker].rows, self.sharding.shards[owner])
        return tuple(
            run for held in self.sharding.held(owner) for run in clip(self.slabs[worker].rows, held)
        )

    def owner_side(self, rank: int) -> list[list[range]]:
        """By worker, the rows of `rank`'s own tensors that belong to this message."""
        held = self.sharding.held(rank)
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

    def elements(self, rows: Rows, worker: int, problem: Problem) -> int:
        """In some `rows` of `worker`'s slab."""
        slab, (q, k, v) = self.slabs[worker], problem.widths
        width = len(slab.q_heads) * (q if self.inbound else v) + len(slab.kv_heads) * (k + v)
        return count(rows) * problem.batch * width

    def traffic(self, rank: int, problem: Problem) -> tuple[int, int]:
        """Elements that cross the link for `rank`, as an owner and as a worker."""

        def elements(owner: int, worker: int) -> int:
            return self.elements(self.between(owner, worker), worker, problem)

        peers = [peer for peer in range(len(self.slabs)) if peer != rank]
        return sum(elements(rank, p) for p in peers), sum(elements(p, rank) for p in peers)


def inbound_messages(
    problem: Problem, pipeline: Pipeline, work: list[list[Chunk]]
) -> list[Message]:
    """In the order of arrival: rows that need no link first, then chunk by chunk."""
    keys_by_rank = [list(_keys_to_fetch(problem, chunks)) for chunks in work]
    messages = []
    for index, (chunks, fetches) in enumerate(
        zip(zip(*work, strict=True), zip(*keys_by_rank, strict=True), strict=True)
    ):
        parts = pipeline.parts if index < pipeline.first else 1
        q_parts = _slabs(problem.queries, chunks, parts, "q_heads")
        kv_parts = _slabs(problem.keys, fetches, parts, "kv_heads")
        for part, (q, kv) in enumerate(zip(q_parts, kv_parts, strict=True)):
            fused = _fuse(q, kv) if problem.queries == problem.keys else None
            loads = (
                [(problem.queries, fused)] if fused else [(problem.keys, kv), (problem.queries, q)]
            )
            messages += [
                Message(True, index, part if parts > 1 else None, sharding, slabs)
                for sharding, slabs in loads
                if any(slab.rows for slab in slabs)
            ]
    return sorted(messages, key=lambda message: message.part != 0)


def outbound_messages(
    problem: Problem, pipeline: Pipeline, work: list[list[Chunk]]
) -> list[Message]:
    """In the order of departure: chunk by chunk, and rows that need no link last."""
    depth = len(work[0])
    messages = []
    for index, chunks in enumerate(zip(*work, strict=True)):
        parts = pipeline.parts if index >= depth - pipeline.last else 1
        messages += [
            Message(False, index, part if parts > 1 else None, problem.queries, slabs)
            for part, slabs in enumerate(_slabs(problem.queries, chunks, parts, "q_heads"))
            if any(slab.rows for slab in slabs)
        ]
    return sorted(messages, key=lambda message: message.part == 0)


def _keys_to_fetch(problem: Problem, chunks: list[Chunk]) -> Iterator[Chunk]:
    """For each chunk, the key heads that no earlier chunk of this rank has brought."""
    fetched: set[int] = set()
    for chunk in chunks:
        needed = problem.kv_heads_of(chunk.heads)
        new = [head for head in needed if head not in fetched]
        fetched.update(new)
        if not new:
            yield Chunk(NOTHING, NOTHING)
            continue
        keys = range(problem.keys.total)
        if len(chunk.rows) < problem.queries.total:
            readers = (other for other in chunks if problem.kv_heads_of(other.heads) == needed)
            seen = [run for other in readers if (run := problem.pattern.seen_by(other.rows))]
            keys = range(min(r.start for r in seen), max(r.stop for r in seen)) if seen else NOTHING
        yield Chunk(range(new[0], new[-1] + 1), keys)


def _slabs(
    sharding: Sharding, chunks: tuple[Chunk, ...], parts: int, field: str
) -> list[tuple[Slab, ...]]:
    """By part, then by rank."""

    def slab(rows: Rows, heads: range) -> Slab:
        return Slab(rows, **{field: heads}) if rows else Slab()

    by_rank = [
        [slab(clip(rows, chunk.rows), chunk.heads) for rows in sharding.parts(rank, parts)]
        for rank, chunk in enumerate(chunks)
    ]
    return list(zip(*by_rank, strict=True))


def _fuse(q: tuple[Slab, ...], kv: tuple[Slab, ...]) -> tuple[Slab, ...] | None:
    """One buffer serves q, k and v if every worker wants the same rows of all three."""
    pairs = list(zip(q, kv, strict=True))
    if any(a.rows and b.rows and a.rows != b.rows for a, b in pairs):
        return None
    return tuple(Slab(a.rows or b.rows, a.q_heads, b.kv_heads) for a, b in pairs)
