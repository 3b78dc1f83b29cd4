"""The host's time for a call of attention, with the C++ extension and with the Python fallback.

The tensors are so small that even a CPU's time is the host's. With a group, this process is one
rank of 8 on torch's fake backend, whose collectives return at once.

    python -m benchmarks.host
"""

import timeit
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import seqweave as sw
from seqweave.check.ulysses import sdpa
from seqweave_ops import backend

RANKS, CHUNKS = 8, 4
BACKENDS = "native", "python"


def microseconds(step: Callable[[], object], number: int) -> float:
    drain = torch.cuda.synchronize if torch.cuda.is_available() else "pass"
    step()
    return min(timeit.repeat(step, drain, number=number, repeat=25)) / number * 1e6


@torch.no_grad()
def measure(group: dist.ProcessGroup, number: int = 20) -> dict[str, list[float]]:
    """By row, the time with each of BACKENDS."""
    ones = partial(
        torch.ones, dtype=torch.bfloat16, device=torch.accelerator.current_accelerator(True)
    )
    alone, shard = ones(1, 16, 8, 64), ones(1, 2, 8 * RANKS, 64)
    calls = {
        "no group": partial(sw.attention, alone, alone, alone, None),
        f"one rank of {RANKS}": partial(sw.attention, shard, shard, shard, group, check=False),
    }
    recv, counts = torch.empty_like(shard), [shard.numel() // RANKS] * RANKS
    rows: dict[str, list[float]] = {}
    for name in BACKENDS:
        with backend.use(name):
            times = {"SDPA alone": microseconds(partial(sdpa, alone, alone, alone), number)}
            for where, call in calls.items():
                one, more = (microseconds(partial(call, chunks=n), number) for n in (1, CHUNKS))
                times[f"a call, {where}"] = one
                times[f"each further chunk, {where}"] = (more - one) / (CHUNKS - 1)
            start = partial(backend.transport().all_to_all, group, recv, shard, counts, counts)
            times["one all-to-all"] = microseconds(lambda start=start: start().wait(), number)
        for row, value in times.items():
            rows.setdefault(row, []).append(value)
    return rows


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=RANKS)
    print(f"{'us, forward':36}", *(f"{name:>8}" for name in BACKENDS))
    for row, values in measure(dist.group.WORLD).items():
        print(f"{row:36}", *(f"{value:8.0f}" for value in values))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
