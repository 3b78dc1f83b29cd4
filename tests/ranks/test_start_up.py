"""A group's first call, however the group was made and whatever goes wrong in that call."""

import os
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

import seqweave as sw
from attention_cases import Case, assert_matches, run_on_rank
from seqweave.integrations.guidance_mesh import resolve_guidance
from seqweave.ranks import side_group, transport
from seqweave.ranks.agreement import agree
from seqweave_ops import backend
from test_failures import assert_failed_together, outcome, quick_watcher
from values import expect


def _blocking(start):
    """As NCCL's start does while it connects to a peer."""

    def blocking(*arguments):
        transfer = start(*arguments)
        transfer.wait()
        return transfer

    return blocking


@quick_watcher
def failing_beside_a_blocked_start(group, device, blocks):
    real, kinds = backend.transport(), ("all_to_all", "all_gather", "all_reduce")
    blocking = SimpleNamespace(**{name: _blocking(getattr(real, name)) for name in kinds})

    def step(victim):
        with sw.fail_together(group):
            for count in range(3):
                if (group.rank(), count) == victim:
                    time.sleep(0.2)  # The others are in their next start by now.
                    raise torch.OutOfMemoryError("injected")
                ones = torch.ones(8 ** (3 * count + 1), device=device)
                total = sw.all_reduce(ones, group, check=False)
        torch.testing.assert_close(total, ones * group.size())

    outcomes = []
    with backend.use("auto", blocking) if blocks else nullcontext():
        for count in range(3):
            outcomes.append(outcome(step, (1, count)))
        step(None)
    return outcomes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_failure_while_the_others_are_blocked_in_a_start(throwaway_ranks, device):
    ranks = throwaway_ranks(3, device=device, group_timeout=20)
    found = ranks.run(failing_beside_a_blocked_start, device, device == "cpu")
    for outcomes in zip(*found, strict=True):
        assert_failed_together({1: torch.OutOfMemoryError}, outcomes)


def named_differently(world):
    """Before torch 2.14, a split's name is a hash of how many groups the rank is in."""
    rank, size, cpu = world.rank(), world.size(), torch.device("cpu")
    groups = []
    for number in range(2):
        name = f"{size * number + rank:040x}"
        group = dist.ProcessGroup(dist.PrefixStore(name, world.get_group_store()), rank, size)
        group._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, world._get_backend(cpu))
        group._set_group_name(name)
        distributed_c10d._world.pg_group_ranks[group] = {n: n for n in range(size)}
        groups.append(group)
    return [agree(group, "op", {}, [number]) for number, group in enumerate(groups)]


def test_a_group_whose_name_differs_between_ranks(throwaway_ranks):
    expected = [[(0,)] * 2, [(1,)] * 2]
    assert throwaway_ranks(2, group_timeout=10).run(named_differently) == [expected] * 2


def beside_a_group_that_ends_unevenly(world):
    older, group = dist.new_group(), dist.new_group()
    if world.rank():
        dist.destroy_process_group(older)
    return agree(group, "op", {}, [world.rank()])


def test_other_groups_have_no_bearing_on_the_meeting(throwaway_ranks):
    found = throwaway_ranks(2, group_timeout=10).run(beside_a_group_that_ends_unevenly)
    assert found == [[(0,), (1,)]] * 2


def guidance_on_some_ranks(world, device):
    """With `device_id=`, as the CUDA ranks have, torch's own way would wait for rank 0."""
    dist.new_group([1])
    mesh = DeviceMesh(device, [[1], [2]])
    if world.rank():
        whole = resolve_guidance(mesh).whole
        total = sw.all_reduce(torch.full((), world.rank(), device=device), whole)
        torch.testing.assert_close(total, torch.full_like(total, 3))
    later = dist.new_group()
    total = sw.all_reduce(torch.ones((), device=device), later)
    expect(total == world.size(), "a later group mixes up its ranks")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_guidance_mesh_needs_nothing_of_the_other_ranks(throwaway_ranks, device):
    throwaway_ranks(3, device=device, group_timeout=20).run(guidance_on_some_ranks, device)


class Wrapped(dist.ProcessGroup):
    """As fault-tolerance libraries make them: no store, no backend, and a few collectives."""

    def __init__(self, inner):
        super().__init__(inner.rank(), inner.size())
        self.inner = inner

    def getBackendName(self):
        return "wrapped-gloo"

    def allgather(self, *arguments):
        return self.inner.allgather(*arguments)

    def allreduce(self, *arguments):
        return self.inner.allreduce(*arguments)

    def alltoall_base(self, *arguments):
        return self.inner.alltoall_base(*arguments)

    def broadcast(self, *arguments):
        return self.inner.broadcast(*arguments)


@quick_watcher
def on_a_wrapped_group(world, case):
    group = Wrapped(world)
    x = torch.full((2, 3), 1.0 + group.rank(), requires_grad=True)
    sw.all_gather(x, 0, group).square().sum().backward()
    torch.testing.assert_close(x.grad, 2 * group.size() * x)

    def step():
        with sw.fail_together(group):
            if group.rank() == 1:
                raise ZeroDivisionError("injected")
            sw.all_reduce(torch.ones(3), group, check=False)

    return outcome(step), run_on_rank(group, case)


@pytest.mark.parametrize("setting", ["native", "python"])
def test_a_group_written_in_python(ranks, setting):
    case = Case((4, 3))
    outcomes, results = zip(*ranks(2).run(on_a_wrapped_group, case, backend=setting), strict=True)
    assert_failed_together({1: ZeroDivisionError}, outcomes)
    assert_matches(case, results)


def listening(world):
    del os.environ["GLOO_SOCKET_IFNAME"]
    create = dist.ProcessGroupGloo.create_device
    with mock.patch.object(dist.ProcessGroupGloo, "create_device", wraps=create) as made:
        agree(world, "op", {})
    return made.call_args.kwargs


def test_on_one_machine_headers_stay_on_loopback(throwaway_ranks):
    assert throwaway_ranks(2).run(listening) == [{"hostname": "127.0.0.1"}] * 2


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 64, 100])
def test_a_round_takes_the_logarithm_of_the_ranks(size):
    slots = [side_group._Slots(rank, size, 1) for rank in range(size)]
    for rank, own in enumerate(slots):
        own.buffer[0] = rank
    hops = len(slots[0].sends)
    for hop in range(hops):
        for rank, own in enumerate(slots):
            (sent,), peer, _ = own.sends[hop]
            (received,), source, _ = slots[peer].receives[hop]
            assert (source, received.shape) == (rank, sent.shape)
            received.copy_(sent)
    assert 2**hops < 2 * size
    assert {own.in_rank_order() for own in slots} == {bytes(range(size))}


def unwaited_at_the_end(world):
    """The host runs ahead, so a program may destroy its group while a transfer is in flight."""
    group = dist.new_group()
    sent = torch.full((2**22,), 1.0 + world.rank(), device="cuda")
    received = sent.new_empty(2 * len(sent))
    transfer = transport.all_gather(group, received, sent)
    transfer.wait()
    dist.destroy_process_group(group)
    del group, transfer
    expect(received.double().mean() == 1.5, "the transfer was cut off")


@pytest.mark.gpu
def test_destroying_a_group_ends_its_transfers_first(cuda_ranks):
    cuda_ranks(2).run(unwaited_at_the_end)
