"""`seqweave check`: first values against one process, and then speed beside the plain ways."""

from functools import partial

import torch

from seqweave import launch
from seqweave.check import speed, values


def run(
    ranks: int | None, device: str | None, share_gpu: bool, timeout: float, with_speed: bool
) -> bool:
    """Print the tables, and say whether all values matched."""
    ranks = max(2, torch.cuda.device_count()) if ranks is None else ranks
    on_ranks = partial(launch.run, device=device, share_gpu=share_gpu, timeout=timeout)
    lines, passed = on_ranks(values.report, ranks)[0]
    _say(*lines, "", "PASSED" if passed else "FAILED")
    if with_speed and passed:
        _say("", *on_ranks(speed.report, ranks)[0])
    return bool(passed)


def _say(*lines: str) -> None:
    if launch.is_leader():
        print(*lines, sep="\n", flush=True)
