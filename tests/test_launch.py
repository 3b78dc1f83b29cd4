import multiprocessing
import os
import select
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from commands import TORCHRUN, python
from seqweave import launch
from seqweave.ranks.agreement import share


def _add_ranks(group, device, start):
    start += group.rank()  # Each rank has a copy of its own.
    dist.all_reduce(start, group=group)
    return share(group, group.rank()), start.item(), device.type


def test_run_gives_each_ranks_result_and_leaves_no_process():
    before = multiprocessing.active_children()
    results = launch.run(_add_ranks, 2, torch.tensor(10), device="cpu")
    assert results == [([0, 1], 21, "cpu")] * 2
    assert set(multiprocessing.active_children()) <= set(before)


def test_run_can_join_torchrun_twice():
    program = (
        "import torch, test_launch as t\n"
        "for start in (10, 20):\n"
        "    results = t.launch.run(t._add_ranks, 5, torch.tensor(start), device='cpu')\n"
        "    if t.launch.is_leader(): print([result[1] for result in results])"
    )
    path = os.pathsep.join(sys.path)
    result = python(*TORCHRUN, "--no-python", sys.executable, "-c", program, PYTHONPATH=path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["[21, 21]", "[41, 41]"]


def _misbehave(group, how):
    if group.rank() == 1:
        if how == "raise":
            raise KeyError("lost")
        if how == "die":
            os._exit(7)
        if how == "hang":
            time.sleep(600)
    dist.barrier(group)
    return group.rank()


@pytest.mark.parametrize(
    ("how", "timeout", "message"),
    [
        ("raise", 60, r"(?s)rank 1 failed.*in _misbehave.*KeyError: 'lost'"),
        ("die", 60, "rank 1 died with exit code 7"),
        ("hang", 1, "rank 1 did not answer"),
    ],
)
def test_a_failure_names_its_rank_and_the_pool_restarts(throwaway_ranks, how, timeout, message):
    pool = throwaway_ranks(2)
    with pytest.raises(launch.RankError, match=message):
        pool.run(_misbehave, how, timeout=timeout)
    assert pool.run(_misbehave, "not at all") == [0, 1]


def _announce_and_sleep(group, device):
    print("asleep", flush=True)
    time.sleep(120)


def test_ranks_end_when_their_parent_is_killed(tmp_path):
    program = "import test_launch as t; t.launch.run(t._announce_and_sleep, 1, device='cpu')"
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, env=os.environ | settings
    ) as parent:
        assert parent.stdout.readline() == b"asleep\n"
        parent.kill()
        # The pipe closes only when the rank, which inherited it, has gone too.
        assert select.select([parent.stdout], [], [], 60)[0]
        assert parent.stdout.read() == b""


@pytest.mark.parametrize(
    ("gpus", "asked", "share_gpu", "expected"),
    [
        (0, None, False, "cpu"),
        (1, None, False, "cpu"),
        (2, None, False, "cuda"),
        (1, None, True, "cuda"),
        (2, "cpu", False, "cpu"),
    ],
)
def test_two_ranks_use_gpus_if_there_are_enough(monkeypatch, gpus, asked, share_gpu, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert launch._device_type(asked, 2, share_gpu) == expected


def test_too_few_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match=r"need 2 GPU\(s\), but 1 were found"):
        launch.Ranks(2, device="cuda")
