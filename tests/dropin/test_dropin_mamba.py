import pytest
import torch
from torch import nn

from dropin_cases import check_map, check_one_loss, draw, interleaved_pair, same
from seqweave.dropin import mamba
from seqweave.ranks.agreement import share


def raw(group):
    rank, size = group.rank(), group.size()
    inputs = [draw(r, 3, 2 * size).T for r in range(size)]
    expected = {
        mamba.all_gather_raw: torch.cat(inputs),
        mamba.reduce_scatter_raw: sum(inputs).chunk(size)[rank],
        mamba.all_reduce_raw: sum(inputs),
    }
    for function, result in expected.items():
        output, handle = function(inputs[rank].clone().requires_grad_(), None)
        assert handle is None and not output.requires_grad
        same(output, result)
        output, handle = function(inputs[rank], group, async_op=True)
        handle.wait()
        same(output, result)
    dense = inputs[rank].contiguous()
    assert mamba.all_reduce_raw(dense, group)[0] is dense
    same(dense, sum(inputs))


def differentiable(group):
    size = group.size()
    inputs = [draw(r, 2 * size, 3) for r in range(size)]
    for gather, scatter, reduce in (
        (mamba.all_gather, mamba.reduce_scatter, mamba.all_reduce),
        (mamba.AllGatherFunc.apply, mamba.ReduceScatterFunc.apply, mamba.AllReduceFunc.apply),
    ):
        check_map(group, lambda x, f=gather: f(x, None), inputs, lambda xs: [torch.cat(xs)] * size)
        check_map(group, lambda x, f=scatter: f(x, group), inputs, lambda xs: sum(xs).chunk(size))
        # tanh keeps its result for backward, so a sum made in place would spoil the gradient.
        for act in torch.tanh, lambda x: (x / 4).exp():
            check_one_loss(
                group,
                lambda x, f=reduce, act=act: f(act(x), group),
                inputs,
                lambda xs, act=act: sum(map(act, xs)),
            )


@pytest.mark.parametrize("check", [raw, differentiable])
@pytest.mark.parametrize(("size", "backend"), [(1, "native"), (2, "late"), (3, "mixed")])
def test_collectives(ranks, check, size, backend):
    ranks(size).run(check, backend=backend)


def async_start(group):
    x = torch.full((2,), group.rank() + 1.0)
    results = []
    for function in mamba.all_gather_raw, mamba.reduce_scatter_raw, mamba.all_reduce_raw:
        # Rank 1 starts only after rank 0's call has returned.
        if group.rank() == 1:
            share(group, None)
        output, handle = function(x, group, True)
        if group.rank() == 0:
            assert not handle.is_completed()
            share(group, None)
        handle.wait()
        results.append(output.tolist())
    return results


def test_an_async_call_does_not_wait_for_peers(ranks):
    assert ranks(2).run(async_start) == [[[1, 1, 2, 2], [3], [3, 3]]] * 2


def model_of(flag, values, others=()):
    model = nn.Module()
    for name, value in [*((name, torch.ones(2)) for name in others), *values.items()]:
        model.register_parameter(name, nn.Parameter(value))
        setattr(getattr(model, name), flag, name in values)
    return model


def shared_parameters(world):
    group = interleaved_pair()
    rank, source = world.rank(), world.rank() % 2
    values = {"a": draw(rank, 3, 2).T, "b": draw(rank, 4, dtype=torch.bfloat16)}
    if group.rank():
        values = {"b": values["b"], "a": values["a"].contiguous()}
    model = model_of("_shared_params", values, [f"only_{rank}"])
    mamba.sync_shared_params(model, group)
    same(model.a.data, draw(source, 3, 2).T)
    same(model.b.data, draw(source, 4, dtype=torch.bfloat16))


def test_shared_parameters_come_from_the_groups_first_rank(ranks):
    ranks(4).run(shared_parameters)


def gradients(group):
    rank = group.rank()
    values = {name: torch.zeros(2) for name in ("both", "one", "none")}
    values["wide"] = torch.zeros(2, dtype=torch.float64)
    model = model_of("_sequence_parallel", values, ["local"])
    for name in "both", "wide", "local", *["one"] * rank:
        getattr(model, name).grad = torch.full_like(getattr(model, name), rank + 1)
    mamba.allreduce_sequence_parallel_grad(model, None)
    return {name: p.grad if p.grad is None else p.grad[0] for name, p in model.named_parameters()}


def test_a_missing_gradient_counts_as_zero(ranks):
    for rank, grads in enumerate(ranks(2).run(gradients)):
        assert grads == {"both": 3, "wide": 3, "one": 2, "none": None, "local": rank + 1}


def errors(group):
    rank = group.rank()
    for flag, function in (
        ("_shared_params", mamba.sync_shared_params),
        ("_sequence_parallel", mamba.allreduce_sequence_parallel_grad),
    ):
        for values in {"ab"[rank]: torch.ones(2)}, {"a": torch.ones(2)} if rank else {}:
            with pytest.raises(ValueError, match=f"parameter a flagged {flag}"):
                function(model_of(flag, values), group)
    for function in mamba.reduce_scatter, mamba.reduce_scatter_raw:
        with pytest.raises(AssertionError, match="3 rows"):
            function(torch.ones(3), group)
    with pytest.raises((ValueError, AssertionError)[rank], match="3 rows"):
        mamba.reduce_scatter(torch.ones(2 + rank), group)
    raw(group)


def test_bad_input_raises_on_every_rank(ranks):
    ranks(2).run(errors)


def test_get_dim_for_local_rank():
    assert [mamba.get_dim_for_local_rank(64, 3, rank, 8) for rank in range(3)] == [24, 24, 16]
    assert [mamba.get_dim_for_local_rank(5, 2, rank) for rank in range(2)] == [3, 2]
    with pytest.raises(ValueError, match="not a multiple of 4"):
        mamba.get_dim_for_local_rank(10, 2, 0, 4)
    for rank in -1, 2:
        with pytest.raises(ValueError, match="local_rank"):
            mamba.get_dim_for_local_rank(8, 2, rank)
