"""Refit the constants of the cost model behind `chunks="auto"`, from timings of its whole menu.

Without a GPU, 2 ranks run random cases on the rate-limited loopback of a private network. With one,
it plays a rank of 8 with no link, which fits all but what a message costs. Copy the values that it
prints into `seqweave/plan/machine.py`.
"""

import argparse
import pickle
import random
import statistics
from collections.abc import Sequence
from math import log
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import seqweave as sw
from benchmarks import link, one_rank, report
from benchmarks.arguments import positive
from benchmarks.cases import BOTH_PASSES, Case
from benchmarks.kernels import seconds
from benchmarks.measure import best_compute, shape_link
from benchmarks.scaling import cluster
from benchmarks.suites import sample_cases
from benchmarks.timing import fresh_group, interleave
from benchmarks.workload import Workload
from seqweave import launch
from seqweave.plan import cost, search
from seqweave.plan.machine import TYPICAL_CPU, TYPICAL_GPU, Machine

ON_ANY_DEVICE = "copy", "call_overhead", "edge_keys"
FITTED = {
    "cpu": (*ON_ANY_DEVICE, "message_overhead", "byte_overhead"),
    "cuda": (*ON_ANY_DEVICE, "host_overhead", "shape_power"),
}
MOST_TIMED = 12  # of a case's offers: the most promising, and as many others


class Sample(NamedTuple):
    case: Case
    ranks: int
    machine: Machine
    setting: cost.Setting
    seconds: dict[sw.Pipeline, float]

    def predicted(self, pipeline: sw.Pipeline, constants: dict[str, float]) -> float:
        machine, problem = self.machine._replace(**constants), self.case.problem(self.ranks)
        estimate = cost.Estimate(problem, pipeline, machine, self.setting)
        return sum(estimate.of_pass(x).seconds for x in (False, True)[: 1 + self.setting.training])

    def worth_timing(self) -> list[sw.Pipeline]:
        offers = search.offers(self.case.problem(self.ranks), self.machine, self.setting)
        ranked = sorted(offers, key=lambda pipeline: self.predicted(pipeline, {}))
        best, rest = ranked[: MOST_TIMED // 2], ranked[MOST_TIMED // 2 : 3 * MOST_TIMED]
        return best + random.Random(0).sample(rest, min(len(rest), MOST_TIMED // 2))


def on_ranks(group: dist.ProcessGroup, device: torch.device, cases: Sequence[Case]) -> list[Sample]:
    samples = []
    for number, case in enumerate(cases):
        direction = BOTH_PASSES if number % 5 in (2, 4) else "forward"
        work = Workload(case, direction, group.rank(), group.size(), device)
        shape_link(work, *best_compute(work, group), group)
        with fresh_group() as own:
            plan = work.explain(own)
            sample = Sample(case, own.size(), plan.machine, plan.call.recipe.setting, {})
            steps = {x: work.step(work.ours(own, x)) for x in sample.worth_timing()}
            for pipeline, timing in interleave(steps, group, device, 3).items():
                sample.seconds[pipeline] = min(timing.samples)
        link.set_rate(None, group)
        samples.append(sample)
    return samples


def on_one_gpu(case: Case, direction: str) -> Sample:
    """The copies that stand for its transfers run at the device's own rate."""
    device, ranks = torch.device("cuda"), one_rank.RANKS
    setting = cost.Setting(2, 2, training=direction != "forward")
    sample = Sample(case, ranks, cluster(ranks, None), setting, {})
    work = Workload(case, direction, ranks - 1, ranks, device)
    with one_rank.playing(ranks - 1, device, torch.bfloat16) as group:
        for pipeline in sample.worth_timing():
            sample.seconds[pipeline] = seconds(one_rank.our_step(work, pipeline, group), device, 20)
    return sample._replace(
        machine=sample.machine._replace(link=1e15, latency=0, message_overhead=0)
    )


def errors(samples: Sequence[Sample], constants: dict[str, float]) -> list[float]:
    """Logarithmic, and beside a case's mean, since only the order of its plans matters."""
    found = []
    for sample in samples:
        own = [log(sample.predicted(x, constants) / took) for x, took in sample.seconds.items()]
        found += [error - statistics.fmean(own) for error in own]
    return found


def regrets(samples: Sequence[Sample], constants: dict[str, float]) -> list[float]:
    """The time of each case's best predicted plan, over that of its fastest."""
    return [
        x.seconds[min(x.seconds, key=lambda plan: x.predicted(plan, constants))]
        / min(x.seconds.values())
        for x in samples
    ]


def fit(samples: Sequence[Sample], start: dict[str, float]) -> dict[str, float]:
    """One constant at a time, in ever smaller steps."""
    best = start
    for factor in 2, 2, 1.5, 1.5, 1.2, 1.2, 1.1:
        for name in start:
            options = [best | {name: best[name] * x} for x in (1, factor, 1 / factor)]
            best = min(options, key=lambda x: sum(map(abs, errors(samples, x))))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=positive, default=24, help="cases on the CPU")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--output", type=Path, default=report.RESULTS, metavar="FOLDER")
    parser.add_argument("--again", action="store_true", help="use the timings in that folder")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    path = args.output / "refit.pickle"
    if args.again:
        device, rows = pickle.loads(path.read_bytes())
        samples = [Sample(*row) for row in rows]
    elif device == "cuda":
        samples = [on_one_gpu(case, "forward") for case in one_rank.CASES]
    else:
        link.enter_private_network(needed=True)
        samples = launch.run(on_ranks, 2, sample_cases(args.seed, args.count, 12, 2))[0]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps((device, list(map(tuple, samples)))))
    typical = TYPICAL_CPU if device == "cpu" else TYPICAL_GPU
    now = {name: getattr(typical, name) for name in FITTED[device]}
    for name, constants in ("now", now), ("refitted", fit(samples, now)):
        error, lost = (
            statistics.fmean(map(abs, errors(samples, constants))),
            regrets(samples, constants),
        )
        print(f"{name}: {', '.join(f'{key}={x:.2g}' for key, x in constants.items())}")
        print(f"  mean error {error:.1%}; its choice takes {statistics.median(lost):.2f} times the")
        print(f"  fastest plan's time in the median case, and {max(lost):.2f} in the worst")


if __name__ == "__main__":
    main()
