"""The prover, as a plan's `rowwise` uses it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from seqweave.integrations.diffusers import Plan

WIDTH = 4


class Change(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.gate = change, nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return self.change(self, x) + self.gate


class Model(nn.Module):
    def __init__(self, change):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(WIDTH, WIDTH), Change(change))])

    def forward(self, x):
        return checkpoint(self.blocks[0], x, use_reentrant=False)


class CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(1, keepdim=True)


def indices(x):
    return torch.arange(x.shape[1])[:, None]


FLAWED = {
    "the next token": lambda _, x: x + F.pad(x, (0, 0, -1, 1)),
    "eight tokens back": lambda _, x: x + F.pad(x, (0, 0, 8, 0))[:, :-8],
    "the last token alone": lambda _, x: x + (indices(x) == x.shape[1] - 1),
    "a gate of zero on the index": lambda self, x: x + self.gate * indices(x),
    "mixing in backward": lambda _, x: CentredGradient.apply(x),
    "a scale past 40 tokens": lambda _, x: x * (1 + (x.shape[1] > 40)),
    "an index in training": lambda self, x: x + self.training * indices(x),
}


def _rowwise(group, name):
    def step(model, length):
        x = torch.randn(2, length, WIDTH, generator=torch.Generator().manual_seed(1))
        (output := model(x)).square().sum().backward()
        return output

    plan = Plan(rowwise=["blocks.0.1"])
    reference = Model(FLAWED.get(name, lambda _, x: x.sin()))
    model = sw.parallelize(copy.deepcopy(reference), group, plan=plan)
    if name in FLAWED:
        with pytest.raises(ValueError, match="calls Change rowwise, but"):
            step(model.eval(), 8), step(model, 50), step(model.train(), 50)
        return
    torch.testing.assert_close(step(model, 9), step(reference, 9))
    sw.average_grads(model, group)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad))


@pytest.mark.parametrize("name", [*FLAWED, "each token alone"])
def test_rowwise_is_refused_unless_it_is_true(ranks, name):
    ranks(2).run(_rowwise, name)
