"""A repeated call is not checked and planned again, and what is kept for it is never stale."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

import seqweave as sw
from attention_cases import dense_attention
from seqweave.attention import call, probe
from seqweave.attention.kernels.blockwise import Blockwise
from seqweave.attention.options import Options

X = torch.ones(1, 6, 4, 8)
WEIGHT, TABLE, MASK = torch.ones(8), torch.ones(6, 4), torch.ones(6, 6, dtype=torch.bool)
# Neighbours often compare equal, or differ in one fact.
VARIANTS = [
    *({"q": q} for q in (X, X[:, :5], X.double(), X.clone().requires_grad_())),
    *({"k": k} for k in (X.to_sparse(), X.to("meta"), X[:, :, :2], None)),
    {"v": X[..., :4]},
    *({"attn_mask": x} for x in (MASK, MASK[:1].expand(6, 6), MASK.float(), MASK[:5])),
    *({"sinks": x} for x in (torch.ones(4), torch.ones(3))),
    {"is_causal": True},
    *({"scale": x} for x in (1, 2.0, torch.tensor(2.0), torch.tensor(2.0, requires_grad=True))),
    {"dropout_p": 0.5},
    {"softcap": 2.0},
    *({"window": x} for x in ((1, None), (1.0, None), (2, None), torch.tensor([2, 0]), (2, 0))),
    *({"cu_seqlens": x} for x in ([0, 2, 6], torch.tensor([0, 3, 6]), torch.tensor([0, 4, 6]))),
    *({"replicated": x} for x in ((1, 0), (1.0, 0), (0, 1))),
    *({"kernel": x} for x in ("sdpa", "other", dense_attention, Blockwise())),
    *({"chunks": x} for x in (2, 2.0, sw.Pipeline(2), sw.Pipeline(3))),
    *({"wire_dtype": x} for x in (torch.bfloat16, torch.int8)),
    *({name: x} for name in ("sizes", "key_sizes") for x in ([6], [6.0], [5])),
    {"check": False},
    *({"order": x} for x in ("zigzag", "other")),
    *({"blocks": [x]} for x in ((0, 6, 0, 6), (0, 6, 0, 6, True), (0, 6, 0, 6, 1.0))),
    *({"qk_transform": sw.NormRope(WEIGHT, eps=x)} for x in (0.5, torch.tensor(0.5), 1, -1)),
    *({"qk_transform": sw.NormRope(None, x)} for x in (WEIGHT, WEIGHT[:7], WEIGHT.int())),
    *({"qk_transform": sw.NormRope(cos=TABLE, sin=TABLE, interleaved=x)} for x in (True, False)),
]


def planned(group=None, **arguments):
    try:
        made = sw.explain(**{"q": X, "k": X, "v": X, **arguments}, group=group).call
    except ValueError as error:
        return str(error)
    plan = made.recipe.plan
    return plan.problem, plan.pipeline, plan.rank, plan.native, made.recipe[1:], made.kernel.name


def afresh(*group, **arguments):
    with mock.patch.object(call, "signature", return_value=None):
        return planned(*group, **arguments)


def test_a_repeated_call_is_neither_checked_nor_planned():
    arguments = {"attn_mask": MASK, "sizes": [6], "qk_transform": sw.NormRope(WEIGHT)}
    sw.attention(X, X, X, None, **arguments)
    with mock.patch.multiple(call, _check=None, _plan=None):
        assert sw.attention(X + 1, X, X, None, **arguments).equal(X)


def test_no_arguments_get_the_plan_of_others():
    assert {name for variant in VARIANTS for name in variant} >= set(Options._fields)
    for variant in *VARIANTS, *reversed(VARIANTS):
        planned()
        assert planned(**variant) == afresh(**variant), variant


@pytest.mark.parametrize(
    "setting", [torch.no_grad, lambda: torch.autocast("cpu"), lambda: sdpa_kernel(SDPBackend.MATH)]
)
def test_the_thread_s_settings_are_followed(setting):
    q = X.clone().requires_grad_()
    before = planned(q=q)
    with setting():
        assert before != planned(q=q) == afresh(q=q)


def test_determinism_is_followed():
    before = planned()
    torch.use_deterministic_algorithms(True)
    try:
        assert before != planned() == afresh()
    finally:
        torch.use_deterministic_algorithms(False)


def test_arguments_that_were_changed_in_place_are_read_again():
    edges, boundaries, kernel = [0, 2, 6], torch.tensor([0, 2, 6]), Blockwise()
    calls = {"cu_seqlens": edges}, {"cu_seqlens": boundaries}, {"kernel": kernel, "scale": 2}
    before = [planned(**arguments) for arguments in calls]
    edges[1] = boundaries[1] = 3
    kernel.abilities = kernel.abilities - {"scale"}
    for old, arguments in zip(before, calls, strict=True):
        assert old != planned(**arguments) == afresh(**arguments)


def among_changing_peers(world):
    """The first rank's own arguments stay the same throughout."""
    x, seen = torch.ones(1, 384, 8, 64), []
    for rate, length in (1e8, 384), (1e8, 380), (1e11, 380):
        group, own = dist.new_group(), x[:, : length if world.rank() else None]
        with mock.patch.object(
            probe, "_measure", return_value=probe.TYPICAL_CPU._replace(link=rate)
        ):
            seen.append(planned(group, q=own, k=own, v=own))
        assert seen[-1] == afresh(group, q=own, k=own, v=own)
        dist.destroy_process_group(group)
    return len(set(seen)), planned(world), planned(world, is_causal=bool(world.rank()))


def test_the_peers_and_the_link_are_followed(ranks):
    for plans, _, refusal in ranks(2).run(among_changing_peers):
        assert plans == 3 and "ranks disagree on is_causal" in refusal


def what_outlives_a_call(world):
    group, kernel = dist.new_group(), Blockwise()
    x, weight, mask, sizes = X.clone(), WEIGHT.clone(), torch.ones(12) > 0, torch.tensor([6, 6])
    transform = sw.NormRope(weight)
    sw.attention(x, x, x, group, attn_mask=mask, sizes=sizes, kernel=kernel, qk_transform=transform)
    dist.destroy_process_group(group)
    references = list(map(weakref.ref, (group, kernel, x, weight, mask, sizes)))
    del group, kernel, x, weight, mask, sizes, transform
    gc.collect()
    return [type(x).__name__ for reference in references if (x := reference()) is not None]


def test_nothing_of_the_caller_s_is_kept(ranks):
    assert ranks(2).run(what_outlives_a_call) == [[], []]
