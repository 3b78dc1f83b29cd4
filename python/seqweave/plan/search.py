"""Ranks a short menu of pipelines on each division, from values that all ranks share."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import ceil
from typing import NamedTuple

from seqweave.plan.cost import Estimate, Setting
from seqweave.plan.footprint import MEMORY_LIMIT, footprint, kept_limit, key_scratch, keys_read
from seqweave.plan.machine import Machine
from seqweave.plan.problem import MAX_PARTS, Division, Pipeline, Problem
from seqweave.plan.shares import SMALLEST_LOAN

MENU = (
    Pipeline(),
    Pipeline(2),
    Pipeline(4),
    Pipeline(8),
    Pipeline(1, ahead=2, first=1, last=1),
    Pipeline(2, ahead=2, first=2, last=1),
    Pipeline(2, ahead=2, first=2, last=1, parts=3),
    Pipeline(4, ahead=2, first=4, last=1),
    Pipeline(4, ahead=4, first=4, last=1),
    Pipeline(8, ahead=2, first=3, last=2),
    Pipeline(8, ahead=4, first=4, last=2),
)
BALANCES = 0.5, 0.75, 1.0
# Without gradients, this much time is worth paying to hold half the serial exchange's buffers.
MEMORY_PRICE = 1.05
LITTLE_MEMORY = 2**24  # bytes of those buffers, which are not worth any
WIRE_PRICE = 0.01  # of a transfer's time, even if it is hidden: others may want the link too
TIE = 1.01  # Within this, the earlier on the menu wins, and not the noise in the measured rates.
FINALISTS, FINALIST_TIME = 5, 1.3  # how many, and at most how many times as slow as the first


class Finalist(NamedTuple):
    pipeline: Pipeline
    price: float = 1.0  # of each second that it takes


@lru_cache(maxsize=16)
def finalists(problem: Problem, machine: Machine, setting: Setting) -> tuple[Finalist, ...]:
    """The choice, and then the others that are worth timing."""
    if problem.ranks == 1 or not problem.batch or not problem.pattern.area:
        return (Finalist(Pipeline(keep=setting.keeps)),)
    is_long = max(*problem.queries.sizes, *problem.keys.sizes) >= machine.long_shard
    menu = _in_strips if is_long and setting.may_cut_rows else offers
    scores = dict(_scored(problem, machine, setting, menu(problem, machine, setting)))
    least = min(scores.values())
    first = next(x for x, score in scores.items() if score <= TIE * least)
    close = [x for x, score in scores.items() if score <= FINALIST_TIME * least and menu is offers]
    # The estimate errs alike for like plans, so a repeated division or depth counts as slower.
    turns: Counter[Division | int] = Counter()
    order = {}
    for finalist in dict.fromkeys([first, *sorted(close, key=scores.__getitem__)]):
        kinds = finalist.pipeline.division._replace(share_heads=False), finalist.pipeline.chunks
        order[finalist] = scores[finalist] * (1 + sum(turns[kind] for kind in kinds) / 20)
        turns.update(kinds)
    return first, *sorted([*order][1:], key=order.__getitem__)[: FINALISTS - 1]


def _scored(
    problem: Problem, machine: Machine, setting: Setting, menu: Iterator[Pipeline]
) -> Iterator[tuple[Finalist, float]]:
    """Those that fit into memory. With gradients, `offers` has limited what is kept."""
    estimates = [Estimate(problem, pipeline, machine, setting) for pipeline in menu]
    result = problem.queries.total / problem.ranks * problem.batch * problem.heads
    result *= problem.widths[2]
    by_heads = Pipeline(), Pipeline(share_heads=True)
    serial = max((x.elements_in_flight() for x in estimates if x.pipeline in by_heads), default=0)
    is_weighed = serial * setting.item_bytes >= LITTLE_MEMORY and not setting.training
    for estimate in estimates:
        held = estimate.elements_in_flight() if is_weighed else 0
        if held + result <= MEMORY_LIMIT * (serial + result):
            price = MEMORY_PRICE if held > serial / 2 else 1.0
            passes = map(estimate.of_pass, (False, True)[: 1 + setting.training])
            seconds = sum(x.seconds + WIRE_PRICE * x.wire for x in passes)
            yield Finalist(estimate.pipeline, price), price * seconds


def offers(problem: Problem, machine: Machine, setting: Setting) -> Iterator[Pipeline]:
    """The menu, cut down to what each division and the kernel can do. The serial exchange first."""
    for division in _divisions(problem, setting):
        counted = footprint(problem, division, machine.hosts)
        if setting.training and division.row_groups > 1 and counted.kept > kept_limit(problem):
            continue
        returns = setting.may_cut_rows and counted.near.out.most + counted.far.out.most > 0
        fitted = []
        for item in MENU:
            chunks = max(1, min(item.chunks, int(counted.heads)))
            depth = chunks + max(0, counted.pieces - 1)
            first = min(item.first, depth) * (setting.may_cut_rows and setting.may_cut_keys)
            ahead = min(item.ahead, depth)
            if division.balance:  # The ranks' chunks differ, so they need slack and work in hand.
                first, ahead = min(first, item.ahead - 1, max(1, depth - 1)), depth
            last = min(item.last, depth) * returns
            given = {"parts": item.parts, "keep": setting.keeps, **division._asdict()}
            fitted.append(Pipeline(chunks, ahead, first=first, last=last, **given))
        yield from dict.fromkeys(fitted)


def _in_strips(problem: Problem, machine: Machine, setting: Setting) -> Iterator[Pipeline]:
    """For long shards: workers keep nothing, and take a strip of a few heads at a time.

    So many strips hide their own edges. Lending needs more slack than they leave.
    """
    room = MEMORY_LIMIT * key_scratch(problem, Division(), setting.item_bytes)
    for division in (x for x in _divisions(problem, setting) if not x.balance):
        is_lean = (
            division.row_groups == 1 or key_scratch(problem, division, setting.item_bytes) <= room
        )
        if is_lean or keys_read(problem, division) <= MEMORY_LIMIT * max(problem.keys.sizes):
            # One head at a time has the fewest merges. At home, calls are short, so it is one
            # key head, in slabs that are four times as large since they need no buffers.
            heads, scale = (
                (problem.group_size, 4) if division.row_groups == problem.ranks else (1, 1)
            )
            rows = max(scale * machine.slab_rows // (heads * problem.batch), machine.slab_rows // 4)
            heads *= 1 if machine.lane_rows else machine.lanes
            chunks = max(1, ceil(footprint(problem, division).heads / heads))
            yield Pipeline(chunks, **division._asdict(), strip=max(1, rows), keep=False)


def _divisions(problem: Problem, setting: Setting) -> Iterator[Division]:
    """Those by heads first."""
    yield Division()
    if not setting.may_cut_rows:
        return
    ranks = problem.ranks
    even_work = problem.heads * problem.pattern.area / ranks * (1 + SMALLEST_LOAN)
    if not problem.divides_heads_among(ranks):
        yield Division(share_heads=True)
    for groups in (n for n in range(2, ranks + 1) if ranks % n == 0):
        plain = Division(groups, share_heads=not problem.divides_heads_among(ranks // groups))
        options = [plain]
        if footprint(problem, plain).work > even_work:
            loans = product(sorted({plain.share_heads, True}), BALANCES)
            options += [Division(groups, *loan) for loan in loans]
        yield from reversed({footprint(problem, x): x for x in reversed(options)}.values())


@lru_cache(maxsize=16)
def fixed_depth(chunks: int, problem: Problem, setting: Setting) -> Pipeline:
    """What an integer `chunks` means: that many chunks of heads, or of rows once heads run out."""
    if chunks == 1 or not setting.may_cut_rows:
        return Pipeline(chunks)
    parts = -(-chunks // -(-problem.heads // problem.ranks))
    edge = int(parts > 1)
    return Pipeline(
        chunks,
        share_heads=not problem.divides_heads_among(problem.ranks),
        first=edge * setting.may_cut_keys,
        last=edge,
        parts=min(max(parts, 2), MAX_PARTS),
    )
