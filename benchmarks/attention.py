"""Time sw.attention beside a serial exchange, other libraries and the limit.

The limit of a pass is max(compute, wire): an even share of the local attention, or one plain
exchange of the ideal bytes, each timed alone. Without GPUs, the link is the rate-limited loopback
of a private network. On GPUs it is used as it is:

    torchrun --nproc-per-node 8 -m benchmarks.attention

`python -m benchmarks.peers` installs the other libraries.
"""

import argparse
import os
import sys
from dataclasses import asdict, fields, replace
from pathlib import Path

import torch

from benchmarks import link, nsys, report, timeline
from benchmarks.arguments import positive, share
from benchmarks.cases import Case
from benchmarks.measure import measure_cases
from benchmarks.suites import Suite, sample_cases, suites
from seqweave import launch


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.attention",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", nargs="?", choices=list(suites(2, [])), help="headline, or models on GPUs")
    add("--ranks", type=positive, default=2, help="ranks to start, outside torchrun (2)")
    add("--repeats", type=positive, help="rounds (3, and more while they take under 2 s)")
    add("--no-peers", action="store_true", help="leave out the other libraries")
    add("--output", type=Path, default=report.RESULTS, metavar="FOLDER", help="for JSON and plot")
    add("--nsys", action="store_true", help="record the timed steps with Nsight Systems")
    add("--timeline", type=Path, metavar="FILE", help="draw the first case's timeline instead")

    add = parser.add_argument_group("the sweep suite").add_argument
    add("--seed", type=int, default=0)
    add("--count", type=positive, default=12, help="cases (12)")
    add("--max-gflop", type=positive, default=16, help="of a forward pass (16; 140 for 32K tokens)")

    add = parser.add_argument_group(
        "a custom case, which differs from the headline by", argument_default=argparse.SUPPRESS
    ).add_argument
    for size in "--tokens", "--heads", "--kv-heads", "--head-dim", "--batch":
        add(size, type=positive, metavar="N")
    add("--causal", action="store_true")
    add("--dtype", choices=["float16", "bfloat16", "float32", "float64"])
    add("--wire-dtype", choices=["float16", "bfloat16", "float8_e4m3fn"])
    add("--wire-share", type=share, help="wire / (compute + wire); 0 leaves the link unshaped")
    add("--chunks", type=positive, nargs="+", metavar="N", help="fixed depths beside auto")
    return parser


def _chosen_suite(args: argparse.Namespace, ranks: int, on_gpus: bool) -> tuple[str, Suite]:
    custom = {f.name: getattr(args, f.name) for f in fields(Case) if f.name in args}
    if not custom:
        name = args.suite or ("models" if on_gpus else "headline")
        return name, suites(ranks, sample_cases(args.seed, args.count, args.max_gflop))[name]
    if args.suite:
        sys.exit("give either a suite or a custom case")
    case = Case(**{"wire_share": 0.5, "kv_heads": custom.get("heads", Case.heads), **custom})
    if case.heads % case.kv_heads:
        sys.exit(f"--kv-heads {case.kv_heads} does not divide {case.heads} heads")
    if case.tokens < ranks:
        sys.exit(f"--tokens must be at least the {ranks} ranks")
    return "custom", Suite([replace(case, chunks=tuple(case.chunks))])


def main() -> None:
    args = _parser().parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    ranks = int(os.environ["WORLD_SIZE"]) if launch.under_torchrun() else args.ranks
    if ranks < 2:
        sys.exit("an exchange needs at least 2 ranks")
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    name, suite = _chosen_suite(args, ranks, on_gpus)
    cases = [replace(case, peers=case.peers and not args.no_peers) for case in suite.cases]
    if args.nsys:
        nsys.rerun_under_nsys(args.output / name)
    if not on_gpus:
        link.enter_private_network(suite.counts_bytes or any(case.wire_share for case in cases))
    elif suite.counts_bytes:
        sys.exit("bytes are counted on loopback; hide the GPUs with CUDA_VISIBLE_DEVICES=")
    else:
        cases = [replace(case, wire_share=None) for case in cases]
    repeats, min_seconds = (args.repeats, 0.0) if args.repeats else (3, 2.0)

    if args.timeline:
        traces = launch.run(timeline.record, ranks, cases[0], repeats)[0]
        if launch.is_leader():
            where = " on rate-limited loopback" if cases[0].wire_share else ""
            timeline.draw(args.timeline, f"{ranks} ranks, {cases[0]}{where}", traces)
            print(f"wrote {args.timeline}")
        return

    results = launch.run(measure_cases, ranks, cases, repeats, min_seconds)[0]
    if launch.is_leader():
        targets = list(suite.targets(results))
        print("", *map(report.table, results), "\n".join(map(report.verdict, targets)), sep="\n\n")
        path = args.output / f"attention-{name}.json"
        content = {"results": results, "targets": [asdict(t) | {"met": t.met} for t in targets]}
        report.write_json(path, report.environment(ranks, on_gpus) | content)
        report.plot(path.with_suffix(".png"), results)
        print(f"wrote {path} and {path.with_suffix('.png')}")


if __name__ == "__main__":
    main()
