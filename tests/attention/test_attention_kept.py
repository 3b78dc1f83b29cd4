"""Attention that a checkpoint runs once gives one process's answer."""

import gc
import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from attention_cases import Case, Form, assert_matches, calls, check, dense_attention, run_on_rank
from properties import for_all
from seqweave.attention import schedule
from seqweave.attention.kept import KeptAttention
from seqweave.sharded import SequenceGroup, runs, whole
from seqweave.sharded.tensor import Cut, cut_as
from seqweave_ops import backend

CASE = Case((5, 4), heads=4, kv_heads=2, sinks=True, form=Form(pairs=2)).but(is_causal=True)
KINDS = pytest.mark.parametrize("reentrant", [False, True])


def kept_checkpoint(function, *tensors, reentrant, copies=False):
    kept, held = KeptAttention(), None

    def run(*tensors):
        nonlocal held
        if held is not None:
            with kept.replaying(held):
                return function(*tensors)
        with kept.recording():
            result = function(*tensors)
        held = [x.clone() if copies else x for x in kept.release()]
        return result

    return checkpoint(run, *tensors, use_reentrant=reentrant)


@contextmanager
def counting_forwards():
    with mock.patch.object(schedule, "forward", wraps=schedule.forward) as spy:
        yield spy


def once(q, k, v, group, reentrant, copies=True, **options):
    if reentrant and not any(x.requires_grad for x in (q, k, v)):
        reentrant = False
    attend = partial(sw.attention, group=group, **options)
    return kept_checkpoint(attend, q, k, v, reentrant=reentrant, copies=copies)


def run_counted(group, case, attend):
    with counting_forwards() as spy:
        return run_on_rank(group, case, attend), spy.call_count


def assert_exact(pool, case, attend, forwards, backend="late"):
    results, counts = zip(*pool.run(run_counted, case, attend, backend=backend), strict=True)
    assert_matches(case, results)
    assert set(counts) == {forwards}


@KINDS
@pytest.mark.parametrize("size", [2, 4])
def test_random_cases(ranks, size, reentrant):
    attend = partial(once, reentrant=reentrant)
    for_all(calls(size), 40, lambda case: assert_exact(ranks(size), case, attend, 1), seed=size)


@KINDS
def test_without_a_group(reentrant):
    def is_exact(case):
        result, forwards = run_counted(None, case, partial(once, reentrant=reentrant))
        assert_matches(case, [result])
        assert forwards == 1

    for_all(calls(1), 40, is_exact)


def with_dropout(group, reentrant):
    def twice(q, k, v):
        attend = partial(sw.attention, k=k, v=v, group=group, dropout_p=0.3, chunks=2)
        return F.dropout(attend(F.dropout(attend(q), 0.2)), 0.2)

    results = []
    for run in twice, partial(kept_checkpoint, twice, reentrant=reentrant):
        torch.manual_seed(0)
        qkv = [*Case((5, 4)).local_inputs(group.rank()).values()]
        with counting_forwards() as spy:
            out = run(*qkv)
            out.square().sum().backward()
        assert spy.call_count == 2
        results.append([out, *(x.grad for x in qkv)])
    torch.testing.assert_close(*results)


@KINDS
def test_dropout_draws_what_it_would_without_a_checkpoint(ranks, reentrant):
    ranks(2).run(with_dropout, reentrant)


def what_is_held(group):
    q, k, v = (torch.randn(1, 256, 4, 128, requires_grad=True) for _ in range(3))
    kept = KeptAttention()
    with kept.recording(), torch.no_grad():
        outs = [sw.attention(x, k, v, group, is_causal=True) for x in (q, k)]
    tensors = kept.release()
    assert [x.data_ptr() for x in tensors[:2]] == [x.data_ptr() for x in outs]
    assert sum(x.untyped_storage().nbytes() for x in tensors) < 2 * 1.02 * q.nbytes
    memory = [weakref.ref(x.untyped_storage()) for x in tensors]
    copies, expected = [x.clone() for x in tensors], outs[0].clone()
    del tensors, outs
    gc.collect()
    assert not any(alive() is not None for alive in memory)

    plain = torch.autograd.grad(sw.attention(q, k, v, group, is_causal=True).sum(), (q, k, v))
    for _ in range(2):
        with kept.replaying(copies), mock.patch.object(backend, "transport", None):
            out = sw.attention(q, k, v, group, is_causal=True)
        assert torch.equal(out, expected)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), (q, k, v)), plain)
    with pytest.raises(ValueError, match="4 tensors were kept"):
        kept.replaying(copies[:2])


def test_only_the_output_is_kept_and_a_replay_moves_nothing(ranks):
    ranks(2).run(what_is_held)


def written(q, k, v, group, reentrant, inside, **options):
    """Only rank 0 writes, and the result is the same."""

    def spoil(out):
        return out.mul_(2) / 2 if group.rank() == 0 else out * 1

    def attend(*qkv):
        out = sw.attention(*qkv, group, **options)
        return spoil(out) if inside else out

    out = kept_checkpoint(attend, q, k, v, reentrant=reentrant)
    return out if inside else spoil(out)


@KINDS
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("checks", [False, True])
def test_a_write_to_the_output_on_one_rank(ranks, reentrant, inside, checks):
    case = CASE.but(check=checks, sizes=CASE.sizes)
    check(ranks(2), case, attend=partial(written, reentrant=reentrant, inside=inside))


def nested(attend, q, k, v, outer, inner, is_inner_kept):
    def first(q, k, v):
        return attend(q, k, v).sin()

    def both(q, k, v):
        if not is_inner_kept:
            q = checkpoint(first, q, k, v, use_reentrant=inner)
        elif torch.is_grad_enabled():
            q = kept_checkpoint(first, q, k, v, reentrant=inner)
        else:
            q = first(q, k, v)
        return attend(q, k, v).sin()

    return kept_checkpoint(both, q, k, v, reentrant=outer)


def nested_on_rank(q, k, v, group, **kinds):
    return nested(partial(sw.attention, group=group), q, k, v, **kinds)


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("is_inner_kept", [False, True])
def test_nested_checkpoints(ranks, outer, inner, is_inner_kept):
    def expected(q, k, v):
        return dense_attention(dense_attention(q, k, v).sin(), k, v).sin()

    case = Case((5, 4))
    attend = partial(nested_on_rank, outer=outer, inner=inner, is_inner_kept=is_inner_kept)
    assert_matches(case, ranks(2).run(run_on_rank, case, attend), attend=expected)


def on_sharded_tensors(group, reentrant, writes):
    def block(x):
        out = F.scaled_dot_product_attention(x, x.cos(), x.sin(), is_causal=True)
        if writes:
            out = out[:, :, :2].mul_(2).sum(2, keepdim=True) + out
        return out.sin()

    def gradient(run):
        x = torch.randn(1, 4, 9, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
        run(x).square().sum().backward()
        return x.grad

    def split(x):
        cut = Cut(2, runs.even(9, group.size()), sequence_group)
        return whole(kept_checkpoint(block, cut_as(x, cut), reentrant=reentrant))

    sequence_group = SequenceGroup(group, False, {})
    for _ in range(3):  # Later calls follow the recipes.
        with counting_forwards() as spy:
            total = gradient(split)
        dist.all_reduce(total, group=group)
        assert writes or spy.call_count == 1
        # SDPA's own backward would refuse the write.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            torch.testing.assert_close(total / group.size(), gradient(block))


@KINDS
@pytest.mark.parametrize("writes", [False, True])
def test_on_sharded_tensors(ranks, reentrant, writes):
    ranks(2).run(on_sharded_tensors, reentrant, writes)


def bias_made_inside(q, k, v, group, attn_mask):
    def attend(*qkv):
        return sw.attention(*qkv, group, attn_mask=attn_mask * 1)

    return kept_checkpoint(attend, q, k, v, reentrant=True)


def test_a_bias_that_turns_out_to_be_learned_runs_again(ranks):
    case = Case((5, 4), mask_shape=(9, 9), mask_kind="learned")
    assert_exact(ranks(2), case, bias_made_inside, 2)


@KINDS
def test_a_callable_kernel_runs_again(ranks, reentrant):
    case = replace(CASE, sinks=False, options={"kernel": dense_attention})
    assert_exact(ranks(2), case, partial(once, reentrant=reentrant), 2)
