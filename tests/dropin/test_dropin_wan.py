"""The Wan 2.2 drop-in, called as Wan's sequence-parallel code calls it."""

from functools import partial

import pytest
import torch

from attention_cases import dense_attention
from dropin_cases import check_map, check_mean_gradients, draw, same
from seqweave.dropin import wan

TOKENS, HEADS = 11, 5


def split(*qkv, **options):
    shards = [torch.chunk(x, wan.get_world_size(), dim=1)[wan.get_rank()] for x in qkv]
    return wan.gather_forward(wan.distributed_attention(*shards, **options), dim=1)


def attention(group):
    wan.init_distributed_group()
    inputs = [draw(seed, 2, TOKENS, HEADS, 8) / 3 for seed in range(3)]
    for lengths in None, [11, 11], [9, 9], [2, 2], [4, 10], [0, 11]:
        seq_lens = lengths and torch.tensor(lengths)
        mask = torch.arange(TOKENS) < torch.tensor(lengths or [TOKENS]).view(-1, 1, 1, 1)
        for window_size, window in ((-1, -1), None), ((2, 1), (2, 1)):
            ours = partial(split, seq_lens=seq_lens, window_size=window_size)
            whole = partial(dense_attention, attn_mask=mask.to(inputs[0].device), window=window)
            check_mean_gradients(group, inputs, ours, whole)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_output_and_gradients_equal_one_process(ranks, size):
    ranks(size).run(attention)


def test_it_computes_in_the_values_dtype_and_returns_the_queries():
    q, v = draw(0, 1, 3, 2, 8), draw(1, 1, 3, 2, 8, dtype=torch.float32)
    output = wan.distributed_attention(q, q, v, [3])
    torch.testing.assert_close(output, dense_attention(q, q, v.double()), atol=1e-4, rtol=1e-4)


def exchanges(group):
    inputs = [draw(rank, 1, 3, 4) for rank in range(2)]
    same(wan.all_gather(inputs[group.rank()]), inputs)
    to_heads = partial(wan.all_to_all, scatter_dim=2, gather_dim=1)
    check_map(group, to_heads, inputs, lambda shards: torch.cat(shards, 1).chunk(2, 2))


def test_exchanges(ranks):
    ranks(2).run(exchanges)


def errors(group):
    x, rank = draw(0, 1, 3, 2, 8), group.rank()
    for seq_lens, message in (
        ([5 + rank], "disagree on seq_lens"),
        ([6] if rank else None, "disagree on seq_lens"),
        ([6] * (1 + rank), "a length for each of 1 samples"),
        ([7], "between 0 and the 6 keys"),
        ([-1], "between 0 and the 6 keys"),
    ):
        with pytest.raises(ValueError, match=message):
            wan.distributed_attention(x, x, x, seq_lens)
    check_mean_gradients(group, [x, x, x], partial(split, seq_lens=[3]), dense_attention)


def test_bad_lengths_raise_on_every_rank(ranks):
    ranks(2).run(errors)
