"""Interleaved timing of steps that all ranks take together."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from benchmarks import link

Step = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    samples: list[float]  # seconds, each the slowest rank's
    wire_bytes: float | None = None  # of one step, over all ranks, where the link counts them

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        if len(self.samples) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / self.median


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def largest(value: float, group: dist.ProcessGroup, device: torch.device) -> float:
    """The largest of the ranks' values."""
    shared = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    return shared.item()


def time_once(step: Step, group: dist.ProcessGroup, device: torch.device) -> float:
    """The slowest rank's seconds, from a common start."""
    dist.barrier(group)
    synchronize(device)
    start = time.perf_counter()
    step()
    synchronize(device)
    return largest(time.perf_counter() - start, group, device)


def interleave(
    steps: Mapping[str, Step],
    group: dist.ProcessGroup,
    device: torch.device,
    repeats: int,
    min_seconds: float = 0.0,
) -> dict[str, Timing]:
    """Time warmed-up steps in rounds of rotating order, so that drift hits all of them alike.

    Quick steps get more than `repeats` rounds, until `min_seconds` have been measured.
    """
    names = list(steps)
    samples: dict[str, list[float]] = {name: [] for name in names}
    moved: dict[str, list[int]] = {name: [] for name in names}
    counted = link.is_private()
    rounds = 0
    while rounds < repeats or sum(map(sum, samples.values())) < min_seconds:
        first = rounds % len(names)
        for name in names[first:] + names[:first]:
            before = link.bytes_moved() if counted else 0
            samples[name].append(time_once(steps[name], group, device))
            if counted:
                moved[name].append(link.bytes_moved() - before)
        rounds += 1
    return {
        name: Timing(samples[name], statistics.median(moved[name]) if counted else None)
        for name in names
    }


@contextmanager
def fresh_group(timeout: timedelta | None = None) -> Iterator[dist.ProcessGroup]:
    """A new group of all ranks. `chunks="auto"` probes a group's link only once."""
    group = dist.new_group(timeout=timeout)
    try:
        yield group
    finally:
        dist.destroy_process_group(group)
