"""Builds a library's models tiny, splits each, and compares it with one process.

python -m benchmarks.census transformers vaes
"""

import argparse
from collections import Counter
from collections.abc import Iterable

from benchmarks.census import diffusion
from benchmarks.census.compare import Examine, Finding, on_rank
from benchmarks.census.tiny_transformers import TRANSFORMERS, TRANSFORMERS_WITHOUT_BUILDER
from benchmarks.census.tiny_vaes import VAES, VAES_WITHOUT_BUILDER
from seqweave import launch

KINDS: dict[str, tuple[Examine, Iterable[str], Iterable[str]]] = {
    "transformers": (diffusion.transformer, TRANSFORMERS, TRANSFORMERS_WITHOUT_BUILDER),
    "vaes": (diffusion.vae, VAES, VAES_WITHOUT_BUILDER),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.census", description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=[""], metavar="PART", help="of their names")
    arguments = parser.parse_args()
    faults, pool = 0, None
    for kind in arguments.kinds:
        examine, names, unbuilt = KINDS[kind]
        print(f"\n| Of {kind} | Result | Share | Gathers for, or reason |\n|---|---|---|---|")
        counts: Counter[str] = Counter()
        for name in sorted(n for n in names if any(part in n for part in arguments.only)):
            if pool is None or pool.closed:
                pool = launch.Ranks(arguments.ranks, device="cpu", group_timeout=120, threads=1)
            try:
                verdict, share, detail = pool.run(on_rank, examine, name)[0]
            except launch.RankError as error:
                verdict, share, detail = Finding("CRASHED", detail=str(error).splitlines()[-1])
            counts[verdict] += 1
            figure = f"{share:.2f}" if verdict in ("split", "exact") else ""
            print(f"| {name} | {verdict} | {figure} | {detail} |", flush=True)
        faults += counts["WRONG"] + counts["CRASHED"]
        print(
            "\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()) + "."
        )
        if unbuilt:
            print(f"Not built: {', '.join(unbuilt)}.")
    if pool is not None:
        pool.close()
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
