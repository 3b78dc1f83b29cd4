"""`global_mean` and `average_grads` give one device's gradients."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import seqweave as sw
from collective_cases import Spy
from seqweave.collectives import gradients, sum_grads
from seqweave_ops import backend

LABELS = torch.tensor([0, 2, -100, 1, 1, -100, -100])  # The last of three ranks has none.


def loss_and_grads(group, use_ddp=False):
    torch.manual_seed(0)
    model, x = nn.Linear(2, 3).double(), torch.randn(7, 2).double()
    if group is None:
        loss = F.cross_entropy(model(x), LABELS)
    else:
        forward = DistributedDataParallel(model, process_group=group) if use_ddp else model
        logits, labels = forward(sw.shard(x, 0, group)), sw.shard(LABELS, 0, group)
        total = F.cross_entropy(logits, labels, reduction="sum")
        loss = sw.global_mean(total, (labels >= 0).sum(), group)
    loss.backward()
    if not use_ddp:
        sw.average_grads(model, group)
    return loss.detach(), model.weight.grad, model.bias.grad


@pytest.mark.parametrize("use_ddp", [False, True])
def test_a_masked_loss_on_uneven_shards(ranks, use_ddp):
    torch.testing.assert_close(ranks(3).run(loss_and_grads, use_ddp), [loss_and_grads(None)] * 3)


def means(group):
    x = torch.ones(3, requires_grad=True)
    nothing = sw.global_mean(x[:0].sum() + 0 * x.sum(), 0, group)
    nothing.backward()
    assert nothing == 0 and x.grad.tolist() == [0, 0, 0]
    large = sw.global_mean(torch.tensor(60000.0).half(), 120000, group)
    assert large == 0.5 and large.dtype == torch.float16
    assert sw.global_mean(torch.tensor(3), 4, group, check=False) == 0.75
    fine = torch.tensor(1 + 2.0**-40, dtype=torch.float64)  # float32 would round it to 1
    assert sw.global_mean(fine, 1, group) == fine
    by_class = sw.global_mean(torch.tensor([1.0, 0.0]), torch.tensor([0.25, 0]), group)
    assert by_class.tolist() == [4, 0]


def test_global_mean_at_its_edges(ranks):
    means(None)
    ranks(2).run(means)


def assorted_parameters(rank):
    shapes = {"a": (2, 3), "b": (3,), "empty": (0,), "large": (5, 8), "scalar": (), "some": (2,)}
    parameters = {name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
    parameters["half"] = nn.Parameter(torch.zeros(2).bfloat16())
    parameters["large, transposed on rank 1"] = nn.Parameter(
        torch.zeros(8, 5).T if rank else torch.zeros(5, 8)
    )
    for p in parameters.values():
        p.grad = torch.zeros_like(p).copy_(torch.arange(p.numel()).view(p.shape) * (2 * rank + 1))
    if rank == 0:
        parameters["some"].grad = None
    parameters["tied"] = parameters["large"]
    parameters["unused"] = nn.Parameter(torch.zeros(2))
    parameters[f"frozen {rank}"] = nn.Parameter(torch.zeros(2), requires_grad=False)
    return dict(reversed(parameters.items())) if rank else parameters


def reduced(group, reduce, factor, bucket_bytes):
    parameters, spy = assorted_parameters(group.rank()), Spy(backend.transport())
    limits = mock.patch.multiple(gradients, _ALONE_BYTES=100, _BUCKET_BYTES=bucket_bytes)
    with backend.use(backend.setting(), spy), limits:
        reduce(parameters, group)
    for name, p in parameters.items():
        if name == "unused" or not p.requires_grad:
            assert p.grad is None
        else:
            expected = torch.arange(p.numel()).view(p.shape) * (3 if name == "some" else 4) * factor
            assert torch.equal(p.grad, expected.to(p.dtype)), name
    return len(spy.calls)


def test_gradients_are_coalesced_and_none_counts_as_zero(ranks):
    assert ranks(2).run(reduced, sw.average_grads, 0.5, 1000, backend="late") == [4, 4]
    assert ranks(2).run(reduced, sum_grads, 1, 30, backend="mixed") == [5, 5]


def refused(group):
    rank = group.rank()
    with pytest.raises(ValueError, match=r"parameter bias: .* on rank 0, but not given on rank 1"):
        sw.average_grads(nn.Linear(2, 2, bias=rank == 0), group)
    with pytest.raises(ValueError, match=r"parameter weight: \(\[3, 2\].*but \(\[2, 3\]"):
        sw.average_grads(nn.Linear(2 + rank, 3 - rank, bias=False), group)
    table = nn.Embedding(2, 2, sparse=rank == 1)
    table(torch.tensor([0])).sum().backward()
    with pytest.raises(ValueError, match="on rank 1: the gradient of weight is sparse"):
        sw.average_grads(table, group)


def test_ranks_with_different_parameters_are_refused(ranks):
    ranks(2).run(refused)
