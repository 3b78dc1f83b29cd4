"""`sw.scan` and its recurrences, against token-by-token loops in one process."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from seqweave.ranks import transport
from seqweave.recurrent import prefix, segments
from seqweave_ops import decays

LENGTH = 13
ORDER = sw.Order((3, 1, 0, 4, 2, 1, 2), (2, 1, 2, 0, 2, 1, 1))
LAYOUTS = [
    {"sizes": (5, 4, 4)},
    {"sizes": (1, 0, 12)},
    {"sizes": (0, 13, 0)},
    {"order": "zigzag"},
    {"order": ORDER},
]
DOCUMENTS = [None, [0, 1, 2, 3, 7, 8, 11, 13], [0, 5, 5, 9, 13], [[0, 1, 12, 13], [0, 6, 13]]]


def moving_average(x, decay, resumes):
    """The manual's example."""
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(decay[:, t] * states[-1] + x[:, t])
    out, decays = torch.stack(states, 1), decay.cumprod(1)

    def finish(before):
        return out if before is None else out + decays * before[:, None]

    return sw.recurrent.Summary(out[:, -1], decays[:, -1], finish)


def delta_kernel(q, k, v, g, beta, initial_state, output_final_state):
    state, out = initial_state, []
    if state is None:
        state = v.new_zeros(len(v), v.shape[2], k.shape[-1], v.shape[-1])
    for t in range(v.shape[1]):
        state, key = state * g[:, t, ..., None], k[:, t, :, None]
        state = state + key.mT * beta[:, t, :, None, None] * (v[:, t, :, None] - key @ state)
        out.append((q[:, t, :, None] @ state).squeeze(2))
    return torch.stack(out, 1), state


def packing_delta_kernel(*qkv, g, beta, initial_state, output_final_state, cu_seqlens=None):
    if cu_seqlens is None:
        return delta_kernel(*qkv, g, beta, initial_state, True)
    assert len(g) == 1 and initial_state is None
    documents = zip(*(x.split(cu_seqlens.diff().tolist(), 1) for x in (*qkv, g, beta)), strict=True)
    outs, states = zip(*(delta_kernel(*x, None, True) for x in documents), strict=True)
    return torch.cat(outs, 1), torch.cat(states) if output_final_state else None


def mamba1_kernel(x, dt, A, B, C):
    state, out = 0, []
    for t in range(x.shape[-1]):
        step = dt[..., t, None]
        state = state * (step * A).exp() + step * x[..., t, None] * B[:, None, :, t]
        out.append((state * C[:, None, :, t]).sum(-1))
    return torch.stack(out, -1)


def mamba2_kernel(x, dt, A, B, C, return_final_states):
    B, C = (y.repeat_interleave(x.shape[2] // y.shape[2], 2)[..., None, :] for y in (B, C))
    state, out = 0, []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = state * (step * A[:, None, None]).exp() + step * x[:, t, ..., None] * B[:, t]
        out.append((state * C[:, t]).sum(-1))
    return torch.stack(out, 1), state


def case(name, length=LENGTH):
    """The recurrence, its whole inputs, and its parameters."""
    torch.manual_seed(0)

    def draw(*shape):
        return torch.rand(shape, dtype=torch.float64).requires_grad_()

    def tokens(*shapes):
        return [draw(2, length, *shape) for shape in shapes]

    if name == "moving_average":
        return moving_average, tokens([3], [3]), []
    if name.startswith("delta_rule"):
        inputs = tokens([2, 4], [2, 3], [2, 3], [2, 3], [2])
        return (
            partial(
                sw.recurrent.delta_rule, packing_delta_kernel if "packing" in name else delta_kernel
            ),
            inputs,
            [],
        )
    if name == "convolution":
        weight = draw(2, 3, 5)

        def convolve(x):
            return F.conv1d(F.pad(x.mT, (4, 0)), weight).mT.sin()

        return partial(sw.recurrent.convolution, convolve, 4), tokens([3]), [weight]
    if name == "mamba1":
        A, kernel, inputs = draw(3, 2), mamba1_kernel, tokens([3], [3], [2], [2])
    else:
        A, kernel, inputs = draw(4), mamba2_kernel, tokens([4, 3], [4], [2, 5], [2, 5])
    recurrence = getattr(sw.recurrent, name)

    def with_decay(*run, resumes, lengths=(), continues=True):
        return recurrence(kernel, -A / 8, *run, resumes, lengths, continues)

    return with_decay, inputs, [A]


def one_process(recurrence, inputs, documents):
    """A run that starts a document is the kernel's own output."""
    documents = documents or [0, LENGTH]
    rows = []
    for i, edges in enumerate(documents if isinstance(documents[0], list) else [documents] * 2):
        runs = ([x[i : i + 1, a:b] for x in inputs] for a, b in pairwise(edges) if a < b)
        rows.append(torch.cat([recurrence(*run, resumes=False).finish(None) for run in runs], 1))
    return torch.cat(rows)


def assert_exact(group, name, layout, documents, wrap=lambda f: f, trained=slice(None)):
    recurrence, inputs, parameters = case(name)
    leaves = [*inputs, *parameters][trained]
    for x in *inputs, *parameters:
        x.requires_grad_(any(x is leaf for leaf in leaves))
    expected = one_process(recurrence, inputs, documents)
    own = [sw.shard(x, 1, group, **layout) for x in inputs]
    order = layout.get("order")
    out = wrap(partial(sw.scan, recurrence, group=group, cu_seqlens=documents, order=order))(own)
    torch.testing.assert_close(out, sw.shard(expected, 1, group, **layout))
    ours = torch.autograd.grad(out.square().sum(), leaves)
    theirs = torch.autograd.grad(expected.square().sum(), leaves)
    torch.testing.assert_close([sw.all_reduce(x, group) for x in ours], list(theirs))


def _exact(group, name):
    with mock.patch.object(decays, "TWIN_TOKENS", 3):
        for documents in DOCUMENTS:
            assert_exact(None, name, {}, documents)
            for layout in LAYOUTS:
                assert_exact(group, name, layout, documents)


@pytest.mark.parametrize(
    "name",
    ["moving_average", "convolution", "delta_rule", "delta_rule, packing", "mamba1", "mamba2"],
)
def test_outputs_and_gradients(ranks, name):
    ranks(3).run(_exact, name)


def _checkpointed(group):
    def wrap(function):
        return partial(checkpoint, function, use_reentrant=False)

    for layout in LAYOUTS:
        assert_exact(group, "mamba1", layout, None, wrap)
        assert_exact(group, "delta_rule", layout, None, wrap, trained=slice(1, 2))  # only queries


def test_every_rank_reruns_the_exchange_under_checkpointing(ranks):
    ranks(3).run(_checkpointed)


def _sent_elements(group):
    counts = []
    for length in 12, 120:
        recurrence, inputs, _ = case("delta_rule", length)
        with mock.patch.object(transport, "all_to_all", wraps=transport.all_to_all) as exchange:
            sw.scan(recurrence, [sw.shard(x, 1, group) for x in inputs], group)
        counts.append(sum(call.args[2].numel() for call in exchange.call_args_list))
    return counts


def test_what_a_rank_sends_does_not_grow_with_the_length(ranks):
    state = 2 * 2 * 3 * 4
    assert ranks(3).run(_sent_elements) == [[2 * state] * 2, [state] * 2, [0, 0]]


def _long_chains(group):
    order = sw.Order([1] * LENGTH, [n * n % 3 for n in range(LENGTH)])
    for name in "moving_average", "delta_rule", "convolution":
        for documents in None, [0, 7, 13]:
            assert_exact(group, name, {"order": order}, documents)


def test_a_state_that_changes_rank_at_every_token(ranks):
    ranks(3).run(_long_chains)


def held_by_a_middle_rank(size):
    """The exchanges of a backward, the largest buffer in any, and what autograd keeps."""
    links = segments.links_of(segments.cut((4,) * size, None, None, True), None)
    group = SimpleNamespace(rank=lambda: size // 2, size=lambda: size)
    chain = prefix.Chain(links, torch.Size([3, 5]), torch.Size([3, 3]), True, group, None)
    buffers, kept = [], []

    def exchange(_, recv, send, *counts):
        buffers.append(max(recv.numel(), send.numel()))
        return SimpleNamespace(wait=recv.zero_)

    with mock.patch.object(transport, "all_to_all", exchange):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            arrived = prefix.carried(chain, torch.ones(24, requires_grad=True))
        buffers.clear()
        arrived.sum().backward()
    return len(buffers), max(buffers), sum(x.numel() for x in kept)


def test_memory_does_not_grow_with_the_ranks():
    assert [held_by_a_middle_rank(n) for n in (8, 64, 512)] == [(n, 24, 39) for n in (4, 7, 10)]


@pytest.mark.parametrize("name", ["convolution", "delta_rule, packing", "mamba1"])
def test_one_kernel_call_takes_all_documents(name):
    recurrence, inputs, _ = case(name)
    if name == "mamba1":
        recurrence = partial(sw.recurrent.mamba1, mamba1_kernel, -torch.ones(3, 2))
    kernel, *bound = recurrence.args
    counted = mock.create_autospec(kernel, side_effect=kernel)
    sw.scan(partial(recurrence.func, counted, *bound), inputs, None, cu_seqlens=range(LENGTH + 1))
    assert counted.call_count == 1


def _channels_that_never_forget(group):
    _, inputs, _ = case("mamba1")
    recurrence = partial(
        sw.recurrent.mamba1, mamba1_kernel, torch.tensor([[-1, 0], [0.1, -1]] * 2)[:3]
    )
    out = sw.scan(
        recurrence, [sw.shard(x, 1, group) for x in inputs], group, cu_seqlens=DOCUMENTS[1]
    )
    expected = one_process(recurrence, inputs, DOCUMENTS[1])
    torch.testing.assert_close(out, sw.shard(expected, 1, group), rtol=1e-5, atol=1e-5)


def test_mamba1_keeps_documents_apart_whatever_its_decay(ranks):
    ranks(3).run(_channels_that_never_forget)


def _narrower_states(group):
    def kernel(*args, **kwargs):
        out, state = delta_kernel(*args, **kwargs)
        return out, state.float()

    recurrence, inputs = partial(sw.recurrent.delta_rule, kernel), case("delta_rule")[1]
    out = sw.scan(recurrence, [sw.shard(x, 1, group) for x in inputs], group)
    expected = sw.shard(one_process(recurrence, inputs, None), 1, group)
    torch.testing.assert_close(out, expected, rtol=1e-5, atol=1e-5)


def test_a_kernel_whose_states_are_narrower_than_its_inputs(ranks):
    ranks(3).run(_narrower_states)


def _other_derivatives(group):
    for name in "moving_average", "delta_rule", "mamba1":
        recurrence, inputs, _ = case(name)
        found = []
        for peers in group, None:
            out = sw.scan(recurrence, [sw.shard(x, 1, peers) for x in inputs], peers)
            grads = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
            again = torch.autograd.grad(sum(x.square().sum() for x in grads), inputs)
            found.append([sw.all_reduce(x, peers) for x in again])
        torch.testing.assert_close(*found)
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x.detach(), x.detach().cos()) for x in inputs]
            out = sw.scan(recurrence, [sw.shard(x, 1, group) for x in duals], group)
            expected = forward_ad.unpack_dual(sw.scan(recurrence, duals, None)).tangent
            torch.testing.assert_close(forward_ad.unpack_dual(out)[1], sw.shard(expected, 1, group))


def test_second_and_forward_derivatives(ranks):
    ranks(3).run(_other_derivatives)


def _bad_calls(group):
    x, is_first = torch.rand(2, 4, 3), group.rank() == 0
    for inputs, options, reason in (
        ([x, x[:, :3] if is_first else x], {}, "on rank 0: the inputs must all be"),
        (x, {}, "list or tuple of tensors"),
        ([x, x.double() if is_first else x], {}, "disagree on the inputs"),
        ([x, x.clone().requires_grad_(is_first)], {}, "disagree on which inputs need gradients"),
        ([x, x], {"cu_seqlens": [0, 3 + is_first, 12]}, "disagree on cu_seqlens"),
        ([x, x], {"cu_seqlens": [0, 4]}, "whole sequence's 12 tokens"),
        ([x, x], {"cu_seqlens": [[0, 12]] * 3}, "there are 2 samples"),
        ([x[:, : 1 + 3 * is_first]] * 2, {"order": "zigzag"}, "in this order the ranks hold"),
    ):
        with pytest.raises(ValueError, match=reason):
            sw.scan(moving_average, inputs, group, **options)
    assert_exact(group, "moving_average", {}, None)  # The group is still usable.


def test_bad_calls_raise_on_every_rank(ranks):
    ranks(3).run(_bad_calls)
