"""Attention on real ranks equals one process, in output and gradients."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh

import seqweave as sw
from attention_cases import (
    Case,
    assert_matches,
    calls,
    check,
    joined,
    one_process,
    pipelines,
    run_on_rank,
)
from pools import BACKENDS
from properties import for_all
from seqweave.attention.accumulators import GradientSlab
from seqweave.attention.coverage import Coverage
from seqweave.plan.tiles import Region
from seqweave_ops.layout import Block, Layout

EDGES = sw.Pipeline(chunks=3, ahead=2, share_heads=True, first=2, last=2, parts=3)
SCHEDULES = ["auto", 1, 3, EDGES]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_random_combinations(ranks, size, backend):
    def matches(case):
        check(ranks(size), case, backend=backend)

    for_all(calls(size), 3 if backend == "triton" else 40, matches, seed=(size, backend))


def test_random_combinations_with_no_group():
    for_all(calls(1), 100, lambda case: assert_matches(case, [run_on_rank(None, case)]))


def test_the_cases_reach_each_division_with_each_order_and_pattern():
    def kinds(case):
        chunks, order = case.options["chunks"], case.options["order"]
        division = chunks.row_groups if isinstance(chunks, sw.Pipeline) else None
        order = "own" if isinstance(order, sw.Order) else order
        return {(division, x) for x in (order, *filter(case.options.get, patterns))}

    patterns = "is_causal", "window", "blocks", "cu_seqlens"
    wanted = itertools.product([None, 1, 2, 4], [None, "zigzag", "own", *patterns])
    assert set().union(*for_all(calls(4), 250, kinds)) == set(wanted)


@pytest.mark.parametrize("backend", BACKENDS)
def test_twelve_heads_on_eight_ranks(throwaway_ranks, backend):
    case = Case((3, 2, 0, 4, 1, 3, 2, 2), heads=12, kv_heads=4, options={"is_causal": True})
    check(throwaway_ranks(8), case.but(chunks=2), backend=backend)


NAMED = {
    "15 tokens": Case((8, 7)),
    "9 tokens on 4 ranks": Case((3, 2, 2, 2)),
    "10 tokens on 4 ranks, cut as chunk() does": Case((3, 3, 3, 1)),
    "an empty shard": Case((5, 0, 3)),
    "no tokens at all": Case((0, 0)),
    "an empty batch": Case((2, 3), batch=0),
    "batch 2": Case((4, 4), batch=2),
    "3 heads": Case((4, 3), heads=3),
    "fewer heads than ranks": Case((4, 3, 2, 5), heads=1),
    "9 query and 3 key heads": Case((4, 3), heads=9, kv_heads=3),
    "4 query heads and 1 key head": Case((4, 3), heads=4, kv_heads=1),
    "a value width of its own": Case((4, 3), heads=4, kv_heads=2, value_width=4),
    "views of a fused projection": Case((4, 3), heads=6, layout="fused"),
    "transposed inputs": Case((4, 3), heads=6, layout="transposed"),
    "keys of their own length": Case((4, 4), key_sizes=(3, 2)),
    "no keys": Case((4, 4), key_sizes=(0, 0)),
    "a mask that differs by head": Case((3, 3), mask_shape=(1, 4, 1, 6)),
    "a learned bias": Case((3, 3), mask_shape=(4, 6, 6), mask_kind="learned"),
    "sinks": Case((3, 4), sinks=True),
    "a window longer than a shard": Case((4, 4), options={"window": (5, 5)}),
    "a window over many strips": Case((300, 301), heads=2, options={"window": (20, 3)}),
    "documents across ranks": Case((4, 4), options={"cu_seqlens": torch.tensor([0, 3, 6, 8])}),
    "masked text": Case((2, 2), batch=2, mask_shape=(2, 1, 1, 12), options={"replicated": (8, 0)}),
}


@pytest.mark.parametrize("name", NAMED)
def test_named_case(ranks, name):
    variants = itertools.product(SCHEDULES, [False, True])
    cases = [NAMED[name].but(chunks=chunks, is_causal=causal) for chunks, causal in variants]
    check(ranks(len(cases[0].sizes)), *cases, backend="late")


def test_every_subset_frozen(ranks):
    names = "q", "k", "v", "sinks", "attn_mask"
    case = Case((3, 4), kv_heads=2, sinks=True, mask_shape=(7, 7), mask_kind="learned")
    subsets = (s for n in range(len(names) + 1) for s in itertools.combinations(names, n))
    check(ranks(2), *(replace(case.but(chunks=EDGES), frozen=s) for s in subsets), backend="late")


def sdpa(q, k, v, is_causal=False, **_):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)
    return out.transpose(1, 2)


@pytest.mark.parametrize("chunks", SCHEDULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_error_is_close_to_that_of_sdpa(ranks, dtype, chunks):
    options = {"is_causal": True, "chunks": chunks}
    case = Case((40, 33, 25, 30), heads=6, kv_heads=1, width=32, dtype=dtype, options=options)
    exact, single = one_process(case), one_process(case, sdpa, dtype)
    ours = joined(case, ranks(4).run(run_on_rank, case), exact)
    for name in exact:
        assert (ours[name] - exact[name]).norm() <= 1.5 * (single[name] - exact[name]).norm(), name


@pytest.mark.parametrize("terms", [3, 5])
def test_a_sum_of_many_tiles_gradients_is_rounded_once(terms):
    """bf16 holds 258, but rounds 256 + 1 to 256."""
    layout = Layout([Block(range(1), range(1), range(1))], 1, (1, 1, 1), torch.bfloat16)
    tiles = [Region(None, slice(0, 1), slice(0, 1), True) for _ in range(terms)]
    coverage = Coverage(terms, frozenset({id(tiles[0])}), True)
    slab = GradientSlab(SimpleNamespace(slab=layout, rows=1), coverage, coverage, "cpu")
    for tile in tiles:
        slab.add(1, tile, torch.full((1,) * 4, 256 if tile is tiles[0] else 1).bfloat16())
    assert slab.finish()[1].item() == 255 + terms


def under_autocast(group, case):
    inputs = case.local_inputs(group.rank())
    with torch.autocast("cpu", torch.bfloat16):
        out = sw.attention(inputs["q"], inputs["k"], inputs["v"].bfloat16(), group, chunks=2)
        out.backward(case.loss_weights(group.rank()).bfloat16())
    assert out.dtype == torch.bfloat16
    return {"out": out.detach().float()} | {name: x.grad for name, x in inputs.items()}


def test_autocast(ranks):
    case = Case((5, 4), dtype=torch.float32)
    assert_matches(case, ranks(2).run(under_autocast, case), tolerance=0.05)


def on_other_groups(world, case):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("sp", "dp"))["sp"]
    upper = dist.new_group([2, 3])

    def through_mesh(group, **arguments):
        return sw.attention(group=mesh, **arguments)

    by_mesh = run_on_rank(mesh.get_group(), case, through_mesh)
    return by_mesh, run_on_rank(upper, case) if world.rank() >= 2 else None


def test_mesh_slices_and_subgroups(ranks):
    case = Case((3, 4), heads=3, options={"chunks": 2})
    by_mesh, by_subgroup = zip(*ranks(4).run(on_other_groups, case), strict=True)
    for results in by_mesh[0::2], by_mesh[1::2], by_subgroup[2:]:
        assert_matches(case, results)


def with_poison(group, case, value):
    inputs = case.local_inputs(group.rank())
    if group.rank() == 1:
        inputs["k"].data[0, 1] = value
    out = sw.attention(**inputs, group=group, **case.options)
    out.backward(case.loss_weights(group.rank()))
    return out.detach(), *(x.grad for x in inputs.values())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("wire_dtype", [None, torch.float8_e4m3fn])
def test_a_bad_value_stays_in_its_sample(ranks, value, wire_dtype):
    case = Case((4, 3), heads=3, batch=2, options={"chunks": EDGES, "wire_dtype": wire_dtype})
    clean, poisoned = (ranks(2).run(with_poison, case, x) for x in (0.0, value))
    for ours, theirs in zip(poisoned, clean, strict=True):
        assert not ours[0][0].isfinite().all()
        assert all(torch.equal(a[1], b[1]) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("backend", ["late", "triton"])
@pytest.mark.parametrize(
    ("wire_dtype", "bound"),
    [(torch.float16, 1e-3), (torch.bfloat16, 8e-3), (torch.float8_e4m3fn, 0.1)],
)
def test_narrow_wire(ranks, wire_dtype, bound, backend):
    options = {"chunks": 2, "wire_dtype": wire_dtype, "replicated": (2, 1)}
    case = Case(
        (9, 0, 8), heads=4, kv_heads=2, batch=2, width=16, dtype=torch.float32, options=options
    )
    exact = one_process(case)
    ours = joined(case, ranks(3).run(run_on_rank, case, backend=backend), exact)
    for name in exact:
        assert bound / 100 < (ours[name] - exact[name]).norm() / exact[name].norm() < bound, name


def with_tiny_gradients(group, wire_dtype):
    case = Case((6, 5), dtype=torch.float32)
    inputs = case.local_inputs(group.rank())
    out = sw.attention(inputs["q"], inputs["k"], inputs["v"] * 1e8, group, wire_dtype=wire_dtype)
    out.backward(case.loss_weights(group.rank()) * 1e-20)
    return out.detach().double(), inputs["v"].grad.double()


@pytest.mark.parametrize("wire_dtype", [torch.float16, torch.float8_e4m3fn])
def test_narrow_wire_neither_overflows_nor_underflows(ranks, wire_dtype):
    exact, narrow = (ranks(2).run(with_tiny_gradients, dtype)[0] for dtype in (None, wire_dtype))
    assert all((a - b).norm() < 0.1 * b.norm() for a, b in zip(narrow, exact, strict=True))


def dropout_weights(group, chunks):
    """With v the identity, the output is the attention weights after dropout."""
    torch.manual_seed(0)
    q = torch.zeros(1, 32, 4, 8, dtype=torch.float64)
    v = torch.eye(64, dtype=torch.float64).chunk(2)[group.rank()][None, :, None].repeat(1, 1, 4, 1)
    out = sw.attention(q, q, v.requires_grad_(), group, dropout_p=0.25, chunks=chunks)
    out.sum().backward()
    again = sw.attention(q, q, v, group, dropout_p=0.25, chunks=chunks)
    return out.detach(), v.grad, torch.equal(out, again), torch.rand(())


@pytest.mark.parametrize("chunks", [1, EDGES])
def test_dropout(ranks, chunks):
    outs, grads, repeats, next_draws = zip(*ranks(2).run(dropout_weights, chunks), strict=True)
    weights = torch.cat(outs, dim=1)[0].transpose(0, 1)  # [head, row, key]
    kept = weights > 0
    torch.testing.assert_close(weights, kept.double() / 64 / 0.75)
    assert abs(kept.double().mean() - 0.75) < 0.02
    assert not any(torch.equal(a, b) for a, b in itertools.combinations(kept, 2))
    torch.testing.assert_close(torch.cat(grads, dim=1)[0, :, :, 0].T, weights.sum(1))
    assert not any(repeats) and next_draws[0] == next_draws[1]


def test_dropout_gradients_match_finite_differences():
    def attend(q, k, v):
        torch.manual_seed(0)
        return sw.attention(q, k, v, None, dropout_p=0.4, is_causal=True, chunks=2)

    assert torch.autograd.gradcheck(
        attend, tuple(Case((4,), 2, 1, width=3).local_inputs(0).values())
    )


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2, 3])
def test_on_cuda(cuda_ranks, size):
    pool, tolerances = cuda_ranks(size), {torch.bfloat16: 0.15, torch.float32: 1e-3}

    def in_each_dtype(case):
        check(pool, replace(case, device="cuda"))
        for dtype, tolerance in tolerances.items():
            check(pool, replace(case, device="cuda", dtype=dtype), tolerance=tolerance)

    def at_length(chunks):
        variants = [{}, {"is_causal": True}, {"window": (400, 100)}, {"replicated": (0, 77)}]
        for dtype, tolerance in tolerances.items():
            large = Case((700, 513, 300)[:size], 6, 2, width=64, dtype=dtype, device="cuda")
            check(pool, *(large.but(**x, chunks=chunks) for x in variants), tolerance=tolerance)

    for_all(calls(size), 8, in_each_dtype, seed=size)
    at_length("auto")
    with_long_strips = pipelines(size).map(lambda x: replace(x, strip=64 * x.strip))
    for_all(with_long_strips, 1, at_length, seed=size)
