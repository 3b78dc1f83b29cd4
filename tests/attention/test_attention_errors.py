"""Bad input and lost ranks give every rank an error, and nothing leaks."""

import contextlib
import functools
import gc
import os
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.utils.flop_counter import FlopCounterMode

import seqweave as sw
from attention_cases import Case, assert_matches, dense_attention, run_on_rank

GOOD = Case((3, 4))


def qkv(tokens=3, heads=4, width=8, batch=1, **options):
    return dict.fromkeys("qkv", torch.ones(batch, tokens, heads, width, **options))


def rope(*shape, **options):
    table = torch.ones(shape)
    return {"qk_transform": sw.NormRope(**{"cos": table, "sin": table} | options)}


def norm(weight, **options):
    return {"qk_transform": sw.NormRope(weight, **options)}


# What rank 1 alone passes, and the message that both must get.
ON_ONE_RANK = [
    (qkv(heads=2), "query heads: 4 on rank 0, but 2 on rank 1"),
    (qkv(heads=8, width=4), "head width: 8 on rank 0, but 4 on rank 1"),
    (qkv(batch=2), "batch size: 1 on rank 0, but 2 on rank 1"),
    (qkv(dtype=torch.float16), "dtype: torch.float32 on rank 0, but torch.float16 on rank 1"),
    (qkv(requires_grad=True), "which inputs need gradients"),
    (qkv(dtype=torch.int32), "on rank 1: q, k and v must share one of"),
    ({"k": torch.ones(1, 3, 4, 8).half()}, "on rank 1: q, k and v must share one of"),
    ({"q": torch.ones(3, 4, 8)}, "on rank 1: q, k and v must be [B, s, H, D]"),
    ({"q": torch.ones(1, 3, 6, 8)}, "H a multiple of Hkv"),
    ({"q": None}, "on rank 1: q must be a tensor"),
    (
        {"attn_mask": torch.eye(6).to_sparse()},
        "on rank 1: attn_mask must be a tensor that is",
    ),
    ({"is_causal": True}, "is_causal: False on rank 0, but True on rank 1"),
    ({"scale": 0.5}, "scale: None on rank 0, but 0.5 on rank 1"),
    ({"scale": "big"}, "on rank 1:"),
    ({"scale": torch.ones((), requires_grad=True)}, "scale gets no gradient"),
    ({"softcap": 30}, "softcap: None on rank 0, but 30.0 on rank 1"),
    ({"softcap": 0.0}, "on rank 1: softcap must be positive and finite"),
    ({"softcap": float("inf")}, "on rank 1: softcap must be positive and finite"),
    ({"softcap": torch.ones((), requires_grad=True)}, "softcap gets no gradient"),
    ({"dropout_p": torch.ones(2)}, "on rank 1:"),
    ({"kernel": 3}, "kernel must be a Kernel, a callable or one of"),
    ({"chunks": np.int64(3)}, "chunks: 'auto' on rank 0, but 3 on rank 1"),
    ({"chunks": 2}, "chunks: 'auto' on rank 0, but 2 on rank 1"),
    ({"chunks": 0}, "on rank 1: chunks must be"),
    ({"dropout_p": 1.5}, "on rank 1: dropout_p must be between"),
    ({"window": 4}, "on rank 1: window must be a pair"),
    ({"window": (-2, 0)}, "on rank 1: window must be"),
    ({"sizes": [3, 5]}, "on rank 1: sizes[1] is 5, but q has 3"),
    ({"replicated": (2, 2)}, "is more than the 3 tokens"),
    ({"cu_seqlens": [1, 6]}, "cu_seqlens must start at 0"),
    ({"sinks": torch.ones(2)}, "one float for each of the 4 heads"),
    ({"attn_mask": torch.ones(6, 6, dtype=torch.long)}, "attn_mask must be bool"),
    ({"wire_dtype": torch.int8}, "wire_dtype must be one of"),
    ({"kernel": "fastest"}, "kernel must be a Kernel, a callable or one of"),
    ({"kernel": dense_attention}, "ranks disagree on kernel"),
    ({"qk_transform": rope}, "on rank 1: qk_transform must be a NormRope, got function"),
    (norm(torch.ones(8)), "'none' on rank 0, but 'norm of q over 8 channels with eps 1e-06'"),
    (rope(3, 2, interleaved=False), "but 'half-split rotation of 4 channels' on rank 1"),
    (norm(torch.ones(16)), "on rank 1: q_weight must be [8] for a norm of each head or [32]"),
    (norm(torch.ones(4, 8)), "on rank 1: q_weight must be [8]"),
    (norm(torch.nn.RMSNorm(8)), "on rank 1: q_weight must be a tensor"),
    (norm(torch.ones(8, device="meta")), "on rank 1: q_weight is on meta"),
    (norm(torch.ones(8), eps=None), "on rank 1: eps must be a number"),
    (rope(6, 4), "on rank 1: cos and sin must be [3, R/2] or [1, 3, R/2]"),
    (rope(3, 8), "R/2 from 1 to 4, got [3, 8]"),
    (rope(2, 3, 4), "got [2, 3, 4]"),
    (rope(3, 4, sin=None), "on rank 1: cos and sin must be given together"),
    (rope(3, 4, cos=torch.ones(3, 4, dtype=torch.cfloat)), "got torch.complex64"),
    (rope(3, 4, sin=torch.ones(3, 4, requires_grad=True)), "gives cos and sin no gradient"),
    (qkv(2) | {"q": qkv()["q"]} | rope(3, 4), "keys cannot have a length of their own"),
]
ON_ALL_RANKS = [
    ({"attn_mask": torch.ones(3, 3, dtype=torch.bool)}, "must broadcast to [1, 4, 6, 6]"),
    ({"cu_seqlens": [0, 3]}, "cu_seqlens ends at 3"),
    (
        {"kernel": dense_attention, "is_causal": True, "scale": 1},
        "does not support is_causal, scale",
    ),
    ({"kernel": dense_attention, "window": (1, 1)}, "'dense_attention' does not support window"),
    ({"kernel": dense_attention, "softcap": 30.0}, "does not support softcap"),
    ({"kernel": dense_attention, "sinks": torch.ones(4)}, "does not support sinks"),
]


def mode(as_op):
    return FlopCounterMode(display=False) if as_op else contextlib.nullcontext()


def messages_then_a_good_call(group, as_op):
    calls = [arguments if group.rank() == 1 else {} for arguments, _ in ON_ONE_RANK]
    messages = []
    for arguments in calls + [arguments for arguments, _ in ON_ALL_RANKS]:
        with pytest.raises(ValueError) as raised, mode(as_op):
            sw.attention(**(qkv() | arguments), group=group)
        messages.append(str(raised.value))
    return messages, run_on_rank(group, GOOD)


@pytest.mark.parametrize("as_op", [False, True])
def test_every_rank_gets_the_same_error_and_the_group_stays_usable(ranks, as_op):
    messages, results = zip(*ranks(2).run(messages_then_a_good_call, as_op), strict=True)
    assert messages[0] == messages[1]
    for message, (_, expected) in zip(messages[0], ON_ONE_RANK + ON_ALL_RANKS, strict=True):
        assert expected in message
    assert_matches(GOOD, results)


def explain_against_attention(group):
    with pytest.raises(ValueError, match="explain on rank 0, but attention on rank 1"):
        (sw.attention if group.rank() else sw.explain)(**qkv(), group=group)
    return run_on_rank(group, GOOD)


def test_explain_does_not_pair_with_a_call(ranks):
    assert_matches(GOOD, ranks(2).run(explain_against_attention))


def with_a_dtensor(group):
    inputs = qkv()
    distributed = DTensor.from_local(inputs["q"], DeviceMesh.from_group(group, "cpu"))
    inputs["q"] = distributed if group.rank() else inputs["q"]
    with pytest.raises(ValueError, match=r"on rank 1: q .* a DTensor \(pass its to_local"):
        sw.attention(**inputs, group=group)
    with pytest.raises(ValueError, match=r"on rank 1: expected a dense tensor, not a DTensor"):
        sw.all_gather(inputs["q"], 1, group)


def test_a_dtensor_is_refused_by_name(ranks):
    ranks(2).run(with_a_dtensor)


def backward_of_different_calls(group):
    outs = [sw.attention(**qkv(requires_grad=True), group=group) for _ in range(2)]
    with pytest.raises(ValueError, match="which forward call this is for"):
        outs[group.rank()].sum().backward()


def test_ranks_in_different_backward_calls(ranks):
    ranks(2).run(backward_of_different_calls)


def with_different_partials(group):
    kernel = functools.partial(dense_attention, is_causal=group.rank() == 1)
    with pytest.raises(ValueError, match=r"disagree on kernel.*is_causal=False.*is_causal=True"):
        sw.attention(**qkv(), group=group, kernel=kernel)


def test_ranks_with_different_partials(ranks):
    ranks(2).run(with_different_partials)


@pytest.mark.parametrize("as_op", [False, True])
def test_second_derivatives_raise(as_op):
    inputs = GOOD.local_inputs(0)
    with mode(as_op):
        out = sw.attention(**inputs, group=None)
    (grad,) = torch.autograd.grad(out.sum(), inputs["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        (grad.sum() + inputs["q"].sum()).backward(retain_graph=True)
    if as_op:  # It has only the output's gradient to lead to.
        (grad,) = torch.autograd.grad(out.square().sum(), inputs["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(grad.sum() + inputs["q"].sum(), inputs["q"])


def dying_rank(group, moment):
    def die_at(now):
        if now == moment and group.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def kernel(q, k, v):
        die_at("during forward")
        out = dense_attention(q, k, v)
        out.register_hook(lambda _: die_at("during backward"))
        return out

    start = time.monotonic()
    with pytest.raises(RuntimeError):
        die_at("before")
        out = sw.attention(**qkv(heads=9, requires_grad=True), group=group, kernel=kernel, chunks=3)
        die_at("between")
        out.sum().backward()
    return time.monotonic() - start


@pytest.mark.parametrize("moment", ["before", "during forward", "between", "during backward"])
def test_a_killed_rank_gives_the_others_an_exception(throwaway_ranks, moment):
    pool = throwaway_ranks(3, group_timeout=4)
    first, killed, last = pool.run(dying_rank, moment, keep_failures=True, timeout=40)
    assert isinstance(killed, Exception)
    assert isinstance(first, float) and isinstance(last, float)


def memory_over_changing_lengths(group):
    def live_bytes():
        gc.collect()
        tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_sparse)
        return sum(x.untyped_storage().nbytes() for x in tensors), len(gc.get_objects())

    marks = []
    for call in range(1000):
        inputs = qkv(tokens=1 + (call % 37 if group.rank() else call // 37), requires_grad=True)
        sw.attention(**inputs, group=group, chunks=2).sum().backward()
        if call in (332, 998):
            del inputs
            marks.append(live_bytes())
    return marks


def test_memory_is_flat_over_changing_lengths(ranks):
    for (early_bytes, early_objects), (late_bytes, late_objects) in ranks(2).run(
        memory_over_changing_lengths
    ):
        assert late_bytes <= early_bytes
        assert late_objects < early_objects + 1000


def _orders_as_tensors(group):
    q = torch.randn(1, 4, 2, 8, generator=torch.Generator().manual_seed(group.rank()))
    attend = partial(sw.attention, q, q, q, group, is_causal=True)
    for rows in [[4, 4], [0, 1]], [[1, 4, 3], [0, 1, 0]]:
        mixed = torch.tensor(rows) if group.rank() else sw.Order(*rows)
        assert torch.equal(attend(order=mixed), attend(order=sw.Order(*rows)))
    with pytest.raises(ValueError, match="the order is for 503 tokens"):
        attend(order=torch.tensor([[3, 500], [0, 1]]))
    with pytest.raises(ValueError, match="disagree"):
        attend(order=torch.tensor([[4 + group.rank(), 4 - group.rank()], [0, 1]]))


def test_an_order_in_a_tensor_is_checked_as_any_other(ranks):
    ranks(2).run(_orders_as_tensors)
