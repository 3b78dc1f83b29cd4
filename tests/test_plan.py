"""Plans, replayed for all ranks in one process."""

import itertools
import random
from collections import Counter

import pytest
import torch

import seqweave as sw
from attention_cases import random_pipeline
from seqweave.attention.probe import TYPICAL_CPU, TYPICAL_GPU
from seqweave.plan import cost
from seqweave.plan.pattern import Band, Native, Pattern, split_for_kernel
from seqweave.plan.shards import Sharding
from seqweave.plan.steps import Attend, Start, Wait, make_plan
from seqweave.plan.work import Problem, divide


def problem(ranks, tokens, heads, kv_heads=None, width=64, **pattern):
    shards = Sharding(tuple(sw.shard_sizes(tokens, ranks)))
    return Problem(
        1,
        heads,
        kv_heads or heads,
        (width,) * 3,
        shards,
        shards,
        Pattern(tokens, tokens, **pattern),
    )


def tiles_of(plan):
    return [tile for step in plan.steps if isinstance(step, Attend) for tile in step.tiles]


def pairs(band):
    low, high = (-1e9 if band.low is None else band.low), (1e9 if band.high is None else band.high)
    return [(i, j) for i in band.rows for j in band.keys if low <= j - i <= high]


def test_shard_sizes():
    for total, parts in itertools.product(range(12), range(1, 6)):
        assert sw.shard_sizes(total, parts) == [
            len(x) for x in torch.arange(total).tensor_split(parts)
        ]
    assert sw.shard_sizes(23, 3, multiple_of=4) == [8, 8, 7]
    with pytest.raises(ValueError, match="parts >= 1"):
        sw.shard_sizes(4, 0)


@pytest.mark.parametrize("native_windows", [False, True])
def test_bands_split_without_loss(native_windows):
    bounds = [None, -4, -1, 0, 2, 5]
    for rows, keys, low, high in itertools.product([1, 3, 9], [1, 4, 9], bounds[:4], bounds):
        if low is not None and high is not None and low > high:
            continue
        band = Band(range(2, 2 + rows), range(1, 1 + keys), low, high)
        pieces = split_for_kernel(band.crop(band.rows, band.keys), Native(native_windows))
        assert sorted(pair for piece in pieces for pair in pairs(piece)) == pairs(band)
        assert band.area == len(pairs(band))
        for piece in pieces if native_windows else ():
            assert piece.high in (None, piece.keys.stop - piece.rows.stop)
            assert piece.low is None or len(piece.rows) <= len(piece.keys)


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8, 16, 64])
def test_every_pair_is_computed_once_and_ranks_keep_one_order(ranks):
    draw = random.Random(ranks)
    for _ in range(20 if ranks < 16 else 2):
        tokens, kv_heads = draw.randint(1, 40), draw.randint(1, 6)
        heads, cut = kv_heads * draw.randint(1, 3), draw.randint(0, tokens)
        pattern = draw.choice(
            [{}, {"high": 0}, {"low": -3, "high": 2}, {"documents": (0, cut, tokens)}]
        )
        job, pipeline = problem(ranks, tokens, heads, kv_heads, **pattern), random_pipeline(draw)
        plans = [make_plan(job, pipeline, rank, Native()) for rank in range(ranks)]
        done = Counter(
            (head, *pair)
            for tile in itertools.chain(*map(tiles_of, plans))
            for head in tile.heads
            for pair in pairs(tile.band)
        )
        wanted = [
            pair for band in job.pattern.bands(range(tokens), range(tokens)) for pair in pairs(band)
        ]
        assert done == Counter((head, *pair) for head in range(heads) for pair in wanted)
        orders = {
            tuple(
                (type(s), s.message.inbound, s.message.slabs)
                for s in plan.steps
                if type(s) is not Attend
            )
            for plan in plans
        }
        assert len(orders) == 1


@pytest.mark.parametrize("ranks", [2, 3, 7, 8, 24, 64])
@pytest.mark.parametrize("heads", [1, 3, 12, 40])
@pytest.mark.parametrize(
    "pattern",
    [{}, {"high": 0}, {"low": -4096, "high": 0}, {"high": 0, "documents": (0, 999, 90000, 131072)}],
)
def test_shared_heads_balance_the_cost(ranks, heads, pattern):
    job = problem(ranks, 131072, heads, **pattern)
    work = divide(job, sw.Pipeline(chunks=4, share_heads=True))
    costs = [
        sum(
            len(c.heads) * band.area
            for c in chunks
            for band in job.pattern.bands(c.rows, range(131072))
        )
        for chunks in work
    ]
    assert sum(costs) == heads * job.pattern.area(131072)
    assert max(costs) <= 1.01 * sum(costs) / ranks


@pytest.mark.parametrize(("ranks", "heads"), [(2, 3), (8, 12), (16, 12), (64, 40)])
def test_auto_balances_long_sequences(ranks, heads):
    job = problem(ranks, 131072, heads, width=128, high=0)
    assert cost.choose(job, TYPICAL_GPU, cost.Setting(2, 2, training=False)).share_heads


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "copies"), [(32, 8, 4, 8), (9, 3, 2, 4), (8, 1, 4, 4)]
)
def test_a_key_head_travels_once_to_each_rank_that_needs_it(heads, kv_heads, ranks, copies):
    pipeline = sw.Pipeline(chunks=8, share_heads=True, first=2, last=1, parts=3)
    plan = make_plan(problem(ranks, 96, heads, kv_heads), pipeline, 0, Native())
    slabs = [slab for message in plan.inbound for slab in message.slabs]
    assert sum(len(slab.kv_heads) * len(run) for slab in slabs for run in slab.rows) == copies * 96


def test_transfers_start_before_the_attention_that_hides_them():
    steps = make_plan(problem(2, 64, 8), sw.Pipeline(chunks=4), 0, Native()).steps

    def position(kind, inbound, chunk):
        return next(
            index
            for index, step in enumerate(steps)
            if type(step) is kind and (step.message.inbound, step.message.chunk) == (inbound, chunk)
        )

    attends = [index for index, step in enumerate(steps) if isinstance(step, Attend)]
    assert len(attends) == 4
    for chunk, attend in enumerate(attends):
        if chunk < 3:
            assert position(Start, True, chunk + 1) < attend < position(Wait, True, chunk + 1)
        if chunk > 0:
            assert position(Start, False, chunk - 1) < attend < position(Wait, False, chunk - 1)


def test_auto_overlaps_only_where_it_pays():
    setting = cost.Setting(4, 4, training=False)
    fast_link, slow_link = (TYPICAL_CPU._replace(link=rate) for rate in (2e9, 4e7))
    assert cost.choose(problem(2, 128, 8), fast_link, setting) == sw.Pipeline()
    job = problem(2, 3072, 16)
    chosen = cost.slowest(job, cost.choose(job, slow_link, setting), slow_link, setting)
    assert chosen.seconds < 1.1 * max(chosen.compute, chosen.wire)


def test_auto_keeps_gpu_chunks_large():
    job = problem(8, 4096, 24, width=128)
    assert cost.choose(job, TYPICAL_GPU, cost.Setting(2, 2, training=False)) == sw.Pipeline()


def test_whole_documents_share_one_kernel_call():
    job = problem(2, 4096, 4, high=0, documents=tuple(range(0, 4097, 64)))
    calls = [
        len(tiles_of(make_plan(job, sw.Pipeline(chunks=2), 0, Native(documents=packs))))
        for packs in (False, True)
    ]
    assert calls == [128, 2]
    many = problem(1, 3000, 1, documents=tuple(range(3001)))
    packed = tiles_of(make_plan(many, sw.Pipeline(), 0, Native(documents=True)))
    assert [len(tile.band.rows) for tile in packed] == [1024, 1024, 952]
