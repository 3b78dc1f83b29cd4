"""What attention asks of CUDA and NCCL."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import seqweave as sw
from attention_cases import Case, random_case, run_on_rank
from stand_in_gpu import Trace, assert_paired, launches, lone_rank, reading_as, record

pytestmark = pytest.mark.stand_in

TOKENS = 8192
SEEDS = range(8, 20)  # test_on_cuda has those before
PATTERNS = {
    "causal": lambda: {"is_causal": True},
    "window": lambda: {"window": (1023, 0)},
    "documents": lambda: {"is_causal": True, "cu_seqlens": launches.documents(20, TOKENS)},
    "key mask": lambda: {"attn_mask": launches.key_mask(TOKENS)},
}
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
    cases = [replace(random_case(seed, 3), dtype=dtype, device="cuda") for seed in SEEDS]
    cases[::3] = [case.but(dropout_p=0.1) for case in cases[::3]]
    by_rank = cuda_ranks(3).run(traces_of, cases, timeout=600)
    assert any(call.is_attention for trace in by_rank[0] for call in trace)
    for case, *traces in zip(cases, *by_rank, strict=True):
        assert_paired(traces, case)
        assert not any(trace.in_flight() for trace in traces), case


def warm_call(group, **options):
    return launches.warm_call(group, launches.inputs(TOKENS // group.size()), **options)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_warm_call_never_waits_for_the_device(group, pattern, check):
    for trace in warm_call(group, check=check, **PATTERNS[pattern]()):
        assert any(call.is_attention for call in trace) and not trace.of("sync")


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


def test_a_causal_call_takes_few_launches(group):
    assert all(0 < trace.launches <= 150 for trace in launches.warm_call(group, is_causal=True))


def test_one_chunk_builds_as_many_cudnn_graphs_as_sdpa(group):
    count = partial(launches.cudnn_graphs, lengths=[8200, 9001, 8200])
    assert count(group, chunks=1) == count(None) == 4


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
