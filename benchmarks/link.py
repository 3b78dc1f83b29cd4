"""A slow link for machines without GPUs: the rate-limited loopback of a private network."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from seqweave import launch

# Holds the id of the namespace that we made, so an inherited value never matches the host's.
_NAMESPACE = "SEQWEAVE_BENCHMARK_NAMESPACE"
_UNSHARE = ["unshare", "--map-root-user", "--net"]
_FASTEST_RATE = 1e10  # bit/s; tbf's queue length overflows not far above


def shaping(rate: float, interface: str = "lo") -> str:
    """The command that limits what an interface sends to `rate` bit/s."""
    # A burst of 64kb or less would drop every full loopback packet.
    return f"tc qdisc replace dev {interface} root tbf rate {rate:.0f}bit burst 96kb latency 2s"


def is_private() -> bool:
    """Whether this process is in the namespace made by `in_private_network`."""
    return _NAMESPACE in os.environ and os.environ[_NAMESPACE] == os.readlink("/proc/self/ns/net")


def obstacle() -> str | None:
    """Why this machine cannot give us a private, shaped network; None if it can."""
    for tool, package in ("unshare", "util-linux"), ("ip", "iproute2"), ("tc", "iproute2"):
        if not shutil.which(tool):
            return f"{tool} is not on PATH (it comes with {package})"
    return refusal(shaping(1e9))


def refusal(command: str) -> str | None:
    """How a command fails in a throwaway private network; None if it does not."""
    trial = subprocess.run([*_UNSHARE, *command.split()], capture_output=True, text=True)
    return f"`{command}` failed under unshare: {trial.stderr.strip()}" if trial.returncode else None


def in_private_network(command: list[str]) -> list[str]:
    """The command that runs `command` in a user and network namespace of its own."""
    enter = f'ip link set lo up && export {_NAMESPACE}="$(readlink /proc/self/ns/net)" && exec "$@"'
    return [*_UNSHARE, "sh", "-c", enter, "sh", *command]


def rerun_in_private_network() -> NoReturn:
    """Replace this process by the same command, in a network namespace of its own."""
    os.execvp("unshare", in_private_network([sys.executable, *sys.orig_argv[1:]]))


def enter_private_network(needed: bool) -> None:
    """Where it is not needed, the private network only serves to count bytes."""
    if is_private():
        return
    reason = "torchrun owns the network" if launch.under_torchrun() else obstacle()
    if not reason:
        rerun_in_private_network()
    if needed:
        sys.exit(f"cannot shape or meter the link: {reason}. --wire-share 0 runs it unshaped.")


def bytes_moved(interface: str = "lo") -> int:
    """Bytes that have arrived so far, with TCP's own. Means nothing unless private."""
    rows = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(counts.split()[0]) for name, _, counts in rows if name.strip() == interface)


def set_rate(rate: float | None, group: dist.ProcessGroup) -> None:
    """Limit the link that all ranks share to `rate` bit/s, or lift the limit. Collective."""
    if not is_private():
        raise RuntimeError("only the benchmark's private network is ever shaped")
    dist.barrier(group)
    if group.rank() == 0:
        # Deleting a queue that is not there is an error, so there always is one first.
        subprocess.run(shaping(rate or _FASTEST_RATE).split(), check=True)
        if rate is None:
            subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)
    dist.barrier(group)


def calibrate(
    nbytes: int, seconds: float, time_exchange: Callable[[], float], group: dist.ProcessGroup
) -> float:
    """Set and return the rate at which an exchange of `nbytes` takes `seconds`. Collective."""
    rate = min(8 * nbytes / seconds, _FASTEST_RATE)
    set_rate(rate, group)
    # Headers and the burst bend the result a little. More than that is latency, not rate.
    correction = min(max(time_exchange() / seconds, 0.8), 1.25)
    rate = min(rate * correction, _FASTEST_RATE)
    set_rate(rate, group)
    return rate
