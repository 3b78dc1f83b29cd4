"""Times each collective beside plain torch.distributed, and counts the halo's bytes."""

import argparse
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed import ProcessGroup

import seqweave as sw
from benchmarks import link, report
from benchmarks.arguments import ranks_at_hand
from benchmarks.plain_collectives import Pair, gather_borders, pairs
from benchmarks.suites import Target
from benchmarks.timing import interleave
from seqweave import launch
from seqweave_ops import backend

SMALL_KIB, LARGE_KIB = 4, 16 << 10


@dataclass(frozen=True)
class Row:
    """Median seconds of one call."""

    name: str
    kib: int
    plain: float
    plain_checked: float
    checked: float
    unchecked: float
    spread: float
    host: float | None  # CPU time with check=False and a transport that does nothing


class _NullTransport:
    def _start(self, *_: object) -> "_NullTransport":
        return self

    all_gather = all_to_all = reduce_scatter = all_reduce = broadcast = wait = _start


def host_seconds(pair: Pair, calls: int = 200) -> float:
    transport: Any = _NullTransport()
    samples = []
    with backend.use(backend.setting(), transport):
        for _ in range(5):
            start = time.thread_time()
            _repeat(partial(pair.ours, check=False), calls)
            samples.append((time.thread_time() - start) / calls)
    return min(samples)


def _repeat(step: Callable[[], object], calls: int) -> None:
    for _ in range(calls):
        step()


def measure(
    group: ProcessGroup, device: torch.device, sizes: Sequence[int], repeats: int, seconds: float
) -> list[Row]:
    rows = []
    for kib in sizes:
        # Back to back, so that a short call is not lost in the barrier before it.
        calls = 10 if kib < 1024 else 1
        for name, pair in pairs(kib << 10, group, device).items():
            if kib > SMALL_KIB and not pair.has_bulk:
                continue
            steps = {
                "plain": pair.plain,
                "checked": partial(pair.ours, check=True),
                "unchecked": partial(pair.ours, check=False),
                **({"plain_checked": pair.plain_checked} if pair.plain_checked else {}),
            }
            _warm_up(list(steps.values()), compare=kib <= LARGE_KIB)
            batches = {key: partial(_repeat, step, calls) for key, step in steps.items()}
            judged = kib <= SMALL_KIB or kib >= LARGE_KIB
            timings = interleave(batches, group, device, repeats, seconds if judged else 0.0)
            medians = {key: timing.median / calls for key, timing in timings.items()}
            medians.setdefault("plain_checked", medians["plain"])
            spread = max(timing.spread for timing in timings.values())
            host = host_seconds(pair) if kib <= SMALL_KIB else None
            rows.append(Row(name, kib, **medians, spread=spread, host=host))
    return rows


def _warm_up(steps: Sequence[Callable[[], Any]], compare: bool) -> None:
    expected = steps[0]()
    for step in steps[1:]:
        result = step()
        if compare:
            torch.testing.assert_close(result, expected)


def halo_bytes(group: ProcessGroup, device: torch.device) -> tuple[Any, Any]:
    """Bytes on the link for a halo, and for all-gathering the borders."""
    x = torch.rand(1, 4, 1 << 16, device=device)
    steps = {
        "halo": partial(sw.halo_pad, x, 1, (1, 1), group),
        "gather": partial(gather_borders, x, group),
    }
    _warm_up(list(steps.values()), compare=False)
    timings = interleave(steps, group, device, 5)
    return timings["halo"].wire_bytes, timings["gather"].wire_bytes


def targets(rows: Sequence[Row]) -> Iterator[Target]:
    for row in rows:
        if row.kib <= SMALL_KIB:
            added = (row.unchecked - row.plain) * 1e6
            yield Target(f"us added by {row.name} at {row.kib} KiB, check=False", added, 30)
        elif row.kib >= LARGE_KIB:
            ratio = max(row.checked / row.plain_checked, row.unchecked / row.plain)
            yield Target(f"times plain for {row.name} at {row.kib >> 10} MiB", ratio, 1.05)


def table(rows: Sequence[Row]) -> str:
    columns = "KiB", "plain us", "checked us", "unchecked us", "spread", "host us"
    lines = [" " * 22 + "".join(f"{column:>14}" for column in columns)]
    for row in sorted(rows, key=lambda row: row.name):
        times = "".join(f"{t * 1e6:14,.0f}" for t in (row.plain, row.checked, row.unchecked))
        host = "" if row.host is None else f"{row.host * 1e6:14.1f}"
        lines.append(f"{row.name:22}{row.kib:14,}{times}{row.spread:14.0%}{host}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.collectives", description=__doc__)
    add = parser.add_argument
    add("--ranks", type=int, default=2)
    add("--kib", type=int, nargs="+", default=[4, 64, 1 << 10, 16 << 10, 256 << 10], metavar="N")
    add("--repeats", type=int, default=5, help="the fewest rounds of each")
    add("--seconds", type=float, default=1.5, help="the least time to measure for each target")
    add("--output", type=Path, default=report.RESULTS, help="the directory for the JSON file")
    args = parser.parse_args()
    if args.ranks < 2 or args.repeats < 1 or min(args.kib) < 1:
        parser.error("--ranks must be at least 2, and --repeats and --kib at least 1")
    obstacle = "torchrun owns the network" if launch.under_torchrun() else None
    if not link.is_private() and not (obstacle := obstacle or link.obstacle()):
        link.rerun_in_private_network()

    # Otherwise gloo's polling thread preempts the one that holds its lock, and spins for
    # milliseconds. Ranks inherit this, and it holds for both contenders.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    results = launch.run(measure, args.ranks, args.kib, args.repeats, args.seconds)
    if not launch.is_leader():
        return
    rows, ranks = results[0], len(results)
    verdicts = list(targets(rows))
    if obstacle is None:
        halo, gather = launch.run(halo_bytes, 4, device="cpu")[0]
        name = f"of the {gather:,.0f} bytes of all-gathering the borders, for halo_pad on 4 ranks"
        verdicts.append(Target(name, halo / gather, 1 / 3))
    print(table(rows), "", sep="\n")
    if obstacle is not None:
        print(f"the halo's bytes were not counted: {obstacle}")
    _, on_gpus = ranks_at_hand(ranks)
    report.conclude(args.output / "collectives.json", ranks, on_gpus, {"results": rows}, verdicts)


if __name__ == "__main__":
    main()
