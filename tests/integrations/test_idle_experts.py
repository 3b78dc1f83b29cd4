"""FSDP2 with a module for each expert, where a rank's tokens leave some of them idle."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import seqweave as sw
from seqweave.integrations.diffusers import Plan


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        out, choices = torch.zeros_like(x), x[..., 0].round()
        for index, expert in enumerate(self.experts):
            if (chosen := choices == index).any():
                out[chosen] = expert(x[chosen]).tanh() / 10
        return out


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.gain = Experts(), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x + self.mlp(x) * self.gain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer() for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


PLAN = Plan(rowwise=["layers.*.mlp"])


def tokens(*experts):
    x = torch.linspace(-1, 1, 4 * len(experts)).view(1, -1, 4)
    x[0, :, 0] = torch.tensor(experts)
    return x


def sharded(model, mesh, **options):
    for module in *model.layers, model:
        fully_shard(module, mesh=mesh, **options)
    return model


def backward(model, *experts):
    model(tokens(*experts)).float().square().mean().backward()


def assert_same_gradients(model, reference, **tolerance):
    ours = [p.grad if p.grad is None else p.grad.full_tensor() for p in model.parameters()]
    torch.testing.assert_close(ours, [p.grad for p in reference.parameters()], **tolerance)


def _idle_experts(group, order):
    mesh, reference = init_device_mesh("cpu", (2,)), Model()
    model = copy.deepcopy(reference)
    if order == "fully_shard first":
        sw.parallelize(sharded(model, mesh), group, plan=PLAN)
    else:
        sharded(sw.parallelize(model, group, plan=PLAN), mesh)
    # The last expert is idle everywhere, and the later passes add to the first one's gradients.
    for experts in (0, 0, 1, 1), (0, 2, 2, 2), (1, 1, 1, 1):
        for each in model, reference:
            backward(each, *experts)
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("order", ["fully_shard first", "parallelize first"])
def test_gradients_are_one_processs(ranks, order):
    ranks(2).run(_idle_experts, order)


def _accumulated(group):
    mesh, reference = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "sequence")), Model()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(copy.deepcopy(reference), mesh, mp_policy=policy)
    sw.parallelize(model, mesh["sequence"], plan=PLAN)
    batches = [[(0, 0, 1, 1), (1, 1, 0, 0)], [(0, 0, 0, 0), (0, 0, 0, 2)]]
    for postpone in model.set_requires_gradient_sync, model.set_requires_all_reduce:
        for index, samples in enumerate(batches):
            postpone(index == 1)
            backward(model, *samples[mesh["data"].get_local_rank()])
            for sample in samples:
                (reference(tokens(*sample)).square().mean() / 2).backward()
        assert_same_gradients(model, reference, rtol=0.05, atol=1e-3)
        model.zero_grad()
        reference.zero_grad()


def test_accumulation_in_mixed_precision_beside_data_ranks(ranks):
    ranks(4).run(_accumulated)
