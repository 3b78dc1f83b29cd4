"""Which rows each rank's halo takes from which rank. Pure integers."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from seqweave.plan.rows import consecutive, overlap

MODES = ("constant", "reflect", "replicate", "circular")
# Rows of the whole, the part of a window that they fill, and whether they do so backwards.
Stretch = tuple[range, range, bool]


class Run(NamedTuple):
    """Rows of one shard, which fill `width` rows of a padded shard.

    If `width` is more than `length`, the one row is repeated.
    """

    start: int
    length: int
    at: int
    width: int
    flipped: bool


class HaloPlan(NamedTuple):
    slots: dict[int, int]  # The padded shard in stretches, in order: where each starts, its width.
    own: list[Run]  # The first is the shard itself.
    blank: list[int]  # the slots that take the constant
    outgoing: list[Run]  # in the order of the ranks that take them
    incoming: list[Run]
    rows_out: list[int]  # for each rank
    rows_in: list[int]
    communicates: bool  # whether any rank does


@lru_cache(maxsize=512)
def plan_halo(sizes: tuple[int, ...], rank: int, before: int, after: int, mode: str) -> HaloPlan:
    total, shards = sum(sizes), consecutive(sizes)
    _check_widths(total, max(before, after), mode)
    windows = [range(shard.start - before, shard.stop + after) for shard in shards]
    stretches = [list(_stretches(window, total, mode)) for window in windows]
    communicates = any(
        overlap(source, shard) != source
        for shard, theirs in zip(shards, stretches, strict=True)
        for source, _, _ in theirs
    )
    plan = HaloPlan({}, [], [], [], [], [0] * len(sizes), [0] * len(sizes), communicates)
    for peer, shard in enumerate(shards):
        taken = list(_runs(windows[rank], stretches[rank], shard))
        if peer == rank:
            plan.own.extend(taken)
            continue
        given = list(_runs(windows[peer], stretches[peer], shards[rank]))
        plan.incoming.extend(taken)
        plan.outgoing.extend(given)
        plan.rows_in[peer] = sum(run.length for run in taken)
        plan.rows_out[peer] = sum(run.length for run in given)
    slots = {run.at: run.width for run in plan.own + plan.incoming}
    if mode == "constant":
        window = windows[rank]
        ends = range(-window.start), range(total - window.start, len(window))
        plan.blank.extend(rows.start for rows in ends if rows)
        slots |= {rows.start: len(rows) for rows in ends if rows}
    return plan._replace(slots=dict(sorted(slots.items())))


def _runs(window: range, stretches: Iterable[Stretch], shard: range) -> Iterator[Run]:
    """The runs that `shard` gives to `window` of the padded whole."""
    for source, target, flipped in stretches:
        if rows := overlap(source, shard):
            skipped = source.stop - rows.stop if flipped else rows.start - source.start
            at = target.start + skipped - window.start
            width = len(rows) if len(source) == len(target) else len(target)
            yield Run(rows.start - shard.start, len(rows), at, width, flipped and width > 1)


def _stretches(window: range, total: int, mode: str) -> Iterator[Stretch]:
    inside = overlap(window, range(total))
    yield inside, inside, False
    head, tail = range(window.start, 0), range(total, window.stop)
    if mode == "reflect":
        yield range(1, 1 + len(head)), head, True
        yield range(total - 1 - len(tail), total - 1), tail, True
    elif mode == "circular":
        yield range(total - len(head), total), head, False
        yield range(len(tail)), tail, False
    elif mode == "replicate":
        yield range(min(1, len(head))), head, False
        yield range(total - min(1, len(tail)), total), tail, False


def _check_widths(total: int, width: int, mode: str) -> None:
    """F.pad's limits, on the whole tensor."""
    needed = {"constant": 0, "reflect": width + 1, "replicate": 1, "circular": width}[mode]
    if width and total < needed:
        raise ValueError(
            f"halo_pad: {mode} padding of {width} needs a whole length of at least {needed}, "
            f"but the ranks hold {total} together"
        )
