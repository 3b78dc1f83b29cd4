"""The default kernel is the one that was fastest on a sample, if its values are right."""

import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from attention_cases import Case, assert_matches, run_on_rank
from flash_stand_ins import with_stand_ins
from seqweave.attention import call, kinds, races
from seqweave.attention.flex.kernel import FLEX
from seqweave.attention.kernels import libraries
from seqweave.attention.kernels.sdpa import CPU_FLASH

PATTERNS = [
    {"window": (5, 0)},
    {"window": (3, 4), "softcap": 3.0},
    {"is_causal": True, "cu_seqlens": [0, 3, 4, 20, 31]},
    {"blocks": [(0, 31, 0, 31, True), (4, 19, 4, 19)]},
]
FLASH3 = libraries.BY_NAME["flash3"]


@contextmanager
def racing(fastest=None):
    """Every call races. Gives the clock, by which only the kernel of that name is fast."""

    def seconds_of(runs, *_):
        return [0.0, 0.125 if runs[1].args[0].name == fastest else 0.25]

    call._known.cache_clear()
    with (
        mock.patch.multiple(kinds, LEAST_WORK=0, _REACHES=(16, 16), races_on=lambda *_: True),
        mock.patch.multiple(races, SAMPLE_SIZE=0, RACES={}),
        mock.patch.object(races, "seconds_of", side_effect=seconds_of) as clock,
    ):
        yield clock
    call._known.cache_clear()


def kernel_of(q, **options):
    return sw.explain(q, q, q, None, **options).call.kernel


def _checkpointed(q, k, v, group, **options):
    return checkpoint(partial(sw.attention, group=group, **options), q, k, v, use_reentrant=False)


def _with_winners(group, case, attend):
    winner = ["flex", "flash3", None][group.rank()]
    with racing(winner), mock.patch.object(FLEX, "backward", wraps=FLEX.backward) as spy:
        run = partial(with_stand_ins, group, [case], partial(run_on_rank, attend=attend))
        (results,) = run()
        spy.reset_mock()  # The race has called it.
        run()
        (race,) = races.RACES.values()
    assert race.winner.name == (winner or next(iter(race.results)))
    assert all(isinstance(x, float) for x in race.results.values()), race.results
    assert spy.called == (winner == "flex")
    return results


@pytest.mark.parametrize("options", PATTERNS)
def test_ranks_may_have_different_winners(ranks, options):
    case = Case((9, 12, 10), heads=6, kv_heads=3).but(**options)
    by_rows = case.but(chunks=sw.Pipeline(2, first=1, row_groups=3, balance=1))
    for planned, attend in (case, sw.attention), (by_rows, _checkpointed):
        assert_matches(planned, ranks(3).run(_with_winners, planned, attend))


def test_a_new_length_races_nothing():
    with racing("flex") as clock:
        for tokens in 30, 47, 100:
            q = torch.randn(1, tokens, 2, 8)
            assert kernel_of(q, is_causal=True, cu_seqlens=[0, tokens // 3, tokens]) is FLEX
        assert clock.call_count == 2
        text = str(sw.explain(q, q, q, None, window=(4, 0)))
    assert "flex. On a sample: sdpa (flash, CPU) 250.00 ms, flex 125.00 ms" in text


def test_the_callers_choices_and_repeatable_calls_are_left_alone():
    q, window = torch.randn(1, 30, 2, 8), {"window": (4, 0)}
    with racing("flex") as clock:
        assert kernel_of(q, kernel="sdpa", **window) is CPU_FLASH
        assert kernel_of(q, dropout_p=0.1, **window) is not FLEX
        assert kernel_of(q, attn_mask=torch.ones(30, dtype=torch.bool), **window) is CPU_FLASH
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            assert kernel_of(q, **window) is CPU_FLASH
        assert kernel_of(q) is CPU_FLASH  # It has no rival.
        assert not clock.called
        state = torch.get_rng_state()
        assert kernel_of(q, **window) is FLEX
        assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda *_: [torch.zeros_like(x) for x in _[1:4]], "its values are wrong"),
        (RuntimeError("no kernel image"), "no kernel image"),
    ],
)
def test_a_kernel_that_fails_or_is_wrong_cannot_win(fault, reason):
    def explain(group, q):
        return sw.explain(q, q, q, group, is_causal=True)

    with (
        racing("flash3"),
        mock.patch.object(FLASH3, "run_backward", side_effect=fault),
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        q = torch.randn(1, 30, 2, 8)
        inference, training = with_stand_ins(None, [q, q.clone().requires_grad_()], explain)
    assert inference.call.kernel is FLASH3 and training.call.kernel is CPU_FLASH
    assert reason in training.race.results["flash3"]
    assert len(said) == ("wrong" in reason)


def _raced(group, case):
    call._known.cache_clear()
    with mock.patch.object(kinds, "LEAST_WORK", 0), mock.patch.object(races, "RACES", {}):
        results, (race,) = run_on_rank(group, case), races.RACES.values()
    call._known.cache_clear()
    assert isinstance(race.results["flex"], float), race.results
    return results


@pytest.mark.gpu
def test_on_gpus(cuda_ranks):
    case = Case((470, 530), heads=4, kv_heads=2, width=64, dtype=torch.bfloat16, device="cuda")
    case = case.but(is_causal=True, cu_seqlens=[0, 5, 300, 310, 700, 1000])
    assert_matches(case, cuda_ranks(2).run(_raced, case, timeout=300), tolerance=0.15)
