"""The stand-in sees what the other tests rely on it to see."""

import pytest
import torch
import torch.distributed as dist

from stand_in_gpu import Trace, assert_paired, lone_rank, record
from stand_in_gpu.calls import Call

pytestmark = pytest.mark.stand_in


def test_launches_and_copies_are_counted():
    x = torch.empty(4, 4, device="cuda")
    with record() as trace:
        (x @ x).sin().clone()
        x.copy_(torch.ones(4, 4, pin_memory=True), non_blocking=True)
    assert [call.subject for call in trace.of("copy")] == ["on device", "to device"]
    assert (len(trace.kernels), trace.launches, trace.of("sync")) == (2, 4, [])


def test_shapes_dtypes_and_devices_are_still_compared():
    x = torch.zeros(3, device="cuda")
    torch.testing.assert_close(x, x + 1)
    for other in x[:2], x.half(), x.cpu():
        with pytest.raises(AssertionError):
            torch.testing.assert_close(x, other)


def test_a_transfer_is_in_flight_until_it_is_waited_for():
    with lone_rank() as group:
        x = torch.empty(4, device="cuda")
        with record() as started:
            work = dist.all_reduce(x, group=group, async_op=True)
        with record() as waited:
            work.wait()
    assert [call.nbytes for call in started.in_flight()] == [16]
    assert not Trace(started + waited).in_flight()


@pytest.mark.parametrize("theirs", [[], [("receive", 4)], [("receive", 8), ("collective", 8)]])
def test_calls_that_do_not_pair_up_are_seen(theirs):
    ours = Trace([Call("send", 0, "1", 8)])
    assert_paired([ours, Trace([Call("receive", 0, "0", 8)])])
    with pytest.raises(AssertionError, match="unpaired"):
        assert_paired([ours, Trace(Call(kind, 0, "0", nbytes) for kind, nbytes in theirs)])


def capture_badly(group, how):
    x, other = torch.empty(4, device="cuda"), torch.cuda.Stream()
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            if how == "read":
                x.sum().item()
            other.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(other):
                x.sin_()
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize(("how", "message"), [("read", "not permitted"), ("fork", "unjoined")])
def test_what_a_capture_forbids_raises(throwaway_ranks, how, message):
    (error,) = throwaway_ranks(1, device="cuda").run(capture_badly, how)
    assert message in error
