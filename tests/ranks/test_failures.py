"""A failure on some ranks, anywhere, is an exception on all of them, and a retry is right."""

import contextlib
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

import seqweave as sw
from attention_cases import Case, Form, assert_matches, run_on_rank
from seqweave.attention import exchange, passes, schedule
from seqweave.ranks import failures

ERRORS = torch.OutOfMemoryError, KeyboardInterrupt, ZeroDivisionError
PIPELINE = sw.Pipeline(2, share_heads=True, first=1, last=1)
SECONDS = 5  # far below the groups' timeout


quick_watcher = mock.patch.object(failures, "WATCH_SECONDS", 0.005)


def outcome(function, *args):
    start = time.monotonic()
    try:
        function(*args)
    except BaseException as error:
        assert time.monotonic() - start < SECONDS
        return type(error), str(error)
    return None, ""


@contextlib.contextmanager
def failing_at(step, error):
    """Raises as the schedule begins, or ends, its `step`th traced step. Gives the count so far."""
    counter = itertools.count()

    def tick():
        if next(counter) == step:
            raise error("injected")

    @contextlib.contextmanager
    def traced(action, subject):
        tick()
        yield
        tick()

    with contextlib.ExitStack() as stack:
        for module in exchange, passes, schedule:
            stack.enter_context(mock.patch.object(module, "traced", traced))
        yield counter


@quick_watcher
def each_step_in_turn(group, case, victims):
    rank, draw = group.rank(), random.Random(0)
    with failing_at(None, None) as counter:
        expected = run_on_rank(group, case)
    counts = sw.all_gather(torch.tensor([next(counter)]), 0, group).tolist()
    trials = []
    for step in range(max(counts)):
        first = draw.choice([r for r, count in enumerate(counts) if step < count])
        plan = {first: (step, draw.choice(ERRORS))}
        for other in draw.sample([r for r in range(group.size()) if r != first], victims - 1):
            near = min(max(step + draw.randint(-9, 9), 0), counts[other] - 1)
            plan[other] = near, draw.choice(ERRORS)
        with failing_at(*plan.get(rank, (None, None))):
            trials.append((plan, outcome(run_on_rank, group, case)))
        torch.testing.assert_close(run_on_rank(group, case), expected, rtol=0, atol=0)
    return trials, expected


def assert_failed_together(injected, outcomes):
    """A rank may hear of another's failure before it gets to its own."""
    failed = {rank for rank, error in injected.items() if outcomes[rank] == (error, "injected")}
    assert failed, outcomes
    for rank, (kind, message) in enumerate(outcomes):
        if rank not in failed:
            assert issubclass(kind, sw.PeerError), outcomes
            named = [r for r in failed if f"rank {r} failed with {injected[r].__name__}" in message]
            is_memory = all(injected[r] is torch.OutOfMemoryError for r in named)
            assert named and issubclass(kind, torch.OutOfMemoryError) == is_memory


@pytest.mark.parametrize(
    ("sizes", "victims", "backend"), [((4, 3), 1, "native"), ((3, 0, 4), 2, "mixed")]
)
def test_a_failure_in_each_step_of_the_schedule(ranks, sizes, victims, backend):
    case = Case(sizes, heads=5, kv_heads=1, form=Form(), options={"chunks": PIPELINE})
    by_rank = ranks(len(sizes)).run(each_step_in_turn, case, victims, backend=backend)
    trials, results = zip(*by_rank, strict=True)
    assert len(trials[0]) > 80
    for trial in zip(*trials, strict=True):
        injected = {rank: error for rank, (_, error) in trial[0][0].items()}
        assert_failed_together(injected, [outcome for _, outcome in trial])
    assert_matches(case, results)


class FailingOperator(TorchDispatchMode):
    def __init__(self, index):
        self.index, self.count = index, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        if self.count - 1 == self.index:
            raise torch.OutOfMemoryError("injected")
        return function(*args, **kwargs or {})


def collectives(group):
    rank = group.rank()
    x = torch.arange(6.0 * (rank + 1)).view(-1, 2, 3).requires_grad_()
    with sw.fail_together(group):
        y = sw.all_gather(sw.halo_pad(x, 0, (1, 1), group, check=False, sizes=[1, 2, 3]), 0, group)
        y = sw.all_reduce(sw.reduce_scatter(y, 0, group, check=False), group, check=False)
        y = y + sw.broadcast(y[0].clone(), group, src=1, check=False)
        y = sw.all_gather(y, 0, group, check=False)
        y.square().sum().backward()
    return y.detach(), x.grad


@quick_watcher
def each_operator_in_turn(group):
    with FailingOperator(None) as counter:
        expected = collectives(group)
    outcomes = []
    # The first few make the input, before the block.
    for index in range(3, sw.broadcast(counter.count, group, src=1)):
        with FailingOperator(index if group.rank() == 1 else None):
            outcomes.append(outcome(collectives, group))
        torch.testing.assert_close(collectives(group), expected)
    return outcomes


def test_a_failure_between_and_around_collectives(ranks):
    trials = list(zip(*ranks(3).run(each_operator_in_turn), strict=True))
    assert len(trials) > 15
    for outcomes in trials[:-1]:
        assert_failed_together({1: torch.OutOfMemoryError}, outcomes)


def without_room_for_the_output(group):
    x = torch.ones(2, 3, requires_grad=True)
    gathered = sw.all_gather(x, 0, group)
    x.grad = torch.ones(2, 3)
    calls = {
        "seqweave.collectives.moves.Move.empty_output": lambda: sw.all_gather(x, 0, group),
        "seqweave.collectives.moves.cut": gathered.sum().backward,
        "seqweave.collectives.gradients._buckets": lambda: sw.average_grads({"x": x}, group),
        "seqweave.collectives.broadcasting._fill": lambda: sw.broadcast([x], group),
    }
    outcomes = []
    for target, call in calls.items():
        broken = mock.patch(target, side_effect=torch.OutOfMemoryError("injected"))
        with broken if group.rank() else contextlib.nullcontext():
            outcomes.append(outcome(call))
        assert sw.all_reduce(torch.ones(()), group) == 2
    return outcomes


def test_a_failure_inside_a_collective(ranks):
    for outcomes in zip(*ranks(2).run(without_room_for_the_output), strict=True):
        assert_failed_together({1: torch.OutOfMemoryError}, outcomes)


def with_a_foreign_collective(group):
    def step():
        with sw.fail_together(group):
            sw.all_reduce(torch.ones(1), group)
            if group.rank() == 1:
                raise ZeroDivisionError("injected")
            dist.all_reduce(torch.ones(5), group=group, async_op=True)
            sw.all_gather(torch.ones(2), 0, group, check=False)

    return outcome(step), outcome(sw.all_gather, torch.ones(2), 0, group)


def test_a_group_that_cannot_be_mended_says_so(throwaway_ranks):
    firsts, retries = zip(*throwaway_ranks(3).run(with_a_foreign_collective), strict=True)
    assert firsts[1] == (ZeroDivisionError, "injected")
    for kind, message in firsts[0], firsts[2], *retries:
        assert kind is sw.GroupLostError
        assert "rank 1 failed with ZeroDivisionError: injected, and other code" in message


def from_two_threads(group):
    outcomes = []

    def work(tokens):
        q = torch.ones(1, tokens, 4, 8)
        outcomes.append(outcome(lambda: [sw.attention(q, q, q, group) for _ in range(200)]))

    threads = [threading.Thread(target=work, args=(64,)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes


def test_two_threads_on_one_group(throwaway_ranks):
    for kind, message in itertools.chain(*throwaway_ranks(2).run(from_two_threads)):
        assert kind is sw.GroupLostError and "two threads" in message


@quick_watcher
def halving_twice_beside_a_slow_rank(group):
    batch, q = 8, torch.ones(1, 3, 2, 8)
    while True:
        try:
            with sw.fail_together(group):
                if group.rank() == 0 and batch > 2:
                    raise torch.OutOfMemoryError("injected")
                time.sleep(0.7 * group.rank() * (batch == 8))
                sw.attention(*[q.expand(batch, 3, 2, 8)] * 3, group, check=False, chunks=1)
            return batch
        except torch.OutOfMemoryError:
            batch //= 2


def test_each_failure_counts_from_a_groups_first_block(throwaway_ranks):
    assert throwaway_ranks(2, group_timeout=8).run(halving_twice_beside_a_slow_rank) == [2, 2]


@quick_watcher
def failing_after_a_caught_refusal(group):
    def step():
        with sw.fail_together(group):
            with pytest.raises(ValueError, match="disagree on shape"):
                sw.all_reduce(torch.ones(1 + group.rank()), group)
            if group.rank() == 1:
                raise ZeroDivisionError("injected")
            with ThreadPoolExecutor(1) as other_thread:
                other_thread.submit(sw.all_reduce, torch.ones(1), group).result()

    return outcome(step), int(sw.all_reduce(torch.ones(()), group))


def test_a_failure_after_a_caught_refusal(ranks):
    outcomes, sums = zip(*ranks(2).run(failing_after_a_caught_refusal), strict=True)
    assert_failed_together({1: ZeroDivisionError}, outcomes)
    assert sums == (2, 2)


@quick_watcher
def failing_on_a_mesh(world):
    sequence = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "sequence"))["sequence"]
    case = Case((4, 3), options={"chunks": 2})

    def step():
        with sw.fail_together(world), sw.fail_together(sequence):
            run_on_rank(sequence.get_group(), case)

    with failing_at(12 if world.rank() in (0, 3) else None, torch.OutOfMemoryError):
        failed = outcome(step)
    return issubclass(failed[0], torch.OutOfMemoryError), outcome(step)


def test_failures_in_nested_groups(ranks):
    assert ranks(4).run(failing_on_a_mesh) == [(True, (None, ""))] * 4


def interrupted_while_waiting_for_the_end(group):
    def step():
        with sw.fail_together(group):
            if group.rank() == 1:
                threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            else:
                time.sleep(0.4)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return [outcome(step)[0], outcome(sw.all_reduce, torch.ones(1), group)[1]]
    finally:
        signal.signal(signal.SIGINT, earlier)
        assert sw.all_reduce(torch.ones(()), group) == 2


def test_an_interrupt_that_comes_too_late_is_told_by_the_next_call(ranks):
    kinds, messages = zip(*ranks(2).run(interrupted_while_waiting_for_the_end), strict=True)
    assert kinds == (None, KeyboardInterrupt)
    assert all("whether the last call was interrupted" in message for message in messages)
