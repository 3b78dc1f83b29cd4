"""Ranks a short menu of pipelines on each division, from values that all ranks share."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from math import ceil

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
WIRE_PRICE = 0.01  # of a transfer's time, even if it is hidden: others may want the link too
TIE = 1.01  # Within this, the earlier on the menu wins, and not the noise in the measured rates.
FINALISTS, FINALIST_TIME = 5, 1.3  # how many, and at most how many times as slow as the first


@lru_cache(maxsize=16)
def finalists(problem: Problem, machine: Machine, setting: Setting) -> tuple[Pipeline, ...]:
    """The choice, and then the others that are worth timing."""
    if problem.ranks == 1 or not problem.batch or not problem.pattern.area:
        return (Pipeline(keep=setting.keeps),)
    is_long = max(*problem.queries.sizes, *problem.keys.sizes) >= machine.long_shard
    menu = _in_strips if is_long and setting.may_cut_rows else offers
    estimates = [Estimate(problem, x, machine, setting) for x in menu(problem, machine, setting)]
    result = problem.queries.total / problem.ranks * problem.batch * problem.heads
    result *= problem.widths[2]
    by_heads = Pipeline(keep=setting.keeps), Pipeline(share_heads=True, keep=setting.keeps)
    serial = max((x.elements_in_flight() for x in estimates if x.pipeline in by_heads), default=0)
    scores, memory = {}, {}
    for estimate in estimates:
        passes = [estimate.of_pass(backward) for backward in (False, True)[: 1 + setting.training]]
        score = sum(x.seconds + WIRE_PRICE * x.wire for x in passes)
        held = 0 if setting.training or menu is _in_strips else estimate.elements_in_flight()
        if held + result <= MEMORY_LIMIT * (serial + result):
            scores[estimate.pipeline] = score * (MEMORY_PRICE if held > serial / 2 else 1)
            memory[estimate.pipeline] = held + result
    first = next(x for x, score in scores.items() if score <= TIE * min(scores.values()))
    found, divisions = [first], Counter([first.division])
    for rival in sorted(scores, key=scores.__getitem__) if menu is offers else ():
        is_close = scores[rival] <= FINALIST_TIME * scores[first]
        is_new = rival != first and divisions[rival.division] < 2
        if is_close and is_new and memory[rival] <= 2 * memory[first]:
            found.append(rival)
            divisions[rival.division] += 1
    return tuple(found[:FINALISTS])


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
        share_heads=problem.heads % problem.ranks != 0,
        first=edge * setting.may_cut_keys,
        last=edge,
        parts=min(max(parts, 2), MAX_PARTS),
    )
