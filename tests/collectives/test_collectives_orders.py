"""`shard` and `all_gather` in a token order, against indexing in one process."""

import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

import seqweave as sw
from collective_cases import Case, assert_matches, run_on_rank

RAGGED = sw.Order((2, 0, 1, 3, 1), (1, 0, 0, 1, 0))  # A third rank holds nothing.


def held(order, total, ranks):
    """Each rank's token numbers."""
    if order == "zigzag":
        pieces = torch.arange(total).tensor_split(2 * ranks)
        return [torch.cat([pieces[rank], pieces[-1 - rank]]) for rank in range(ranks)]
    owners = torch.tensor(
        [rank for n, rank in zip(order.lengths, order.owners, strict=True) for _ in range(n)]
    )
    return [torch.arange(total)[owners == rank] for rank in range(ranks)]


@dataclass(frozen=True)
class Ordered(Case):
    def whole(self, xs):
        (dim,), order, joined = self.args, self.options["order"], torch.cat(xs, self.args[0])
        if self.name == "shard":
            tokens = held(order, xs[0].shape[dim], len(xs))
            return [x.index_select(dim, own) for x, own in zip(xs, tokens, strict=True)]
        tokens = torch.cat(held(order, joined.shape[dim], len(xs)))
        return [joined.index_select(dim, tokens.argsort())] * len(xs)


def cases_of(order, total, dim, ranks, check):
    def shape(length):
        sizes = [2, 1, 3]
        sizes[dim] = length
        return sizes

    sizes, options = [len(x) for x in held(order, total, ranks)], {"order": order, "check": check}
    yield Ordered("shard", [shape(total)] * ranks, (dim,), options)
    if not check and order == "zigzag" and total % ranks:
        options = options | {"sizes": sizes}
    yield Ordered("all_gather" + "_async" * (dim == 1), list(map(shape, sizes)), (dim,), options)


@pytest.mark.parametrize("size", [2, 3])
def test_values_and_two_derivatives(ranks, size):
    orders = [("zigzag", total) for total in (0, 1, 5, 6, 12, 13)]
    orders += [(RAGGED, 7), (sw.Order((3, 3), (1, 0)), 6), (sw.Order((1, 4), (0, 1)), 5)]
    orders += [(sw.Order((), ()), 0)]
    cases = [
        case
        for (order, total), dim, check in itertools.product(orders, (0, 1, -1), (True, False))
        for case in cases_of(order, total, dim, size, check)
    ]
    assert_matches(cases, ranks(size).run(run_on_rank, cases, backend="late"))


def _round_trips(group):
    numbers = torch.arange(42).view(2, 7, 3)
    dtypes = torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64
    large = torch.arange(2.0**20 + 1)[None]  # takes the route by broadcasts
    for x in *(numbers.to(dtype) for dtype in dtypes), large:
        whole = sw.all_gather(sw.shard(x, 1, group, order="zigzag"), 1, group, order="zigzag")
        assert whole.dtype == x.dtype and torch.equal(whole.view(torch.uint8), x.view(torch.uint8))

    alone, _ = dist.new_subgroups(1)
    for one, order in itertools.product((None, alone), ("zigzag", RAGGED)):
        for function in sw.shard, sw.all_gather:
            assert torch.equal(function(numbers, 2, one, order=order), numbers)


def test_any_dtype_and_groups_of_one(ranks):
    ranks(2).run(_round_trips)


def compiled(case):
    torch.compiler.reset()
    return torch.compile(case.call, fullgraph=True, backend="aot_eager")


def test_each_in_one_graph(ranks):
    cases = [*cases_of("zigzag", 7, 1, 2, True), *cases_of(RAGGED, 7, -1, 2, False)]
    assert_matches(cases, ranks(2).run(run_on_rank, cases, compiled, False))


def _changing_orders(group):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def there_and_back(x, order):
        own = sw.shard(x, 0, group, order=order)
        return sw.all_gather(own * (1 + group.rank()), 0, group, order=order)

    torch.compiler.reset()
    orders = [("zigzag", total) for total in range(8, 20)]
    orders += [(sw.Order((n, 3, 2), (0, 1, 0)), n + 5) for n in range(2, 14)]
    for order, total in orders:  # more of each kind than the compiler would specialise for
        x = torch.arange(1.0, total + 1)
        expected = x.clone()
        expected[held(order, total, 2)[1]] *= 2
        assert torch.equal(there_and_back(x, order), expected)


def test_a_graph_serves_many_lengths(ranks):
    ranks(2).run(_changing_orders)


def _refusals(group):
    rank, x = group.rank(), torch.ones(7)
    messages = []
    for function, given, options, text, compiles in (
        (sw.shard, x, {"order": ("zigzag", None)[rank]}, "disagree on order", False),
        (sw.all_gather, x, {"order": (None, "zigzag")[rank]}, "disagree on order", False),
        (sw.all_gather, x, {"order": ("zigzag", "spiral")[rank]}, "order must be", True),
        (sw.shard, x, {"order": [0, 1]}, "order must be", True),
        (sw.shard, x[:6], {"order": RAGGED}, "is for 7 tokens", True),
        (sw.shard, x, {"order": sw.Order((3, 4), (0, 2))}, "on 3 rank", False),
        (sw.shard, x, {"order": "zigzag", "sizes": [4, 3]}, r"hold \[3, 4\]", False),
        (sw.shard, x, {"order": "zigzag", "multiple_of": 2}, "no multiple_of", False),
        (sw.all_gather, x[: 4 - rank], {"order": "zigzag"}, r"hold \[3, 4\]", False),
        (sw.all_gather, x[:2], {"order": RAGGED}, "rank 1 holds 5", True),
        (sw.all_gather, x[: 4 - rank], {"order": RAGGED, "sizes": [4, 3]}, "hold .2, 5", False),
    ):
        torch.compiler.reset()
        graph = torch.compile(function, fullgraph=True, backend="aot_eager")
        for call in (function, graph)[: 1 + compiles]:
            with pytest.raises(ValueError, match=text) as caught:
                call(given, 0, group, **options)
            messages.append(str(caught.value))
    assert sw.all_reduce(x, group)[0] == 2
    return messages


def test_all_ranks_raise_the_same_error(ranks):
    first, second = ranks(2).run(_refusals)
    assert first == second
