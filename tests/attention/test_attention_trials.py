"""A shape that repeats has its finalists timed, and no result or backward suffers for it."""

import time
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from benchmarks.timing import fresh_group
from seqweave.attention import probe, trials
from seqweave.attention.contests import contests_of
from seqweave.check.ulysses import sdpa
from seqweave.plan.machine import TYPICAL_CPU, TYPICAL_GPU
from seqweave.ranks import agreement, failures
from test_failures import outcome, quick_watcher

REPEATS = 3


@contextmanager
def where_the_last_finalist_wins(device="cpu"):
    """Gives a new group, and the mock of its timings."""

    def last_is_best(actions, *arguments):
        probe.seconds_of(actions, *arguments)
        return [*[2.0] * (len(actions) - 1), 1.0]

    machine = (TYPICAL_CPU if device == "cpu" else TYPICAL_GPU)._replace(link=1e7)
    with (
        fresh_group() as group,
        mock.patch.object(probe, "_measure", return_value=machine),
        mock.patch.object(trials, "seconds_of", side_effect=last_is_best) as timings,
    ):
        contests_of(group).repeats = REPEATS
        yield group, timings


class Call:
    def __init__(self, group, device="cpu", wrap=lambda f: f, **options):
        generator = torch.Generator().manual_seed(0)
        whole = [torch.randn(1, 300, n, 16, generator=generator).to(device) for n in (8, 2, 2)]
        self.own = [sw.shard(x, 1, group).clone().requires_grad_() for x in whole]
        out = sdpa(*(x.requires_grad_() for x in whole), causal=True)
        expected = out, *torch.autograd.grad(out.square().sum(), whole)
        self.expected = [sw.shard(x.detach(), 1, group) for x in expected]
        self.attend = wrap(partial(sw.attention, group=group, is_causal=True, **options))
        self.explain = partial(sw.explain, *self.own, group, is_causal=True, **options)

    def forward(self):
        return self.attend(*self.own)

    def finish(self, out, **how):
        grads = torch.autograd.grad(out.square().sum(), self.own, **how)
        torch.testing.assert_close([out, *grads], self.expected, rtol=1e-3, atol=1e-3)

    def step(self):
        self.finish(self.forward())


def checkpointed(function, **how):
    return partial(checkpoint, function, use_reentrant=False, **how)


def compiled(function):
    return checkpointed(torch.compile(function, backend="aot_eager"))


def once_it_has_repeated(world, device, wrap):
    with where_the_last_finalist_wins(device) as (group, timings):
        call = Call(group, device, wrap)
        (first, _), *_, (last, _) = call.explain().call.recipe.finalists
        seen = []
        for _ in range(REPEATS + 3):
            call.step()
            seen.append((timings.call_count, call.explain().pipeline))
        assert seen == [(0, first)] * REPEATS + [(1, last)] * 3
        assert "timed on these links" in str(call.explain())


@pytest.mark.parametrize("wrap", [partial, checkpointed, compiled])
def test_the_fastest_finalist_takes_over(ranks, wrap):
    ranks(3).run(once_it_has_repeated, "cpu", wrap)


@pytest.mark.gpu
def test_the_fastest_finalist_takes_over_on_gpus(cuda_ranks):
    cuda_ranks(2).run(once_it_has_repeated, "cuda", checkpointed)


def between_a_forward_and_its_rerun(world):
    with where_the_last_finalist_wins() as (group, timings):
        call = Call(group, wrap=checkpointed)
        pending = call.forward()
        for _ in range(REPEATS + 2):  # as in a pipeline of stages
            following = call.forward()
            call.finish(pending)
            pending = following
        call.finish(pending, retain_graph=True)
        call.step()
        call.finish(pending)
        assert not timings.called
        call.step()
        assert timings.call_count == 1


def test_the_plan_never_changes_under_an_open_graph(ranks):
    ranks(2).run(between_a_forward_and_its_rerun)


class Counting(sw.Kernel):
    name, abilities = "counting", frozenset({"causal", "scale", "row_ranges", "grouped_heads"})

    def forward(self, q, k, v, options):
        return sw.KernelResult(q.clone(), q.new_zeros(len(q), q.shape[2], q.shape[1]))


@torch.no_grad()
def never_timed(world):
    q = torch.ones(1, 150, 8, 16)
    counts = []
    for options in {}, {"dropout_p": 0.1}, {"chunks": 2}, {"kernel": Counting()}, None:
        with where_the_last_finalist_wins() as (group, timings):
            torch.use_deterministic_algorithms(options is None)
            try:
                for _ in range(REPEATS + 1):
                    sw.attention(q, q, q, group, **options or {})
            finally:
                torch.use_deterministic_algorithms(False)
            counts.append(timings.call_count)
    return counts


def test_what_must_repeat_is_never_timed(ranks):
    assert ranks(2).run(never_timed) == [[1, 0, 0, 0, 0]] * 2


@quick_watcher
def with_failures(world):
    with where_the_last_finalist_wins() as (group, timings):
        call = Call(group, check=False, sizes=[150, 150])

        def uneven():
            with sw.fail_together(group), torch.no_grad():
                call.forward()
                if group.rank():
                    raise ZeroDivisionError
                call.forward()

        assert outcome(uneven)[0] is (ZeroDivisionError if group.rank() else sw.PeerError)
        no_room = mock.patch.object(trials, "run_forward", side_effect=torch.OutOfMemoryError)
        with no_room if group.rank() else nullcontext(), torch.no_grad():
            first = call.explain().pipeline
            for _ in range(REPEATS + 2):
                with sw.fail_together(group):
                    torch.testing.assert_close(call.forward(), call.expected[0])
            assert (timings.call_count, call.explain().pipeline) == (1, first)


def test_failures_leave_the_ranks_on_one_plan(ranks):
    ranks(2).run(with_failures)


@quick_watcher
def interrupted_after_the_last_round(world):
    def confirm(group, point):
        agreement.confirm(group, point)
        if group.rank() and point == "the end of timing plans":
            raise KeyboardInterrupt

    with where_the_last_finalist_wins() as (group, _):
        call = Call(group)
        for _ in range(REPEATS):
            call.step()
        with mock.patch.object(failures, "confirm", confirm):
            assert outcome(call.step)[0] is (KeyboardInterrupt if group.rank() else sw.PeerError)
        outcome(sw.all_reduce, torch.ones(1), group)  # This may tell of the interrupt.
        for _ in range(REPEATS + 2):
            call.step()
        return call.explain().pipeline


def test_an_interrupt_at_a_trials_end_leaves_one_winner(throwaway_ranks):
    assert len(set(throwaway_ranks(2, group_timeout=10).run(interrupted_after_the_last_round))) == 1


def with_threads_of_its_own(group):
    torch.set_num_threads(1 + group.rank())
    return probe.machine_of(group, torch.device("cpu"), torch.float32, repeatable=False)


def test_unlike_ranks_measure_one_machine(throwaway_ranks):
    assert len(set(throwaway_ranks(2).run(with_threads_of_its_own))) == 1


def with_a_late_rank(group):
    time.sleep(0.3 * group.rank())
    naps = [partial(time.sleep, 0.02 * n * group.rank()) for n in (2, 0, 1)]
    return probe.seconds_of(naps, group, torch.device("cpu"))


def test_all_ranks_get_the_slowest_ones_times(ranks):
    first, second = ranks(2).run(with_a_late_rank)
    assert first == second and first[0] >= 0.04 and first[2] >= 0.02
