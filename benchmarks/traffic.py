"""The bytes that sw.attention moves on a slow link, as the private network counts them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from benchmarks import link, needs, pipelines
from benchmarks.cases import BOTH_PASSES, OURS, Case
from benchmarks.suites import Target
from benchmarks.timing import interleave
from benchmarks.workload import Workload
from seqweave import Pipeline

RANKS = 4
RATE = 2e8  # bit/s, at which Ulysses' bytes take longer than the compute in every case here
_GROUPED = {"tokens": 4096, "heads": 16, "kv_heads": 4, "causal": True}
_ANY = 1.1, 1.1
BOUNDS = {  # as shares of Ulysses' bytes, in forward and in both passes
    Case(4096, 32, 2): (0.25, 0.4),
    Case(**_GROUPED, window=128): (0.06, 0.08),
    Case(**_GROUPED, documents=16): (0.12, 0.15),
    Case(**_GROUPED): _ANY,
    Case(**_GROUPED, order="zigzag"): _ANY,
    Case(**_GROUPED, documents=8, long_document=2048): _ANY,
    **{Case(4096, *heads): _ANY for heads in ((16, 16), (16, 4), (9, 3), (4, 1))},
}


@dataclass(frozen=True)
class Traffic:
    case: Case
    direction: str
    pipeline: Pipeline
    moved_bytes: float  # by all ranks, with our header and TCP's own
    least_bytes: int
    ulysses_bytes: int

    @property
    def share(self) -> float:
        return self.moved_bytes / self.ulysses_bytes

    def __str__(self) -> str:
        return (
            f"{self.case.shape}: {self.direction}\n  {self.share:.3f} of Ulysses' bytes (the least "
            f"is {self.least_bytes / self.ulysses_bytes:.3f}) by {pipelines.label(self.pipeline)}"
        )


def count(group: dist.ProcessGroup, device: torch.device, cases: Sequence[Case]) -> list[Traffic]:
    """Forward without gradients, then a training step's two passes, for each case."""
    link.set_rate(RATE, group)
    found, ranks = [], group.size()
    for case in cases:
        for passes, direction in enumerate(("forward", BOTH_PASSES), 1):
            work = Workload(case, direction, group.rank(), ranks, device)
            pipeline = work.explain(group).pipeline  # The probe's bytes are spent here.
            step = work.step(work.own_contenders(group)[OURS])
            moved = interleave({OURS: step}, group, device, 1)[OURS].wire_bytes
            assert moved is not None
            needed = needs.least_bytes(case, ranks), needs.ulysses_bytes(case, ranks)
            found.append(Traffic(case, direction, pipeline, moved, *(passes * n for n in needed)))
    link.set_rate(None, group)
    return found


def targets(results: Sequence[Traffic], bounds: Mapping[Case, Sequence[float]]) -> Iterator[Target]:
    for result in results:
        name = f"{result.case.shape}: {result.direction}, bytes over Ulysses'"
        yield Target(name, result.share, bounds[result.case][result.direction == BOTH_PASSES])
