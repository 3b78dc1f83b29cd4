from functools import partial
from unittest import mock

import pytest
import torch

from dropin_cases import check_map, check_one_loss, draw, interleaved_pair, leaf, same
from seqweave.dropin import mochi


def with_group(group, check, *args):
    with mock.patch.object(mochi, "_group", None):
        mochi.set_cp_group(group, list(range(group.size())), group.rank())
        check(group, *args)


def tokens_reference(shards, heads):
    whole = torch.cat(shards, 1)
    return whole.unflatten(2, (3, heads, -1)).movedim(2, 0).tensor_split(len(shards), 3)


def heads_reference(shards):
    return torch.cat(shards, 2).flatten(2).tensor_split(len(shards), 1)


def exchanges(group, passed=None):
    size = group.size()
    heads = 2 * size
    for batch, tokens in (2, 5), (1, 2 * size), (2, 1):
        shards = draw(0, batch, tokens, 3 * heads * 4).tensor_split(size, 1)
        collect = partial(mochi.all_to_all_collect_tokens, num_heads=heads, group=passed)
        check_map(group, collect, shards, partial(tokens_reference, heads=heads))
        shards = [draw(rank, batch, 2, tokens, 4).transpose(1, 2) for rank in range(size)]
        check_map(
            group, partial(mochi.all_to_all_collect_heads, group=passed), shards, heads_reference
        )
        shards = draw(1, tokens, 3).tensor_split(size)
        check_one_loss(group, partial(mochi.all_gather, group=passed), shards, torch.cat)


@pytest.mark.parametrize(
    ("size", "backend"), [(1, "native"), (2, "native"), (2, "late"), (3, "python"), (4, "mixed")]
)
def test_uneven_shards_and_second_derivatives(ranks, size, backend):
    ranks(size).run(with_group, exchanges, backend=backend)


def passed_subgroup(_):
    exchanges(interleaved_pair(), interleaved_pair())


def test_a_passed_subgroup_is_used_with_its_own_size(ranks):
    ranks(4).run(with_group, passed_subgroup)


def round_trip(group, dtypes):
    for dtype in dtypes:
        whole = draw(0, 2, 5, 3 * 4 * 3, dtype=dtype)
        qkv = mochi.CollectTokens.apply(mochi.local_shard(whole, 1), group, 4)
        assert torch.equal(qkv, tokens_reference(whole.tensor_split(2, 1), 4)[group.rank()])
        values = mochi.CollectHeads.apply(qkv[2], group)
        assert torch.equal(values, mochi.local_shard(whole[..., 24:], 1))
        joined = mochi.AllGatherIntoTensorFunction.apply(values.transpose(0, 1), None, group)
        assert torch.equal(joined, whole[..., 24:].transpose(0, 1))


def test_the_functions_take_any_dtype(ranks):
    dtypes = torch.bfloat16, torch.int16, torch.bool, torch.complex64, torch.float8_e4m3fn
    ranks(2).run(with_group, round_trip, dtypes)


def compiled(group):
    def layer(x):
        q, k, v = mochi.all_to_all_collect_tokens(x, 2)
        return mochi.all_gather(mochi.all_to_all_collect_heads(q * k + v).transpose(0, 1))

    def reference(shards):
        return heads_reference([q * k + v for q, k, v in tokens_reference(shards, 2)])

    shards = [leaf(x) for x in draw(0, 2, 5, 12).tensor_split(2, 1)]
    x = leaf(shards[group.rank()])
    output = torch.compile(layer, backend="aot_eager")(x)
    expected = torch.cat(reference(shards), 1).transpose(0, 1)
    same(output, expected)
    output.square().sum().backward()
    expected.square().sum().backward()
    same(x.grad, shards[group.rank()].grad)


def test_under_torch_compile(ranks):
    ranks(2).run(with_group, compiled)


def state(group):
    rank = group.rank()
    with mock.patch.object(mochi, "_group", None):
        for ranks in [1, 0], [0, 1, 2], [5, 6]:
            with pytest.raises(AssertionError):
                mochi.set_cp_group(group, ranks, rank)
            assert not mochi.is_cp_active()
        mochi.set_cp_group(group, [0, 1], rank)
        assert mochi.is_cp_active() and mochi.get_cp_group() is group
        assert mochi.get_cp_rank_size() == (rank, 2)
        assert mochi.local_shard(torch.arange(5).view(1, 1, 5)).tolist() == [
            [[[0, 1, 2], [3, 4]][rank]]
        ]
        with pytest.raises(RuntimeError, match="already"):
            mochi.set_cp_group(group, [0, 1], rank)


def test_a_failed_set_cp_group_leaves_no_state(ranks):
    ranks(2).run(state)


def errors(group):
    rank = group.rank()
    with pytest.raises(AssertionError, match="3 heads"):
        mochi.all_to_all_collect_tokens(torch.zeros(1, 2, 18), 3)
    with pytest.raises((ValueError, AssertionError)[rank], match="3 heads"):
        mochi.all_to_all_collect_tokens(torch.zeros(1, 2, 18), 2 + rank)
    with pytest.raises(ValueError, match="must be"):
        mochi.all_to_all_collect_tokens(torch.zeros(1, 2, 12 + rank), 2)
    with pytest.raises(ValueError, match="disagree on shape"):
        mochi.all_to_all_collect_heads(torch.zeros(1, 4 + rank, 1, 2))
    with pytest.raises(ValueError, match="must be"):
        mochi.all_to_all_collect_heads(torch.zeros((1, 4, 1, 2)[rank:]))
    with pytest.raises(ValueError, match="disagree on dtype"):
        mochi.all_gather(torch.zeros(2, dtype=(torch.float16, torch.bfloat16)[rank]))
    round_trip(group, [torch.float32])


def test_bad_input_raises_on_every_rank(ranks):
    ranks(2).run(with_group, errors)


def test_with_no_group_the_functions_only_reshape():
    assert mochi.get_cp_rank_size() == (0, 1) and not mochi.is_cp_active()
    with pytest.raises(RuntimeError, match="not initialized"):
        mochi.get_cp_group()
    x = draw(0, 2, 5, 24)
    assert mochi.local_shard(x) is x and mochi.all_gather(x) is x
    same(mochi.all_to_all_collect_tokens(x, 2), x.view(2, 5, 3, 2, 4).permute(2, 0, 1, 3, 4))
    transposed = draw(1, 2, 3, 5, 4).transpose(1, 2)
    same(mochi.all_to_all_collect_heads(transposed), transposed.reshape(2, 5, 12))


def local_shards(group):
    # With 4 tokens on 3 ranks, `chunk` would leave the last rank out.
    x, own = torch.arange(4), [[0, 1], [2], [3]][group.rank()]
    assert mochi.local_shard(x.view(1, 1, 4)).tolist() == [[own]]
    assert mochi.local_shard(x, 0).tolist() == own


def test_local_shard_gives_the_first_ranks_the_spare_tokens(ranks):
    ranks(3).run(with_group, local_shards)


def gradient_of_a_gather(group):
    x, upstream = torch.ones(2, requires_grad=True), torch.ones(4)
    mochi.all_gather(x).backward(upstream)
    x.grad.zero_()
    assert upstream.tolist() == [1] * 4


def test_a_gathers_gradient_shares_no_memory_with_the_whole(ranks):
    ranks(2).run(with_group, gradient_of_a_gather)
