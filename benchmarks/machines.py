"""Four ranks as two machines of two: private networks, joined by a rate-limited veth pair.

Ranks of one machine talk through its loopback, which is not limited.
"""

import ctypes
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import link
from seqweave_ops import backend

CABLE = "cable"  # the interface's name on both machines
RANKS_EACH = 2
_CLONE_NEWNET = 0x40000000
_FORK = multiprocessing.get_context("fork")  # One import of torch serves all ranks.


def obstacle() -> str | None:
    """Why the two machines cannot be made here; None if they can."""
    return link.obstacle() or link.refusal("unshare --net ip link add type veth")


def run(function: Callable[..., Any], rate: float, *args: Any, timeout: float = 600) -> list[Any]:
    """Each rank's `function(group, device, *args)`, with `rate` bit/s each way between machines.

    `function` must be importable. `link.bytes_moved(CABLE)` tells it what its machine received.
    """
    backend.transport()  # Compile once, and before any rank is kept waiting.
    with tempfile.TemporaryDirectory(prefix="seqweave-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((function, args, timeout)))
        command = link.in_private_network([sys.executable, "-m", __name__, name, str(rate)])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(command, env=environment, start_new_session=True) as first:
            try:
                first.wait(timeout)
            except BaseException:
                os.killpg(first.pid, signal.SIGKILL)
                raise
        if first.returncode:
            raise RuntimeError("a machine or a rank failed, and has printed why")
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(2 * RANKS_EACH)]


def _call(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def _join(processes: Sequence[Any]) -> None:
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit(1)


def _rank(folder: Path, rank: int, job: tuple[Any, ...]) -> None:
    function, args, timeout = job
    os.environ["GLOO_SOCKET_IFNAME"] = CABLE
    size = 2 * RANKS_EACH
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    meeting = {"store": dist.FileStore(str(folder / "store"), size), "world_size": size}
    dist.init_process_group("gloo", rank=rank, timeout=timedelta(seconds=timeout), **meeting)
    result = function(dist.group.WORLD, torch.device("cpu"), *args)
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def _start_ranks(machine: int, folder: Path, rate: float, job: tuple[Any, ...]) -> list[Any]:
    _call(
        f"ip address add 192.0.2.{machine + 1}/30 dev {CABLE}",  # a range that is never routed
        f"ip link set {CABLE} up",
        link.shaping(rate, CABLE),
    )
    ranks = range(machine * RANKS_EACH, (machine + 1) * RANKS_EACH)
    processes = [_FORK.Process(target=_rank, args=(folder, rank, job)) for rank in ranks]
    for process in processes:
        process.start()
    return processes


def _second_machine(first: int, plugged: Event, *settings: Any) -> None:
    try:
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a second network namespace")
        _call("ip link set lo up", f"ip link add {CABLE} type veth peer name {CABLE} netns {first}")
    finally:
        plugged.set()  # After a failure, the first machine fails too, for want of its cable.
    _join(_start_ranks(1, *settings))


def _first_machine(folder: Path, rate: float) -> None:
    if not link.is_private():
        raise RuntimeError("only the benchmark's private network is ever changed")
    settings = folder, rate, pickle.loads((folder / "job").read_bytes())
    plugged = _FORK.Event()
    second = _FORK.Process(target=_second_machine, args=(os.getpid(), plugged, *settings))
    second.start()
    plugged.wait()
    _join([*_start_ranks(0, *settings), second])


if __name__ == "__main__":
    _first_machine(Path(sys.argv[1]), float(sys.argv[2]))
