from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed import ReduceOp

from dropin_cases import check_map, draw, interleaved_pair, leaf, same
from seqweave.dropin import minimax
from seqweave.plan.rows import consecutive
from seqweave_ops import backend

MODES = "constant", "reflect", "replicate", "circular"


def state_of(group, enabled=True):
    return mock.patch.dict(
        minimax.get_parallel_state(),
        sp_enabled=enabled,
        sp_size=group.size(),
        sp_rank=group.rank(),
        sp_process_group=group,
    )


def gathers(group):
    size = group.size()
    inputs = [draw(r, 2, 3) for r in range(size)]
    check_map(
        group,
        lambda x: torch.stack([piece.mul_(2) for piece in minimax.all_gather(x)]),
        inputs,
        lambda xs: [2 * torch.stack(xs)] * size,
    )
    inputs = [draw(r, r + 1, 3 - r) for r in range(size)]
    for piece, expected in zip(
        minimax.all_gather_var_shape(inputs[group.rank()]), inputs, strict=True
    ):
        same(piece, expected)
    check_map(
        group,
        lambda x: torch.cat([piece.sum(0) for piece in minimax.all_gather_var_shape(x, group)]),
        inputs,
        lambda xs: [torch.cat([x.sum(0) for x in xs])] * size,
    )


def reductions(group):
    size = group.size()
    inputs = [draw(r, 3, 4) / 3 for r in range(size)]
    for x in inputs:
        x[0, 0] = 2  # a tie
    inputs[0][1, 1] = 0
    inputs[0] = inputs[0].T.contiguous().T  # Layouts differ between ranks.
    for op, fold in (
        (ReduceOp.SUM, torch.sum),
        (ReduceOp(ReduceOp.SUM), torch.sum),
        (ReduceOp.AVG, torch.mean),
        (ReduceOp.MAX, torch.amax),
        (ReduceOp.MIN, torch.amin),
        (ReduceOp.PRODUCT, torch.prod),
    ):
        reduce = partial(minimax.all_reduce, op=op, group=group)
        check_map(group, reduce, inputs, lambda xs, f=fold: [f(torch.stack(xs), 0)] * size)


def exchanges(group):
    size = group.size()

    def traded(xs, scatter, gather):
        return [
            torch.cat([x.tensor_split(size, scatter)[r] for x in xs], gather) for r in range(size)
        ]

    inputs = [draw(r, 2 * size, 3) for r in range(size)]
    check_map(group, minimax.all_to_all_single, inputs, lambda xs: traded(xs, 0, 0))
    inputs = draw(0, 2, 5, 3, 3).tensor_split(size, 1)
    forth = partial(minimax.all_to_all_4D, group=group)
    check_map(group, forth, inputs, lambda xs: traded(xs, 2, 1))
    assert forth(inputs[group.rank()]).is_contiguous()
    back = partial(minimax.all_to_all_4D, scatter_idx=1, gather_idx=2, group=group)
    check_map(group, back, traded(inputs, 2, 1), lambda xs: traded(xs, 1, 2))


def windows(xs, dim, pad, mode, halo):
    whole = F.pad(torch.cat(xs, dim), pad, mode)
    spans = consecutive([x.shape[dim] for x in xs])
    return [whole.narrow(dim, span.start, len(span) + halo) for span in spans]


def halos(group):
    rank, size = group.rank(), group.size()
    place = {"sp_rank": rank, "sp_size": size, "group": group}
    for index, mode in enumerate(MODES):
        place["async_op"] = index % 2 == 0
        for dim, padding in (-1, 0), (3, 1), (-2, 4):  # 4 is wider than a shard
            pad = (0, 0, padding, padding) if dim == -2 else (padding, padding, 0, 0)
            check_map(
                group,
                partial(minimax.exchange_borders, padding=padding, pad_mode=mode, dim=dim, **place),
                draw(0, 1, 2, 6, 7).tensor_split(size, dim),
                partial(windows, dim=dim, pad=pad, mode=mode, halo=2 * padding),
            )
        for dim, leading in (-1, (1, 2)), (-2, (1, 2, 2)):
            whole = draw(1, *leading, 2 * size + 1, 2 * size + 1)
            pad = (0, 1, 0, 1, 0, 0)[: 2 * len(leading)]
            check_map(
                group,
                partial(minimax.exchange_strides, pad_mode=mode, dim=dim, **place),
                whole.split([2] * (size - 1) + [3], dim),
                partial(windows, dim=dim, pad=pad, mode=mode, halo=1),
            )


@pytest.mark.parametrize("check", [gathers, reductions, exchanges, halos])
@pytest.mark.parametrize(("size", "backend"), [(1, "native"), (2, "python"), (4, "native")])
def test_values_and_derivatives(ranks, check, size, backend):
    ranks(size).run(check, backend=backend)


def borders(group, values, mode):
    shard = torch.tensor(values).chunk(2)[group.rank()].view(1, 1, -1)
    return minimax.exchange_borders(shard, 1, mode, group.rank(), 2, group).flatten().tolist()


def test_circular_borders_of_integers(ranks):
    results = ranks(2).run(borders, [1, 2, 3, 4, 5, 6], "circular")
    assert results == [[6, 1, 2, 3, 4], [3, 4, 5, 6, 1]]


def test_an_inf_stays_at_its_end(ranks):
    results = ranks(2).run(borders, [torch.inf, 2, 3, 4], "constant")
    assert results == [[0, torch.inf, 2, 3], [2, 3, 4, 0]]


def border_receivers(group):
    spy = mock.Mock(wraps=backend.transport())
    with backend.use("python", spy):
        minimax.exchange_borders(torch.ones(1, 1, 4), 1, "constant", group.rank(), 4, group)
    ((name, (*_, send_counts), _),) = spy.mock_calls
    return name, list(send_counts)


def test_borders_go_only_to_neighbours(ranks):
    for rank, sent in enumerate(ranks(4).run(border_receivers)):
        assert sent == ("all_to_all", [int(abs(peer - rank) == 1) for peer in range(4)])


def subsequences(world):
    group, whole = interleaved_pair(), draw(world.rank() % 2, 2, 6, 3)
    assert minimax.get_group_rank(2) == world.rank() % 2
    same(minimax.get_subseq(whole, 2), whole.chunk(2, 1)[world.rank() % 2])
    with state_of(group):
        own = whole.chunk(2, 1)[group.rank()]
        same(minimax.get_subseq(whole), own)
        same(minimax.get_subseq(whole, 2), own)
        for given in (), (2,), (2, group):
            gather = lambda x, given=given: minimax.gather_subseq(x, *given)  # noqa: E731
            check_map(group, gather, whole.chunk(2, 1), lambda xs: [torch.cat(xs, 1)] * 2)
        with pytest.raises(ValueError, match="not divisible"):
            minimax.get_subseq(whole[:, :5])
    with state_of(group, enabled=False):
        assert minimax.get_subseq(whole) is whole and minimax.gather_subseq(whole) is whole


def test_subsequences_follow_the_state_in_interleaved_groups(ranks):
    ranks(4).run(subsequences)


def errors(group):
    rank, x = group.rank(), torch.ones(1, 2, 4, 4)
    odd = torch.ones(1, 1, 4, 3 + rank)
    for message, call in {
        "odd length 3": lambda: minimax.exchange_strides(odd, "constant", rank, 2, group),
        "dim -1 or -2": lambda: minimax.exchange_strides(x, "constant", rank, 2, group, 1),
        "4 or 5 dimensions": lambda: minimax.exchange_strides(x[0], "constant", rank, 2, group),
        "sp_rank, sp_size": lambda: minimax.exchange_borders(x, 1, "constant", 0, 2, group),
        "op must be": lambda: minimax.all_reduce(x, ReduceOp.BAND, group),
        "disagree on shape": lambda: minimax.all_gather(odd),
        "does not divide": lambda: minimax.all_to_all_single(x),
        "disagree on dtype": lambda: minimax.all_to_all_4D(x.long() if rank else x, group=group),
        "sp_size is 4": lambda: minimax.gather_subseq(x, 4),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(AssertionError, match="4D"):
        minimax.all_to_all_4D(x[0], group=group)
    with pytest.raises(RuntimeError, match="scatter_idx"):
        minimax.all_to_all_4D(x, 1, 3, group)
    gathers(group)


def test_bad_input_raises_on_every_rank(ranks):
    ranks(2).run(errors)


def test_before_any_group_exists(monkeypatch):
    monkeypatch.setenv("RANK", "5")
    assert minimax.get_group_rank(3) == 2
    x = leaf(draw(0, 1, 2, 4, 4))
    for function in minimax.get_subseq, minimax.gather_subseq, minimax.all_to_all_4D:
        assert function(x) is x
    same(minimax.exchange_strides(x, "reflect", 0, 1, None), F.pad(x, (0, 1, 0, 1), "reflect"))
