"""Long shards, which go in strips that no worker keeps, with the threshold forced small."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import seqweave as sw
from attention_cases import Case, Form, calls, check, joined, long_from, one_process, run_on_rank
from benchmarks.memory import peak_bytes
from properties import for_all
from test_attention_compile import checkpointed, compiled
from test_attention_kept import once

CASE = Case((9, 7), heads=6, kv_heads=2, sinks=True, form=Form(pairs=2)).but(is_causal=True)


def as_long(q, k, v, group, attend=sw.attention, **options):
    with long_from(1, slab_rows=4):
        return attend(q=q, k=k, v=v, group=group, **options)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_random_cases(ranks, size):
    def is_exact(case):
        check(ranks(size), case.but(chunks="auto"), backend="late", attend=as_long)

    for_all(calls(size), 30, is_exact, seed=size)


def explained(group):
    return str(as_long(group=group, attend=sw.explain, **CASE.arguments(CASE.local_inputs(0))))


def test_the_forced_threshold_gives_strips(ranks):
    for text in ranks(2).run(explained):
        assert "a long shard" in text and "q, k, v and the output fetched again" in text


@pytest.mark.parametrize(
    "attend",
    [
        compiled,
        partial(checkpointed, keep_attention=True),
        partial(once, reentrant=False),
        partial(once, reentrant=True),
    ],
)
def test_as_an_op_and_under_a_kept_checkpoint(ranks, attend):
    check(ranks(2), CASE, attend=partial(as_long, attend=attend))


def after_a_write(group, writes):
    def attend(*args, **options):
        torch.manual_seed(0)
        out = as_long(*args, **options)
        return out.mul_(2) / 2 if writes and group.rank() else out

    return run_on_rank(group, CASE.but(dropout_p=0.3, check=False, sizes=CASE.sizes), attend)


def test_a_write_to_the_output_on_one_rank(ranks):
    torch.testing.assert_close(*(ranks(2).run(after_a_write, writes) for writes in (False, True)))


def test_bf16_is_as_near_to_exact_as_without_strips(ranks):
    case = replace(CASE, sizes=(64, 64), dtype=torch.bfloat16, sinks=False, form=None)
    exact = one_process(case)
    whole, strips = (
        joined(case, ranks(2).run(run_on_rank, case.but(chunks=chunks)), exact)
        for chunks in (1, sw.Pipeline(3, strip=8, keep=False))
    )
    for name, x in exact.items():
        assert (strips[name] - x).norm() < 1.3 * (whole[name] - x).norm(), name


def growth(group, rows=32_768, heads=8, width=32):
    def peak(rows):
        def step():
            qkv = [torch.zeros(1, rows, n, width, requires_grad=True) for n in (heads, 2, 2)]
            documents = range(0, 2 * rows + 1, 64)
            out = sw.attention(*qkv, group, is_causal=True, cu_seqlens=documents)
            torch.autograd.grad(out, qkv, torch.zeros_like(out))

        return peak_bytes(step, torch.device("cpu"))

    peak(64)  # The first call measures the link.
    return (peak(2 * rows) - peak(rows)) / (rows * heads * width * 4)


def test_the_peak_at_the_real_threshold(ranks):
    assert all(4.5 < widths <= 6.5 for widths in ranks(2).run(growth, timeout=200))
