"""Real ranks on two private networks, with a slow cable between them."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqweave as sw
from benchmarks import link, machines
from seqweave.check.ulysses import sdpa
from seqweave.ranks import meeting

RATE = 4e7  # bit/s
TOKENS, HEADS, KV_HEADS, WIDTH = 1024, 16, 4, 64


def _whole():
    generator = torch.Generator().manual_seed(0)
    counts = HEADS, KV_HEADS, KV_HEADS, HEADS
    return [torch.randn(1, TOKENS, count, WIDTH, generator=generator) for count in counts]


def _received(group):
    dist.barrier(group)
    count = link.bytes_moved(machines.CABLE)
    dist.barrier(group)
    return count


def _train(group, device):
    *inputs, grad = (x.chunk(group.size(), 1)[group.rank()].clone() for x in _whole())
    plan = sw.explain(*(x.requires_grad_() for x in inputs), group)
    start = _received(group)
    out = sw.attention(*inputs, group)
    middle = _received(group)
    grads = torch.autograd.grad(out, inputs, grad)
    crossed = middle - start, _received(group) - middle
    return plan.machine, plan.pipeline, crossed, [out.detach(), *grads]


def test_only_keys_cross_between_machines():
    if obstacle := machines.obstacle():
        pytest.skip(obstacle)
    found, pipelines, crossed, shards = zip(*machines.run(_train, RATE, timeout=120), strict=True)

    (machine,), (pipeline,) = set(found), set(pipelines)
    assert machine.hosts == (0, 0, 1, 1)
    assert machine.far_link < machine.link
    assert pipeline.row_groups == 2

    # Once for a whole machine: the other's keys and values, and then its own keys' gradients.
    keys_and_values = TOKENS // 2 * KV_HEADS * 2 * WIDTH * 4
    for passes in crossed:
        assert all(1 <= count / keys_and_values < 1.15 for count in passes), passes

    *inputs, grad = _whole()
    out = sdpa(*(x.requires_grad_() for x in inputs))
    got = [torch.cat(parts, 1) for parts in zip(*shards, strict=True)]
    torch.testing.assert_close(got, [out, *torch.autograd.grad(out, inputs, grad)])


def _without_a_server(group, device):
    """On a store of files, whose ranks NCCL_SOCKET_IFNAME alone tells where to listen."""
    os.environ["NCCL_SOCKET_IFNAME"] = "absent,cab"
    with mock.patch.object(meeting, "_server_of", return_value=None):
        return int(sw.all_reduce(torch.ones(()), group))


def test_ranks_find_each_other_on_nccls_interface():
    if obstacle := machines.obstacle():
        pytest.skip(obstacle)
    assert machines.run(_without_a_server, RATE, timeout=60) == [4] * 4
