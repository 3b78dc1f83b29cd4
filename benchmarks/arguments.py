"""Types of the command-line arguments that several benchmarks take."""

import argparse


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def share(text: str) -> float | None:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 0 and below 1")
    return float(text) or None
