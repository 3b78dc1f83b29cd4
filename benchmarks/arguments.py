"""Types of the command-line arguments that several benchmarks take."""

import argparse
import os

import torch

from seqweave import launch


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def share(text: str) -> float | None:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 0 and below 1")
    return float(text) or None


def ranks_at_hand(asked: int) -> tuple[int, bool]:
    """How many ranks will run, as torchrun may decide, and whether each has a GPU."""
    ranks = int(os.environ["WORLD_SIZE"]) if launch.under_torchrun() else asked
    return ranks, torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
