"""Train a small language model on 2 data x 2 sequence ranks, and compare with one process.

python examples/train.py --wrap fsdp
torchrun --nproc-per-node 4 examples/train.py --wrap ddp
"""

import argparse
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from seqweave import launch

VOCABULARY, WIDTH, HEADS, TOKENS, STEPS = 50, 48, 3, 37, 3
IGNORED = -100
Group = dist.ProcessGroup | None


class Block(nn.Module):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + checkpoint(self.attend, x, use_reentrant=False)

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).unbind(2)
        return self.out(sw.attention(q, k, v, self.group, is_causal=True).flatten(2))


def make_model(group: Group, device: torch.device) -> nn.Sequential:
    torch.manual_seed(0)
    layers = (
        nn.Embedding(VOCABULARY, WIDTH),
        Block(group),
        Block(group),
        nn.Linear(WIDTH, VOCABULARY),
    )
    return nn.Sequential(*layers).to(device, torch.float64)


def train(
    model: nn.Module, device: torch.device, data: Group, sequence: Group, world: Group
) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(STEPS):
        generator = torch.Generator().manual_seed(step)
        text = torch.randint(VOCABULARY, (4, TOKENS + 1), generator=generator).to(device)
        # Shift and mask the labels while the sequence is still whole.
        tokens, labels = text[:, :-1], text[:, 1:].clone()
        labels[:2, :25] = labels[2:, :6] = IGNORED
        tokens, labels = (sw.shard(sw.shard(x, 0, data), 1, sequence) for x in (tokens, labels))

        total = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), reduction="sum")
        sw.global_mean(total, (labels != IGNORED).sum(), world).backward()
        optimizer.step()
        optimizer.zero_grad()


def weight_error(world: dist.ProcessGroup, device: torch.device, wrap: str) -> float:
    mesh = init_device_mesh(
        device.type, (2, world.size() // 2), mesh_dim_names=("data", "sequence")
    )
    data, sequence = mesh.get_group("data"), mesh.get_group("sequence")
    model = make_model(sequence, device)
    # Both wrappers span all ranks, so gradients are averaged over data and sequence together.
    if wrap == "ddp":
        train(DistributedDataParallel(model), device, data, sequence, world)
    else:
        for module in *model[1:3], model:
            fully_shard(module, mesh=init_device_mesh(device.type, (world.size(),)))
        train(model, device, data, sequence, world)

    alone = make_model(None, device)
    train(alone, device, None, None, None)
    weights = (w.full_tensor() if isinstance(w, DTensor) else w for w in model.parameters())
    pairs = zip(weights, alone.parameters(), strict=True)
    return torch.stack([(ours - theirs).abs().max() for ours, theirs in pairs]).max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--wrap", choices=["ddp", "fsdp"], default="fsdp")
    errors = launch.run(weight_error, 4, parser.parse_args().wrap)
    if launch.is_leader():
        print(f"after {STEPS} steps, weights differ from one process's by {max(errors):.1e}")
    sys.exit(0 if all(error < 1e-9 for error in errors) else 1)


if __name__ == "__main__":
    main()
