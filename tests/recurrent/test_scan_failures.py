"""`sw.scan` fails together, and does not trip over the smallest inputs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from test_failures import outcome, quick_watcher
from test_scan import assert_exact, case, moving_average


def _fail(*_):
    raise KeyError("planted")


def _failing(place, x, decay, resumes):
    if place == "kernel":
        _fail()
    summary = moving_average(x, decay, resumes)
    if place == "the kernel's backward":
        x.register_hook(_fail)

    def finish(before):
        if place == "finish":
            _fail()
        out = summary.finish(before).clone()
        if place == "finish's backward":
            out.register_hook(_fail)
        return out

    return summary._replace(finish=finish)


@quick_watcher
def _fails_then_retries(group, place):
    def step(victim):
        own = [sw.shard(x, 1, group) for x in case("moving_average")[1]]
        recurrence = partial(_failing, place if group.rank() == victim else None)
        sw.scan(recurrence, own, group).sum().backward()

    step(None)  # A first call loads code, which is no wait for a peer.
    for victim in range(group.size()):
        kind, _ = outcome(step, victim)
        assert kind is (KeyError if group.rank() == victim else sw.PeerError)
        assert_exact(group, "moving_average", {}, None)


@pytest.mark.parametrize(
    "place", ["kernel", "finish", "the kernel's backward", "finish's backward"]
)
def test_a_failure_reaches_every_rank_and_a_retry_is_right(ranks, place):
    ranks(3).run(_fails_then_retries, place)


def assert_as_one_process(group, recurrence, inputs, leaves, run=sw.scan, **options):
    """Through a checked gather, for which the ranks must agree on whether gradients are needed."""
    expected = sw.scan(recurrence, inputs, None, cu_seqlens=options.get("cu_seqlens"))
    own = [sw.shard(x, 1, group) for x in inputs]
    out = sw.all_gather(run(recurrence, own, group, **options), 1, group)
    torch.testing.assert_close(out, expected)
    grads = []
    for result in out, expected:
        (result.square().sum() + sum(0 * x.sum() for x in leaves)).backward()
        grads.append([x.grad for x in leaves])
        for x in leaves:
            x.grad = None
    torch.testing.assert_close([sw.all_reduce(x, group, op="mean") for x in grads[0]], grads[1])


def _width_of_one(group):
    torch.manual_seed(0)
    x, weight = torch.rand(2, 7, 3).requires_grad_(), torch.rand(2, 3, 1).requires_grad_()
    recurrence = partial(sw.recurrent.convolution, lambda x: F.conv1d(x.mT, weight).mT, 0)
    assert_as_one_process(group, recurrence, [x], [x, weight])


def test_a_convolution_of_width_one(ranks):
    ranks(3).run(_width_of_one)


def _one_token(group):
    _, (x, decay), _ = case("moving_average", 1)
    assert_as_one_process(group, moving_average, [x.detach(), decay], [decay])


def test_one_token_with_only_the_decay_trained(ranks):
    ranks(3).run(_one_token)


@quick_watcher
def _failure_in_a_rerun(group):
    runs = []

    def recurrence(x, decay, resumes):
        runs.append(None)
        return _failing(len(runs) == 2 and group.rank() == 1 and "kernel", x, decay, resumes)

    def step():
        own = [sw.shard(x, 1, group) for x in case("moving_average")[1]]
        checkpoint(sw.scan, recurrence, own, group, use_reentrant=False).sum().backward()

    assert outcome(step)[0] is (KeyError if group.rank() == 1 else sw.PeerError)
    assert_exact(group, "moving_average", {}, None)


def _unused_input_from_a_collective(group):
    def run(recurrence, own, group, **options):
        decay = sw.shard(sw.all_gather(own[1], 1, group), 1, group)
        return sw.scan(recurrence, [own[0], decay], group, **options)

    _, inputs, _ = case("moving_average", 6)
    assert_as_one_process(group, moving_average, inputs, inputs, run, cu_seqlens=[0, 4, 5, 6])


def _parameter_that_the_first_rank_leaves_unused(group):
    _, (x, _), _ = case("moving_average", 3)
    decay = torch.full((3,), 0.5, dtype=x.dtype).requires_grad_()

    def recurrence(x, resumes):
        summary = moving_average(x, decay.expand_as(x), resumes)
        return summary if resumes else summary._replace(transition=x.new_zeros(2, 3))

    assert_as_one_process(group, recurrence, [x.detach()], [decay])


def _no_tokens_and_no_samples(group):
    for shape in (2, 0, 3), (0, 7, 3):
        inputs = [torch.ones(shape).requires_grad_() for _ in range(2)]
        assert_as_one_process(group, moving_average, inputs, inputs)


def _bad_summaries(group):
    def spoiled(change, x, decay, resumes):
        summary = moving_average(x, decay, resumes)
        return change(summary) if group.rank() == 1 else summary

    own = [sw.shard(x, 1, group) for x in case("moving_average")[1]]
    for change in (
        tuple,
        lambda summary: summary._replace(state=summary.state[:1]),
        lambda summary: summary._replace(state=summary.state.mT),
        lambda summary: summary._replace(finish=lambda before: summary.finish(before)[:, 1:]),
    ):
        with pytest.raises(ValueError, match="scan"):
            sw.scan(partial(spoiled, change), own, group)
    assert_exact(group, "moving_average", {}, None)


@pytest.mark.parametrize(
    "program",
    [
        _failure_in_a_rerun,
        _unused_input_from_a_collective,
        _parameter_that_the_first_rank_leaves_unused,
        _no_tokens_and_no_samples,
        _bad_summaries,
    ],
)
def test_no_rank_hangs_or_crashes(ranks, program):
    ranks(3).run(program)
