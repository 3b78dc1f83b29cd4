"""Time sw.attention beside a serial exchange, other libraries and the limit.

The limit of a pass is max(compute, wire): an even share of the fastest local attention, or one
plain exchange of the least bytes that any division needs, each timed alone. Without GPUs, the link
is the rate-limited loopback of a private network, and its rate is set by Ulysses' bytes. On GPUs it
is used as it is:

    torchrun --nproc-per-node 8 -m benchmarks.attention

`python -m benchmarks.peers` installs the other libraries.
"""

import argparse
import os
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from benchmarks import link, nsys, pipelines, report, timeline, traffic
from benchmarks.arguments import positive, ranks_at_hand, share
from benchmarks.cases import Case
from benchmarks.measure import measure_cases
from benchmarks.suites import LINKS, Suite, sample_cases, suites
from seqweave import launch


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.attention",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", nargs="?", choices=[*suites(2, []), "bytes"], help="headline, or models on GPUs")
    add("--ranks", type=positive, help="ranks to start, outside torchrun (2; 4 for bytes)")
    add("--repeats", type=positive, help="rounds (3, and more while they take under 2 s)")
    add("--no-peers", action="store_true", help="leave out the other libraries")
    add("--output", type=Path, default=report.RESULTS, metavar="FOLDER", help="for JSON and plot")
    add("--nsys", action="store_true", help="profile the first case with Nsight Systems instead")
    add("--timeline", type=Path, metavar="FILE", help="draw the first case's timeline instead")

    add = parser.add_argument_group("the sweep suite").add_argument
    add("--seed", type=int, default=0, dest="sweep_seed", metavar="N")
    add("--count", type=positive, default=20, help="cases (20)")
    add("--links", choices=LINKS, default="slowed", help="(slowed)")
    add("--max-gflop", type=positive, default=12, help="of a forward pass (12)")

    add = parser.add_argument_group(
        "a custom case, which differs from the headline by", argument_default=argparse.SUPPRESS
    ).add_argument
    for size in "--tokens", "--heads", "--kv-heads", "--head-dim", "--batch":
        add(size, type=positive, metavar="N")
    add("--causal", action="store_true")
    add("--order", choices=["zigzag"])
    add("--window", type=positive, metavar="N", help="keys before a query, and after unless causal")
    add("--documents", type=positive, metavar="N", help="how many, of random lengths")
    add("--long-document", type=positive, metavar="N", help="the tokens of one of them")
    add("--long-at", type=int, metavar="N", help="how many come before that one")
    add("--document-seed", type=int, dest="seed", metavar="N")
    add("--dtype", choices=["float16", "bfloat16", "float32", "float64"])
    add("--wire-dtype", choices=["float16", "bfloat16", "float8_e4m3fn"])
    add("--wire-share", type=share, help="Ulysses' wire / (compute + wire); 0 is unshaped")
    add(
        "--chunks",
        type=pipelines.parse,
        nargs="+",
        metavar="CHOICE",
        help="beside auto: depths, or Pipelines such as row_groups=2,chunks=4,first=4,balance=0.5",
    )
    return parser


def _custom_case(given: dict[str, Any], ranks: int) -> Case:
    case = Case(**{"wire_share": 0.5, "kv_heads": given.get("heads", Case.heads), **given})
    documents = case.documents or 1
    if case.heads % case.kv_heads:
        sys.exit(f"--kv-heads {case.kv_heads} does not divide {case.heads} heads")
    if case.tokens < ranks:
        sys.exit(f"--tokens must be at least the {ranks} ranks")
    if case.documents and case.batch > 1:
        sys.exit("--documents needs a batch of 1")
    if case.long_document and documents < 2:
        sys.exit("--long-document needs at least 2 --documents")
    if (case.long_document or 1) + documents - 1 > case.tokens:
        sys.exit(f"the documents do not fit into {case.tokens} tokens")
    if any(not isinstance(x, int) and ranks % x.row_groups for x in case.chunks):
        sys.exit(f"row_groups must divide the {ranks} ranks")
    return replace(case, chunks=tuple(case.chunks))


def _count_bytes(ranks: int, folder: Path) -> None:
    link.enter_private_network(needed=True)
    results = launch.run(traffic.count, ranks, list(traffic.BOUNDS), device="cpu")[0]
    print(f"{ranks} ranks, loopback limited to {traffic.RATE / 1e6:,.0f} Mbit/s")
    print(*results, "", sep="\n")
    targets = list(traffic.targets(results, traffic.BOUNDS))
    report.conclude(folder / "attention-bytes.json", ranks, False, {"results": results}, targets)


def main() -> None:
    args = _parser().parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    ranks, on_gpus = ranks_at_hand(args.ranks or (traffic.RANKS if args.suite == "bytes" else 2))
    if ranks < 2:
        sys.exit("an exchange needs at least 2 ranks")
    custom = {f.name: getattr(args, f.name) for f in fields(Case) if f.name in args}
    if custom and args.suite:
        sys.exit("give either a suite or a custom case")
    if args.suite == "bytes":
        _count_bytes(ranks, args.output)
        return
    if custom:
        name, suite = "custom", Suite([_custom_case(custom, ranks)])
    else:
        name = args.suite or ("models" if on_gpus else "headline")
        sample = sample_cases(args.sweep_seed, args.count, args.max_gflop, ranks, args.links)
        suite = suites(ranks, sample)[name]
    cases = [replace(case, peers=case.peers and not args.no_peers) for case in suite.cases]
    if args.nsys:
        nsys.require()
    if not on_gpus:
        link.enter_private_network(any(case.wire_share for case in cases))
    else:
        cases = [replace(case, wire_share=None) for case in cases]
    repeats, min_seconds = (args.repeats, 0.0) if args.repeats else (3, 2.0)

    if args.nsys and not nsys.is_recording():  # Under nsys, no namespace could be entered.
        nsys.rerun_and_report(args.output / name, on_gpus)
        return
    if args.nsys:
        launch.run(nsys.record, ranks, cases[0], repeats)
        return
    if args.timeline:
        traces = launch.run(timeline.record, ranks, cases[0], repeats)[0]
        if launch.is_leader():
            where = " on rate-limited loopback" if cases[0].wire_share else ""
            timeline.draw(args.timeline, f"{ranks} ranks, {cases[0]}{where}", traces)
            print(f"wrote {args.timeline}")
        return

    results = launch.run(measure_cases, ranks, cases, repeats, min_seconds)[0]
    if launch.is_leader():
        print("", *map(report.table, results), "", sep="\n\n")
        path = args.output / f"attention-{name}.json"
        report.conclude(path, ranks, on_gpus, {"results": results}, list(suite.targets(results)))
        report.plot(path.with_suffix(".png"), results)
        print(f"wrote {path.with_suffix('.png')}")


if __name__ == "__main__":
    main()
