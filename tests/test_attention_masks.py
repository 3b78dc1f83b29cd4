"""Masks as models really pass them."""

import pytest
import torch

import seqweave as sw
from attention_cases import Case, assert_matches, run_on_rank
from benchmarks.serial import sdpa

EDGES = sw.Pipeline(chunks=2, share_heads=True, first=1, last=1)


def left_padded(group, chunks, device):
    """transformers hides padding behind the dtype's minimum, which hides some rows entirely."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 600, 3, 8, device=device)
    padding = torch.zeros(600, device=device)
    padding[:500] = torch.finfo(torch.float32).min
    future = torch.full((600, 600), -torch.inf, device=device).triu(1)
    shards = (sw.shard(x, 1, group) for x in (q, k, v))
    out = sw.attention(*shards, group, attn_mask=padding, is_causal=True, chunks=chunks)
    expected = sdpa(q, k, v, mask=padding + future)
    torch.testing.assert_close(sw.all_gather(out, 1, group), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("chunks", ["auto", 2, EDGES])
def test_a_huge_finite_bias(ranks, chunks):
    ranks(2).run(left_padded, chunks, "cpu")


@pytest.mark.gpu
def test_a_huge_finite_bias_on_cuda(cuda_ranks):
    cuda_ranks(2).run(left_padded, EDGES, "cuda")


def with_expanded_bias(attn_mask, **arguments):
    return sw.attention(attn_mask=attn_mask.expand(2, 4, 7, 7), **arguments)


@pytest.mark.parametrize("shape", [(1, 4, 7, 7), (2, 1, 1, 7)])
def test_an_expanded_learned_bias(ranks, shape):
    case = Case((4, 3), batch=2, mask_shape=shape, mask_kind="learned").but(chunks=EDGES)
    assert_matches(case, ranks(2).run(run_on_rank, case, with_expanded_bias))
