"""Time the planner on the host, and count how often fresh groups on one link choose alike.

The plans are a middle rank's, for training in bf16 on machines of 8 GPUs. None is needed to make
them. The steadiness is of 2 real ranks on the rate-limited loopback of a private network.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import link, report, steadiness
from benchmarks.arguments import positive
from benchmarks.cases import Case
from benchmarks.scaling import cluster
from benchmarks.suites import DIVISIONS, Target
from benchmarks.timing import Timing
from seqweave import launch
from seqweave.attention.exchange import routes
from seqweave.attention.options import Options
from seqweave.collectives.halo_plan import plan_halo
from seqweave.plan import cost, search
from seqweave.plan.pattern import Pattern
from seqweave.plan.problem import Problem
from seqweave.plan.steps import cached_plan

SETTING = cost.Setting(item_bytes=2, wire_bytes=2, training=True)
FAR_LINK = 25e9
LLAMA = Case(2**20, 32, 8, 128, causal=True)
PACKED = replace(LLAMA, documents=10_000)
NEW_BATCH_MS = {8: 20, 64: 100}  # by ranks
SEARCH_RANKS, SEARCH_MS = 256, 300
HALO_RANKS = 1024
STEADY_CASES = [list(DIVISIONS)[row] for row in (0, 3, 4, 6)]  # full, packed, causal, half
UNSTEADY_SHARE = 0.1


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _forget() -> None:
    """Empty all of seqweave's caches."""
    for found in gc.get_objects():
        if type(found) is type(search.finalists) and found.__module__.startswith("seqweave"):
            found.cache_clear()


def _plan_batch(cu_seqlens: torch.Tensor, shapes: Problem) -> None:
    """What a call does on the host for both passes, besides agreeing with the other ranks."""
    ranks, tokens = shapes.ranks, shapes.queries.total
    options = Options(is_causal=True, cu_seqlens=cu_seqlens).normalized(ranks)
    pattern = Pattern(tokens, tokens, high=0, documents=options.cu_seqlens)
    problem = replace(
        shapes, queries=replace(shapes.queries), keys=replace(shapes.keys), pattern=pattern
    )
    pipeline = search.finalists(problem, cluster(ranks, FAR_LINK), SETTING)[0].pipeline
    plan = cached_plan(problem, pipeline, ranks // 2, SETTING.native)
    for grads in None, (True, True, True):
        routes(plan, torch.bfloat16, torch.bfloat16, grads)


def new_batches(ranks: int, count: int) -> Timing:
    """One after another, as in training, so only the first finds the caches empty."""
    _forget()
    shapes = LLAMA.problem(ranks)
    batches = (torch.tensor(replace(PACKED, seed=seed).cu_seqlens) for seed in range(count))
    return Timing([_seconds(partial(_plan_batch, batch, shapes)) for batch in batches])


def _cold(make: Callable[[], Callable[[], object]], repeats: int) -> Timing:
    samples = []
    for _ in range(repeats):
        _forget()
        samples.append(_seconds(make()))
    return Timing(samples)


def _search(case: Case) -> Callable[[], object]:
    machine = cluster(SEARCH_RANKS, FAR_LINK)
    return partial(search.finalists, case.problem(SEARCH_RANKS), machine, SETTING)


def _halo() -> Callable[[], object]:
    return partial(plan_halo, (64,) * HALO_RANKS, HALO_RANKS // 2, 3, 3, "constant")


def host_times(batches: int, repeats: int) -> Iterator[tuple[str, Timing, float | None]]:
    """What was timed, the times, and the milliseconds that it may take."""
    for ranks, bound in NEW_BATCH_MS.items():
        first, *later = new_batches(ranks, 1 + batches).samples
        what = f"batch of {PACKED.documents:,} documents on {ranks} ranks"
        yield f"the first {what}", Timing([first]), None
        yield f"a new {what}", Timing(later), bound
    masks = {"causal": LLAMA, "zigzag": replace(LLAMA, order="zigzag"), "packed": PACKED}
    for name, case in masks.items():
        timing = _cold(partial(_search, case), repeats)
        yield f"a cold search on {SEARCH_RANKS} ranks, {name}", timing, SEARCH_MS
    yield f"plan_halo on {HALO_RANKS:,} ranks", _cold(_halo, repeats), None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.planning",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("part", nargs="?", choices=["time", "steadiness"], help="(both)")
    add("--batches", type=positive, default=50, help="fresh ones to plan (%(default)s)")
    add("--repeats", type=positive, default=3, help="of each cold call (%(default)s)")
    add("--groups", type=positive, default=10, help="fresh ones on each link (%(default)s)")
    add("--output", type=Path, default=report.RESULTS, metavar="FOLDER", help="for the JSON")
    return parser


def main() -> None:
    args = _parser().parse_args()
    if args.part != "time":
        link.enter_private_network(needed=True)
    times, chosen, targets = {}, {}, []
    if args.part != "steadiness":
        print(f"{'median ms':>10}{'worst ms':>10}")
        for name, timing, bound in host_times(args.batches, args.repeats):
            times[name] = timing
            print(f"{timing.median * 1e3:10.1f}{max(timing.samples) * 1e3:10.1f}  {name}")
            if bound:
                targets.append(Target(f"{name}, median ms", timing.median * 1e3, bound))
    if args.part != "time":
        chosen = launch.run(steadiness.choices, 2, STEADY_CASES, args.groups, device="cpu")[0]
    for name, counts in chosen.items():
        print(name, *(f"{n:4} of {args.groups}: {label}" for label, n in counts.items()), sep="\n")
        others = (args.groups - max(counts.values())) / args.groups
        targets.append(Target(f"{name}, share of groups that differ", others, UNSTEADY_SHARE))
    content = {"times": times, "choices": chosen}
    report.conclude(args.output / "planning.json", 2, False, content, targets)


if __name__ == "__main__":
    main()
