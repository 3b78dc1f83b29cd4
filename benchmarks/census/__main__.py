"""Builds a library's models tiny, splits each, and compares it with one process.

python -m benchmarks.census transformers vaes language tiles
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from functools import partial

from benchmarks.census.compare import Examine, Finding, on_rank
from seqweave import launch

Kind = tuple[Examine, Iterable[str], Iterable[str]]  # how to examine, what, and what is left out


def _transformers() -> Kind:
    from benchmarks.census import diffusion
    from benchmarks.census import tiny_transformers as tiny

    return diffusion.transformer, tiny.TRANSFORMERS, tiny.TRANSFORMERS_WITHOUT_BUILDER


def _vaes() -> Kind:
    from benchmarks.census import diffusion, tiny_vaes

    return diffusion.vae, tiny_vaes.VAES, tiny_vaes.VAES_WITHOUT_BUILDER


def _language(checkpoints: bool = False) -> Kind:
    from benchmarks.census import language

    return partial(language.causal_model, checkpoints=checkpoints), language.MODEL_TYPES, ()


# Each imports its own library, so the other need not be installed.
KINDS = {
    "transformers": _transformers,
    "vaes": _vaes,
    "language": _language,
    "tiles": partial(_language, True),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.census", description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=[""], metavar="PART", help="of their names")
    arguments = parser.parse_args()
    faults, pool = 0, None
    for kind in arguments.kinds:
        examine, names, unbuilt = KINDS[kind]()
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
