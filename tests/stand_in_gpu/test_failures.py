"""A failure on one NCCL rank is an exception on both, and leaves them in step."""

import pytest
import torch

from attention_cases import Case, run_on_rank
from stand_in_gpu import assert_paired, record
from test_failures import (
    ERRORS,
    PIPELINE,
    assert_failed_together,
    failing_at,
    outcome,
    quick_watcher,
)

pytestmark = pytest.mark.stand_in


@quick_watcher
def each_step_in_turn(group, case, victim, steps):
    trials = []
    for step in range(steps):
        error = ERRORS[step % len(ERRORS)]
        with record() as failed, failing_at(step if group.rank() == victim else None, error):
            raised = outcome(run_on_rank, group, case)
        with record() as retry:
            run_on_rank(group, case)
        trials.append((error, raised, failed, retry))
    return trials


def count_steps(group, case):
    with failing_at(None, None) as counter:
        run_on_rank(group, case)
    return next(counter)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_failure_in_each_step_of_both_passes(cuda_ranks, victim):
    case = Case((4, 3), 5, 1, dtype=torch.bfloat16, device="cuda").but(chunks=PIPELINE)
    steps = cuda_ranks(2).run(count_steps, case)[victim]
    assert steps > 20
    for trial in zip(*cuda_ranks(2).run(each_step_in_turn, case, victim, steps), strict=True):
        errors, outcomes, failed, retries = zip(*trial, strict=True)
        assert_failed_together({victim: errors[0]}, outcomes)
        # The stand-in's NCCL never blocks, but a real one would on any call that had no partner.
        assert_paired(failed)
        assert_paired(retries)
        assert all(retry.of("send") for retry in retries)
