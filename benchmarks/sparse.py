"""Time attention under sparse masks, and count how evenly the planner spreads them.

Without a GPU, 2 ranks run on a link on which Ulysses' bytes take half the compute. With one, it
plays a rank of 8 with no link, beside torch's compiled FlexAttention.
"""

import argparse
import gc
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

import seqweave as sw
from benchmarks import link, one_rank
from benchmarks.arguments import positive
from benchmarks.cases import PASSES, Case
from benchmarks.kernels import seconds
from benchmarks.measure import mismatch, shape_link
from benchmarks.report import verdict
from benchmarks.scaling import cluster
from benchmarks.sparse_masks import BLOCK, MASKS, block_mask
from benchmarks.suites import Target
from benchmarks.timing import fresh_group, interleave
from benchmarks.workload import Workload
from seqweave import launch
from seqweave.attention.contests import contests_of
from seqweave.attention.flex.tables import Lists, table_of
from seqweave.plan import cost, search
from seqweave.plan.bands import Native
from seqweave.plan.problem import Problem
from seqweave.plan.shards import Sharding
from seqweave.plan.steps import make_plan

LONG = Case(131072, 40, 40, 128, dtype="bfloat16")


def gathering_keys(
    q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup, mask: object
) -> Tensor:
    """The scheme of torch's context parallelism, on our kernel: torch's has no CPU backward."""
    k, v = (sw.all_gather(x, 1, group, check=False) for x in (k, v))
    return sw.attention(q, k, v, None, block_mask=mask)


def on_ranks(
    group: dist.ProcessGroup, device: torch.device, case: Case, name: str, direction: str
) -> dict[str, float]:
    """In times an even share of one process's fastest attention."""
    rank, ranks = group.rank(), group.size()
    work = Workload(case, direction, rank, ranks, device)
    seen = MASKS[name](case.tokens // BLOCK, case.heads)
    alone = partial(sw.attention, group=None, block_mask=block_mask(seen))
    tensors = work.tensors(case.tokens, case.heads, case.kv_heads, seed=0)
    forms = {str(n): work.step(partial(alone, chunks=n), tensors) for n in (1, 2, case.heads)}
    times = interleave(forms, group, device, 2)  # Fewer heads at a time may suit the caches.
    compute = forms[min(times, key=lambda name: times[name].median)]
    shape_link(work, compute, 1 / ranks, group)
    work.options = {"block_mask": block_mask(seen)}
    with fresh_group() as own:
        contests_of(own).repeats = 0
        theirs = partial(gathering_keys, group=own, mask=block_mask(seen.chunk(ranks, 1)[rank]))
        steps = {"seqweave": work.step(work.ours(own)), "gathered keys": work.step(theirs)}
        if problem := mismatch(steps["gathered keys"](), steps["seqweave"](), case):
            raise RuntimeError(problem)
        times = interleave(steps | {"compute": compute}, group, device, 5)
    link.set_rate(None, group)
    return {name: times[name].median / times["compute"].median * ranks for name in steps}


def timed(case: Case) -> Iterator[Target]:
    for name, make in MASKS.items():
        density = make(case.tokens // BLOCK, case.heads).float().mean()
        for direction in PASSES:
            ratios = launch.run(on_ranks, 2, case, name, direction, device="cpu")[0]
            label = f"{name}, {density:.0%} dense, {direction}"
            yield Target(
                f"{label} (gathered keys {ratios['gathered keys']:.2f})", ratios["seqweave"], 1.15
            )


def problem_of(seen: Tensor, ranks: int) -> tuple[Problem, float]:
    """And the seconds that reading the mask takes, on the device that holds it."""
    lists, start = Lists.of(block_mask(seen)), time.perf_counter()
    pattern, shards = table_of(lists).pattern, Sharding(tuple(sw.shard_sizes(LONG.tokens, ranks)))
    problem = Problem(1, LONG.heads, LONG.kv_heads, (LONG.head_dim,) * 3, shards, shards, pattern)
    return problem, time.perf_counter() - start


def chosen(problem: Problem, training: bool) -> sw.Pipeline:
    setting = cost.Setting(2, 2, training, is_default_kernel=False)
    return search.finalists(problem, cluster(problem.ranks, None), setting)[0].pipeline


def planned() -> Iterator[Target]:
    for name, make in MASKS.items():
        seen = make(LONG.tokens // BLOCK, LONG.heads)
        for ranks in 8, 64:
            gc.collect()  # Or else a full collection of torch's objects may fall into the timing.
            (problem, reading), start = problem_of(seen, ranks), time.perf_counter()
            work = make_plan(problem, chosen(problem, True), 0, Native()).work
            planning = (time.perf_counter() - start) * 1e3
            label = f"{name}, {seen.float().mean():.0%} dense, on {ranks} ranks"
            yield Target(f"{label}: ms to plan, after {reading * 1e3:.0f} to read", planning, 50)
            area = problem.pattern.area_of
            loads = [sum(area(c.rows, head) for c in chunks for head in c.heads) for chunks in work]
            yield Target(f"{label}: busiest over the mean", max(loads) * ranks / sum(loads), 1.05)


def as_one_rank(names: list[str]) -> Iterator[Target]:
    device, ranks = torch.device("cuda"), one_rank.RANKS
    torch._functorch.config.donated_buffer = False  # Backward is run many times.
    compiled = torch.compile(flex_attention, dynamic=False)
    for name in names:
        seen = MASKS[name](LONG.tokens // BLOCK, LONG.heads).to(device)
        (problem, reading), heads = problem_of(seen, ranks), LONG.heads // ranks
        part, whole = block_mask(seen[:heads], for_torch=True), block_mask(seen)
        share = float(seen.float().mean() / seen[:heads].float().mean())

        def alone(*qkv: Tensor, mask: object = part) -> Tensor:
            return compiled(*(x.transpose(1, 2) for x in qkv), block_mask=mask).transpose(1, 2)

        for direction in PASSES:
            work = Workload(LONG, direction, ranks // 2, ranks, device)
            local = work.step(alone, work.tensors(LONG.tokens, heads, heads, seed=0))
            compute = seconds(local, device, one_rank.BUDGET_MS) * share
            work.options = {"block_mask": whole}
            with one_rank.playing(ranks // 2, device, torch.bfloat16) as group:
                step = one_rank.our_step(work, chosen(problem, direction == "backward"), group)
                ours = seconds(step, device, one_rank.BUDGET_MS)
            label = f"{name}, {direction}, of {compute * 1e3:.1f} ms (read in {reading * 1e3:.0f})"
            yield Target(label, ours / compute, 1.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=positive, default=64, help="on 2 ranks: a multiple of 16")
    parser.add_argument("--masks", nargs="+", choices=MASKS, default=list(MASKS), help="on a GPU")
    parser.add_argument("--plans", action="store_true", help="only count, for 128K tokens")
    args = parser.parse_args()
    if args.plans:
        targets = planned()
    elif torch.cuda.is_available():
        targets = as_one_rank(args.masks)
    else:
        link.enter_private_network(needed=True)
        targets = timed(Case(args.blocks * BLOCK, 8, 8, wire_share=1 / 3))
    for target in targets:
        print(verdict(target), flush=True)


if __name__ == "__main__":
    main()
