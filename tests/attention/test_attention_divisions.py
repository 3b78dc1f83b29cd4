"""Each division, order and kind of block gives one process's answer, and moves what it should."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

import seqweave as sw
from attention_cases import Case, Form, check, joined, one_process, run_on_rank, sizes_in
from seqweave.attention.kernels import sdpa
from test_attention_compile import checkpointed, compiled
from test_attention_schedule import bytes_sent

FRAMES = range(0, 24, 6)
PATTERNS = {
    "block-causal video": [(at, at + 6, 0, at + 6) for at in FRAMES],
    "block-causal video, by columns": [(at, 24, at, at + 6) for at in FRAMES],
    "chunked": [sw.MaskBlock(at, at + 6, at, at + 6, causal=True) for at in FRAMES],
    "a prefix": torch.tensor([(0, 24, 0, 24, 1), (0, 7, 0, 7, 0)]),
    "images in text": [(0, 24, 0, 24, True), (3, 9, 3, 9), (14, 22, 14, 22)],
    "the first frame and the last two": [
        block
        for at in FRAMES
        for block in [(at, at + 6, 0, 6), (at, at + 6, max(0, at - 6), at + 6)]
    ],
}


def divisions(ranks):
    return [
        sw.Pipeline(3, first=1, last=1, row_groups=groups, share_heads=True, balance=1)
        for groups in range(1, ranks + 1)
        if ranks % groups == 0
    ]


@pytest.mark.parametrize("name", PATTERNS)
def test_named_blocks(ranks, name):
    case = Case((6, 6, 6, 6), heads=6, kv_heads=2).but(blocks=PATTERNS[name])
    variants = [case.but(chunks=x, order=order) for x in divisions(4) for order in (None, "zigzag")]
    check(ranks(4), *variants, backend="late")


def test_blocks_skip_the_work_that_they_exclude():
    q = torch.zeros(1, 24, 1, 8)
    with mock.patch.object(sdpa.CPU_FLASH, "run", wraps=sdpa.CPU_FLASH.run) as spy:
        sw.attention(q, q, q, None, blocks=PATTERNS["block-causal video, by columns"])
    assert [(q.shape[1], k.shape[1]) for (q, k, *_), _ in spy.call_args_list] == [
        (6, keys) for keys in (6, 12, 18, 24)
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": [(0, 25, 0, 24)]}, "lies outside the 24 rows and 24 keys"),
        ({"blocks": [(5, 4, 0, 24)]}, "starts not past their stops"),
        ({"blocks": [(0, 4, 0)]}, "each of blocks must be"),
        ({"blocks": [(0, 9, 0, 2), (0, 9, 5, 9)], "attn_mask": torch.zeros(24)}, "one run of keys"),
        ({"order": "striped"}, "order must be None"),
        ({"order": sw.Order([20, 4], [0, 1])}, r"the ranks hold \[20, 4\] tokens"),
        ({"order": sw.Order([12, 13], [0, 1])}, "the order is for 25 tokens"),
        ({"chunks": sw.Pipeline(row_groups=3)}, "does not divide the 2 ranks"),
        ({"chunks": sw.Pipeline(row_groups=2), "kernel": max}, "a Pipeline that cuts rows"),
    ],
)
def test_refusals(ranks, options, message):
    ranks(2).run(refused, options, message)


def refused(group, options, message):
    q = torch.zeros(1, 12, 2, 8)
    with pytest.raises(ValueError, match=message):
        sw.attention(q, q, q, group, **options)


def test_blocks_that_cross_too_often_are_refused():
    q = torch.zeros(1, 2000, 1, 1)
    with pytest.raises(ValueError, match="more than 1,048,576 times"):
        sw.attention(q, q, q, None, blocks=[(at, 2000, at, at + 1) for at in range(2000)])


ORDER = sw.balanced_order([0, 17, 20, 24], 3)
EVERYTHING = Case(
    sizes_in(ORDER, 24, 3),
    heads=4,
    kv_heads=4,
    sinks=True,
    form=Form("across", "across", pairs=3),
    options={"order": ORDER, "cu_seqlens": [0, 17, 20, 24], "blocks": PATTERNS["images in text"]},
)


@pytest.mark.parametrize("attend", [compiled, functools.partial(checkpointed, keep_attention=True)])
def test_as_an_op(ranks, attend):
    by_rows = divisions(3)[-1]
    zigzag = EVERYTHING.but(order="zigzag", blocks=PATTERNS["a prefix"], chunks=by_rows)
    check(ranks(3), EVERYTHING.but(chunks=by_rows), replace(zigzag, sizes=(8, 8, 8)), attend=attend)


@pytest.mark.parametrize("backend", ["late", "triton"])
def test_a_narrow_wire_and_a_norm_with_keys_that_are_fetched_again(ranks, backend):
    case = replace(EVERYTHING, dtype=torch.float32, sinks=False, width=16)
    case = case.but(chunks=sw.Pipeline(2, row_groups=3), wire_dtype=torch.float16)
    exact = one_process(case)
    ours = joined(case, ranks(3).run(run_on_rank, case, backend=backend), exact)
    for name in exact:
        assert 1e-5 < (ours[name] - exact[name]).norm() / exact[name].norm() < 2e-3, name


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, [16, 16]),
        ({"is_causal": True}, [16, 0]),
        ({"is_causal": True, "order": "zigzag"}, [8, 16]),
        ({"window": (3, 1)}, [3, 1]),
        ({"cu_seqlens": [0, 11, 18, 32], "is_causal": True}, [5, 0]),
        ({"blocks": [(0, 32, 2, 4), (0, 32, 9, 10)]}, [3, 0]),
    ],
)
def test_by_rows_only_the_keys_that_are_read_travel(ranks, options, keys):
    case = Case((16, 16), heads=8, kv_heads=1).but(chunks=sw.Pipeline(4, row_groups=2), **options)
    sent = [n * 2 * case.width * 8 for n in keys]
    assert ranks(2).run(bytes_sent, case) == [(a, a, b) for a, b in (sent, sent[::-1])]


def explained(group):
    q, k = torch.zeros(1, 16, 8, 8), torch.zeros(1, 16, 2, 8)
    return str(sw.explain(q, k, k, group, chunks=sw.Pipeline(row_groups=2)))


def test_explain_shows_the_division_and_its_bytes(ranks):
    text, _ = ranks(2).run(explained)
    assert "division:  by rows\n" in text and "rank 1:    heads 0-7 rows 16-31" in text
    assert "2,048 a rank in forward, against Ulysses' 5,120 (40%)" in text


@pytest.mark.parametrize("mask_shape", [None, (3, 1, 600)])
@pytest.mark.parametrize("window", [None, (4, 4)])
def test_short_documents_of_one_length_share_a_kernel_call(mask_shape, window):
    edges = [0, *torch.tensor([2, 5, 3] * 60).cumsum(0).tolist()]
    case = Case((600,), heads=3, mask_shape=mask_shape).but(cu_seqlens=edges, window=window)
    with mock.patch.object(sdpa.CPU_FLASH, "run", wraps=sdpa.CPU_FLASH.run) as spy:
        results = run_on_rank(None, case)
    assert spy.call_count == 3
    torch.testing.assert_close(results, one_process(case))


def _drawn(group, folder):
    q, k = torch.zeros(1, 20, 6, 8), torch.zeros(1, 20, 2, 8)
    chunks = sw.Pipeline(2, row_groups=3, balance=1)
    plan = sw.explain(q, k, k, group, is_causal=True, chunks=chunks)
    work, traffic = plan.draw(folder / f"{group.rank()}.png").axes[:2]
    assert sum(box.get_width() * box.get_height() for box in work.patches) == 6 * 60
    sent = traffic.images[0].get_array()[group.rank()].sum() * 1e6
    assert sent == pytest.approx(plan.bytes_sent) and sent > 0


def test_a_drawing_shows_all_the_work_and_each_ranks_bytes(ranks, tmp_path):
    pytest.importorskip("matplotlib")
    ranks(3).run(_drawn, tmp_path)
    assert (tmp_path / "0.png").read_bytes().startswith(b"\x89PNG")
