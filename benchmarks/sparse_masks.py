"""Sparse masks of video models, as tables of full blocks."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128


def sliding_tiles(blocks: int, heads: int) -> Tensor:
    """A block is a tile of the video, and sees a box of tiles, which stops at the edges."""
    side = 4 if blocks < 512 else 8
    grid = blocks // side**2, side, side
    places = torch.unravel_index(torch.arange(blocks), grid)
    seen = torch.ones(blocks, blocks, dtype=torch.bool)
    for place, length in zip(places, grid, strict=True):
        width = max(1, length // 2)
        first = (place - width // 2).clamp(0, length - width)[:, None]
        seen &= (first <= place) & (place < first + width)
    return seen[None]


def radial(blocks: int, heads: int) -> Tensor:
    """A frame sees the first, and a band of each other that halves as their distance doubles."""
    size = blocks // 16
    frame, place = torch.arange(blocks) // size, torch.arange(blocks) % size
    distance = (frame[:, None] - frame).abs().clamp(min=1)
    reach = size / 2 ** (distance.log2().floor() + 2)
    is_kept = (reach >= 1) | (distance % 4 == 0)
    return ((((place[:, None] - place).abs() < reach) & is_kept) | (frame == 0))[None]


def random_blocks(blocks: int, heads: int) -> Tensor:
    """Each head has a density of its own, from 5% to 30%."""
    generator = torch.Generator().manual_seed(0)
    densities = 0.05 + 0.25 * torch.rand(heads, generator=generator)
    planes = [torch.rand(blocks, blocks, generator=generator) < x for x in densities]
    return torch.stack(planes) | torch.eye(blocks, dtype=torch.bool)


MASKS: dict[str, Callable[[int, int], Tensor]] = {
    "sliding tiles": sliding_tiles,
    "radial": radial,
    "random blocks": random_blocks,
}


def block_mask(seen: Tensor, for_torch: bool = False) -> BlockMask:
    """Of [heads, row blocks, key blocks]. Torch's own backward needs the lists turned too."""
    counts = seen[None].sum(-1, dtype=torch.int32)
    indices = torch.stack([x.byte().argsort(descending=True, stable=True).int() for x in seen])[
        None
    ]
    lists = torch.zeros_like(counts), torch.zeros_like(indices), counts, indices
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=BLOCK, compute_q_blocks=for_torch)
