"""Which rank holds which rows of one dimension. A rank keeps its rows end to end, in order.

The integers may be a compiler's symbols, so branches stand in place of `min` and `max`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, TypeVar, cast

EVERY = -1  # as an owner: every rank holds these rows
MOST_RUNS = 4096

Runs = tuple[tuple[int, int], ...]  # lengths and owners
Function = TypeVar("Function", bound=Callable[..., Any])


def _remembered(function: Function) -> Function:
    """A model asks the same few questions for each of its operators."""
    cached = lru_cache(maxsize=512)(function)

    def answer(*args: Any) -> Any:
        try:
            return cached(*args)
        except TypeError:  # A symbol has no hash.
            return function(*args)

    return cast(Function, answer)


@_remembered
def even(length: int, ranks: int, unit: int = 1) -> Runs:
    """`length` is a multiple of `unit`, with at least one for each rank."""
    return tuple([((length // unit + ranks - 1 - r) // ranks * unit, r) for r in range(ranks)])


@_remembered
def total(runs: Runs) -> int:
    return sum([length for length, _ in runs])


@_remembered
def held(runs: Runs, rank: int) -> int:
    return sum([length for length, owner in runs if owner in (rank, EVERY)])


@_remembered
def spans(runs: Runs, rank: int) -> list[tuple[int, int]]:
    """The starts and lengths of what `rank` holds."""
    found: list[tuple[int, int]] = []
    start, follows = 0, False
    for length, owner in runs:
        is_held = owner in (rank, EVERY)
        if is_held and follows:
            found[-1] = found[-1][0], found[-1][1] + length
        elif is_held:
            found.append((start, length))
        start, follows = start + length, is_held
    return found


def tidy(runs: Sequence[tuple[int, int]]) -> Runs:
    kept: list[tuple[int, int]] = []
    for length, owner in runs:
        if kept and kept[-1][1] == owner:
            kept[-1] = kept[-1][0] + length, owner
        elif length > 0:
            kept.append((length, owner))
    return tuple(kept)


@_remembered
def between(runs: Runs, start: int, stop: int) -> Runs:
    kept, low = [], 0
    for length, owner in runs:
        high = low + length
        if start < high and low < stop and start < stop:
            kept.append(
                ((high if high <= stop else stop) - (low if low >= start else start), owner)
            )
        low = high
    return tuple(kept)


@_remembered
def scaled(runs: Runs, times: int, over: int = 1) -> Runs | None:
    """None if some rank would hold part of a row."""
    for length, _ in runs:
        if length * times % over != 0:
            return None
    return tuple([(length * times // over, owner) for length, owner in runs])


@_remembered
def are_equal(these: Runs, those: Runs) -> bool:
    return len(these) == len(those) and all(
        [a[1] == b[1] and a[0] == b[0] for a, b in zip(these, those, strict=True)]
    )


@_remembered
def is_simple(runs: Runs, ranks: int) -> bool:
    """Whether each rank has one run, in the ranks' order."""
    return [owner for _, owner in runs] == list(range(ranks))


@_remembered
def is_thin(runs: Runs, ranks: int) -> bool:
    """Whether some rank has under two rows."""
    return any(held(runs, rank) < 2 for rank in range(ranks))


@_remembered
def sizes(runs: Runs, ranks: int) -> tuple[int, ...]:
    return tuple(held(runs, rank) for rank in range(ranks))


@_remembered
def rounds(runs: Runs) -> int:
    """How many runs the first owner has."""
    owners = [owner for _, owner in runs if owner != EVERY]
    return owners.count(owners[0]) if owners else 0


def is_whole(runs: Runs) -> bool:
    return all(owner == EVERY for _, owner in runs)


def has_copies(runs: Runs) -> bool:
    return any(owner == EVERY for _, owner in runs)


def stored(runs: Runs, rank: int) -> Runs:
    """The runs of which `rank`'s rows are made."""
    return tuple(run for run in runs if run[1] in (rank, EVERY))


def reshaped(
    runs: Runs, shape: Sequence[int], dim: int, new: Sequence[int]
) -> tuple[int, Runs] | None:
    """The dimension of shape `new` along which the same elements are cut, if there is one."""
    inner = prod(shape[dim + 1 :])
    for index in range(len(new)):
        if new[index] == shape[dim] and prod(new[index + 1 :]) == inner:
            return index, runs
    period = shape[dim] * inner
    for index in range(len(new)):
        new_inner = prod(new[index + 1 :])
        new_period, rows = new[index] * new_inner, scaled(runs, inner, new_inner)
        if rows is None or new[index] == 1:
            continue
        if new_period % period == 0 and new_period // period * len(runs) <= MOST_RUNS:
            return index, repeated(rows, new_period // period)
        if period % new_period == 0 and period // new_period <= len(runs):
            first = between(rows, 0, new[index])
            if are_equal(repeated(first, period // new_period), rows):
                return index, first
    return None


def repeated(runs: Runs, times: int) -> Runs:
    return tidy([run for _ in range(times) for run in runs])
