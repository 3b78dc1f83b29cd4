"""One seed gives one result, whatever the link and whether or not gradients are recorded."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import seqweave as sw
from seqweave.attention import probe


def with_own_dropout(q, k, v):
    return F.dropout(v, 0.5)


def on_links(world, options):
    outs = []
    for rate in 1e5, 3e7, 1e11:
        group = dist.new_group()
        machine = probe.TYPICAL_CPU._replace(link=rate)
        torch.manual_seed(0)
        q = torch.ones(1, 384, 8, 32)
        with mock.patch.object(probe, "_measure", return_value=machine):
            outs.append(sw.attention(q, q, q, group, **options))
        dist.destroy_process_group(group)
    return outs, torch.rand(())


@pytest.mark.parametrize("options", [{"dropout_p": 0.1}, {"kernel": with_own_dropout}])
def test_dropout_does_not_follow_the_link(ranks, options):
    (outs, next_draw), (others, their_next_draw) = ranks(2).run(on_links, options)
    assert all(torch.equal(out, outs[0]) for out in outs)
    assert not torch.equal(outs[0][:, :, :4], outs[0][:, :, 4:]), "the ranks drew one mask"
    assert not torch.equal(outs[0], others[0])
    assert next_draw == their_next_draw


def next_draw_after_a_callable(group, heads, kernel):
    torch.manual_seed(0)
    q = torch.ones(1, 3 + group.rank(), heads, 8)
    sw.attention(q, q, q, group, kernel=kernel)
    return float(torch.rand(()))


def values(q, k, v):
    return v


def test_a_callable_leaves_the_generators_in_step(ranks):
    assert len(set(ranks(2).run(next_draw_after_a_callable, 1, with_own_dropout))) == 1
    untouched = float(torch.rand((), generator=torch.Generator().manual_seed(0)))
    assert ranks(2).run(next_draw_after_a_callable, 2, values) == [untouched] * 2


def same_bits_with_and_without_gradients(group, tokens, heads, learned):
    q, k, v = torch.randn(3, 1, tokens, heads, 32, generator=torch.Generator().manual_seed(0))
    mask = torch.linspace(0, 1, 2 * tokens) if learned else None
    torch.use_deterministic_algorithms(True)
    try:
        plain = sw.attention(q, k, v, group, attn_mask=mask)
        (mask if learned else q).requires_grad_()
        return torch.equal(plain, sw.attention(q, k, v, group, attn_mask=mask))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("shape", [(256, 4, False), (512, 8, False), (700, 3, False), (9, 2, True)])
def test_deterministic_mode(ranks, shape):
    assert ranks(2).run(same_bits_with_and_without_gradients, *shape) == [True, True]


def test_dropout_with_a_learned_key_bias_and_documents_does_not_follow_grad_mode():
    q, bias = torch.randn(1, 24, 2, 8), torch.randn(1, 2, 1, 24, requires_grad=True)
    outs = []
    for records in True, False:
        torch.manual_seed(0)
        with torch.set_grad_enabled(records):
            options = {"attn_mask": bias, "cu_seqlens": [0, 8, 16, 24], "dropout_p": 0.3}
            outs.append(sw.attention(q, q, q, None, **options))
    assert torch.equal(*outs)
