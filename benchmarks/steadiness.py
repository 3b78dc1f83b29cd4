"""Whether fresh groups, each with a probe of its own, choose alike on one link."""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist

from benchmarks import link, pipelines
from benchmarks.cases import Case
from benchmarks.measure import best_compute, shape_link
from benchmarks.timing import fresh_group
from benchmarks.workload import Workload


def choices(
    group: dist.ProcessGroup, device: torch.device, cases: Sequence[Case], groups: int
) -> dict[str, dict[str, int]]:
    """For each pass of each case, how many of the groups chose each Pipeline, commonest first."""
    found = {}
    for case in cases:
        for direction in case.passes:
            work = Workload(case, direction, group.rank(), group.size(), device)
            shape_link(work, *best_compute(work, group), group)
            chosen: Counter[str] = Counter()
            for _ in range(groups):
                with fresh_group() as fresh:
                    chosen[pipelines.label(work.explain(fresh).pipeline)] += 1
            link.set_rate(None, group)
            found[f"{case}: {direction}"] = dict(chosen.most_common())
    return found
