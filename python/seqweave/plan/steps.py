"""One rank's plan: the timeline, filled with its messages and tiles.

Every rank starts and waits in the same order; only the tiles differ.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from seqweave.plan.bands import Native
from seqweave.plan.footprint import footprint
from seqweave.plan.messages import Message, messages
from seqweave.plan.problem import Pipeline, Problem
from seqweave.plan.rows import count, intersect, overlap
from seqweave.plan.tiles import Tile, tiles
from seqweave.plan.timeline import Slot, Timeline, timeline
from seqweave.plan.work import Chunk, divide


class Start(NamedTuple):
    message: Message


class Wait(NamedTuple):
    message: Message


class Attend(NamedTuple):
    tiles: tuple[Tile, ...]


class Refetch(NamedTuple):
    """For backward, of keys that were not kept: wait for some, and start on the next."""

    arriving: Message | None
    leaving: Message | None


Step = Start | Wait | Attend | Refetch


@dataclass(frozen=True, eq=False)
class RankPlan:
    problem: Problem
    pipeline: Pipeline
    rank: int
    native: Native
    work: list[list[Chunk]]  # by rank
    inbound: list[Message]  # in the order of their waits
    outbound: list[Message]  # and of their starts
    steps: list[Step]  # Backward takes them from last to first.
    last_use: dict[Message, Tile]  # after which tile forward frees an inbound slab
    first_use: dict[Message, Tile]  # and backward an outbound one
    refetched: frozenset[Message]  # inbound slabs that forward does not keep
    key_terms: int  # the most gradients that are summed for one of this rank's keys
    has_unread_keys: bool


# Bounded, so that lengths that change with every step hold no more than this.
@lru_cache(maxsize=16)
def cached_plan(problem: Problem, pipeline: Pipeline, rank: int, native: Native) -> RankPlan:
    return make_plan(problem, pipeline, rank, native)


def make_plan(problem: Problem, pipeline: Pipeline, rank: int, native: Native) -> RankPlan:
    work = divide(problem, pipeline)
    line = timeline(pipeline, len(work[0]))
    refetches = pipeline.row_groups > 1 and footprint(problem, pipeline.division).refetches
    by_slot = messages(problem, work, line, keys_apart=refetches)
    placed: dict[int, list[Tile]] = defaultdict(list)
    for tile in tiles(problem, work[rank], line, by_slot, rank, native):
        placed[line.place(*(x.message.slot for x in (tile.q, tile.kv, tile.out)))].append(tile)
    refetching = _refetches(problem, work, line, by_slot) if refetches else {}
    steps = list(_steps(line, by_slot, placed, refetching))
    calls = [tile for step in steps if isinstance(step, Attend) for tile in step.tiles]
    inbound = [s.message for s in steps if isinstance(s, Wait) and s.message.inbound]
    return RankPlan(
        problem,
        pipeline,
        rank,
        native,
        work,
        inbound,
        [s.message for s in steps if isinstance(s, Start) and not s.message.inbound],
        steps,
        {region.message: tile for tile in calls for region in (tile.q, tile.kv)},
        {tile.out.message: tile for tile in reversed(calls)},
        frozenset(message for message in inbound if refetches and message.has_keys),
        *_key_readers(problem, work, rank),
    )


def _steps(
    line: Timeline,
    by_slot: dict[Slot, list[Message]],
    placed: dict[int, list[Tile]],
    refetching: dict[int, list[Refetch]],
) -> Iterator[Step]:
    """A message that needs no link is made when it is needed, and delivered when it is ready."""
    for index, (kind, slot) in enumerate(line.events):
        if kind == "attend":
            if index in placed:
                yield Attend(tuple(placed[index]))
            yield from refetching.get(index, ())
            continue
        for message in by_slot[slot]:
            if message.remote:
                yield Start(message) if kind == "start" else Wait(message)
            elif (kind == "wait") == slot.inbound:
                yield from (Start(message), Wait(message))


def _refetches(
    problem: Problem, work: list[list[Chunk]], line: Timeline, by_slot: dict[Slot, list[Message]]
) -> dict[int, list[Refetch]]:
    """By event. Keys arrive before the last one in which any rank reads them."""

    def last_use(keys: Message) -> int:
        source = keys.slot.chunk
        readers = {
            index
            for chunks, slab in zip(work, keys.slabs, strict=True)
            for index in range(source, len(chunks))
            if chunks[index].share == chunks[source].share
            and overlap(problem.kv_heads_of(chunks[index].heads), slab.kv_heads)
        }
        return max(
            line.place(q, keys.slot, out)
            for index in readers
            for q, out in product(line.inbound[index], line.outbound[index])
            if any(not m.has_keys for m in by_slot[q]) and by_slot[out]
        )

    needed = {m: last_use(m) for of in by_slot.values() for m in of if m.has_keys}
    order = sorted(needed, key=needed.__getitem__)
    steps: dict[int, list[Refetch]] = defaultdict(list)
    for message, following in zip(order, [None, *order], strict=False):
        steps[needed[message]].append(Refetch(message, following))
    if order:
        steps[needed[order[-1]]].append(Refetch(None, order[-1]))
    return steps


def _key_readers(problem: Problem, work: list[list[Chunk]], rank: int) -> tuple[int, bool]:
    shard, held = problem.keys.shards[rank], problem.keys.held[rank]
    terms: Counter[int] = Counter()
    read = 0
    for worker, chunks in enumerate(work):
        for chunk in chunks:
            if chunk.keys and intersect(chunk.keys, held if worker == rank else shard):
                terms.update(chunk.kv_heads)
                read += len(chunk.kv_heads) * count(intersect(chunk.keys, shard))
    return max(terms.values(), default=0), read < problem.kv_heads * count(shard)
