"""Run `seqweave check --speed` on two private networks, joined by a rate-limited veth pair.

Ranks of one such machine talk through its loopback, which is not limited. The host's name resolves
to neither machine's address.
"""

import argparse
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
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import link
from seqweave_ops import backend

CABLE = "cable"  # the interface's name on both machines
FIRST, SECOND, PORT = "192.0.2.1", "192.0.2.2", 29500  # a range that is never routed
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
    with tempfile.TemporaryDirectory(prefix="seqweave-") as name:
        on_both(partial(_ranks, Path(name), (function, args, timeout)), rate, timeout)
        return [pickle.loads(Path(name, str(rank)).read_bytes()) for rank in range(2 * RANKS_EACH)]


def on_both(job: Callable[[int], None], rate: float, timeout: float) -> None:
    """`job(machine)`, which is pickled, on machines 0 and 1."""
    backend.transport()  # Compile once, and before any rank is kept waiting.
    program = "from benchmarks import machines; machines.first_machine()"
    command = link.in_private_network([sys.executable, "-c", program])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    options = {"env": environment, "stdin": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as first:
        try:
            first.communicate(pickle.dumps((job, rate)), timeout)
        except BaseException:
            os.killpg(first.pid, signal.SIGKILL)
            raise
    if first.returncode:
        raise RuntimeError("a machine or a rank failed, and has printed why")


def under_torchrun(arguments: Sequence[str], machine: int) -> None:
    """One rank on each. torch's own gloo group needs the interface, as NCCL would not."""
    meeting = f"--nnodes 2 --node-rank {machine} --master-addr {FIRST} --master-port {PORT}"
    command = [sys.executable, "-m", "torch.distributed.run", *meeting.split(), *arguments]
    settings = {"GLOO_SOCKET_IFNAME": CABLE, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=os.environ | settings, check=True)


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
    # As where a machine's own name resolves to loopback.
    store = dist.TCPStore("127.0.0.1" if rank < RANKS_EACH else FIRST, PORT, size, rank == 0)
    meeting = {"store": store, "world_size": size, "timeout": timedelta(seconds=timeout)}
    dist.init_process_group("gloo", rank=rank, **meeting)
    del os.environ["GLOO_SOCKET_IFNAME"]  # That was for torch's own group.
    result = function(dist.group.WORLD, torch.device("cpu"), *args)
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def _ranks(folder: Path, job: tuple[Any, ...], machine: int) -> None:
    ranks = range(machine * RANKS_EACH, (machine + 1) * RANKS_EACH)
    processes = [_FORK.Process(target=_rank, args=(folder, rank, job)) for rank in ranks]
    for process in processes:
        process.start()
    _join(processes)


def _work(machine: int, job: Callable[[int], None], rate: float) -> None:
    address = f"ip address add {(FIRST, SECOND)[machine]}/30 dev {CABLE}"
    _call(address, f"ip link set {CABLE} up", link.shaping(rate, CABLE))
    job(machine)


def _second_machine(first: int, plugged: Event, *settings: Any) -> None:
    try:
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a second network namespace")
        _call("ip link set lo up", f"ip link add {CABLE} type veth peer name {CABLE} netns {first}")
    finally:
        plugged.set()  # After a failure, the first machine fails too, for want of its cable.
    _work(1, *settings)


def first_machine() -> None:
    if not link.is_private():
        raise RuntimeError("only the benchmark's private network is ever changed")
    settings, plugged = pickle.load(sys.stdin.buffer), _FORK.Event()
    second = _FORK.Process(target=_second_machine, args=(os.getpid(), plugged, *settings))
    second.start()
    plugged.wait()
    _work(0, *settings)
    _join([second])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", type=float, default=1e9, help="bit/s each way (%(default)g)")
    rate = parser.parse_args().rate
    if reason := obstacle():
        sys.exit(f"cannot make two machines: {reason}")
    on_both(partial(under_torchrun, ["-m", "seqweave", "check", "--speed"]), rate, timeout=600)


if __name__ == "__main__":
    from benchmarks import machines  # A job is pickled under its module's name.

    machines.main()
