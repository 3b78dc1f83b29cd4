"""The order of sends, waits and kernel calls.

    link     in 0 | in 1   | in 2, out 0 | in 3, out 1 | out 2  | out 3
    compute   own | attn 0 | attn 1      | attn 2      | attn 3 | own

Every rank starts and waits in the same order; only the tiles differ. Backward runs the same steps
from last to first, with starts and waits changing places.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from seqweave.plan.messages import Message, inbound_messages, outbound_messages
from seqweave.plan.pattern import Native
from seqweave.plan.tiles import Tile, tiles
from seqweave.plan.work import Chunk, Pipeline, Problem, divide


class Start(NamedTuple):
    message: Message


class Wait(NamedTuple):
    message: Message


class Attend(NamedTuple):
    tiles: tuple[Tile, ...]


Step = Start | Wait | Attend


@dataclass(frozen=True, eq=False)
class Plan:
    problem: Problem
    pipeline: Pipeline
    rank: int
    native: Native
    work: list[list[Chunk]]  # by rank
    inbound: list[Message]
    outbound: list[Message]
    steps: list[Step]
    last_use: dict[Message, Tile]  # after which tile forward frees an inbound slab
    first_use: dict[Message, Tile]  # and backward an outbound one
    merged: frozenset[Message]  # outbound slabs that are built from partial tiles
    kv_sharers: int  # the most ranks that read one key head


# Bounded, so that lengths that change with every step hold no more than this.
@lru_cache(maxsize=16)
def cached_plan(problem: Problem, pipeline: Pipeline, rank: int, native: Native) -> Plan:
    return make_plan(problem, pipeline, rank, native)


def make_plan(problem: Problem, pipeline: Pipeline, rank: int, native: Native) -> Plan:
    work = divide(problem, pipeline)
    inbound = inbound_messages(problem, pipeline, work)
    outbound = outbound_messages(problem, pipeline, work)
    calls = list(tiles(problem, inbound, outbound, rank, native))
    steps = list(_with_transfers(list(_computation(inbound, outbound, calls)), pipeline.ahead))
    calls = [tile for step in steps if isinstance(step, Attend) for tile in step.tiles]
    last_use = {region.message: tile for tile in calls for region in (tile.q, tile.kv)}
    first_use = {tile.out.message: tile for tile in reversed(calls)}
    sharers = Counter(
        head
        for chunks in work
        for head in {head for chunk in chunks for head in problem.kv_heads_of(chunk.heads)}
    )
    merged = frozenset(tile.out.message for tile in calls if tile.partial)
    return Plan(
        problem,
        pipeline,
        rank,
        native,
        work,
        inbound,
        outbound,
        steps,
        last_use,
        first_use,
        merged,
        max(sharers.values()),
    )


def _computation(
    inbound: list[Message], outbound: list[Message], calls: list[Tile]
) -> Iterator[Step]:
    """Run each tile as soon as its inputs are in, except those kept to cover the last sends."""
    arrival = {message: index for index, message in enumerate(inbound)}
    # A chunk can leave once its own inputs and all earlier chunks' keys are in.
    complete_at = {
        out: max(index for message, index in arrival.items() if message.chunk <= out.chunk)
        for out in outbound
    }
    early: dict[int, list[Tile]] = defaultdict(list)
    closing: dict[Message, list[Tile]] = defaultdict(list)
    for tile in calls:
        ready = max(arrival[tile.q.message], arrival[tile.kv.message])
        is_closing = ready == complete_at[tile.out.message]
        (closing[tile.out.message] if is_closing else early[ready]).append(tile)

    for index, message in enumerate(inbound):
        yield Wait(message)
        for out in outbound:
            if complete_at[out] == index and out.part != 0:
                yield from (Attend(tuple(closing[out])), Start(out))
        yield Attend(tuple(early[index]))
    for out in outbound:
        if out.part == 0:
            yield from (Attend(tuple(closing[out])), Start(out))


def _with_transfers(computation: list[Step], ahead: int) -> Iterator[Step]:
    """Start inbound messages `ahead` chunks early, and wait for outbound ones as many late."""
    unsent = deque(s.message for s in computation if isinstance(s, Wait) and s.message.part != 0)
    unfinished: deque[Message] = deque()
    for step in computation:
        if isinstance(step, Wait):
            is_own = step.message.part == 0
            reach = ahead + (0 if is_own else step.message.chunk)
            while unsent and unsent[0].chunk <= reach:
                yield Start(unsent.popleft())
            if is_own:
                yield Start(step.message)
        if not isinstance(step, Attend) or step.tiles:
            yield step
        if isinstance(step, Start):
            if step.message.part == 0:
                yield Wait(step.message)
                continue
            unfinished.append(step.message)
            # Once every input is on its way, waiting would free memory that nothing needs.
            while unsent and unfinished[0].chunk <= step.message.chunk - ahead:
                yield Wait(unfinished.popleft())
    yield from map(Wait, unfinished)
