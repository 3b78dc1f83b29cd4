"""FlexAttention's masks and score functions, described so that they can travel to the ranks."""

from dataclasses import dataclass

import torch
from torch.nn.attention.flex_attention import BlockMask

import seqweave as sw
from attention_cases import assert_matches, dense_attention, run_all_on_rank


@dataclass(frozen=True)
class Blocks:
    """Random ones, some full, and the others under a mask_mod that reads all four indices."""

    size: tuple = (4, 4)
    density: float = 0.5
    by_sample: bool = False
    by_head: bool = True
    has_full: bool = True
    seed: int = 0

    def kinds(self, batch, heads, rows, keys):
        generator = torch.Generator().manual_seed(self.seed)
        shape = batch if self.by_sample else 1, heads if self.by_head else 1
        shape += -(-rows // self.size[0]), -(-keys // self.size[1])
        scale = torch.rand(1, shape[1], 1, 1, generator=generator) + 0.5
        is_read = torch.rand(shape, generator=generator) < self.density * scale
        return is_read * (1 + (torch.rand(shape, generator=generator) < 0.5 * self.has_full))

    def mask_mod(self, keys, device):
        colours = torch.arange(keys, device=device).expand(8, -1) * 7 % 5
        return lambda b, h, row, key: (colours[b][key] + row + 2 * h + b) % 4 != 0

    def block_mask(self, batch, heads, rows, keys, device="cpu"):
        kinds, lists = self.kinds(batch, heads, rows, keys).to(device), []
        for kind in (1, 2)[: 1 + self.has_full]:
            listed = (kinds == kind).int()
            lists += listed.sum(-1).int(), listed.argsort(dim=-1, descending=True).int()
        return BlockMask.from_kv_blocks(
            *lists,
            BLOCK_SIZE=self.size,
            mask_mod=self.mask_mod(keys, device),
            seq_lengths=(rows, keys),
        )

    def dense(self, batch, heads, rows, keys, device):
        b, h, row, key = grid(batch, heads, rows, keys, device)
        kinds = self.kinds(batch, heads, rows, keys).to(device).expand(batch, heads, -1, -1)
        kinds = kinds[b, h, row // self.size[0], key // self.size[1]]
        return (kinds == 2) | ((kinds == 1) & ((key * 7 % 5 + row + 2 * h + b) % 4 != 0))


def grid(*shape_and_device):
    *shape, device = shape_and_device
    return torch.meshgrid(*(torch.arange(n, device=device) for n in shape), indexing="ij")


def bent(heads, dtype, device):
    """A score_mod that is not linear, and reads a table and all four indices."""
    slopes = torch.linspace(0.01, 0.1, heads, dtype=dtype, device=device)
    return lambda score, b, h, row, key: score.sin() * 2 - slopes[h] * (row - key + b).abs()


def with_flex(q, k, v, group, sparse=None, bends=False, lengths=None, **options):
    if sparse is not None:
        options["block_mask"] = sparse.block_mask(q.shape[0], q.shape[2], *lengths, q.device)
    if bends:
        dtype = torch.promote_types(q.dtype, torch.float32)
        options["score_mod"] = bent(q.shape[2], dtype, q.device)
    return sw.attention(q, k, v, group, **options)


def written_out(q, k, v, sparse=None, bends=False, softcap=None, scale=None, **options):
    """The definition. What changes the scores becomes a bias that depends on them."""
    shape = q.shape[0], q.shape[2], q.shape[1], k.shape[1], q.device
    keys = k.repeat_interleave(q.shape[2] // k.shape[2], dim=2)
    plain = torch.einsum("bihd,bjhd->bhij", q, keys) * (scale or q.shape[3] ** -0.5)
    scores = plain if softcap is None else softcap * (plain / softcap).tanh()
    if bends:
        scores = bent(q.shape[2], q.dtype, q.device)(scores, *grid(*shape))
    bias = scores - plain
    if sparse is not None:
        bias = bias.masked_fill(~sparse.dense(*shape), -torch.inf)
    return dense_attention(q, k, v, attn_mask=bias, scale=scale, **options)


def with_lengths(case):
    extra = sum(case.options.get("replicated", (0, 0)))
    return case.but(lengths=(sum(case.sizes) + extra, sum(case.key_sizes or case.sizes) + extra))


def check_flex(pool, *cases, backend="native", tolerance=1e-9, attend=with_flex):
    cases = list(map(with_lengths, cases))
    by_rank = pool.run(run_all_on_rank, cases, attend, backend=backend, timeout=300)
    for case, results in zip(cases, zip(*by_rank, strict=True), strict=True):
        assert_matches(case, results, tolerance, written_out)
