"""`broadcast`."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import seqweave as sw
from collective_cases import Spy
from seqweave.collectives import broadcasting
from seqweave_ops import backend
from values import expect

Pair = namedtuple("Pair", "first second")


@dataclass
class Conditioning:
    text: torch.Tensor


def tensors(device):
    values = torch.arange(24.0, device=device).view(1, 2, 3, 4)
    return [
        values.transpose(1, 3),
        values.contiguous(memory_format=torch.channels_last),
        values[0, 0, 0, ::2].expand(3, 2),
        values.to(torch.float8_e4m3fn),
        (values * 1j).conj(),
        values > 3,
        values[:0],
        values.sum().short(),
        values.cpu(),
        torch.nn.Parameter(values),
    ]


def nests(group, src, device="cpu"):
    is_source = group is None or group.rank() == src
    for x in tensors(device):
        got = sw.broadcast(x if is_source else torch.ones(7), group, src=src)
        assert got.is_contiguous() and not got.requires_grad
        torch.testing.assert_close(got, x.detach(), rtol=0, atol=0)
    shared = torch.ones(2, device=device, requires_grad=True) * 2
    item = OrderedDict(
        all=tensors(device),
        pair=Pair(shared, Conditioning(shared)),
        rest=(None, "café", {1, 2}),
        generator=torch.Generator().manual_seed(5),
        sparse=torch.eye(2).to_sparse(),
    )
    got = sw.broadcast(item if is_source else None, group, src=src)
    assert type(got) is OrderedDict and got["rest"] == item["rest"]
    torch.testing.assert_close(got["all"], item["all"], rtol=0, atol=0)
    assert got["pair"].first is got["pair"].second.text and not got["pair"].first.requires_grad
    assert got["generator"].initial_seed() == 5
    assert torch.equal(got["sparse"].to_dense(), torch.eye(2))
    assert sw.broadcast(None if is_source else shared, group, src=src) is None

    own = torch.full((3, 2), float(is_source), device=device, requires_grad=True).T
    got = sw.broadcast(own, group, src=src, check=False)
    assert not got.requires_grad
    expect(got.tolist() == [[1] * 3] * 2 and (own == is_source).all())


@pytest.mark.parametrize("transport", ["mixed", "late"])
def test_tensors_and_nests(ranks, transport):
    ranks(3).run(nests, 1, backend=transport)


def test_no_process_group():
    nests(None, 0)


@pytest.mark.gpu
def test_tensors_land_on_the_receivers_device(cuda_ranks):
    cuda_ranks(2).run(nests, 1, "cuda")


def routes(group):
    spy = Spy(backend.transport())
    with backend.use(backend.setting(), spy):
        with mock.patch.object(broadcasting, "_carries_cpu_tensors", return_value=False):
            nests(group, 0)
        beside_nccl = len(spy.calls)
        sw.broadcast({"a": [torch.ones(5)]}, group)
    return beside_nccl, [call[1].numel() for call in spy.calls[beside_nccl:]]


def test_tensors_travel_as_tensors_and_cpu_ones_go_round_nccl(ranks):
    assert ranks(2).run(routes) == [(1, [5])] * 2  # The 1 is the call with check=False.


def refused_by_the_transport(group):
    with pytest.raises(ValueError, match="src must be a rank of the group"):
        backend.transport().broadcast(group, torch.ones(2), 2)
    with pytest.raises(ValueError, match="must be contiguous"):
        backend.transport().broadcast(group, torch.ones(2, 2).T, 0)


def test_both_transports_check_their_arguments(ranks):
    ranks(2).run(refused_by_the_transport, backend="mixed")


def only_rank_0_has_it():
    if torch.distributed.get_rank():
        raise ImportError("no such class")


class Unloadable:
    def __reduce__(self):
        return only_rank_0_has_it, ()


def unloadable(group):
    with pytest.raises(ValueError, match="on rank 1: ImportError: no such class"):
        sw.broadcast(Unloadable(), group)
    return sw.broadcast(group.rank(), group, src=1)


def test_an_item_that_one_rank_cannot_load_raises_on_all(ranks):
    assert ranks(2).run(unloadable) == [1, 1]
