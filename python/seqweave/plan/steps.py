"""One rank's plan: the timeline, filled with its messages and tiles.

Every rank starts and waits in the same order; only the tiles differ.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, product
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
    """For backward, of inbound slabs that were not kept: start on some, or wait for them."""

    message: Message
    arrives: bool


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
    drops_keys = pipeline.row_groups > 1 and footprint(problem, pipeline.division).refetches
    by_slot = messages(problem, work, line, keys_apart=drops_keys or pipeline.strip > 0)
    dropped = [
        message
        for of_slot in by_slot.values()
        for message in of_slot
        if message.inbound and (not pipeline.keep or (drops_keys and message.has_keys))
    ]
    placed: dict[int, list[Tile]] = defaultdict(list)
    for tile in tiles(problem, work[rank], line, by_slot, rank, native, pipeline.strip):
        placed[line.place(*(x.message.slot for x in (tile.q, tile.kv, tile.out)))].append(tile)
    refetching = _refetches(problem, work, line, by_slot, dropped, by_chunk=not pipeline.keep)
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
        frozenset(dropped),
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
    yield from refetching.get(len(line.events), ())


def _refetches(
    problem: Problem,
    work: list[list[Chunk]],
    line: Timeline,
    by_slot: dict[Slot, list[Message]],
    dropped: list[Message],
    by_chunk: bool,
) -> dict[int, list[Refetch]]:
    """By event. A slab arrives before the last one in which any rank reads it.

    Slabs start in batches, each as backward comes to the batch before it. A batch is one message,
    or `by_chunk` all that one chunk is the first to need.
    """

    def uses(message: Message) -> Iterator[tuple[int, int]]:
        """Events, each with its chunk."""
        slot = message.slot
        for out in line.outbound[slot.chunk] if message.has_queries else ():
            if by_slot[out] and (slot.part == out.part or None in (slot.part, out.part)):
                yield line.place(slot, line.inbound[slot.chunk][-1], out), slot.chunk
        readers = {
            index
            for chunks, slab in zip(work, message.slabs, strict=True)
            for index in (range(slot.chunk, len(chunks)) if slab.kv_heads else ())
            if chunks[index].share == chunks[slot.chunk].share
            and overlap(problem.kv_heads_of(chunks[index].heads), slab.kv_heads)
        }
        for index in readers:
            for q, out in product(line.inbound[index], line.outbound[index]):
                if any(m.has_queries for m in by_slot[q]) and by_slot[out]:
                    yield line.place(q, slot, out), index

    last_use = {message: max(uses(message)) for message in dropped}
    batches: dict[object, list[Message]] = defaultdict(list)
    for message in sorted(dropped, key=lambda message: last_use[message][0])[::-1]:
        batches[last_use[message][1] if by_chunk else message].append(message)
    steps: dict[int, list[Refetch]] = defaultdict(list)  # in backward's order
    starts = [[Refetch(message, False) for message in batch] for batch in batches.values()]
    for index, batch in enumerate(batches.values()):
        needed = last_use[batch[0]][0]
        if not index:  # The first tile waits for these, so they go ahead of the gradients.
            steps[len(line.events) if by_chunk else needed] += starts[0]
        steps[needed] += chain(*starts[index + 1 : index + 2])
        for message in batch:
            steps[last_use[message][0]].append(Refetch(message, True))
    return {event: of_event[::-1] for event, of_event in steps.items()}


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
