"""The `seqweave` command."""

import argparse
import math
import sys
from collections.abc import Callable, Iterable, Sequence

import torch

from seqweave import check, launch
from seqweave_ops import extension


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.command == "build":
            extension.load()
            print(extension.build())
            return 0
        if options.command == "length":
            print(*_lengths(options), sep="\n")
            return 0
        passed = check.run(
            options.ranks, options.device, options.share_gpu, options.timeout, options.speed
        )
        return 0 if passed else 1
    except (extension.BuildError, launch.RankError, ImportError, ValueError) as error:
        print(f"seqweave {options.command}: {error}", file=sys.stderr)
        return 1


def _lengths(options: argparse.Namespace) -> Iterable[str]:
    from seqweave.integrations.transformers import length

    memory = options.memory
    if memory is None and not torch.cuda.is_available():
        raise ValueError("this machine has no GPU, so give a GPU's GiB with --memory")
    if memory is None:
        memory = torch.cuda.get_device_properties(0).total_memory / length.GIB
    return length.report(
        options.model, options.ranks, memory, options.bytes_per_weight, options.host_memory
    )


def _at_least(least: int, kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return value

    return number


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
        "--speed", action="store_true", help="then time it beside plain Ulysses and torch's ring"
    )
    checker.add_argument(
        "--timeout",
        type=float,
        default=300.0,
        help="seconds that a rank waits for the others (default: %(default)g)",
    )
    length = commands.add_parser(
        "length",
        help="predict the longest sequence that a language model can train on",
        description="Predict from a model's config the longest sequence that a checkpointed step "
        "fits in bf16, with the weights sharded by FSDP. Loads no weights, and needs no GPU.",
    )
    length.add_argument("model", help="hub name or folder")
    length.add_argument(
        "--ranks", type=_at_least(2, int), default=8, help="GPUs in the group (default: 8)"
    )
    length.add_argument(
        "--memory", type=_at_least(1, float), help="GiB of each GPU (default: this machine's)"
    )
    length.add_argument(
        "--bytes-per-weight",
        type=_at_least(0, float),
        default=16,
        help="on the GPUs: 16 for AdamW in fp32 (the default), 2 for LoRA, 0 if on the host",
    )
    length.add_argument(
        "--host-memory", type=_at_least(0, float), help="GiB for each rank to offload into"
    )
    return parser
