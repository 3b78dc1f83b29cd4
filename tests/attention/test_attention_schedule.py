"""What the schedule does, as the profiler and the transport see it."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import seqweave as sw
from attention_cases import Case, run_on_rank
from seqweave_ops import backend


def profiled_steps(group, case):
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        run_on_rank(group, case)
    events = sorted(recorded.events(), key=lambda event: event.time_range.start)
    return [e.name.removeprefix("seqweave::") for e in events if e.name.startswith("seqweave::")]


def test_neighbouring_transfers_surround_each_attention(ranks):
    for steps in ranks(2).run(profiled_steps, Case((4, 3), heads=6, options={"chunks": 3})):
        for prefix, transfers in ("", ["in 2", "out 0"]), ("grad ", ["out 0", "in 2"]):
            attend = steps.index(f"attend {prefix}1")
            for name in transfers:
                assert (
                    steps.index(f"start {prefix}{name}")
                    < attend
                    < steps.index(f"wait {prefix}{name}")
                )


def bytes_sent(group, case):
    def sent(function):
        transport = backend.transport()
        with mock.patch.object(transport, "all_to_all", wraps=transport.all_to_all) as spy:
            function()
        return sum(
            (sum(counts) - counts[group.rank()]) * send.itemsize
            for _, _, send, _, counts in (call.args for call in spy.call_args_list)
        )

    inputs, outs = case.local_inputs(group.rank()), []
    explained = sw.explain(**inputs, group=group, **case.options).bytes_sent
    forward = sent(lambda: outs.append(sw.attention(**inputs, group=group, **case.options)))
    return explained, forward, sent(outs[0].sum().backward)


@pytest.mark.parametrize("chunks", [1, 4, sw.Pipeline(4, first=2, last=2, parts=3)])
@pytest.mark.parametrize(("kv_heads", "kv_copies"), [(8, 8), (2, 2), (1, 2)])
def test_bytes_are_those_of_the_ideal_exchange(ranks, kv_heads, kv_copies, chunks):
    case = Case((8, 8), heads=8, kv_heads=kv_heads, options={"chunks": chunks})
    head_bytes = 8 * case.width * 8 // 2  # half of a rank's heads stay with it
    ideal = (2 * case.heads + 2 * kv_copies) * head_bytes
    assert ranks(2).run(bytes_sent, case) == [(ideal, ideal, ideal)] * 2
    frozen_keys = ranks(2).run(bytes_sent, replace(case, frozen=("k", "v")))
    assert frozen_keys[0][2] == 2 * case.heads * head_bytes


def explained(group):
    q = torch.zeros(1, 512, 3, 64)
    chosen = sw.explain(q, q, q, group, is_causal=True)
    pinned = sw.explain(q, q, q, group, chunks=sw.Pipeline(share_heads=True))
    return chosen.pipeline, str(chosen), str(pinned)


def test_explain(ranks):
    (first, chosen, pinned), (second, _, _) = ranks(2).run(explained)
    assert first == second and str(first) in chosen and "serial exchange" in chosen
    assert "head 0 | head 1 rows 0-511" in pinned and "head 2 | head 1 rows 512-1023" in pinned


@pytest.mark.parametrize(
    "options",
    [
        {"window": (16, 16)},
        {"cu_seqlens": range(0, 4097, 128), "is_causal": True},
        {"attn_mask": torch.ones(4096, dtype=torch.bool).expand(4096, 4096), "is_causal": True},
    ],
)
def test_no_square_mask_is_built(options):
    q = torch.zeros(1, 4096, 1, 8, requires_grad=True)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        sw.attention(q, q, q, None, **options).sum().backward()
    assert 0 < max(event.cpu_memory_usage for event in recorded.events()) < 4096 * 4096 // 2
