"""What the collectives ask of CUDA and NCCL."""

import pytest
import torch

import seqweave as sw
from collective_cases import for_all_collectives, run_on_rank
from stand_in_gpu import Trace, assert_paired, lone_rank, record

pytestmark = pytest.mark.stand_in

# It reads any dense tensor as if it were contiguous.
SPLIT_KERNEL = "split_with_sizes_copy_out_contiguous"
LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
}


def splits_as_contiguous(trace):
    return any(SPLIT_KERNEL in name for name in trace.kernels)


def test_torch_still_has_that_split_kernel():
    x = torch.empty(2, 5, device="cuda")
    with record() as trace:
        torch.split_with_sizes_copy(x, [3, 2], 1, out=[x.new_empty(2, 3), x.new_empty(2, 2)])
    assert splits_as_contiguous(trace)


def uneven_cut(group, layout, name, dims):
    x = LAYOUTS[layout](torch.empty(2, 6, 5, 4, device="cuda"))
    with record() as trace:
        getattr(sw, name)(x, *dims, group)
    return trace


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "dims"), [("all_to_all", (2, 3)), ("reduce_scatter", (2,))])
def test_a_permuted_tensor_is_not_cut_as_contiguous(cuda_ranks, layout, name, dims):
    for trace in cuda_ranks(2).run(uneven_cut, layout, name, dims):
        assert trace.launches and not splits_as_contiguous(trace)


def with_an_empty_shard(group):
    x = torch.empty(2, 0 if group.rank() else 3, 5, 4, device="cuda", requires_grad=True)
    out = sw.all_to_all(x, 2, 1, group)
    out.sum().backward()
    return out.shape, x.grad.shape


def test_an_empty_shard_is_cut_unevenly(cuda_ranks):
    shapes = cuda_ranks(2).run(with_an_empty_shard)
    assert shapes == [((2, 3, 3, 4), (2, 3, 5, 4)), ((2, 3, 2, 4), (2, 0, 5, 4))]


def traces_of(group, cases):
    traces = []
    for case in cases:
        with record() as trace:
            run_on_rank(group, [case], device="cuda")
        traces.append(trace)
    return traces


@pytest.mark.parametrize("backend", ["native", "mixed"])
def test_random_cases_pair_up_and_are_waited_for(cuda_ranks, backend):
    def sends(cases):
        (traces,) = zip(*cuda_ranks(3).run(traces_of, cases, backend=backend), strict=True)
        assert_paired(traces, cases)
        assert not any(trace.in_flight() for trace in traces), cases
        return bool(traces[0].of("send"))

    assert any(for_all_collectives(3, 10, sends, backend))


@pytest.mark.parametrize(
    ("name", "dims"), [("all_gather", (1,)), ("reduce_scatter", (1,)), ("all_to_all", (1, 2))]
)
def test_only_wait_holds_the_stream_and_nothing_holds_the_host(name, dims):
    with lone_rank() as group:
        x = torch.empty(2, 16, 8, device="cuda")
        with record() as started:
            handle = getattr(sw, f"{name}_async")(x, *dims, group)
        with record() as waited:
            handle.wait()
    both = Trace(started + waited)
    assert started.in_flight() and not both.in_flight() and not both.of("sync")


def test_a_second_stream_that_waits_also_waits_for_the_first():
    with lone_rank() as group:
        x, other = torch.empty(2, 16, 8, device="cuda"), torch.cuda.Stream()
        with record() as trace:
            handle = sw.all_gather_async(x, 1, group)
            handle.wait()
            with torch.cuda.stream(other):
                handle.wait().neg()
    reader = trace.of("kernel")[-1].stream
    assert reader != 0 and any(call.is_transfer for call in trace)
    assert not trace.in_flight(reader)
