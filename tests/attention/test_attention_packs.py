"""Documents, blocks and key masks in few kernel calls."""

import itertools
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

import seqweave as sw
from attention_cases import Case, assert_matches, calls, pipelines, run_on_rank, visible
from flash_stand_ins import check_with_stand_ins, with_stand_ins
from properties import chance, for_all, one_of
from seqweave.attention.kernels import libraries, sdpa
from seqweave.attention.kernels.key_masks import KeyMasked
from seqweave.plan import packs
from seqweave.plan.bands import Native
from seqweave.plan.steps import make_plan
from test_plan import pairs, problem, tiles_of

FLASH = Native(windows=True, documents=True, bands=True)
MASKED_FLASH = KeyMasked(libraries.BY_NAME["flash2"])
# The CPU's operator stands in for cuDNN, which also takes a bias.
MIXED = sdpa.Mixed(KeyMasked(sdpa.CPU_FLASH), MASKED_FLASH)
KERNELS = {"flash": MASKED_FLASH, "mixed": MIXED}


def block_patterns(edges):
    spans, tokens = list(itertools.pairwise(edges)), edges[-1]
    recent = [(a, b, edges[max(0, i - 1)], b) for i, (a, b) in enumerate(spans)]
    return {
        "chunked": [(a, b, a, b, True) for a, b in spans],
        "block-causal": [(a, b, 0, b) for a, b in spans],
        "images": [(0, tokens, 0, tokens, True), *((*span, *span) for span in spans[::2])],
        "rows that see nothing": [(a, (a + b + 1) // 2, a, b) for a, b in spans],
        "two frames and the first": [*recent, (0, tokens, 0, edges[1])],
    }


@st.composite
def cuts(draw, count, tokens):
    """The edges of `count` pieces, none empty."""
    inner = st.lists(
        st.sampled_from(range(1, tokens)), min_size=count - 1, max_size=count - 1, unique=True
    )
    return 0, *sorted(draw(inner)), tokens


def uneven_edges(count, tokens):
    """One fixed cut, where only its size matters."""
    return (0, *sorted(random.Random(0).sample(range(1, tokens), count - 1)), tokens)


def tiles_for(tokens, heads=1, width=128, blocks=None, **pattern):
    blocks = blocks and tuple(sw.MaskBlock(*block) for block in blocks)
    job = problem(1, tokens, heads, width=width, blocks=blocks, **pattern)
    return tiles_of(make_plan(job, sw.Pipeline(), 0, FLASH))


def pairs_of(tile):
    left, right = tile.band.sides
    if not tile.documents:
        yield from pairs(tile.band)
    edges = tile.documents, tile.key_documents or tile.documents
    for rows, keys in zip(*map(itertools.pairwise, edges), strict=True):
        diagonal = keys[1] - rows[1]
        low = None if left is None else diagonal - left
        high = None if right is None else diagonal + right
        yield from pairs(type(tile.band)(range(*rows), range(*keys), low, high))


def test_packs_hold_each_pair_once():
    def count_packed(example):
        (window, documents, edges), packed = example, 0
        bounds = {"low": window[0] and -window[0], "high": window[1], "documents": documents}
        for blocks in block_patterns(edges).values():
            tiles = tiles_for(60, blocks=blocks, **bounds)
            seen = visible(60, 60, False, window, documents, blocks).nonzero().tolist()
            assert sorted(list(pair) for tile in tiles for pair in pairs_of(tile)) == seen
            packed += any(tile.key_documents for tile in tiles)
        return packed

    windows = one_of((None, None), (None, None), (None, 0), (7, None), (3, 2))
    edges = st.integers(5, 30).flatmap(lambda count: cuts(count, 60))
    assert sum(for_all(st.tuples(windows, st.none() | cuts(3, 60), edges), 60, count_packed)) > 150


@pytest.mark.parametrize("name", block_patterns((0, 1)))
def test_calls_do_not_grow_with_blocks(name):
    for count in 100, 1000:
        blocks = block_patterns(uneven_edges(count, 30_000))[name]
        assert len(tiles_for(30_000, blocks=blocks)) <= 5


def test_a_pack_is_cut_where_its_padding_costs_too_much():
    def pieces(documents, heads, width=128):
        tiles = tiles_for(documents[-1], heads, width, documents=documents)
        return [max(1, len(tile.documents) - 1) for tile in tiles]

    short = tuple(range(0, 20_001, 2))
    assert pieces(short, heads=4) == [10_000]
    assert pieces(short, heads=16) == [3072, 3072, 3072, 784]
    assert pieces((*short, *(100_000 + n for n in short[:5])), heads=4) == [10_000, 4, 1]
    assert pieces(tuple(range(70_001)), 1, width=8) == [packs.MAX_PIECES, 4465]


@pytest.mark.parametrize("name", ["flash2", "flash3", "flash4"])
def test_packed_blocks(ranks, name):
    def matches(example):
        edges, pattern, sinks, chunks = example
        case = Case((32, 32), heads=2, kv_heads=1, sinks=sinks, options=options)
        blocks = block_patterns(edges)[pattern]
        check_with_stand_ins(ranks(2), case.but(kernel=name, blocks=blocks, chunks=chunks))

    for options in {}, {"window": (9, 1)}, {"order": "zigzag"}, {"cu_seqlens": [0, 31, 64]}:
        for pattern in block_patterns((0, 1)):
            examples = st.tuples(cuts(24, 64), st.just(pattern), chance(30), pipelines(2))
            for_all(examples, 1, matches, seed=(name, options, pattern))


def with_own_kernel(group, case):
    return run_on_rank(group, case.but(kernel=KERNELS[case.options["kernel"]]))


@st.composite
def calls_with_key_masks(draw, kernel):
    case = draw(calls(2))
    keys = sum((case.key_sizes or case.sizes) + case.options["replicated"])
    shape = draw(one_of(1, case.batch)), draw(one_of(1, case.heads)), 1, keys
    return replace(case, mask_shape=shape, mask_kind="bool").but(kernel=kernel, softcap=None)


@pytest.mark.parametrize("name", KERNELS)
def test_key_masks(ranks, name):
    matches = partial(check_with_stand_ins, ranks(2), run=with_own_kernel)
    for_all(calls_with_key_masks(name), 60, matches, seed=name)
    packed = Case((32, 32), heads=4, kv_heads=2, mask_shape=(4, 1, 64)).but(kernel=name)
    edges = uneven_edges(24, 64)
    cases = [packed.but(blocks=blocks) for blocks in block_patterns(edges).values()]
    cases += [packed.but(cu_seqlens=edges, window=(2, 1)), replace(packed, mask_shape=(4, 1, 1))]
    matches(*cases)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_hidden_keys_may_hold_anything(name, dtype):
    def attend(q, k, v, attn_mask, **options):
        junk = torch.tensor([torch.nan, torch.inf, 6e4, 0], dtype=dtype).repeat(2)
        k, v = (x + torch.where(attn_mask[:, None, None], 0, junk) for x in (k, v))
        return sw.attention(q, k, v, attn_mask=attn_mask, **options)

    def run(group, case):
        return run_on_rank(group, case.but(kernel=KERNELS[name]), attend)

    case = Case((24,), mask_shape=(24,), dtype=dtype, seed=2).but(is_causal=True)
    assert not case.whole_inputs()["attn_mask"][0], "the first row must see nothing"
    assert_matches(case, with_stand_ins(None, [case], run), tolerance=0.04)


class KnowsOnlyDocuments(libraries.FlashAttention2):
    abilities = libraries.FlashAttention2.abilities - {"packed_bands"}

    def run(self, q, k, v, options):
        assert options.right is None and options.key_documents is None
        return super().run(q, k, v, options)


def test_a_kernel_gets_no_pack_that_it_has_not_declared():
    case, edges = Case((32,)).but(kernel=KnowsOnlyDocuments()), range(0, 33, 4)
    blocks = block_patterns(edges)["block-causal"]
    cases = case.but(cu_seqlens=list(edges), window=(1, 1)), case.but(blocks=blocks)
    for case, results in zip(cases, with_stand_ins(None, cases), strict=True):
        assert_matches(case, [results])
