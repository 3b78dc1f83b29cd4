"""The error that each `wire_dtype` adds to the output and the gradients, on normal inputs."""

import torch
import torch.distributed as dist

import seqweave as sw
from seqweave import launch

SHARD = 1, 1024, 8, 64
WIRES = torch.float16, torch.bfloat16, torch.float8_e4m3fn


def errors(group: dist.ProcessGroup, device: torch.device) -> list[list[float]]:
    torch.manual_seed(group.rank())
    *inputs, grad = (torch.randn(SHARD, device=device, requires_grad=True) for _ in range(4))

    def results(wire_dtype: torch.dtype | None) -> list[torch.Tensor]:
        q, k, v = inputs
        # With one chunk every row is narrowed, a rank's own too.
        out = sw.attention(q, k, v, group, wire_dtype=wire_dtype, chunks=1)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    exact = results(None)
    return [
        [float((a - b).norm() / b.norm()) for a, b in zip(results(wire), exact, strict=True)]
        for wire in WIRES
    ]


def main() -> None:
    rows = launch.run(errors, 2)[0]
    if launch.is_leader():
        print("| `wire_dtype` | Output | dq | dk | dv |\n|---|---|---|---|---|")
        for wire, row in zip(WIRES, rows, strict=True):
            print(f"| `{wire}` | {' | '.join(f'{error:.1e}' for error in row)} |")


if __name__ == "__main__":
    main()
