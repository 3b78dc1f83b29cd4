"""`halo_pad`: who is sent what, and convolutions split by width."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import seqweave as sw
from collective_cases import MODES, Case, Spy, assert_matches, run_on_rank
from seqweave.collectives.halo_plan import plan_halo
from seqweave_ops import backend


def replay(sizes, padding, mode):
    """Every rank's padded shard of 1, 2, 3, ..., from the plans alone."""
    shards = [shard.tolist() for shard in torch.arange(1, sum(sizes) + 1).split(sizes)]
    plans = [plan_halo(sizes, rank, *padding, mode) for rank in range(len(sizes))]

    def rows(rank, runs):
        return [row for run in runs for row in shards[rank][run.start : run.start + run.length]]

    sent = [iter(rows(rank, plan.outgoing)) for rank, plan in enumerate(plans)]
    for rank, plan in enumerate(plans):
        assert plan.rows_in == [theirs.rows_out[rank] for theirs in plans]
        arrived = [next(sent[giver]) for giver, n in enumerate(plan.rows_in) for _ in range(n)]
        supply, padded = iter(rows(rank, plan.own) + arrived), [None] * (sizes[rank] + sum(padding))
        for run in plan.own + plan.incoming:
            values = [next(supply) for _ in range(run.length)] * (run.width // run.length)
            padded[run.at : run.at + run.width] = values[::-1] if run.flipped else values
        for at in plan.blank:
            padded[at : at + plan.slots[at]] = [0] * plan.slots[at]
        yield padded


@pytest.mark.parametrize("mode", MODES)
def test_every_small_plan(mode):
    for sizes in itertools.product([0, 1, 3], repeat=3):
        widest = {"reflect": sum(sizes) - 1, "circular": sum(sizes)}.get(mode, 4)
        for padding in itertools.product(range(min(widest, 4) + 1), repeat=2):
            if sum(sizes) or mode == "constant":
                case = Case("halo_pad", [], (0, padding), {"mode": mode})
                expected = case.whole(torch.arange(1.0, sum(sizes) + 1).split(sizes))
                assert list(replay(sizes, padding, mode)) == [x.tolist() for x in expected]


def test_five_frames_on_four_ranks_with_a_causal_kernel(ranks):
    shapes = [(1, 2, frames, 2, 2) for frames in (2, 1, 1, 1)]
    cases = [Case("halo_pad", shapes, (2, (2, 0)), {"mode": mode}) for mode in MODES]
    assert_matches(cases, ranks(4).run(run_on_rank, cases, backend="late"))


def rows_sent(group, jobs):
    spy = Spy(backend.transport())
    with backend.use(backend.setting(), spy):
        sw.halo_pad(torch.ones(2), 0, (0, 0), group)
        for padding, mode in jobs:
            sw.halo_pad(torch.ones(2), 0, padding, group, mode=mode)
    return [call[-1] for call in spy.calls]


def test_only_the_ranks_that_need_a_row_get_it(ranks):
    jobs = [((1, 1), "constant"), ((3, 0), "replicate")]
    neighbours, wide = zip(*ranks(4).run(rows_sent, jobs), strict=True)
    assert neighbours == ([0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0])
    assert wide == ([0, 3, 1, 0], [0, 0, 2, 1], [0, 0, 0, 2], [0, 0, 0, 0])
    gathering_the_borders = 4 * 3 * 2
    assert sum(map(sum, neighbours)) <= gathering_the_borders / 3


def ends(group):
    x = torch.tensor([[float("inf"), 2, 3], [4.0, 5, 6]][group.rank()])
    return [sw.halo_pad(x, 0, (1, 1), group, mode=mode).tolist() for mode in MODES[::3]]


def test_an_inf_at_one_end_stays_there(ranks):
    inf = float("inf")
    assert ranks(2).run(ends) == [
        [[0, inf, 2, 3, 4], [6, inf, 2, 3, 4]],
        [[3, 4, 5, 6, 0], [3, 4, 5, 6, inf]],
    ]


def convolve(group, mode, layout):
    """Output and gradients of 3-D convolutions of strides 1, 2, 1, 2, over shards of the width."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Conv3d(2, 2, 3, stride).double() for stride in (1, 2, 1, 2))
    whole = torch.randn(2, 2, 9, 10, 21, dtype=torch.float64).contiguous(memory_format=layout)
    whole.requires_grad_()
    x = whole if group is None else sw.shard(whole, -1, group, multiple_of=4)
    for layer in layers:
        padding = (1, 1) if layer.stride[0] == 1 else (0, 1)
        x = F.pad(x, (*(padding if group is None else (0, 0)), *padding * 2), mode)
        if group is not None:
            x = sw.halo_pad(x.contiguous(memory_format=layout), -1, padding, group, mode=mode)
            assert x.is_contiguous(memory_format=layout)
        x = layer(x).tanh()
    y = x if group is None else sw.all_gather(x, -1, group)
    (y.transpose(1, -1) * torch.arange(2)).square().sum().backward()
    parameters = dict(layers.named_parameters(), input=whole)
    sw.average_grads(parameters, group)
    return y.detach(), [p.grad for p in parameters.values()]


def convolve_on(group, members, jobs):
    subgroup = dist.new_group(members)
    if group.rank() not in members:
        return None
    results = [convolve(subgroup, *job) for job in jobs]
    dist.destroy_process_group(subgroup)
    return results


@pytest.mark.parametrize("members", [[0, 1, 2, 3], [2, 3]])
def test_a_stack_of_convolutions_split_by_width(ranks, members):
    layouts = itertools.cycle([torch.channels_last_3d, torch.contiguous_format])
    jobs = list(zip(MODES, layouts, strict=False))
    expected = [convolve(None, *job) for job in jobs]
    results = ranks(4).run(convolve_on, members, jobs)
    torch.testing.assert_close([results[rank] for rank in members], [expected] * len(members))
