"""Bad arguments raise the same ValueError on every rank, and leave the group usable."""

import pytest
import torch

import seqweave as sw


def bad_calls(group):
    rank, x = group.rank(), torch.ones(2, 4)

    def on_1(bad, good):
        return bad if rank == 1 else good

    def crossed_backward():
        leaf = torch.ones(2, requires_grad=True)
        [sw.all_gather(leaf, 0, group) for _ in range(2)][rank].sum().backward()

    def half_a_second_derivative():
        leaf = torch.ones(2, requires_grad=True)
        y = sw.all_reduce(leaf, group)
        torch.autograd.grad(on_1(y * y, y).sum(), leaf, create_graph=True)

    calls = {
        "torch.float32 on rank 0, but torch.float16": lambda: sw.all_gather(
            on_1(x.half(), x), 0, group
        ),
        r"\['any', 4\] on rank 0, but \['any', 2\]": lambda: sw.all_gather(on_1(x.T, x), 0, group),
        "disagree on shape": lambda: sw.all_reduce(on_1(x.T, x), group, op="max"),
        "shard: ranks disagree on shape": lambda: sw.shard(on_1(x[:1], x), 0, group),
        "disagree on op": lambda: sw.all_reduce(x, group, op=on_1("max", "sum")),
        "dimension to cut": lambda: sw.reduce_scatter(x, rank, group),
        "needs a gradient": lambda: sw.all_reduce(x.clone().requires_grad_(rank == 1), group),
        "different seqweave calls": lambda: on_1(sw.all_gather, sw.reduce_scatter)(x, 0, group),
        "on rank 1: .* no dimension 2": lambda: sw.all_gather_async(x, on_1(2, 0), group),
        "on rank 1: expected a dense tensor, not NoneType": lambda: sw.all_to_all(
            on_1(None, x), 0, 1, group
        ),
        "sparse_coo": lambda: sw.all_reduce(on_1(x.to_sparse(), x), group),
        "length of 3, but it holds 2": lambda: sw.all_gather(x, 0, group, sizes=[2, 3]),
        "sizes must be 2 integer": lambda: sw.all_gather(x, 0, group, sizes=[2.0, 2.0]),
        "must add up to 4": lambda: sw.reduce_scatter(x, 1, group, scatter_sizes=[1, 1]),
        "multiple_of must": lambda: sw.shard(x, 1, group, multiple_of=rank),
        "op must be one of": lambda: sw.all_reduce(x, group, op=on_1("avg", "sum")),
        "a mean needs": lambda: sw.all_reduce(x.long(), group, op="mean"),
        "complex64 has no max": lambda: sw.all_reduce(x.cfloat(), group, op="max"),
        "disagree on padding": lambda: sw.halo_pad(x, 0, (rank, 1), group),
        "padding must be 2": lambda: sw.halo_pad(x, 0, (1, -rank), group),
        "mode must be": lambda: sw.halo_pad(x, 0, (1, 1), group, mode=on_1("zeros", "constant")),
        "takes no value": lambda: sw.halo_pad(x, 0, (1, 1), group, mode="reflect", value=1),
        "does not fit": lambda: sw.halo_pad(x.char(), 0, (1, 0), group, value=1000),
        "at least 5, but the ranks hold 4": lambda: sw.halo_pad(
            x, 0, (4, 0), group, mode="reflect"
        ),
        "at least 1": lambda: sw.halo_pad(x[:0], 0, (0, 1), group, mode="replicate"),
        "local_sum must be": lambda: sw.global_mean(on_1(0.0, x.sum()), 1, group),
        "does not broadcast": lambda: sw.global_mean(x.sum(), on_1(x, 1), group),
        "disagree on src": lambda: sw.broadcast(x, group, src=rank),
        "src must be": lambda: sw.broadcast(x, group, src=2),
        "on rank 0: .*pickle": lambda: sw.broadcast([(n for n in "ab")], group),
        "expected a module": lambda: sw.average_grads(on_1([x], {}), group),
        "which forward call": crossed_backward,
        "itself differentiated": half_a_second_derivative,
    }
    messages = []
    for pattern, call in calls.items():
        with pytest.raises(ValueError, match=pattern) as raised:
            call()
        messages.append(str(raised.value))
        assert sw.all_gather(x, [0, -2][rank], group).shape == (4, 4)
    return messages


def test_every_rank_raises_the_same_error(ranks):
    first, second = ranks(2).run(bad_calls)
    assert first == second


def test_one_process_checks_its_arguments_too():
    with pytest.raises(ValueError, match=r"all_gather: .* no dimension 1"):
        sw.all_gather(torch.ones(2), 1, None)
    with pytest.raises(ValueError, match="op must be"):
        sw.all_reduce(torch.ones(2), None, op="avg")
