"""Chooses the division and the pipeline, from values that all ranks share."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

from seqweave.plan import bounded
from seqweave.plan.cost import Load, Machine, Prediction, Setting, load_of
from seqweave.plan.footprint import MEMORY_LIMIT, footprint, kept_limit
from seqweave.plan.problem import MAX_PARTS, Division, Pipeline, Problem
from seqweave.plan.replay import Replay
from seqweave.plan.shares import SMALLEST_LOAN

# Without gradients, this much time is worth paying to hold half the serial exchange's buffers.
MEMORY_PRICE = 1.05
# Of a transfer's time, even if it is hidden: others may want the link too.
WIRE_PRICE = 0.01
# A link's rate is measured roughly and then varies, so a pipeline must suit both of these.
LINK_FACTORS = 0.9, 1.2
# A change must gain this much. Near-ties would be settled by the noise in the measured rates.
LEAST_GAIN = 0.993
BALANCES = 0.5, 0.75, 1.0
MOST_RIVALS = 3  # divisions that are tuned beside the one by heads


class Tuned(NamedTuple):
    score: float
    memory: float
    pipeline: Pipeline


@lru_cache(maxsize=16)
def choose(problem: Problem, machine: Machine, setting: Setting) -> Pipeline:
    if problem.ranks == 1 or not problem.batch or not problem.pattern.area:
        return Pipeline()
    if setting.may_cut_rows and bounded.is_long(problem, machine):
        return _choose_bounded(problem, machine, setting)
    loads = [load_of(problem, d, machine, setting) for d in _divisions(problem, setting)]
    by_heads = [load for load in loads if load.division.row_groups == 1]
    best = min((_tune(load, machine, setting, None) for load in by_heads), key=lambda x: x.score)
    result = problem.queries.total / problem.ranks * problem.batch * problem.heads
    result *= problem.widths[2]
    room = MEMORY_LIMIT * (max(best.memory, _lean(by_heads[0], machine, setting)) + result) - result
    rivals = sorted(loads[len(by_heads) :], key=lambda load: _bound(load, machine, setting))
    for load in rivals[:MOST_RIVALS]:
        if _bound(load, machine, setting) < best.score:
            tuned = _tune(load, machine, setting, None if setting.training else _coarse(room))
            best = tuned if tuned.score < LEAST_GAIN * best.score else best
    return best.pipeline


def _choose_bounded(problem: Problem, machine: Machine, setting: Setting) -> Pipeline:
    """So many strips hide their own edges. Lending needs more slack than they leave."""
    divisions = _divisions(problem, setting._replace(training=False))
    loads = [load_of(problem, d, machine, setting) for d in divisions if not d.balance]
    room = MEMORY_LIMIT * bounded.key_scratch(problem, loads[0], setting)
    scored = [
        (_bound(bounded.in_strips(problem, load, machine), machine, setting), load)
        for load in loads
        if load.division.row_groups == 1
        or bounded.key_scratch(problem, load, setting) <= room
        or bounded.keys_read(problem, load) <= MEMORY_LIMIT * max(problem.keys.sizes)
    ]
    least = min(score for score, _ in scored)
    best = next(load for score, load in scored if LEAST_GAIN * score <= least)
    return bounded.pipeline(problem, best, machine)


@lru_cache(maxsize=16)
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


def _coarse(value: float) -> float:
    step = 1 << max(0, int(value).bit_length() - 5)
    return value // step * step


def _divisions(problem: Problem, setting: Setting) -> Iterator[Division]:
    """Those by heads first."""
    yield Division()
    if not setting.may_cut_rows:
        return
    ranks = problem.ranks
    even_work = problem.heads * problem.pattern.area / ranks * (1 + SMALLEST_LOAN)
    if problem.heads % ranks:
        yield Division(share_heads=True)
    for groups in (n for n in range(2, ranks + 1) if ranks % n == 0):
        plain = Division(groups, share_heads=problem.heads % (ranks // groups) != 0)
        options = [plain]
        if footprint(problem, plain).work > even_work:
            # With few heads a rank, whole ones are too coarse a loan.
            is_coarse = plain.share_heads or problem.heads * groups < 12 * ranks
            options += [Division(groups, is_coarse, balance) for balance in BALANCES]
            options.append(Division(groups, True, 1.0))
        distinct = {footprint(problem, division): division for division in reversed(options)}
        for counted, division in reversed(distinct.items()):
            if not setting.training or counted.kept <= kept_limit(problem):
                yield division


def _bound(load: Load, machine: Machine, setting: Setting) -> float:
    passes = (False, True)[: 1 + setting.training]
    return sum(_priced(load.at_best(machine, backward)) for backward in passes)


@lru_cache(maxsize=64)
def _lean(load: Load, machine: Machine, setting: Setting) -> float:
    """Half the serial exchange's buffers."""
    return Replay(load, Pipeline(), machine, setting).peak_elements() / 2


def _priced(prediction: Prediction) -> float:
    return prediction.seconds + WIRE_PRICE * prediction.wire


@lru_cache(maxsize=1024)
def _tune(load: Load, machine: Machine, setting: Setting, room: float | None) -> Tuned:
    """Walk downhill, one kind of change at a time. `room` limits the elements in flight."""
    serial = Pipeline(**load.division._asdict())
    lean = _lean(load, machine, setting)
    passes = list(product((False, True)[: 1 + setting.training], LINK_FACTORS))

    @cache
    def tuned(pipeline: Pipeline) -> Tuned:
        replay = Replay(load, pipeline, machine, setting)
        seconds = sum(_priced(replay.predict(*x)) for x in passes) / len(LINK_FACTORS)
        memory = 0 if setting.training else replay.peak_elements()
        if room is not None:
            seconds *= 1 if memory <= room else 2 * memory / room
        elif not setting.training and memory > lean:
            seconds *= MEMORY_PRICE
        return Tuned(seconds, memory, pipeline)

    # A gain of a few messages' overhead is within the model's error. By rows there are fewer.
    messages = 5 if load.division.row_groups == 1 else 1
    least_gain = messages * machine.message_overhead * (1 + setting.training)
    best, previous = tuned(serial), None
    while best != previous and best.score > least_gain:
        previous = best
        for moves in (_for_lending,) if load.division.balance else (_depths, _edges, _lookaheads):
            options = [best, *map(tuned, moves(best.pipeline, load, setting))]
            least = min(option.score for option in options)
            best = next(option for option in options if LEAST_GAIN * option.score <= least)
    return best if best.score < tuned(serial).score - least_gain else tuned(serial)


def _depths(start: Pipeline, load: Load, setting: Setting) -> Iterator[Pipeline]:
    heads = max(1, int(load.heads))
    for chunks in sorted({min(heads, depth) for depth in (1, 2, 3, 4, 6, 8, 12, 16)}):
        for taper in (False, True)[: 1 + (3 <= chunks < heads and start.row_groups == 1)]:
            yield replace(start, chunks=chunks, taper=taper)
        if setting.may_cut_keys:  # Depth may pay only with its edges covered.
            first, last = _most_first(chunks, load), _most_last(chunks, load)
            yield replace(start, chunks=chunks, taper=False, ahead=2, first=first, last=last)


def _edges(start: Pipeline, load: Load, setting: Setting) -> Iterator[Pipeline]:
    if not setting.may_cut_rows:
        return
    # Few options, far apart: noise in the rates would choose between close ones.
    depth = start.chunks + start.share_heads
    for first in sorted({0, 1, _most_first(depth, load)}) if setting.may_cut_keys else [0]:
        yield replace(start, first=first, parts=2)
    for last in 0, _most_last(depth, load):
        yield replace(start, last=last)
    for parts in 2, 3, 4:
        first = max(start.first, int(setting.may_cut_keys))
        yield replace(start, parts=parts, first=first, last=_most_last(depth, load))


def _most_first(depth: int, load: Load) -> int:
    return min(depth, 3 if load.division.row_groups == 1 else 4)


def _most_last(depth: int, load: Load) -> int:
    return (1 + (depth >= 4)) * (load.wire[2] > 0)


def _lookaheads(start: Pipeline, load: Load, setting: Setting) -> Iterator[Pipeline]:
    # Training keeps every slab anyway. Without it, the chunks in flight set the peak memory.
    return (replace(start, ahead=ahead) for ahead in range(1, 5 if setting.training else 3))


def _for_lending(start: Pipeline, load: Load, setting: Setting) -> Iterator[Pipeline]:
    """The ranks' chunks differ, so they need slack: the most, or else less for less memory."""
    for chunks in sorted({min(depth, int(load.heads)) for depth in (4, 6)}):
        last, few = 1 + (chunks > 4), max(1, chunks // 3)
        depth = chunks + start.share_heads
        for first, ahead in (depth - 1, depth), (few, depth), (few, few):
            first *= setting.may_cut_keys
            yield replace(start, chunks=chunks, ahead=ahead, first=first, last=last)
