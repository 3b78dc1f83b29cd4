import importlib
import sys
import types
from functools import partial

import pytest
import torch

from dropin_cases import check_one_loss, draw, interleaved_pair, leaf, same
from seqweave.dropin import cosmos


def splits_and_joins(group):
    rank, size = group.rank(), group.size()
    for dim in 1, -2, -1:
        whole = leaf(draw(0, 2, 6, 6).transpose(1, 2))
        block = cosmos.split_inputs_cp(whole, dim, group)
        same(block, whole.chunk(size, dim)[rank])
        assert block.is_contiguous() and block._base is None
        block.sum().backward()
        assert [part.unique().item() for part in whole.grad.chunk(size, dim)] == [
            r == rank for r in range(size)
        ]
        shards = draw(1, 2, 5, 2).tensor_split(size, dim)
        joined = cosmos.cat_outputs_cp(leaf(shards[rank]), dim, group)
        assert not joined.requires_grad
        same(joined, torch.cat(shards, dim))
        join = partial(cosmos.cat_outputs_cp_with_grad, seq_dim=dim, cp_group=group)
        check_one_loss(group, join, shards, partial(torch.cat, dim=dim))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_splits_and_uneven_joins(ranks, size):
    ranks(size).run(splits_and_joins)


def broadcasts(world):
    group = interleaved_pair()
    lowest, highest = world.rank() % 2, world.rank() % 2 + 2
    image = draw(lowest, 2, 3, 4, 2, dtype=torch.float32)
    for source in image.transpose(0, 2), image.contiguous(memory_format=torch.channels_last):
        for placeholder in torch.zeros(7, dtype=torch.int8), torch.zeros_like(source), None:
            given = source if world.rank() == highest else placeholder
            received = cosmos.robust_broadcast(given, highest, group)
            same(received, source)
            assert (received is given) == (world.rank() == highest)
            given = source if world.rank() == lowest else placeholder
            same(cosmos.broadcast(given, group), source)
            same(cosmos.broadcast_split_tensor(given, -1, group), source.chunk(2, -1)[group.rank()])
    for item, other in ("text", None), (None, image), ({"fps": [24]}, "other"), (None, None):
        assert cosmos.broadcast(other if group.rank() else item, group) == item
    assert cosmos.broadcast_split_tensor(image if group.rank() else None, 0, group) is None


def test_broadcasts_take_any_layout_and_any_placeholder(ranks):
    ranks(4).run(broadcasts)


def errors(group):
    with pytest.raises(AssertionError, match="cannot divide"):
        cosmos.split_inputs_cp(torch.ones(3), 0, group)
    with pytest.raises(ValueError, match="number of dimensions"):
        cosmos.robust_broadcast(torch.ones([2] * (1 + group.rank())), 0, group, True)
    with pytest.raises(ValueError, match="global rank"):
        cosmos.robust_broadcast(torch.ones(2), 2 * group.rank(), group)
    return cosmos.robust_broadcast(torch.ones(1 + group.rank()), 1, group, True).tolist()


def test_bad_input_raises_on_every_rank(ranks):
    assert ranks(2).run(errors) == [[1, 1]] * 2


def test_with_no_group_items_pass_through():
    x = torch.ones(3)
    assert cosmos.broadcast(x) is x and cosmos.broadcast_split_tensor(x, 0) is x
    assert cosmos.broadcast_split_tensor(None, 0) is None


@pytest.mark.parametrize(
    ("shape", "cp_size", "views", "expected"),
    [
        ((24, 88, 160), 8, 1, (3, 88, 160)),
        ((24, 88, 160), 16, 1, (3, 44, 160)),
        ((1, 88, 160), 4, 1, (1, 22, 160)),
        ((21, 60, 104), 6, 1, (7, 30, 104)),
        ((24, 8, 8), 4, 3, (2, 8, 8)),
        ((2, 5, 4), 2, 1, (1, 5, 4)),
    ],
)
def test_find_split(shape, cp_size, views, expected):
    result = cosmos.find_split(torch.Size([1, 16, *shape]), cp_size, view_factor=views)
    assert isinstance(result, torch.Size) and result == expected


@pytest.mark.parametrize(("shape", "cp_size"), [((21, 60, 104), 4), ((1, 5, 4), 2), ((1, 1, 8), 4)])
def test_find_split_refuses_what_does_not_divide(shape, cp_size):
    with pytest.raises(ValueError, match="width is never split"):
        cosmos.find_split((1, 16, *shape), cp_size)


def test_find_split_refuses_views_that_do_not_divide():
    with pytest.raises(AssertionError, match="views"):
        cosmos.find_split((1, 16, 8, 8, 8), 2, view_factor=3)


def test_megatron_is_told_the_factor_on_frames(monkeypatch):
    state = types.ModuleType("parallel_state")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "megatron.core", types.ModuleType("core"))
        patch.setitem(sys.modules, "megatron.core.parallel_state", state)
        assert importlib.reload(cosmos).USE_MEGATRON is True
        cosmos.find_split((1, 16, 24, 88, 160), 16)
        assert state.cp_size_t == 8
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "megatron", None)
        assert importlib.reload(cosmos).USE_MEGATRON is False
