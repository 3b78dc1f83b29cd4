"""Masks as models really pass them."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import seqweave as sw
from attention_cases import (
    Case,
    assert_matches,
    check,
    dense_attention,
    joined,
    one_process,
    run_on_rank,
)
from seqweave.check.ulysses import sdpa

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
    with sdpa_kernel(SDPBackend.MATH):  # CUDA's fused kernels overflow that bias to -inf.
        expected = sdpa(q, k, v, mask=padding + future)
    torch.testing.assert_close(sw.all_gather(out, 1, group), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("chunks", ["auto", 2, EDGES])
def test_a_huge_finite_bias(ranks, chunks):
    ranks(2).run(left_padded, chunks, "cpu")


@pytest.mark.gpu
def test_a_huge_finite_bias_on_cuda(cuda_ranks):
    cuda_ranks(2).run(left_padded, EDGES, "cuda")


HIDDEN_ROWS = {
    "plain": {},
    "learned": {"mask_kind": "learned"},
    "a value width of its own": {"value_width": 4},
    "sinks": {"sinks": True},
    "causal": {"options": {"is_causal": True}},
    "as an op": {},
    "math": {},
    "autocast": {},
}


def hide_rows(attn_mask, bias):
    return torch.where(torch.arange(64, device=attn_mask.device)[:, None] < 4, bias, attn_mask)


def with_hidden_rows(name, bias, attn_mask, **arguments):
    context = {
        "as an op": FlopCounterMode(display=False),
        "math": sdpa_kernel(SDPBackend.MATH),
        "autocast": torch.autocast(attn_mask.device.type, torch.bfloat16),
    }
    with context.get(name, nullcontext()):
        return sw.attention(attn_mask=hide_rows(attn_mask, bias), **arguments).float()


def softmax_with_hidden_rows(name, bias, q, k, v, attn_mask, sinks=None, is_causal=False, **_):
    """In fp32, where the bias swallows the scores, as it does on one device."""
    mask = hide_rows(attn_mask, bias)
    mask = mask.bfloat16().float() if name == "autocast" else mask
    future = mask.new_full((64, 64), -torch.inf).triu(1) if is_causal else 0
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / 8**0.5 + mask + future
    sinks = q.new_full((4,), -torch.inf) if sinks is None else sinks
    scores = torch.cat([scores, sinks[:, None, None].expand(1, 4, 64, 1)], -1)
    weights = torch.ops.aten._safe_softmax(scores, -1)[..., :-1]
    return torch.einsum("bhij,bjhd->bihd", weights, v)


def check_hidden_rows(pool, name, bias, device="cpu"):
    case = Case((33, 31), mask_shape=(64, 64), mask_kind="bias", dtype=torch.float32)
    case = replace(case, device=device, **HIDDEN_ROWS[name])
    expected = one_process(case, partial(softmax_with_hidden_rows, name, bias), torch.float32)
    tolerance = 0.06 if name == "autocast" else 1e-4
    for chunks in "auto", 2, EDGES:
        attend = partial(with_hidden_rows, name, bias)
        ours = joined(case, pool.run(run_on_rank, case.but(chunks=chunks), attend), expected)
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("bias", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("name", HIDDEN_ROWS)
def test_rows_hidden_by_a_huge_finite_bias(ranks, name, bias):
    check_hidden_rows(ranks(2), name, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [-1e9, torch.finfo(torch.float32).min])
def test_rows_hidden_by_a_huge_finite_bias_on_cuda(cuda_ranks, bias):
    for name in "plain", "causal", "as an op", "learned":
        check_hidden_rows(cuda_ranks(2), name, bias, "cuda")


def dropout_with_hidden_rows(group):
    """With v the identity the output is the weights, and dv must be their column sums."""
    q, k = torch.randn(2, 1, 32, 2, 8, generator=torch.Generator().manual_seed(group.rank()))
    v = torch.eye(64).chunk(2)[group.rank()][None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    out = sw.attention(q, k, v, group, attn_mask=hide_rows(torch.zeros(64), -1e9), dropout_p=0.2)
    out.sum().backward()
    return out.detach(), v.grad


def test_hidden_rows_with_dropout(ranks):
    by_rank = ranks(2).run(dropout_with_hidden_rows)
    weights, dv = (torch.cat(x, 1)[0] for x in zip(*by_rank, strict=True))
    torch.testing.assert_close(dv[:, :, 0], weights.sum(0).T)


def with_overflowing_keys(attend, q, k, v, first, **arguments):
    """Rank 1's keys score -inf, and no mask says so. Rank 0's first key and value are zero."""
    rows = first + torch.arange(k.shape[1])[:, None, None]
    q = torch.cat([q[..., :1].abs() + 1e10, q[..., 1:]], -1)
    k = torch.cat([((rows >= 5).double() * -1e300).expand_as(k[..., :1]), k[..., 1:]], -1)
    return attend(q=q, k=k * (rows > 0), v=v * (rows > 0), **arguments)


def overflowing_on_rank(group, **arguments):
    return with_overflowing_keys(sw.attention, first=5 * group.rank(), group=group, **arguments)


@pytest.mark.parametrize("mask_shape", [None, (4, 9, 9)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_tile_whose_keys_all_score_minus_infinity(ranks, is_causal, mask_shape):
    case = Case((5, 4), kv_heads=2, mask_shape=mask_shape, frozen=("k",))
    dense = partial(with_overflowing_keys, dense_attention, first=0)
    for chunks in 4, EDGES:
        case = case.but(is_causal=is_causal, chunks=chunks)
        assert_matches(case, ranks(2).run(run_on_rank, case, overflowing_on_rank), attend=dense)


def with_different_masks(group):
    q = torch.ones(1, 3, 2, 8)
    keys = torch.arange(6) != group.rank()
    for mask in keys, keys.float().expand(6, 6), keys[:, None].repeat(1, 6):
        with pytest.raises(ValueError, match="ranks disagree on attn_mask's values"):
            sw.attention(q, q, q, group, attn_mask=mask)
    same = (torch.arange(6) < 4).expand(6, 6)
    return sw.attention(q, q, q, group, attn_mask=same.T.contiguous().T if group.rank() else same)


def test_masks_are_compared_by_value(ranks):
    assert all(torch.allclose(out, torch.ones(())) for out in ranks(2).run(with_different_masks))


def with_different_masks_on_cuda(group):
    q = torch.ones(1, 3, 2, 8, device="cuda")
    sw.attention(q, q, q, group, attn_mask=torch.arange(6, device="cuda") != group.rank())
    try:
        sw.all_gather(q, 1, group)
    except ValueError as error:
        return torch.tensor("the last call's attn_mask" in str(error))
    return torch.tensor(False)


@pytest.mark.gpu
def test_masks_on_cuda_are_compared_by_the_next_call(cuda_ranks):
    raised = cuda_ranks(2).run(with_different_masks_on_cuda)
    torch.testing.assert_close(raised, [torch.tensor(True)] * 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "value_width"), [(128, 100), (8, 4), (36, 64)])
def test_odd_widths_with_a_mask_and_a_document_of_one_token(cuda_ranks, width, value_width):
    case = Case((5, 4), 1, width=width, value_width=value_width, mask_shape=(9,), device="cuda")
    case = replace(case, dtype=torch.bfloat16).but(cu_seqlens=[0, 1, 9])
    check(cuda_ranks(2), case, tolerance=0.15)


def test_a_boolean_mask_is_converted_a_strip_at_a_time():
    q = torch.zeros(1, 4096, 1, 8, requires_grad=True)
    mask = torch.rand(4096, 4096) < 0.5
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        sw.attention(q, q, q, None, attn_mask=mask).sum().backward()
    assert 0 < max(event.cpu_memory_usage for event in recorded.events()) < mask.numel() // 2


@pytest.mark.parametrize("mask_kind", ["bool", "learned"])
def test_strips_of_a_mask(ranks, mask_kind):
    case = Case((300, 301), heads=2, mask_shape=(601, 601), mask_kind=mask_kind)
    check(ranks(2), case, case.but(is_causal=True, chunks=EDGES))


def with_expanded_bias(attn_mask, **arguments):
    return sw.attention(attn_mask=attn_mask.expand(2, 4, 7, 7), **arguments)


@pytest.mark.parametrize("shape", [(1, 4, 7, 7), (2, 1, 1, 7)])
def test_an_expanded_learned_bias(ranks, shape):
    case = Case((4, 3), batch=2, mask_shape=shape, mask_kind="learned").but(chunks=EDGES)
    assert_matches(case, ranks(2).run(run_on_rank, case, with_expanded_bias))


class WithWindows(sw.Kernel):
    name = "with windows"
    abilities = frozenset({"backward", "causal", "row_ranges", "window", "mask"})

    def forward(self, q, k, v, options):
        ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1])[-q.shape[1] :, None]
        hidden = (ahead > 0) & options.causal | (ahead < -(options.left or k.shape[1]))
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * options.scale + options.mask
        scores = scores.masked_fill(hidden, -torch.inf)
        out = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v)
        return sw.KernelResult(out, scores.logsumexp(-1))


def test_hidden_rows_under_a_kernels_own_window():
    case = Case((64,), mask_shape=(64, 64), mask_kind="bias", dtype=torch.float32)
    attend = partial(with_hidden_rows, "plain", -1e9)
    results = (
        run_on_rank(None, case.but(window=(4, 0), kernel=kernel), attend)
        for kernel in (WithWindows(), None)
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
