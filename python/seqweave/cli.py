"""The `seqweave` command."""

import argparse
import sys
from collections.abc import Sequence

from seqweave import check, launch
from seqweave_ops import extension


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.command == "build":
            extension.load()
            print(extension.build())
            return 0
        passed = check.run(options.ranks, options.device, options.share_gpu, options.timeout)
        return 0 if passed else 1
    except (extension.BuildError, launch.RankError, ValueError) as error:
        print(f"seqweave {options.command}: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="seqweave", description="Sequence-parallel attention.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile the extension now, and print where it is")
    checker = commands.add_parser(
        "check",
        help="compare attention on several ranks with one process",
        description="Compare output and gradients with one process; exit with 1 if they differ. "
        "Starts its own ranks, or joins torchrun's.",
    )
    checker.add_argument(
        "--ranks", type=int, help="how many to start (default: one for each GPU, at least 2)"
    )
    checker.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU for every rank"
    )
    checker.add_argument(
        "--share-gpu", action="store_true", help="put several ranks on a GPU if there are too few"
    )
    checker.add_argument(
        "--timeout",
        type=float,
        default=300.0,
        help="seconds that a rank waits for the others (default: %(default)g)",
    )
    return parser
