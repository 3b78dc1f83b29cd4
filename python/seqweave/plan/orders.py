"""Which rank holds which tokens, where they do not simply follow the ranks."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import index

from seqweave.plan.pattern import Pattern, document_edges
from seqweave.plan.rows import Rows, consecutive, count, shard_sizes, union

ZIGZAG = "zigzag"
_TOLERATED_LOAD = 1.03  # over the mean. More pieces would move more keys than they save.


@dataclass(frozen=True)
class Order:
    """The sequence cut into pieces of `lengths`, each held by the rank in `owners`.

    A rank keeps its pieces end to end, in the sequence's order.
    """

    lengths: tuple[int, ...]
    owners: tuple[int, ...]

    def __post_init__(self) -> None:
        for name in "lengths", "owners":
            object.__setattr__(self, name, tuple(map(index, getattr(self, name))))
        if len(self.lengths) != len(self.owners) or min(self.lengths + self.owners, default=0) < 0:
            raise ValueError(f"an Order needs a rank for each length, none negative, got {self}")


OrderChoice = Order | str | None


def pieces_of(order: Order | str, total: int, ranks: int) -> tuple[Sequence[int], Sequence[int]]:
    """Their lengths and owners. It checks nothing, so that a compiler can trace it."""
    if isinstance(order, Order):
        return order.lengths, order.owners
    return shard_sizes(total, 2 * ranks), [*range(ranks), *range(ranks)[::-1]]


def fits(order: Order | str, total: int, ranks: int) -> bool:
    lengths, owners = pieces_of(order, total, ranks)
    return sum(lengths) == total and all(owner < ranks for owner in owners)


@lru_cache(maxsize=64)
def held_rows(order: Order | str, total: int, ranks: int) -> tuple[Rows, ...]:
    """Each rank's tokens among `total`."""
    lengths, owners = pieces_of(order, total, ranks)
    if not fits(order, total, ranks):
        raise ValueError(
            f"the order is for {sum(lengths)} tokens on {max(owners, default=0) + 1} "
            f"rank(s), but there are {total} on {ranks}"
        )
    pieces: list[list[range]] = [[] for _ in range(ranks)]
    for piece, owner in zip(consecutive(lengths), owners, strict=True):
        pieces[owner].append(piece)
    return tuple(map(union, pieces))


def held_sizes(order: Order | str, total: int, ranks: int) -> tuple[int, ...]:
    return tuple(map(count, held_rows(order, total, ranks)))


def check_order(order: object) -> None:
    if not (order is None or isinstance(order, Order) or order == ZIGZAG):
        raise ValueError(f'order must be None, "{ZIGZAG}" or an Order, got {order!r}')


def check_sizes(order: Order | str, sizes: Sequence[int]) -> None:
    wanted = list(held_sizes(order, sum(sizes), len(sizes)))
    if wanted != list(sizes):
        raise ValueError(
            f"in this order the ranks hold {wanted} tokens, but they have {list(sizes)}: "
            "cut the sequence with sw.shard and the same order"
        )


def flat_order(order: OrderChoice) -> list[int] | None:
    """As integers, for a custom op."""
    if isinstance(order, Order):
        return [1, *order.lengths, *order.owners]
    return None if order is None else [0]


def unflat_order(flat: Sequence[int] | None) -> OrderChoice:
    if flat is None:
        return None
    if not flat[0]:
        return ZIGZAG
    half = len(flat) // 2 + 1
    return Order(tuple(flat[1:half]), tuple(flat[half:]))


def balanced_order(
    cu_seqlens: Sequence[int], ranks: int, *, is_causal: bool = True, token_cost: float = 0
) -> Order:
    """An order that gives each rank equally many tokens, and about equal work on these documents.

    It cuts as few pieces as will do, since each cut inside a document makes keys travel.
    `token_cost` is the model's other work for a token, counted in (query, key) pairs.
    """
    edges = document_edges(cu_seqlens)
    pattern = Pattern(edges[-1], edges[-1], high=0 if is_causal else None, documents=edges)
    return order_for([pattern], ranks, token_cost)


def order_for(
    patterns: Sequence[Pattern] | Mapping[Pattern, int], ranks: int, token_cost: float = 0
) -> Order:
    """Balanced for the sum of `patterns`, such as a batch's samples or a model's layers.

    A mapping says how often each occurs. `token_cost` counts once for each occurrence.
    """
    repeats = Counter(patterns)
    total = next(iter(repeats)).rows
    attempts = []
    for each in 1, 2, 4, 8, 16:
        lengths = shard_sizes(total, each * ranks)
        costs = [
            sum(n * (x.area_of((piece,)) + token_cost * len(piece)) for x, n in repeats.items())
            for piece in consecutive(lengths)
        ]
        owners, load = _deal(costs, ranks)
        order = Order(tuple(lengths), tuple(owners if each > 1 else range(ranks)))
        if load * ranks <= _TOLERATED_LOAD * sum(costs):
            return order
        attempts.append((load, order))
        if total < 2 * each * ranks:  # More pieces would leave some empty.
            break
    least = min(load for load, _ in attempts)
    return next(order for load, order in attempts if load <= _TOLERATED_LOAD * least)


def _deal(costs: list[float], ranks: int) -> tuple[list[int], float]:
    """Equally many pieces for each rank, the heaviest first. Their owners, and the largest load."""
    owners, largest = [0] * len(costs), 0.0
    hands = [(0.0, rank, 0) for rank in range(ranks)]
    for piece in sorted(range(len(costs)), key=lambda piece: -costs[piece]):
        load, rank, held = heapq.heappop(hands)
        owners[piece], largest = rank, max(largest, load + costs[piece])
        if held + 1 < len(costs) // ranks:
            heapq.heappush(hands, (load + costs[piece], rank, held + 1))
    return owners, largest
