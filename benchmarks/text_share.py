"""Count the share of Flux's matrix products that one rank of 8 computes, with its long text.

The model has Flux's 57 blocks at an eighth of each width. Attention, which is divided evenly, is
left out of the count.
"""

import argparse

import diffusers
import torch
from torch.utils.flop_counter import FlopCounterMode

import seqweave as sw
from benchmarks.echoes import among_echoes
from benchmarks.report import verdict
from benchmarks.suites import Target


@torch.no_grad()
def products(model: torch.nn.Module, image: int, text: int, device: str) -> int:
    with torch.device(device):
        inputs = torch.zeros(1, image, 8), torch.zeros(1, text, 512), torch.zeros(1, 96)
        places = torch.zeros(1), torch.zeros(image, 3), torch.zeros(text, 3)
    with FlopCounterMode(display=False) as counter:
        model(*inputs, *places)
    counts = counter.get_flop_counts()["Global"]
    return counts.get(torch.ops.aten.mm, 0) + counts[torch.ops.aten.addmm]


def flux() -> torch.nn.Module:
    widths = {"in_channels": 8, "joint_attention_dim": 512, "pooled_projection_dim": 96}
    return diffusers.FluxTransformer2DModel(
        attention_head_dim=16, axes_dims_rope=(4, 6, 6), **widths
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--image", type=int, default=4096, help="tokens")
    parser.add_argument("--text", type=int, default=512, help="tokens")
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # What the fake backend receives may be any bits.
    with torch.device("meta"):
        whole = products(flux(), args.image, args.text, "meta")
    with among_echoes() as group:
        own = products(sw.parallelize(flux(), group, chunks=1), args.image, args.text, "cpu")
    print(verdict(Target("a rank's share", own / whole, 0.135)))


if __name__ == "__main__":
    main()
