"""Which rows each rank's halo takes from which rank. Pure integers."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from seqweave.plan.rows import consecutive, overlap

MODES = ("constant", "reflect", "replicate", "circular")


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
    plan = HaloPlan({}, [], [], [], [], [0] * len(sizes), [0] * len(sizes), False)
    communicates = False
    for taker, window in enumerate(windows):
        for giver, run in _runs(window, shards, mode):
            communicates |= giver != taker
            if giver == taker == rank:
                plan.own.append(run)
            elif giver == rank:
                plan.outgoing.append(run)
                plan.rows_out[taker] += run.length
            elif taker == rank:
                plan.incoming.append(run)
                plan.rows_in[giver] += run.length
    slots = {run.at: run.width for run in plan.own + plan.incoming}
    if mode == "constant":
        window = windows[rank]
        ends = range(-window.start), range(total - window.start, len(window))
        plan.blank.extend(rows.start for rows in ends if rows)
        slots |= {rows.start: len(rows) for rows in ends if rows}
    return plan._replace(slots=dict(sorted(slots.items())), communicates=communicates)


def _runs(window: range, shards: Sequence[range], mode: str) -> Iterator[tuple[int, Run]]:
    """The runs that fill `window` of the padded whole, in the order of the ranks that give them."""
    stretches = list(_stretches(window, shards[-1].stop, mode))
    for giver, shard in enumerate(shards):
        for source, target, flipped in stretches:
            if rows := overlap(source, shard):
                skipped = source.stop - rows.stop if flipped else rows.start - source.start
                at = target.start + skipped - window.start
                width = len(rows) if len(source) == len(target) else len(target)
                start = rows.start - shard.start
                yield giver, Run(start, len(rows), at, width, flipped and width > 1)


def _stretches(window: range, total: int, mode: str) -> Iterator[tuple[range, range, bool]]:
    """Rows of the whole, the part of `window` that they fill, and whether they do so backwards."""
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
