"""The collectives under torch.compile and activation checkpointing."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import seqweave as sw
from collective_cases import Case, Spy, assert_matches, derivatives, run_on_rank
from seqweave.ranks.agreement import round_number
from seqweave_ops import backend

UNEVEN, EVEN = [(2, 3, 5), (2, 2, 5)], [(2, 3, 5)] * 2
CASES = [
    Case("all_gather", UNEVEN, (-2,)),
    Case("all_gather_async", [(2, 3), (2, 0)], (1,), {"sizes": [3, 0], "check": False}),
    Case("reduce_scatter", EVEN, (1,)),
    Case("all_to_all", UNEVEN, (2, 1)),
    Case("all_to_all_async", EVEN, (2, 1), {"scatter_sizes": (1, 4), "check": False}),
    Case("halo_pad", UNEVEN, (1, (4, 1)), {"mode": "reflect"}),
    Case("halo_pad", [(1, 2, 3, 3), (1, 2, 3, 2)], (3, (1, 2)), {"mode": "constant", "value": 2.5}),
    Case("all_reduce", EVEN, options={"op": "mean"}),
    Case("all_reduce", EVEN, options={"op": "max"}),
    Case("shard", EVEN, (1,)),
]


def compiled(case):
    torch.compiler.reset()
    return torch.compile(case.call, fullgraph=True, backend="aot_eager")


def test_each_in_one_graph(ranks):
    assert_matches(CASES, ranks(2).run(run_on_rank, CASES, compiled, False, backend="late"))


def model(x, group):
    """Independent collectives whose sizes rank them differently on the two ranks."""
    x = x.contiguous(memory_format=torch.channels_last)
    first = sw.halo_pad(x.sin(), 1, (1, 1), group, mode="circular")
    second = sw.all_reduce(x.sum(1).repeat(4, 1, 1), group)
    attended = sw.attention(x, x, x, group)
    heads = sw.all_to_all(attended, 2, 1, group)
    whole = sw.all_gather(x.cos(), 1, group)
    own = sw.shard(sw.broadcast(second, group, check=False), 0, group)
    local = first.square().sum() + second.square().sum() + heads.exp().sum() + own.sum()
    return sw.global_mean(local + whole.square().mean(), x.shape[1], group)


def outcome(function, x, rank, group):
    """Output, gradient and the number of headers, of which the compiler may drop none."""
    before = round_number(group) if group else 0
    results = derivatives(lambda xs: [function(xs[0], group)], [x], [rank], second=False)
    return results, round_number(group) - before if group else 0


def eager_and_compiled(group, compiler, lengths, **options):
    torch.compiler.reset()
    counters.clear()
    rank = 0 if group is None else group.rank()
    fast = torch.compile(model, backend=compiler, **options)
    x = torch.ones(1, 3, 2, 4, dtype=torch.float64, requires_grad=True)
    model(x, group)  # Attention's first call on a group has headers of its own.
    for by_rank in lengths:
        torch.manual_seed(rank)
        x = torch.randn(1, by_rank[rank], 2, 4, dtype=torch.float64)
        torch.testing.assert_close(*[outcome(f, x, rank, group) for f in (model, fast)])
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


def test_inductor_keeps_one_order_with_attention(ranks):
    run = functools.partial(eager_and_compiled, fullgraph=True)
    ranks(2).run(run, "inductor", [(9, 2)], timeout=600)


def test_new_lengths_reuse_one_graph(ranks):
    run = functools.partial(eager_and_compiled, dynamic=True)
    ranks(2).run(run, "aot_eager", [(5, 7), (5, 3), (9, 6)])


def test_no_process_group():
    eager_and_compiled(None, "aot_eager", [(3,)], fullgraph=True)


def disagreeing(group):
    x = torch.ones(2 + group.rank(), 2)
    calls = {
        "shard: ranks disagree on shape": lambda: sw.shard(x, 1, group) + 1,
        "all_gather: ranks disagree on shape": lambda: sw.all_gather(x, 1, group),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            torch.compile(call, fullgraph=True, backend="aot_eager")()


def test_compiled_calls_still_compare_their_arguments(ranks):
    ranks(2).run(disagreeing)


def checkpointed(case, keep=None):
    options = {}
    if keep is not None:
        kept = [torch.ops.seqweave.collective.default] if keep else []
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, kept)

    def layer(x, group):
        return case.call(x, group).exp().log()

    return functools.partial(checkpoint, layer, use_reentrant=False, **options)


@pytest.mark.parametrize("keep", [None, False])
def test_checkpointing(ranks, keep):
    wrap = functools.partial(checkpointed, keep=keep)
    assert_matches(CASES, ranks(2).run(run_on_rank, CASES, wrap, keep is None))


def transfers(group, keep):
    spy = Spy(backend.transport())
    with backend.use(backend.setting(), spy):
        run_on_rank(group, CASES[:1], functools.partial(checkpointed, keep=keep), second=False)
    return len(spy.calls)


def test_selective_checkpointing_can_keep_the_result(ranks):
    assert [ranks(2).run(transfers, keep)[0] for keep in (False, True)] == [3, 2]


class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def watched(group):
    with Watcher():
        return run_on_rank(group, CASES)


def test_the_ops_are_twice_differentiable(ranks):
    assert_matches(CASES, ranks(2).run(watched))
