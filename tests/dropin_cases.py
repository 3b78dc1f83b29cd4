"""What the drop-ins' tests share. They assert on the ranks, where every rank can draw all data."""

import functools

import torch
import torch.distributed as dist


def draw(seed, *shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator, dtype=torch.float64) * 3).to(dtype)


def leaf(x):
    return x.detach().clone().requires_grad_()


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True)


@functools.cache
def interleaved_pair():
    """This rank's group, of {0, 2} and {1, 3}."""
    return dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]


def check_map(group, function, inputs, reference):
    """`function` on this rank's input against `reference`, which maps all inputs to all outputs.

    Values, and first and second derivatives of the sum of the ranks' losses.
    """
    rank = group.rank()
    x, inputs = leaf(inputs[rank]), [leaf(x) for x in inputs]
    output, outputs = function(x), reference(inputs)
    same(output, outputs[rank])

    def loss(y, rank):
        return (y.sin() * draw(90 + rank, *y.shape)).sum()

    (grad,) = torch.autograd.grad(loss(output, rank), x, create_graph=True)
    total = sum(loss(y, r) for r, y in enumerate(outputs))
    grads = torch.autograd.grad(total, inputs, create_graph=True)
    same(grad, grads[rank])
    loss(grad, rank).backward()
    sum(loss(g, r) for r, g in enumerate(grads)).backward()
    same(x.grad, inputs[rank].grad)


def check_mean_gradients(group, inputs, split, whole):
    """`split` and `whole` both map the whole `inputs` to a whole output, and only `split` shards.

    Every rank computes the same loss, so the mean of the ranks' gradients is one process's.
    """
    ours, theirs = [leaf(x) for x in inputs], [leaf(x) for x in inputs]
    output, expected = split(*ours), whole(*theirs)
    same(output, expected)
    for each in output, expected:
        (each * draw(90, *each.shape)).sum().backward()
    for x, reference in zip(ours, theirs, strict=True):
        dist.all_reduce(x.grad, group=group)
        same(x.grad / group.size(), reference.grad)


def check_one_loss(group, function, inputs, reference):
    """As `check_map`, where every rank gets `reference(inputs)` and its one loss counts once."""
    rank = group.rank()
    x, inputs = leaf(inputs[rank]), [leaf(x) for x in inputs]
    output, expected = function(x), reference(inputs)
    same(output, expected)
    (grad,) = torch.autograd.grad(output.cumsum(0).cumsum(-1).sin().sum(), x, create_graph=True)
    loss = expected.cumsum(0).cumsum(-1).sin().sum()
    grads = torch.autograd.grad(loss, inputs, create_graph=True)
    same(grad, grads[rank])
    grad.square().sum().backward()
    sum(g.square().sum() for g in grads).backward()
    same(x.grad, inputs[rank].grad)
