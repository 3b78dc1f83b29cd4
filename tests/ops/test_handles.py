import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from seqweave_ops import backend
from values import expect

TRANSPORTS = ["native", "python", "mixed", "late"]
DTYPES = [torch.float64, torch.bfloat16, torch.int16, torch.float8_e4m3fn, torch.bool]


def _piece(source, target, dtype):
    """What `source` sends to `target`: uneven, and sometimes nothing."""
    values = torch.arange((source + 2 * target) % 3) + 3 * source + target
    return values.to(dtype)


def _same_bits(left, right):
    return left.dtype == right.dtype and left.cpu().float().tolist() == right.float().tolist()


def _move(group, device):
    transport, rank, everyone = backend.transport(), group.rank(), range(group.size())
    for dtype in DTYPES:
        outgoing = [_piece(rank, peer, dtype) for peer in everyone]
        incoming = [_piece(peer, rank, dtype) for peer in everyone]
        send, expected = torch.cat(outgoing).to(device), torch.cat(incoming)
        recv = torch.empty_like(expected, device=device)
        counts = [len(piece) for piece in incoming], [len(piece) for piece in outgoing]
        assert transport.all_to_all(group, recv, send, *counts).wait() is recv
        expect(_same_bits(recv, expected), dtype)

        for width in (0, 1, 3):
            whole = torch.arange(group.size() * width).view(group.size(), width).to(dtype)
            recv = torch.empty_like(whole, device=device)
            transport.all_gather(group, recv, whole[rank].to(device)).wait()
            expect(_same_bits(recv, whole), (dtype, width))
    return backend.transport_name()


def _reduce(group, device):
    transport, rank, size = backend.transport(), group.rank(), group.size()
    generator = torch.Generator().manual_seed(0)
    for dtype in (torch.float64, torch.bfloat16, torch.int32):
        for width in (0, 1, 5):
            inputs = torch.randint(-3, 4, (size, size, width), generator=generator).to(dtype)
            for direct in (False, True):
                recv = torch.empty(width, dtype=dtype, device=device)
                transport.reduce_scatter(group, recv, inputs[rank].to(device), direct).wait()
                expect(_same_bits(recv, inputs.sum(0, dtype=dtype)[rank]), (dtype, width, direct))
            ops = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "product": torch.prod}
            for name, op in ops.items():
                buffer = inputs[rank].to(device, copy=True)
                assert transport.all_reduce(group, buffer, name).wait() is buffer
                expect(_same_bits(buffer, op(inputs, 0).to(dtype)), (dtype, width, name))
    send = torch.full((size,), 1 + 2j, device=device)
    for direct in (False, True):
        handle = transport.reduce_scatter(group, send.new_empty(1), send, direct)
        expect(handle.wait().tolist() == [size * (1 + 2j)])
    expect(transport.all_reduce(group, send, "sum").wait().tolist() == [size * (1 + 2j)] * size)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_collectives_equal_one_process(ranks, size, transport):
    names = {"native": ["native"] * 3, "mixed": ["native", "python", "native"]}
    ran = ranks(size).run(_move, "cpu", backend=transport)
    assert ran == names.get(transport, ["python"] * 3)[:size]
    ranks(size).run(_reduce, "cpu", backend=transport)


def _starters(group, device="cpu", requires_grad=False):
    """For 2 ranks: ways to start each collective on buffers that only the handle holds."""
    transport, rank = backend.transport(), group.rank()

    def send():
        return torch.full((2,), rank + 1.0, device=device, requires_grad=requires_grad)

    def recv(count):
        return torch.empty(count, device=device)

    return [
        (lambda: transport.all_to_all(group, recv(2), send(), [1, 1], [1, 1]), [1, 2]),
        (lambda: transport.all_gather(group, recv(4), send()), [1, 1, 2, 2]),
        (lambda: transport.reduce_scatter(group, recv(1), send()), [3]),
        (lambda: transport.reduce_scatter(group, recv(1), send(), True), [3]),
        (lambda: transport.all_reduce(group, send(), "sum"), [3, 3]),
    ]


def _wait_twice(group, device):
    for start, expected in _starters(group, device, requires_grad=True):
        handle = start()
        result = handle.wait()
        assert result.grad_fn is None
        expect(result.tolist() == expected)
        result.detach().zero_()
        assert handle.wait() is result and handle.is_completed()
        expect(not result.any(), "a second wait wrote the result again")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_second_wait_changes_nothing(ranks, transport):
    ranks(2).run(_wait_twice, "cpu", backend=transport)


def _drop_on_one_rank(group, device):
    for start, expected in _starters(group, device) * 3:
        if group.rank() == 0:
            start()
            torch.full((2,), -1.0, device=device)  # Would take the buffer, had it been freed.
        else:
            expect(start().wait().tolist() == expected)
    dist.barrier(group)


@pytest.mark.parametrize("transport", ["native", "python"])
def test_a_dropped_handle_still_serves_the_peers(ranks, transport):
    ranks(2).run(_drop_on_one_rank, "cpu", backend=transport)


def _poll(group):
    store = group.get_group_store()
    starters = _starters(group)
    del starters[3]  # gloo's own reduce-scatter never reports completion.
    for start, expected in starters:
        key = f"polled/{store.add(f'polls/{group.rank()}', 1)}"
        if group.rank() == 0:
            handle = start()
            assert not handle.is_completed()
            store.set(key, "")
        else:
            store.wait([key])
            handle = start()
        while not handle.is_completed():
            time.sleep(0.001)
        assert handle.wait().tolist() == expected


@pytest.mark.parametrize("transport", ["native", "python"])
def test_completion_can_be_polled(ranks, transport):
    ranks(2).run(_poll, backend=transport, timeout=30)


def _release(group):
    send = torch.ones(2)
    storage = weakref.ref(send.untyped_storage())
    handle = backend.transport().all_gather(group, torch.empty(4), send)
    del send
    assert storage() is not None
    handle.wait()
    while storage() is not None:  # gloo's thread lets go a moment after it reports.
        gc.collect()
    return handle.wait().tolist()


@pytest.mark.parametrize("transport", ["native", "python"])
def test_waiting_frees_the_send_buffer(ranks, transport):
    assert ranks(2).run(_release, backend=transport, timeout=30) == [[1] * 4] * 2


def _refusals(group):
    transport, two, four = backend.transport(), torch.ones(2), torch.ones(4)
    calls = [
        (transport.all_to_all, four[::2], two, [1, 1], [1, 1]),
        (transport.all_to_all, two, four[::2], [1, 1], [1, 1]),
        (transport.all_to_all, two, two.double(), [1, 1], [1, 1]),
        (transport.all_to_all, two, two, [2], [1, 1]),
        (transport.all_to_all, two, two, [1, 1], [3, -1]),
        (transport.all_to_all, two, four, [1, 1], [1, 1]),
        (transport.all_to_all, two, four, [1, 1], [2, 2]),
        (transport.all_gather, two, two),
        (transport.reduce_scatter, two, two),
        (transport.all_reduce, four[::2], "sum"),
        (transport.all_reduce, two, "mean"),
        (transport.all_reduce, (two * 1j).conj(), "sum"),
        (transport.all_reduce, (two[:1] * 1j).conj().imag, "sum"),
        (transport.all_reduce, two * 1j, "product"),
    ]
    messages = []
    for collective, *args in calls:
        with pytest.raises(ValueError) as raised:
            collective(group, *args)
        messages.append(str(raised.value))
    return messages


def test_native_and_fallback_refuse_bad_buffers_alike(ranks):
    native, python = ranks(2).run(_refusals, backend="mixed")
    assert native == python
    assert native[0] == "recv must be contiguous"
    assert native[7] == "recv has 2 elements, but 4 are needed"


def _misuse(group):
    send, recv = torch.ones(1), torch.zeros(2)
    handle = backend.transport().all_gather(group, recv, send)
    early = recv.isnan().all().item()
    send.fill_(5)
    return early, handle.wait().tolist()


def test_the_late_transport_exposes_early_reads_and_reused_buffers(ranks):
    assert ranks(2).run(_misuse, backend="late") == [(True, [5, 5])] * 2


def _wait_on_other_streams(group):
    count = 1 << 24
    send = torch.full((count,), group.rank() + 1.0, device="cuda")
    handle = backend.transport().all_gather(group, send.new_zeros(2 * count), send)
    del send
    totals = []
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            totals.append(handle.wait().sum(dtype=torch.float64))
        torch.full((count,), -1.0, device="cuda")  # May take the send buffer's memory.
    torch.cuda.synchronize()
    return [total.item() / count for total in totals]


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["native", "python", "mixed"])
def test_handles_on_nccl(cuda_ranks, transport):
    for function in (_move, _reduce, _wait_twice, _drop_on_one_rank):
        cuda_ranks(2).run(function, "cuda", backend=transport)
    expect(cuda_ranks(2).run(_wait_on_other_streams, backend=transport) == [[3, 3]] * 2)
