"""Predict a plan's time by replaying its steps, and search for the fastest pipeline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

from seqweave.plan.messages import Message
from seqweave.plan.pattern import Native, Pattern, strip_rows
from seqweave.plan.shards import Sharding, shard_sizes
from seqweave.plan.steps import Attend, Plan, Start, make_plan
from seqweave.plan.tiles import Tile
from seqweave.plan.work import MAX_PARTS, Pipeline, Problem

BACKWARD_WORK = 2.5  # five matrix products against forward's two
IDLE_ROWS = 32  # what a kernel call loses to partly filled blocks of rows
# Without gradients, this much time is worth paying to hold half the serial exchange's buffers.
MEMORY_PRICE = 1.05
# A link's rate is measured roughly and then varies, so a pipeline must suit both of these.
LINK_FACTORS = 0.85, 1.1


class Machine(NamedTuple):
    """One rank's device and link. Rates are per second and times in seconds."""

    flops: float  # of the attention kernel when it fills the device
    link: float  # bytes that a rank sends, while receiving as many
    latency: float  # of one all-to-all
    copy: float  # bytes packed
    lanes: int  # threads or multiprocessors
    lane_rows: int | None  # query rows that one lane takes at a time; None is a whole head
    call_overhead: float  # device time lost around a pack or a kernel call
    message_overhead: float  # compute time lost to each all-to-all
    host_overhead: float  # host time for a call, which a GPU hides while it has work


class Setting(NamedTuple):
    """What matters to the choice besides the problem and the machine."""

    item_bytes: int
    wire_bytes: int
    training: bool
    may_cut_rows: bool = True
    may_cut_keys: bool = True
    rows_per_call: int | None = None  # where documents or a window take many kernel calls


class Prediction(NamedTuple):
    seconds: float
    compute: float
    wire: float
    memory: float  # peak elements in flight


def predict(plan: Plan, machine: Machine, setting: Setting, backward: bool = False) -> Prediction:
    """Replay one pass on one compute stream and one first-in, first-out link."""
    problem, clock, link_free, compute, wire, calls = plan.problem, 0.0, 0.0, 0.0, 0.0, 0.0
    arrives: dict[Message, float] = {}
    held = peak = 0
    for step in reversed(plan.steps) if backward else plan.steps:
        if isinstance(step, Attend):
            for tile in step.tiles:
                pieces = -(-len(tile.band.rows) // (setting.rows_per_call or len(tile.band.rows)))
                seconds = _tile_seconds(tile, pieces, problem, machine)
                seconds *= BACKWARD_WORK if backward else 1
                # A merge reads and writes the result again, in at least fp32.
                merged = tile.partial * 4 * len(tile.band.rows) * len(tile.heads) * problem.batch
                weight = pieces + tile.partial
                clock += seconds + weight * machine.call_overhead
                clock += 2 * merged * problem.widths[2] / machine.copy
                compute += seconds
                calls += weight
            continue
        message = step.message
        size = message.elements(message.slabs[plan.rank].rows, plan.rank, problem)
        starting = isinstance(step, Start) != backward
        held += size if starting else -size
        peak = max(peak, held)
        if not starting:
            clock = max(clock, arrives[message])
            continue
        clock += machine.call_overhead + size * setting.item_bytes / machine.copy
        calls += 1
        arrives[message] = clock
        if message.remote:
            clock += machine.message_overhead
            calls += 2
            seconds = max(message.traffic(plan.rank, problem)) * setting.wire_bytes / machine.link
            arrives[message] = link_free = max(link_free, clock + machine.latency) + seconds
            wire += seconds
    return Prediction(max(clock, calls * machine.host_overhead), compute, wire, peak)


def _tile_seconds(tile: Tile, pieces: int, problem: Problem, machine: Machine) -> float:
    heads, (width, _, value_width) = problem.batch * len(tile.heads), problem.widths
    packed = [tile.band.crop(range(a, b), range(a, b)) for a, b in pairwise(tile.documents)]
    flops = 2 * heads * sum(band.area for band in packed or [tile.band]) * (width + value_width)
    rows = len(tile.band.rows) // pieces
    items = heads * (-(-rows // machine.lane_rows) if machine.lane_rows else 1)
    # On average half the lanes idle through the last wave, and all but `items` through a lone one.
    busy = items / max(machine.lanes, items + (machine.lanes - 1) / 2)
    return flops / machine.flops / busy * (1 + IDLE_ROWS / rows)


def slowest(
    problem: Problem,
    pipeline: Pipeline,
    machine: Machine,
    setting: Setting,
    link_factors: Sequence[float] = (1,),
) -> Prediction:
    """The passes that `setting` asks for, on the slower of the first and the last rank."""
    symmetric = problem.heads % problem.ranks == 0 and problem.pattern.high is None
    totals = []
    for rank in {0} if symmetric else {0, problem.ranks - 1}:
        plan = make_plan(problem, pipeline, rank, Native(windows=True))
        passes = [
            predict(plan, machine._replace(link=machine.link * factor), setting, backward)
            for backward in (False, True)[: 1 + setting.training]
            for factor in link_factors
        ]
        totals.append(Prediction(*(sum(x) / len(link_factors) for x in zip(*passes, strict=True))))
    return max(totals)


@lru_cache(maxsize=16)
def choose(problem: Problem, machine: Machine, setting: Setting) -> Pipeline:
    if problem.ranks == 1 or not problem.batch or not problem.pattern.area(problem.queries.total):
        return Pipeline()
    return _search(_typical(problem), machine, setting)


def rows_per_call(pattern: Pattern, native: Native) -> int | None:
    """Roughly, and rounded. The search sees neither documents nor strips, but must count calls."""
    limits = []
    if pattern.documents is not None and not native.documents:
        limits.append(_rounded(pattern.rows // len(pattern.documents) + 1))
    if pattern.low is not None and not native.windows:
        limits.append(
            strip_rows((pattern.keys if pattern.high is None else pattern.high) - pattern.low)
        )
    return min(limits, default=None)


def _rounded(value: int) -> int:
    step = 1 << max(0, value.bit_length() - 3)
    return (value + step // 2) // step * step


def _typical(problem: Problem) -> Problem:
    """A rounded problem of about the same cost, so that a new length rarely means a new search."""

    def even(total: int) -> Sharding:
        return Sharding(tuple(shard_sizes(_rounded(total), problem.ranks)))

    queries, keys, pattern = even(problem.queries.total), even(problem.keys.total), problem.pattern
    low, high = pattern.low, pattern.high
    if pattern.documents is not None:
        low, high = -_rounded(pattern.area(pattern.rows) // pattern.rows), 0
    return replace(
        problem, queries=queries, keys=keys, pattern=Pattern(queries.total, keys.total, low, high)
    )


@lru_cache(maxsize=256)
def _search(problem: Problem, machine: Machine, setting: Setting) -> Pipeline:
    """Walk downhill, one kind of change at a time."""
    serial = slowest(problem, Pipeline(), machine, setting)
    # A gain of a few messages' overhead is within the model's error, and is seldom seen.
    least_gain = 5 * machine.message_overhead * (1 + setting.training)
    if serial.seconds < least_gain:
        return Pipeline()

    @cache
    def score(pipeline: Pipeline) -> float:
        predicted = slowest(problem, pipeline, machine, setting, LINK_FACTORS)
        is_lean = setting.training or 2 * predicted.memory <= serial.memory
        return predicted.seconds * (1 if is_lean else MEMORY_PRICE)

    best, previous = Pipeline(), None
    while best != previous:
        previous = best
        for moves in _depths, _edges, _lookaheads:
            best = min((best, *moves(best, problem, setting)), key=score)
    return best if score(best) < score(Pipeline()) - least_gain else Pipeline()


def _depths(start: Pipeline, problem: Problem, setting: Setting) -> Iterator[Pipeline]:
    heads = -(-problem.heads // problem.ranks)
    can_share = setting.may_cut_rows and problem.heads % problem.ranks != 0
    for chunks in sorted({min(heads, depth) for depth in (1, 2, 3, 4, 6, 8, 12, 16)}):
        for taper in (False, True)[: 1 + (3 <= chunks < heads)]:
            for share in (False, True)[: 1 + can_share]:
                yield replace(start, chunks=chunks, taper=taper, share_heads=share)


def _edges(start: Pipeline, problem: Problem, setting: Setting) -> Iterator[Pipeline]:
    if not setting.may_cut_rows:
        return
    depth = start.chunks + start.share_heads
    for first in range(min(depth, 4) + 1 if setting.may_cut_keys else 1):
        yield replace(start, first=first, parts=2)
    for last in range(min(depth, 2) + 1):
        yield replace(start, last=last)
    for parts in 2, 3, 4:
        yield replace(start, parts=parts, first=max(start.first, int(setting.may_cut_keys)), last=1)


def _lookaheads(start: Pipeline, problem: Problem, setting: Setting) -> Iterator[Pipeline]:
    # Training keeps every slab anyway. Without it, the chunks in flight set the peak memory.
    return (replace(start, ahead=ahead) for ahead in range(1, 5 if setting.training else 3))


def fixed_depth(chunks: int, problem: Problem, setting: Setting) -> Pipeline:
    """What an integer `chunks` means: that many chunks of heads, or of rows once heads run out."""
    if chunks == 1 or not setting.may_cut_rows:
        return Pipeline(chunks)
    parts = -(-chunks // -(-problem.heads // problem.ranks))
    edge = int(parts > 1)
    return Pipeline(
        chunks,
        share_heads=problem.heads % problem.ranks != 0,
        first=edge * setting.may_cut_keys,
        last=edge,
        parts=min(max(parts, 2), MAX_PARTS),
    )
