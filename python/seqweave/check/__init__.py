"""`seqweave check`: first values against one process, and then speed beside the plain ways."""

import torch
from torch.distributed import ProcessGroup

from seqweave import launch
from seqweave.check import speed, values


def run(
    ranks: int | None, device: str | None, share_gpu: bool, timeout: float, with_speed: bool
) -> bool:
    """Print the tables, and say whether all values matched."""
    if ranks is None:
        ranks = max(2, torch.cuda.device_count())
    (lines, passed), *_ = launch.run(
        report, ranks, with_speed, device=device, share_gpu=share_gpu, timeout=timeout
    )
    if launch.is_leader():
        print(*lines, "", "PASSED" if passed else "FAILED", sep="\n")
    return bool(passed)


def report(group: ProcessGroup, device: torch.device, with_speed: bool) -> tuple[list[str], bool]:
    lines, passed = values.report(group, device)
    if with_speed and passed and group.size() > 1:
        lines += ["", *speed.report(group, device)]
    return lines, passed
