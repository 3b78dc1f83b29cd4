"""`sw.rank_randomness`, and the streams under it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from seqweave.randomness import rank_stream


def test_a_stream_advances_the_caller_only_after_a_draw_that_succeeded():
    before = torch.manual_seed(0).get_state()
    with rank_stream(1):
        pass
    with pytest.raises(KeyboardInterrupt), rank_stream(1, always_advance=True):
        torch.rand(3)
        raise KeyboardInterrupt
    assert torch.equal(torch.get_rng_state(), before)
    with rank_stream(1):
        torch.rand(100)
    after = torch.get_rng_state()
    torch.manual_seed(0)
    with rank_stream(2, always_advance=True):
        pass
    assert torch.equal(torch.get_rng_state(), after) and not torch.equal(after, before)


def test_no_group_draws_as_one_process():
    expected = torch.rand(3, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    with sw.rank_randomness(None):
        assert torch.equal(torch.rand(3), expected)


def _layer(group, x):
    text = torch.linspace(-1, 1, 40).view(1, 5, 1, 8)
    with sw.rank_randomness(group):
        dropped = F.dropout(x, 0.5)
        attended = sw.attention(x, text, text, None, dropout_p=0.5)
    return torch.cat([dropped, attended], -1).sin()


def _own_layer(group):
    layer = partial(_layer, init_device_mesh("cpu", (3,)))
    reruns = [partial(checkpoint, layer, use_reentrant=kind) for kind in (True, False)]
    results = []
    for run in layer, *reruns, torch.compile(layer, backend="aot_eager"):
        torch.manual_seed(0)
        x = torch.ones(1, (6, 6, 0)[group.rank()], 1, 8, requires_grad=True)
        y = run(x)
        y.sum().backward()
        results.append((y.detach(), x.grad, torch.rand(4)))
        torch.testing.assert_close(results[-1], results[0])
    return results[0]


def test_masks_differ_and_ranks_stay_in_step_with_checkpoints_and_an_empty_shard(ranks):
    outputs, _, later = zip(*ranks(3).run(_own_layer), strict=True)
    for first, second in zip(outputs[0].chunk(2, -1), outputs[1].chunk(2, -1), strict=True):
        assert not torch.equal(first, second)
    assert torch.equal(later[0], later[1]) and torch.equal(later[0], later[2])
