"""`attention` on fake tensors, as memory estimators and tracers run it."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import seqweave as sw


def shapes_and_bytes_kept(group):
    kept = []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
    with FakeTensorMode(), keeping:
        shapes = (2, 64, 4, 8), (2, 64, 2, 8), (2, 64, 2, 16), (4,)
        q, k, v, sinks = inputs = [torch.empty(shape, requires_grad=True) for shape in shapes]
        out = sw.attention(q, k, v, group, is_causal=True, sinks=sinks, dropout_p=0.1)
        grads = torch.autograd.grad(out, inputs, torch.empty_like(out))
        assert out.shape == (2, 64, 4, 16) and tuple(x.shape for x in grads) == shapes
        with torch.no_grad():
            assert sw.attention(q, k, v, group, window=(3, 0)).shape == out.shape
        return sum(x.nbytes for x in kept) / sum(x.nbytes for x in (q, k, v, out))


def test_fake_tensors_give_shapes_and_the_memory_kept(ranks):
    for share in shapes_and_bytes_kept(None), *ranks(2).run(shapes_and_bytes_kept):
        assert 1 <= share < 1.1


def traced_once_for_all_lengths(group):
    def attend(x):
        sizes = [x.shape[1] - 1] * group.size()
        return sw.attention(x, x, x, group, sizes=sizes, replicated=(1, 0), check=False)

    graph = make_fx(attend, tracing_mode="symbolic")(torch.randn(1, 5, 2, 8))
    return [(graph(x), attend(x)) for x in (torch.randn(1, n, 2, 8) for n in (5, 7))]


def test_sizes_may_be_symbols(ranks):
    for results in ranks(2).run(traced_once_for_all_lengths):
        torch.testing.assert_close(*zip(*results, strict=True))
