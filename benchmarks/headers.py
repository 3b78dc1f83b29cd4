"""What a call's checks cost a rank's CPU, as the ranks grow.

The ranks share this machine's cores, so it counts processor time, with that of gloo's threads.
"""

import argparse
import multiprocessing
import os
import statistics
import time

import torch
import torch.distributed as dist

from benchmarks.arguments import positive
from benchmarks.report import verdict
from benchmarks.suites import Target
from seqweave import launch
from seqweave.ranks.agreement import agree
from seqweave.ranks.failures import guard


def checks(group: dist.ProcessGroup, device: torch.device, calls: int) -> float:
    """Seconds for both rounds of a pass."""

    def timed() -> float:
        start = time.process_time()
        for _ in range(calls):
            with guard(group, "attention"):
                agree(group, "attention", {"heads": 32}, [1000 + group.rank()] * 2)
        return (time.process_time() - start) / calls

    return min(timed() for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", nargs="+", type=positive, default=[2, 8, 32, 64])
    parser.add_argument("--calls", type=positive, default=50)
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["seqweave"])  # One import serves all ranks.
    # gloo's thread spins while a rank that holds its lock is off the core, as waking it may cause.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    costs = {}
    for size in args.ranks:
        with launch.Ranks(size, device="cpu", threads=1, start_method="forkserver") as ranks:
            costs[size] = statistics.median(ranks.run(checks, args.calls))
        print(f"{size:4} ranks: {costs[size] * 1e6:6.0f} us a pass", flush=True)
    if {8, 64} <= costs.keys():
        print(verdict(Target("64 ranks over 8", costs[64] / costs[8], 2)))


if __name__ == "__main__":
    main()
