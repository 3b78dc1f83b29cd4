"""Plans, replayed for all ranks in one process."""

import dataclasses
import itertools
from collections import Counter

import pytest
import torch
from hypothesis import strategies as st

import seqweave as sw
from attention_cases import mask_blocks, orders, owners_of, pipelines, sizes_in, visible
from benchmarks.sparse_masks import BLOCK, block_mask
from properties import chance, for_all, one_of, sorted_points
from seqweave.attention.coverage import coverages
from seqweave.attention.flex.tables import Lists, table_of
from seqweave.plan import cost, search
from seqweave.plan.bands import Band, Native, split_for_kernel
from seqweave.plan.footprint import footprint
from seqweave.plan.machine import TYPICAL_CPU, TYPICAL_GPU
from seqweave.plan.pattern import Pattern
from seqweave.plan.problem import Division, Problem
from seqweave.plan.shards import Sharding
from seqweave.plan.steps import Attend, Refetch, Start, Wait, make_plan
from seqweave.plan.work import divide

INFERENCE, TRAINING = (cost.Setting(2, 2, training) for training in (False, True))


def choose(*arguments):
    return search.finalists(*arguments)[0].pipeline


def problem(ranks, tokens, heads, kv_heads=None, width=64, order=None, **pattern):
    sizes = (
        sizes_in(order, tokens, ranks)
        if order
        else map(len, torch.arange(tokens).tensor_split(ranks))
    )
    shards = Sharding(tuple(sizes), order=order)
    pattern = Pattern(tokens, tokens, **pattern)
    return Problem(1, heads, kv_heads or heads, (width,) * 3, shards, shards, pattern)


@st.composite
def patterns(draw, tokens):
    """A Pattern's keywords."""
    low, high = draw(one_of((None, None), (None, None), (None, 0), (-3, 2), (-5, 0)))
    documents = blocks = None
    if draw(st.booleans()):
        documents = 0, *draw(sorted_points(tokens, draw(st.integers(1, 9)))), tokens
    if draw(chance(35)):
        blocks = tuple(draw(mask_blocks(tokens, tokens)))
    return {"low": low, "high": high, "documents": documents, "blocks": blocks}


def matrix(tokens, low=None, high=None, documents=None, blocks=None):
    return visible(tokens, tokens, False, (low and -low, high), documents, blocks)


def pairs_before(tokens, low=None, high=None, documents=None):
    """For each row and the end, the pairs in earlier rows. For lengths too great for a matrix."""
    row, edges = torch.arange(tokens), torch.tensor(documents or (0, tokens))
    first, stop = (x.repeat_interleave(edges.diff()) for x in (edges[:-1], edges[1:]))
    first = first if low is None else first.maximum(row + low)
    stop = stop if high is None else stop.minimum(row + high + 1)
    return torch.nn.functional.pad((stop - first).cumsum(0), (1, 0)).numpy()


def costs_of(work, before):
    """Each rank's pairs."""
    return [
        sum(len(c.heads) * int(before[r.stop] - before[r.start]) for c in chunks for r in c.rows)
        for chunks in work
    ]


def bytes_moved(job, pipeline):
    plan = make_plan(job, pipeline, 0, Native(windows=True, documents=True))
    messages = plan.inbound + plan.outbound
    return sum(m.sent_by(rank, job) for m in messages for rank in range(job.ranks))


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


@st.composite
def patterns_with_crops(draw):
    tokens = draw(st.integers(1, 24))
    spans = [range(*draw(sorted_points(tokens, 2))) for _ in range(3)]
    return tokens, draw(patterns(tokens)), spans


def test_a_pattern_knows_its_pairs():
    def knows(example):
        tokens, keywords, spans = example
        pattern, seen = Pattern(tokens, tokens, **keywords), matrix(tokens, **keywords).numpy()
        for rows, keys in itertools.product([*spans, range(tokens)], repeat=2):
            found = sorted(pair for band in pattern.bands(rows, keys) for pair in pairs(band))
            assert found == [(i, j) for i in rows for j in keys if seen[i, j]], keywords
            assert pattern.area_between(rows, keys) == len(found)
            assert pattern.area_of((rows,)) == seen[rows].sum()
            read = seen[rows].any(0).nonzero()[0].tolist()
            assert list(itertools.chain(*pattern.seen_by((rows,)))) == read
        starts = seen.copy()
        starts[:, 1:] &= ~seen[:, :-1]
        assert pattern.has_gaps or (starts.sum(1) <= 1).all()

    for_all(patterns_with_crops(), 500, knows)


def pairs_of(tile):
    spans = [range(a, b) for a, b in itertools.pairwise(tile.documents)]
    bands = [tile.band._replace(rows=span, keys=span) for span in spans] or [tile.band]
    found = [pair for band in bands for pair in pairs(band)]
    if tile.joined:
        rows, keys = (list(itertools.chain(*runs)) for runs in tile.joined)
        return [(rows[i], keys[j]) for i, j in found]
    return found


@st.composite
def jobs(draw, ranks):
    """The arguments of `problem`, a pattern's keywords, a pipeline and a kernel's abilities."""
    tokens, kv_heads = draw(st.integers(1, max(40, 2 * ranks))), draw(st.integers(1, 6))
    heads = kv_heads * draw(st.integers(1, 3))
    order = draw(orders(tokens, ranks) if draw(chance(35)) else one_of(None, "zigzag"))
    native = Native(draw(st.booleans()), draw(st.booleans()), joins=draw(st.booleans()))
    return tokens, heads, kv_heads, order, draw(patterns(tokens)), draw(pipelines(ranks)), native


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6, 8, 16, 64])
def test_each_pair_is_computed_once_and_each_key_that_travels_is_read(ranks):
    def is_exact(example):
        tokens, heads, kv_heads, order, keywords, pipeline, native = example
        job = problem(ranks, tokens, heads, kv_heads, order=order, **keywords)
        seen = matrix(tokens, **keywords)
        owners = owners_of(tokens, ranks, order or job.keys.sizes)
        done, schedules = Counter(), set()
        for rank in range(ranks):
            plan, read = make_plan(job, pipeline, rank, native), set()
            for tile in tiles_of(plan):
                for head, (row, key) in itertools.product(tile.heads, pairs_of(tile)):
                    done[head, row, key] += 1
                    read.add((tile.kv.message, head * kv_heads // heads, key, owners[key]))
            assert read == {
                (message, head, key, owner)
                for message in plan.inbound
                if message.slabs[rank].kv_heads
                for owner in range(ranks)
                for key in itertools.chain(*message.between(owner, rank))
                for head in message.slabs[rank].kv_heads
            }
            transfers = (step for step in plan.steps if type(step) is not Attend)
            schedules.add(
                tuple((type(s), s.message.slot, s.message.slabs, *s[1:]) for s in transfers)
            )
        assert done == Counter((h, *pair) for h in range(heads) for pair in seen.nonzero().tolist())
        assert len(schedules) == 1

    for_all(jobs(ranks), {16: 16, 64: 6}.get(ranks, 50), is_exact, seed=ranks)


@pytest.mark.parametrize("ranks", [2, 3, 7, 8, 24, 64])
@pytest.mark.parametrize("heads", [1, 3, 12, 40])
@pytest.mark.parametrize(
    "pattern",
    [{}, {"high": 0}, {"low": -4096, "high": 0}, {"high": 0, "documents": (0, 999, 90000, 131072)}],
)
def test_shared_heads_balance_the_cost(ranks, heads, pattern):
    job = problem(ranks, 131072, heads, **pattern)
    work = divide(job, sw.Pipeline(chunks=4, share_heads=True))
    before = pairs_before(131072, **pattern)
    costs = costs_of(work, before)
    assert sum(costs) == heads * before[-1] == heads * job.pattern.area
    assert max(costs) <= 1.01 * sum(costs) / ranks


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
@pytest.mark.parametrize("by_rows", [False, True])
def test_heads_of_unequal_cost_are_balanced(ranks, by_rows):
    generator, blocks = torch.Generator().manual_seed(0), 256
    density = torch.rand(12, 1, 1, generator=generator) ** 3 * (torch.arange(12) != 5).view(
        -1, 1, 1
    )
    seen = (torch.rand(12, blocks, blocks, generator=generator) < density).tril()
    job = problem(ranks, blocks * BLOCK, 12)
    job = dataclasses.replace(job, pattern=table_of(Lists.of(block_mask(seen))).pattern)
    division = {"row_groups": ranks, "balance": 1} if by_rows else {}
    by_row = seen.sum(-1).repeat_interleave(BLOCK, 1)
    costs = [
        sum(int(by_row[c.heads, r.start : r.stop].sum()) for c in chunks for r in c.rows)
        for chunks in divide(job, sw.Pipeline(3, share_heads=True, **division))
    ]
    assert sum(costs) == by_row.sum()
    assert max(costs) <= (1.1 if by_rows else 1.01) * sum(costs) / ranks


@pytest.mark.parametrize(("ranks", "heads"), [(2, 3), (8, 12), (16, 12), (64, 40)])
def test_auto_balances_long_sequences(ranks, heads):
    job = problem(ranks, 131072, heads, width=128, high=0)
    work = footprint(job, choose(job, TYPICAL_GPU, INFERENCE).division).work
    assert work <= 1.1 * heads * (131072 * 131073 // 2) / ranks


@pytest.mark.parametrize("setting", [INFERENCE, TRAINING])
def test_auto_keeps_a_short_call_on_nvlink_to_few_launches(setting):
    """By rows with lending, an H100 took 5 times as long over this forward as by heads."""
    job = problem(8, 16384, 28, 4, width=128, high=0)
    chosen = choose(job, TYPICAL_GPU._replace(link=3e11), setting)
    assert len(tiles_of(make_plan(job, chosen, 4, Native()))) == 1


def test_coverage_counts_the_tiles_at_each_element():
    for_all(st.tuples(patterns(40), pipelines(3), st.integers(0, 2)), 30, coverage_is_right)


def coverage_is_right(example):
    keywords, pipeline, rank = example
    plan = make_plan(problem(3, 40, 6, 2, **keywords), pipeline, rank, Native())
    for role in "q", "kv", "out":
        tiles = tiles_of(plan)[:: 1 if role == "out" else -1]
        for message, coverage in coverages(plan, role).items():
            slab = message.slabs[plan.rank]
            heads = slab.kv_heads if role == "kv" else slab.q_heads
            terms, written = torch.zeros(2, sum(map(len, slab.rows)), len(heads))
            for region in (getattr(tile, role) for tile in tiles):
                if region.message is message:
                    is_first = not terms[region.rows, region.heads].any()
                    assert is_first == (id(region) in coverage.first)
                    written[region.rows, region.heads] += is_first
                    terms[region.rows, region.heads] += 1
            assert (coverage.terms, coverage.is_filled) == (terms.max(), written.all())


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
@pytest.mark.parametrize("documents", [None, (0, 999, 70000, 71000, 90000, 131072)])
def test_lending_balances_rows_that_stay_in_order(ranks, documents):
    job = problem(ranks, 131072, 32, 8, high=0, documents=documents)

    def heaviest(balance):
        work = divide(job, sw.Pipeline(4, share_heads=True, row_groups=ranks, balance=balance))
        costs = costs_of(work, pairs_before(131072, high=0, documents=documents))
        return max(costs) * ranks / sum(costs)

    assert heaviest(0) > 1.2 and heaviest(1) < 1.06


@pytest.mark.parametrize(
    ("shape", "share"),
    [
        ({"heads": 32, "kv_heads": 2}, 0.25),
        ({"heads": 16, "kv_heads": 4, "low": -127, "high": 0}, 0.06),
        ({"heads": 16, "kv_heads": 4, "high": 0, "documents": (*range(0, 4096, 250), 4096)}, 0.12),
        ({"heads": 16, "kv_heads": 16}, 1),
    ],
)
@pytest.mark.parametrize("setting", [INFERENCE, TRAINING])
def test_auto_moves_few_bytes_on_a_slow_link(shape, share, setting):
    job = problem(4, 4096, **shape)
    chosen = choose(job, TYPICAL_CPU._replace(link=1e7), setting)
    assert bytes_moved(job, chosen) <= share * bytes_moved(job, sw.Pipeline())
    assert bytes_moved(job, chosen) == 4 * sum(x.mean for x in footprint(job, chosen.division).near)


@pytest.mark.parametrize("setting", [INFERENCE, TRAINING])
def test_auto_keeps_heads_inside_a_machine(setting):
    job = problem(16, 131072, 32, 8, width=128, order="zigzag", high=0)
    machine = TYPICAL_GPU._replace(link=3e11, far_link=3e9, hosts=(0,) * 8 + (1,) * 8)
    chosen = choose(job, machine, setting)
    far = footprint(job, chosen.division, machine.hosts).far
    assert chosen.row_groups == 2 and far.q.most == far.out.most == 0 < far.kv.most


@pytest.mark.parametrize("ranks", [2, 4, 16, 64])
def test_keys_are_fetched_again_where_keeping_them_would_take_too_much(ranks):
    job = problem(ranks, 64 * ranks, 64, 16)
    plan = make_plan(job, sw.Pipeline(16, row_groups=ranks), 0, Native())
    assert any(type(step) is Refetch for step in plan.steps) == (ranks > 2)
    by_rows, by_heads = footprint(job, plan.pipeline.division), footprint(job, Division())
    assert by_rows.kept <= 1.25 * by_heads.kept


def test_slabs_that_were_not_kept_travel_during_the_chunk_before():
    plan = make_plan(problem(2, 64, 8, 4), sw.Pipeline(4, strip=16, keep=False), 0, Native())
    started, chunks, arrived = {}, 0, set()
    for step in reversed(plan.steps):
        chunks += type(step) is Attend
        if type(step) is Refetch and not step.arrives:
            started[step.message] = chunks
        elif type(step) is Refetch:
            assert chunks - started.pop(step.message) == min(chunks, 1)
            arrived.add(step.message)
    assert chunks == 16 and arrived == set(plan.inbound)


@pytest.mark.parametrize("machine", [TYPICAL_CPU, TYPICAL_GPU])
@pytest.mark.parametrize("setting", [INFERENCE, TRAINING])
def test_only_long_shards_go_in_strips_whose_size_does_not_grow(machine, setting):
    def chosen(rows):
        return choose(problem(8, 8 * rows, 32, 8, 128, high=0), machine, setting)

    short, long, longer = (chosen(n * machine.long_shard - (n == 1)) for n in (1, 2, 8))
    assert short.keep and not short.strip
    assert not long.keep and long.strip == longer.strip > 0


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_window_on_long_shards_moves_only_its_halo(ranks):
    job = problem(ranks, ranks * TYPICAL_CPU.long_shard, 8, 2, low=-256, high=0)
    assert choose(job, TYPICAL_CPU, TRAINING).row_groups == ranks


def test_ranks_that_share_heads_keep_step_through_the_strips():
    job = problem(8, 2**20, 28, 4, width=128, high=0)
    chosen = choose(job, TYPICAL_GPU, TRAINING)
    work = divide(job, chosen)
    slowest = (
        max(len(chunk.heads) * job.pattern.area_of(chunk.rows) for chunk in together)
        for together in zip(*work, strict=True)
    )
    assert chosen.strip and sum(slowest) <= 1.01 * 28 * job.pattern.area / 8


@pytest.mark.parametrize("ranks", [2, 5, 8])
def test_a_balanced_order(ranks):
    def balanced(lengths):
        edges = [0, *itertools.accumulate(lengths)]
        order = sw.balanced_order(edges, ranks)
        owners = torch.tensor(owners_of(edges[-1], ranks, order))
        work = visible(edges[-1], edges[-1], True, cu_seqlens=edges).sum(1).double()
        assert owners.bincount(work).max() <= 1.06 * work.sum() / ranks
        assert owners.bincount().max() - owners.bincount().min() <= len(order.owners) // ranks
        return order

    balanced([900])
    balanced([450, *[50] * 9])
    for_all(st.tuples(*[st.sampled_from(range(1, 301))] * 8), 1, balanced, seed=ranks)
    assert balanced([10] * 80).owners == tuple(range(ranks)), "equal documents need no other order"


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "copies"), [(32, 8, 4, 8), (9, 3, 2, 4), (8, 1, 4, 4)]
)
def test_a_key_head_travels_once_to_each_rank_that_needs_it(heads, kv_heads, ranks, copies):
    pipeline = sw.Pipeline(chunks=8, share_heads=True, first=2, last=1, parts=3)
    plan = make_plan(problem(ranks, 96, heads, kv_heads), pipeline, 0, Native())
    slabs = [slab for message in plan.inbound for slab in message.slabs]
    assert sum(len(slab.kv_heads) * len(run) for slab in slabs for run in slab.rows) == copies * 96


@pytest.mark.parametrize("ranks", [3, 4, 8])
def test_in_each_part_the_ranks_read_from_different_peers(ranks):
    shards = Sharding((5,) * ranks)
    for rank in range(ranks):
        parts = shards.parts((range(5 * ranks),), rank, ranks)
        read = [{row // 5 for run in part for row in run} for part in parts]
        assert read == [{(rank + turn) % ranks} for turn in range(ranks)]


def test_transfers_start_before_the_attention_that_hides_them():
    steps = make_plan(problem(2, 64, 8), sw.Pipeline(chunks=4), 0, Native()).steps

    def position(kind, inbound, chunk):
        return next(
            index
            for index, step in enumerate(steps)
            if type(step) is kind and step.message.slot[:2] == (inbound, chunk)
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
    tiny = choose(problem(2, 128, 8), fast_link, setting)
    assert (tiny.chunks, tiny.last, tiny.parts) == (1, 0, 2), "more than one message each way"
    job = problem(2, 3072, 16)
    pipeline = choose(job, slow_link, setting)
    chosen = cost.Estimate(job, pipeline, slow_link, setting).of_pass(backward=False)
    assert chosen.seconds < 1.1 * max(chosen.compute, chosen.wire)


def test_auto_keeps_gpu_chunks_large():
    job = problem(8, 4096, 24, width=128)
    assert choose(job, TYPICAL_GPU, INFERENCE) == sw.Pipeline()


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_zigzag_shard_attends_to_itself_in_one_call(rank):
    job = problem(4, 64, 2, order="zigzag", high=0)
    plan = make_plan(job, sw.Pipeline(first=1, row_groups=4), rank, Native(joins=True))
    own = [tile for tile in tiles_of(plan) if not tile.kv.message.remote]
    assert [tile.joined for tile in own] == [(job.keys.shards[rank],) * 2]
    assert own[0].band.is_causal_square and own[0].partial


def test_whole_documents_share_one_kernel_call():
    job = problem(2, 4096, 4, high=0, documents=tuple(range(0, 4097, 64)))
    calls = [
        len(tiles_of(make_plan(job, sw.Pipeline(chunks=2), 0, Native(documents=packs))))
        for packs in (False, True)
    ]
    assert calls == [128, 2]
