"""A transformer block with its tokens split over ranks, checked against one process.

python examples/demo.py
torchrun --nproc-per-node 8 examples/demo.py
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import seqweave as sw
from seqweave import launch
from seqweave_ops.backend import transport_name

TOKENS, HEADS, HEAD_DIM = 2047, 6, 64  # The tokens do not divide by the ranks, and need not.
WIDTH = HEADS * HEAD_DIM
TOLERANCE = 1e-4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(2)
        if group is None:  # The reference: plain PyTorch on the whole sequence.
            q, k, v = (t.transpose(1, 2) for t in (q, k, v))
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            mixed = mixed.transpose(1, 2)
        else:  # Every other layer treats tokens one by one, so only this line knows of ranks.
            mixed = sw.attention(q, k, v, group, is_causal=True)
        x = x + self.project(mixed.flatten(2))
        return x + self.mlp(x)


def train_step(block: Block, x: Tensor, group: dist.ProcessGroup | None) -> list[Tensor]:
    """The output, the input's gradient and the parameters' gradients."""
    x = x.detach().requires_grad_()
    out = block(x, group)
    x_grad, *grads = torch.autograd.grad(out.square().sum() / TOKENS, [x, *block.parameters()])
    flat = torch.cat([grad.flatten() for grad in grads])
    if group is not None:  # The loss is a sum over tokens, so the ranks' gradients add up.
        dist.all_reduce(flat, group=group)
    return [out.detach(), x_grad, flat]


def milliseconds(step: Callable[[], list[Tensor]]) -> float:
    samples = []
    for _ in range(3):
        start = time.perf_counter()
        step()[-1][0].item()  # Waits for a GPU.
        samples.append(time.perf_counter() - start)
    return 1e3 * statistics.median(samples)


def on_rank(group: dist.ProcessGroup, device: torch.device) -> tuple[list[float], str]:
    torch.manual_seed(0)  # The same weights and sequence on every rank.
    block, x = Block().to(device), torch.randn(1, TOKENS, WIDTH).to(device)
    sizes = sw.shard_sizes(TOKENS, group.size())

    def shard(whole: Tensor) -> Tensor:
        return whole.split(sizes, dim=1)[group.rank()]

    out, x_grad, grads = train_step(block, x, None)
    pairs = zip(train_step(block, shard(x), group), (shard(out), shard(x_grad), grads), strict=True)
    errors = [float((got - expected).abs().max() / expected.abs().max()) for got, expected in pairs]
    split = milliseconds(lambda: train_step(block, shard(x), group))
    whole = milliseconds(lambda: train_step(block, x, None))
    return errors, (
        f"{TOKENS} tokens as {list(sizes)} on {device.type}, {transport_name()} backend\n"
        f"forward and backward: {split:.1f} ms on {group.size()} ranks, {whole:.1f} ms on one"
    )


def main() -> None:
    errors, summaries = zip(*launch.run(on_rank, 2), strict=True)
    worst = torch.tensor(errors).amax(0)
    if launch.is_leader():
        print(summaries[0])
        names = "output", "input gradient", "parameter gradients"
        for name, error in zip(names, worst, strict=True):
            print(f"relative error against one process, {name}: {error:.1e}")
    if not worst.max() <= TOLERANCE:
        sys.exit(f"mismatch: the error is above {TOLERANCE}")


if __name__ == "__main__":
    main()
