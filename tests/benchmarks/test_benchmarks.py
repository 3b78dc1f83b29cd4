import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

pytest.importorskip("matplotlib")

from benchmarks import (
    flash_stand_in,
    link,
    measure,
    needs,
    nsys,
    peers,
    pipelines,
    planning,
    scaling,
    suites,
    timeline,
    timing,
)
from benchmarks.cases import OURS, Case, Result
from benchmarks.memory import peak_bytes
from benchmarks.workload import Workload
from seqweave import Pipeline
from seqweave.check.ulysses import even_slices, sdpa, serial_attention

CPU = torch.device("cpu")
TINY = Case(tokens=64, heads=4, kv_heads=4, head_dim=8, peers=False)


def benchmark(*args, **environment):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.attention", *map(str, args)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_a_shaped_case_end_to_end(tmp_path):
    if obstacle := link.obstacle():
        pytest.skip(obstacle)
    shape = "--tokens", 512, "--heads", 4, "--kv-heads", 2, "--causal"
    mask = "--order", "zigzag", "--documents", 3, "--long-document", 200
    fixed = "--chunks", 2, "row_groups=2,first=1"
    done = benchmark(*shape, *mask, *fixed, "--repeats", 3, "--no-peers", "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "auto chose Pipeline(" in done.stdout
    saved = json.loads((tmp_path / "attention-custom.json").read_text())
    assert "--kv-heads 2" in saved["command"]
    assert [result["direction"] for result in saved["results"]] == ["forward", "backward"]
    for result in saved["results"]:
        assert result["rate"] > 0
        moved = {name: timing["wire_bytes"] for name, timing in result["contenders"].items()}
        assert list(moved) == [OURS, "chunks=2", "Pipeline(first=1,row_groups=2)", "serial"]
        assert 1 <= moved["serial"] / result["ulysses_bytes"] < 1.1
        assert 1 <= moved["Pipeline(first=1,row_groups=2)"] / result["least_bytes"] < 1.2
    assert (tmp_path / "attention-custom.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("args", "tool"), [([], "unshare"), (["--nsys"], "nsys")])
def test_a_missing_tool_is_named(args, tool, tmp_path):
    done = benchmark(*args, PATH=str(tmp_path))
    assert done.returncode == 1
    assert f"{tool} is not on PATH" in done.stderr


def test_the_profiles_table():
    ranges = [
        ("forward:call", 40, 2),
        ("forward:exchange", 16, 2),
        ("forward:seqweave::attend 0", 18, 2),
        ("forward:seqweave::attend 1", 14, 2),
        ("forward:seqweave::pack in 0", 4, 2),
        ("forward:seqweave::wait in 0", 3, 2),
        (":seqweave::attend 0", 99, 1),
    ]
    stats = "".join(f"\n{ms}000000,{count},{name}" for name, ms, count in ranges)
    lines = nsys.table("Total Time (ns),Instances,Range" + stats).splitlines()
    assert dict(line.rsplit(None, 1) for line in lines) == {
        "ms a call and rank": "forward",
        "attend": "16.0",
        "pack": "2.0",
        "wait": "1.5",
        "the whole call": "20.0",
        "its exchange alone": "8.0",
        "share of that hidden": "75%",
    }


def test_only_the_private_network_is_shaped(monkeypatch):
    monkeypatch.setenv("SEQWEAVE_BENCHMARK_NAMESPACE", "net:[1]")
    monkeypatch.setattr(link, "subprocess", None)
    with pytest.raises(RuntimeError, match="private network"):
        link.set_rate(1e6, None)


def _serial_against_one_process(group):
    sizes = [part.stop - part.start for part in even_slices(11, group.size())]

    def shard(x):
        return x.split(sizes, 1)[group.rank()]

    for heads, kv_heads in (6, 6), (5, 5), (9, 3), (8, 2), (4, 1), (1, 1):
        torch.manual_seed(heads)
        counts = heads, kv_heads, kv_heads, heads
        *whole, grad = (torch.randn(2, 11, n, 4, dtype=torch.float64) for n in counts)
        local = [shard(x).clone().requires_grad_() for x in whole]
        expected = sdpa(*(x.requires_grad_() for x in whole), causal=True)
        got = serial_attention(*local, group, sizes, partial(sdpa, causal=True))
        torch.testing.assert_close(
            [got, *torch.autograd.grad(got, local, shard(grad))],
            [shard(x) for x in (expected, *torch.autograd.grad(expected, whole, grad))],
        )


@pytest.mark.parametrize("size", [2, 3])
def test_serial_exchange_equals_one_process(ranks, size):
    ranks(size).run(_serial_against_one_process)


def test_ulysses_bytes_send_a_key_head_once_to_each_rank_that_needs_it():
    half_a_head = 32 * 8 * 4
    # The ninth head is shared, and each rank attends to its own rows of it.
    for heads, kv_heads, whole, copies in (16, 4, 16, 4), (9, 3, 8, 4), (4, 1, 4, 2):
        case = replace(TINY, heads=heads, kv_heads=kv_heads)
        assert needs.ulysses_bytes(case, 2) == 2 * (whole + copies) * half_a_head
    narrow = replace(TINY, wire_dtype="bfloat16")
    assert needs.ulysses_bytes(narrow, 2) == needs.ulysses_bytes(TINY, 2) // 2


def test_least_bytes_are_the_keys_that_cross_where_those_are_fewer():
    key = 2 * 8 * 4
    grouped = replace(TINY, heads=16, kv_heads=1, causal=True)
    crossing = {
        replace(grouped, causal=False): 64,
        grouped: 32,
        replace(grouped, order="zigzag"): 32 + 16,
        replace(grouped, window=5): 5,
        replace(grouped, documents=2, long_document=20): 12,
        replace(grouped, documents=2, long_document=32): 0,
    }
    assert {case: needs.least_bytes(case, 2) / key for case in crossing} == crossing
    for case in suites.suites(2, [])["limit"].cases:
        assert needs.least_bytes(case, 2) == needs.ulysses_bytes(case, 2)


def test_documents_are_seeded_and_fill_the_sequence():
    case = replace(TINY, documents=9, long_document=32)
    edges = case.cu_seqlens
    assert (len(set(edges)), edges[:2], edges[-1]) == (10, (0, 32), 64)
    assert edges == replace(case).cu_seqlens != replace(case, seed=1).cu_seqlens


@pytest.mark.parametrize("choice", [Pipeline(), Pipeline(4, taper=True, row_groups=2, balance=0.5)])
def test_a_printed_pipeline_can_be_given_back(choice):
    assert pipelines.parse(pipelines.label(choice)) == choice


def test_every_way_to_compute_alone_does_the_same_work():
    case = replace(TINY, kv_heads=2, causal=True, documents=3)
    ours, plain = Workload(case, "backward", 0, 2, CPU).compute_steps()[0]
    torch.testing.assert_close(ours(), plain())


@pytest.mark.parametrize("causal", [False, True])
def test_the_stand_in_aligns_each_document_with_its_last_key(causal):
    q, k, v, grad = (
        torch.randn(tokens, heads, 8, dtype=torch.float64)
        for tokens, heads in ((7, 4), (10, 2), (10, 2), (7, 4))
    )
    options = {
        "cu_seqlens_q": torch.tensor([0, 2, 7]),
        "cu_seqlens_k": torch.tensor([0, 5, 10]),
        "causal": causal,
        "softmax_scale": 8**-0.5,
    }
    out, lse, *_ = flash_stand_in._flash_attn_varlen_forward(q, k, v, **options)
    grads = [torch.zeros_like(x) for x in (q, k, v)]
    flash_stand_in._flash_attn_varlen_backward(grad, q, k, v, out, lse, *grads, **options)

    mask = torch.block_diag(torch.ones(2, 5), torch.ones(5, 5)).tril(3 if causal else 10).bool()
    expected = sdpa(*(x.requires_grad_()[None] for x in (q, k, v)), mask=mask)[0]
    wanted = [expected, *torch.autograd.grad(expected, (q, k, v), grad)]
    torch.testing.assert_close([out, *grads], wanted)


def _measure_with_the_ring(group):
    grouped = replace(TINY, kv_heads=2, peers=True)
    causal = replace(grouped, causal=True)
    cases = [grouped, causal, replace(causal, order="zigzag")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peers, "PEERS", {"torch ring": peers.PEERS["torch ring"]})
        cases.append(replace(causal, tokens=62, order="zigzag", window=9))
        return measure.measure_cases(group, CPU, cases, 1, 0.0)


def test_the_ring_and_the_serial_exchange_pass_their_checks_in_either_order(ranks):
    *dense, forward, backward = ranks(2).run(_measure_with_the_ring)[0]
    assert all(list(result.contenders) == [OURS, "serial", "torch ring"] for result in dense)
    assert list(forward.contenders) == list(backward.contenders) == [OURS, "serial"]


def _order_and_samples(group):
    order = []
    steps = {name: lambda name=name: order.append(name) for name in "abc"}
    timings = timing.interleave(steps, group, CPU, repeats=3)
    return "".join(order), timings


def test_rounds_rotate_and_ranks_agree_on_times(ranks):
    first, second = ranks(2).run(_order_and_samples)
    assert first[0] == "abcbcacab"
    assert first == second


def _measure_with_faulty_peers(group):
    def broken(group, case):
        raise ImportError("no such module")

    faulty = {
        "broken": peers.Peer("", broken),
        "wrong on one rank": peers.Peer(
            "", lambda g, c: lambda *x: serial_attention(*x, g, [32, 32], sdpa) * (1 + g.rank())
        ),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peers, "PEERS", faulty)
        patch.setattr(peers, "versions", lambda: faulty)
        cases = [replace(TINY, peers=True), replace(TINY, peers=True, tokens=63)]
        return measure.measure_cases(group, CPU, cases, 1, 0.0)


def test_peers_that_cannot_run_are_reported_and_not_timed(ranks):
    results = ranks(2).run(_measure_with_faulty_peers)[0]
    assert all(list(result.contenders) == [OURS, "serial"] for result in results)
    for even in results[:2]:
        assert even.absent["broken"] == "ImportError: no such module"
        assert even.absent["wrong on one rank"].startswith("differs")
    assert set(results[2].absent.values()) == {"needs equal shards"}


def test_timeline_finds_the_link_and_the_compute(ranks, tmp_path):
    traces = ranks(2).run(timeline.record, CPU, TINY, 1)[0]
    for contenders in traces.values():
        assert len(contenders["serial"][1]["exchange"]) == 4
        assert len(contenders["serial"][1]["attention"]) == 1
        assert all(contenders[OURS][1].values())
    timeline.draw(tmp_path / "timeline.png", "", traces)
    assert (tmp_path / "timeline.png").stat().st_size


def test_peak_memory_counts_what_is_held_at_once():
    def step():
        for _ in range(3):
            torch.cat([torch.empty(1000, dtype=torch.uint8)] * 2)

    assert peak_bytes(step, CPU) == 3000


def test_sweep_is_seeded_and_reports_its_worst_case():
    cases = suites.sample_cases(seed=1, count=5, max_gflop=4, ranks=2)
    assert cases == suites.sample_cases(1, 5, 4, 2) != suites.sample_cases(2, 5, 4, 2)
    assert len({(c.causal, c.order, bool(c.window), bool(c.documents)) for c in cases}) == 5
    assert min(case.tokens for case in cases) >= 1500

    def result(case, **seconds):
        seconds[pipelines.label(case.chunks[-1])] = 1.0
        times = {name: timing.Timing([s]) for name, s in seconds.items()}
        limit = timing.Timing([1.0])
        return Result(case, "forward", 1, 1, None, limit, limit, limit, times, {})

    results = [result(cases[0], seqweave=1.0), result(cases[1], seqweave=1.2, yunchang=1.2)]
    median, fixed, _, peer, *_ = suites.suites(2, cases)["sweep"].targets(results)
    assert (median.value, fixed.value, fixed.met) == (1.1, 1.2, False)
    assert (peer.value, peer.met) == (1.0, True)
    assert str(cases[1]) in fixed.name


def test_scaling_charges_ulysses_for_the_network_and_a_window_for_little():
    windowed = next(case for case in scaling.CASES if case.window)
    _, (_, near_ulysses, _) = scaling.over_compute(windowed, 16, None)
    chosen, (auto, ulysses, _) = scaling.over_compute(windowed, 16, 3e9)
    assert chosen.row_groups > 1
    assert 1 < auto < ulysses > near_ulysses


def test_each_timed_batch_is_planned_anew():
    planning.new_batches(ranks=8, count=3)
    assert planning.cached_plan.cache_info()[:2] == (0, 3)  # hits and misses
