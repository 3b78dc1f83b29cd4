"""What attention asks of CUDA and NCCL."""

import gc
import itertools
import weakref
from collections import OrderedDict
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask

import seqweave as sw
from attention_cases import Case, calls, long_from, run_on_rank
from commands import python
from properties import for_all
from seqweave.attention import lossy_sums
from seqweave.attention.flex import tables
from seqweave.attention.kept import KeptAttention
from seqweave.attention.kernels import sdpa, uploads
from seqweave_ops import launcher
from stand_in_gpu import Trace, assert_paired, launches, lone_rank, reading_as, record

pytestmark = pytest.mark.stand_in

TOKENS = 8192
PATTERNS = {
    "causal": lambda: {"is_causal": True},
    "window": lambda: {"window": (1023, 0)},
    "documents": lambda: {"is_causal": True, "cu_seqlens": launches.documents(20, TOKENS)},
    "key mask": lambda: {"attn_mask": launches.key_mask(TOKENS)},
    "full": dict,
    "documents, a window and a key mask": lambda: {
        "cu_seqlens": launches.documents(100, TOKENS),
        "window": (64, 64),
        "attn_mask": launches.key_mask(TOKENS),
    },
    "blocks": lambda: {"blocks": [(a, a + 128, 0, a + 128) for a in range(0, TOKENS, 128)]},
    "a mask for each row": lambda: {"attn_mask": launches.key_mask(TOKENS).repeat(1, 1, TOKENS, 1)},
    "sinks and dropout": lambda: {"sinks": torch.zeros(32, device="cuda"), "dropout_p": 0.1},
}
DIVISIONS = {
    "auto": "auto",
    "heads in parts": sw.Pipeline(2, first=1, last=1),
    "grid": sw.Pipeline(2, share_heads=True, row_groups=2, balance=1),
    "rows": sw.Pipeline(2, row_groups=8),
    "rows, with work lent": sw.Pipeline(2, share_heads=True, row_groups=8, balance=1),
}
ORDERS = None, "zigzag", sw.Order([TOKENS // 16] * 16, [*range(8)] * 2)
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
CUDNN_SECOND = [WITHOUT_CUDNN[0], SDPBackend.CUDNN_ATTENTION, *WITHOUT_CUDNN[1:]]


@pytest.fixture
def group():
    with lone_rank() as group:
        yield group


def traces_of(group, cases):
    traces = []
    for case in cases:
        # fp16 takes the kernels of a GPU on which torch does not prefer cuDNN.
        kernels = sdpa_kernel(WITHOUT_CUDNN) if case.dtype == torch.float16 else nullcontext()
        with kernels, record() as trace:
            assert run_on_rank(group, case)["out"].dtype == case.dtype
        traces.append(trace)
    return traces


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_random_cases_pair_up_and_are_waited_for(cuda_ranks, dtype):
    def attends(case):
        case = replace(case, dtype=dtype, device="cuda")
        (traces,) = zip(*cuda_ranks(3).run(traces_of, [case], timeout=600), strict=True)
        assert_paired(traces, case)
        assert not any(trace.in_flight() for trace in traces), case
        return any(call.is_attention for call in traces[0])

    with_dropout = calls(3).map(lambda case: case.but(dropout_p=0.1))
    assert any(for_all(calls(3), 8, attends) + for_all(with_dropout, 4, attends, seed=1))


def warm_call(group, **options):
    return launches.warm_call(group, launches.inputs(TOKENS // group.size()), **options)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_warm_call_never_waits_for_the_device(group, pattern):
    options = PATTERNS[pattern]()
    for index, (division, order) in enumerate(itertools.product(DIVISIONS, ORDERS)):
        choices = {"chunks": DIVISIONS[division], "order": order, "check": index % 2 == 0}
        for trace in warm_call(group, **choices, **options):
            assert any(call.is_attention for call in trace) and not trace.of("sync"), choices


def test_some_of_those_divisions_fetch_keys_again(group):
    plan = sw.explain(*launches.inputs(TOKENS // 8), group, chunks=DIVISIONS["rows"])
    assert "keys fetched again" in str(plan)


LONG = 131_072
LONG_PATTERNS = {
    "causal": lambda tokens: {"is_causal": True},
    "zigzag": lambda tokens: {"is_causal": True, "order": "zigzag"},
    **{
        f"documents of about {n}": lambda tokens, n=n: {
            "is_causal": True,
            "cu_seqlens": launches.documents(tokens // n, tokens),
        }
        for n in (1024, 65_536)
    },
}


def backward_growth(group, pattern, heads=32, kv_heads=8):
    """Of the peak, in widths a token, with q, k, v, the output and their gradients."""

    def peak(rows):
        gc.collect()
        before = torch.cuda.memory_allocated()
        qkv = launches.inputs(rows, heads, kv_heads)
        out = sw.attention(*qkv, group, **pattern(rows * group.size()))
        torch.cuda.reset_peak_memory_stats()
        # Autograd's own thread would let go of the inputs only a moment later.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(out, qkv, torch.empty_like(out))
        return torch.cuda.max_memory_allocated() - before

    return (peak(2 * LONG) - peak(LONG)) / (LONG * heads * 128 * 2)


@pytest.mark.parametrize("pattern", LONG_PATTERNS)
def test_a_long_shard_needs_little_beside_the_callers_tensors(group, pattern):
    assert 5 <= backward_growth(group, LONG_PATTERNS[pattern]) <= 6.5
    with long_from(4 * LONG):
        assert backward_growth(group, LONG_PATTERNS[pattern]) > 7


def test_a_long_shard_with_as_many_key_heads(group):
    assert 8 <= backward_growth(group, lambda tokens: {}, 40, 40) <= 10.5


@pytest.mark.parametrize("rows", [LONG, LONG - 1000])
def test_a_long_shard_hides_its_transfers_and_stays_on_cudnn(group, rows):
    for trace in launches.warm_call(group, launches.inputs(rows), is_causal=True):
        kernels = [call.subject for call in trace if call.is_attention]
        assert len(kernels) == 4 * 36 and all(trace.overlaps())
        assert set(kernels) == trace.cudnn_graphs and len(trace.cudnn_graphs) <= 6
        assert not trace.in_flight() and not trace.of("sync")


@pytest.mark.parametrize("rows", [TOKENS // 8, LONG])
def test_a_kept_call_holds_one_width_and_its_replay_launches_nothing(group, rows):
    qkv, kept = launches.inputs(rows), KeptAttention()
    attend = partial(
        sw.attention, group=group, is_causal=True, chunks="auto" if rows == LONG else 4
    )
    attend(*qkv)
    gc.collect()
    before = torch.cuda.memory_allocated()
    with kept.recording(), torch.no_grad():
        attend(*qkv)
    tensors = kept.release()
    gc.collect()
    assert torch.cuda.memory_allocated() - before <= 1.02 * qkv[0].nbytes
    with kept.replaying(tensors):
        forward, backward = launches.traced(attend, qkv)
    assert not forward.launches and not forward.of("send", "receive", "sync")
    assert all(backward.overlaps()) and not backward.in_flight() and not backward.of("sync")


def wait_if_behind(x):
    event = torch.cuda.current_stream().record_event()
    if not event.query():
        event.synchronize()


WAITS = {
    "item": lambda x: x.sum().item(),
    "nonzero": lambda x: x[0, 0, 0].nonzero(),
    "to pageable memory": lambda x: torch.empty_like(x, device="cpu").copy_(x, non_blocking=True),
    "from pageable memory": lambda x: x.new_tensor([1, 2]),
    "device": lambda x: torch.cuda.synchronize(),
    "event": wait_if_behind,
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_that_is_added_to_either_pass_is_seen(group, wait):
    def look_at(x):
        WAITS[wait](x.detach())

    def attend(*qkv):
        out = sw.attention(*qkv, group, is_causal=True)
        look_at(out)
        out.register_hook(look_at)
        return out

    warm_call(group, is_causal=True)
    for trace in launches.traced(attend, launches.inputs(TOKENS // group.size())):
        assert len(trace.of("sync")) == 1


def test_a_masks_checksum_holds_the_host_only_for_earlier_work(group):
    """With the device a whole pass behind, backward does wait, but not for any attention."""
    qkv, options = launches.inputs(TOKENS // group.size()), PATTERNS["key mask"]()
    launches.warm_call(group, qkv, **options)
    with record() as trace:
        sw.attention(*qkv, group, **options).sum().backward()
    first = next(index for index, call in enumerate(trace) if call.is_attention)
    earlier = {call.subject for call in Trace(trace[:first]).of("record")}
    (wait,) = trace.of("sync")
    assert wait.subject in earlier


def test_a_transfer_runs_beside_every_chunk(group):
    for trace in warm_call(group, chunks=4):
        assert len(trace.overlaps()) >= 4 and all(trace.overlaps())
        assert not trace.in_flight()


@pytest.mark.parametrize("row", range(10))
def test_launches_are_few_and_do_not_grow(group, row):
    def counts(count, **choices):
        options = [*launches.table_of_calls(count).values()][row]
        return [x.launches for x in launches.warm_call(group, check=False, **options, **choices)]

    before, after = counts(1000), counts(10_000)
    assert 0 < min(before) <= max(before + after) <= 150
    if row >= 7:  # Smaller blocks may get another division, and 10,000 pass the limit on padding.
        before, after = counts(300, chunks=2), counts(3000, chunks=2)
    assert all(b <= a for a, b in zip(before, after, strict=True)), (before, after)


def test_boundaries_are_uploaded_once_and_outlive_a_capture(group):
    options = {"cu_seqlens": launches.documents(77, TOKENS), "chunks": 1, "check": False}
    uploads._recent.clear()
    warm_call(group, capture=True, **options)
    (upload,) = uploads._recent.values()
    table = weakref.ref(upload.table)
    del upload
    uploads._recent.clear()
    assert table() is not None

    def copies():
        with record() as trace:
            sw.attention(*launches.inputs(TOKENS // 8), group, **options)
        return [call.nbytes for call in trace.of("copy")].count(4 * 78)

    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert copies() == 1
    assert [copies(), copies()] == [1, 0], "the captured copy has not run"


@pytest.mark.parametrize(
    "chunks", [1, 3, 8, sw.Pipeline(3, taper=True), *DIVISIONS.values()], ids=str
)
def test_lengths_build_at_most_twice_the_cudnn_graphs_of_sdpa(group, chunks):
    count = partial(launches.cudnn_graphs, lengths=[8200, 9001, 8200])
    assert count(None) == 4
    assert 4 <= count(group, chunks=chunks) <= (4 if chunks == 1 else 8)


def test_key_masks_blocks_and_unequal_widths_reach_cudnn(group):
    def on_cudnn(passes):
        return all(len(trace.cudnn_graphs) == len(trace.overlaps()) == 1 for trace in passes)

    assert on_cudnn(warm_call(group, attn_mask=launches.key_mask(TOKENS), chunks=1))
    images = [(0, TOKENS, 0, TOKENS, True), *((a, a + 9, a, a + 9) for a in range(0, TOKENS, 99))]
    assert all(trace.cudnn_graphs for trace in warm_call(group, blocks=images, chunks=1))
    q, k, _ = launches.inputs(1024, kv_heads=32, width=192)
    passes = launches.warm_call(group, [q, k, launches.inputs(1024, kv_heads=32)[2]], chunks=1)
    assert on_cudnn(passes) and ", 128)" in passes.forward.cudnn_graphs.pop()


@pytest.mark.parametrize(("width", "scale"), [(256, None), (128, 0.0)])
def test_a_key_mask_that_no_channel_can_hold_stays_a_bias(group, width, scale):
    options = {"attn_mask": launches.key_mask(TOKENS), "window": (9, 0), "scale": scale}
    assert "efficient" in str(sw.explain(*launches.inputs(1024, width=width), group, **options))


def reading_ranks_number(group, case):
    with reading_as(group.rank()), pytest.raises(ValueError, match="attn_mask"):
        run_on_rank(group, case)


def test_masks_whose_checksums_differ_raise_on_every_rank(cuda_ranks):
    case = Case((5, 4), mask_shape=(9,), dtype=torch.float32, device="cuda")
    cuda_ranks(2).run(reading_ranks_number, case)


def test_backward_takes_other_kernels_for_rows_hidden_by_a_huge_bias(group):
    bias = torch.zeros(TOKENS, dtype=torch.bfloat16, device="cuda")
    usual = warm_call(group, attn_mask=bias).backward
    with reading_as(1):
        assert warm_call(group, attn_mask=bias).backward.kernels != usual.kernels


def test_a_backward_whose_answer_was_forgotten_takes_the_safe_kernels(monkeypatch):
    monkeypatch.setattr(lossy_sums, "_KEPT", 1)
    monkeypatch.setattr(lossy_sums, "_answers", OrderedDict())
    with reading_as(0):
        tickets = [lossy_sums.look_for([torch.zeros(4, device="cuda")]) for _ in range(2)]
        assert [lossy_sums.were_found(ticket) for ticket in tickets] == [True, False]


def test_a_table_is_uploaded_again_for_another_stream():
    def copies():
        with record() as trace:
            uploads.uploaded(host, torch.device("cuda", 0))
        return len(trace.of("copy"))

    host = torch.arange(5)
    assert [copies(), copies()] == [1, 0]
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [copies(), copies()] == [1, 0]


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "setting",
    [
        deterministic,
        partial(sdpa_kernel, WITHOUT_CUDNN),
        partial(sdpa_kernel, CUDNN_SECOND, set_priority=True),
    ],
    ids=["deterministic", "cuDNN off", "cuDNN second"],
)
def test_the_default_kernel_follows_a_setting_that_changes_after_a_call(setting):
    def chosen():
        device, needs = torch.device("cuda", 0), frozenset({"backward"})
        return sdpa.default_kernel(device, torch.bfloat16, (128, 128), TOKENS, True, False, needs)

    assert chosen() is sdpa.MIXED
    with setting():
        assert chosen() is sdpa.FLASH
    assert chosen() is sdpa.MIXED


def test_a_processs_first_choice_is_not_kept_for_another_order():
    program = """
import torch, stand_in_gpu
from torch.nn.attention import SDPBackend as B, sdpa_kernel
from seqweave.attention.kernels import sdpa
stand_in_gpu.install()
call = torch.device("cuda", 0), torch.bfloat16, (128, 128), 8192, True, False, frozenset()
assert sdpa.default_kernel(*call) is sdpa.MIXED
with sdpa_kernel([B.FLASH_ATTENTION, B.EFFICIENT_ATTENTION, B.MATH, B.CUDNN_ATTENTION], True):
    assert sdpa.default_kernel(*call) is sdpa.FLASH
"""
    done = python("-c", program)
    assert done.returncode == 0, done.stderr


def test_the_launcher_keeps_kernels_of_one_form_apart(monkeypatch):
    monkeypatch.setattr(launcher, "_compiled", {})
    kernels = mock.MagicMock(), mock.MagicMock()
    for kernel in kernels * 3:
        launcher.launch(kernel, 1, (), "form", torch.device("cuda", 0))
    for kernel in kernels:
        search = kernel[(1,)]
        assert (search.call_count, search.return_value[1, 1, 1].call_count) == (1, 2)


def test_flex_compiles_for_no_new_length_and_no_new_number_of_chunks(group):
    def step(tokens, chunks):
        q, k, v = (
            torch.empty(1, tokens // 8, heads, 64, device="cuda").bfloat16().requires_grad_()
            for heads in (24, 12, 12)
        )
        options = {"cu_seqlens": launches.documents(9, tokens), "is_causal": True, "kernel": "flex"}
        out = sw.attention(q, k, v, group, chunks=sw.Pipeline(chunks, row_groups=8), **options)
        out.sum().backward()

    step(8192, 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens, chunks in (9000, 1), (16384, 2), (12344, 4), (20000, 5):
            step(tokens, chunks)


def test_flex_takes_other_constants_and_any_memory_budget():
    q = torch.empty(1, 256, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def step(cap, slope):
        def changed(score, b, h, row, key):
            return torch.where(row >= key, score + slope * key, torch.finfo(score.dtype).min)

        sw.attention(q, q, q, None, softcap=cap, score_mod=changed).sum().backward()

    with (
        torch.autograd.set_multithreading_enabled(False),
        torch._functorch.config.patch(activation_memory_budget=0.0),
    ):
        step(2.0, 0.1)
        step(50.0, 0.2)
    with pytest.raises(ValueError, match="reads a tensor on cpu"):
        sw.attention(q, q, q, None, score_mod=lambda x, b, h, *_, t=torch.ones(2): x * t[h])  # noqa: B008


def test_a_write_to_a_mask_that_torch_did_not_count_is_reported():
    q = torch.empty(1, 256, 2, 64, device="cuda", dtype=torch.bfloat16)
    lists = tables.Lists.of(create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 256, 256, q.device))
    with mock.patch.object(tables, "read_later", return_value=lambda: True):
        assert tables.table_of(lists) is tables.table_of(lists)
        with pytest.raises(RuntimeError, match="old blocks"):
            tables.table_of(lists)
