"""Which calls are worth a race between kernels, and which of them count as the same kind."""

from math import ceil, log
from typing import NamedTuple

import torch

from seqweave.plan.problem import Pipeline, Problem

LEAST_WORK = 1e11  # operations of a rank's forward. Below it, the host's time decides.
_REACHES = 256, 4096  # Kernels rank alike beyond these.
_MOST_ROWS = 2**18  # of one FlexAttention call, whose lists grow with their square


class Kind(NamedTuple):
    """It holds no length, so a new one races nothing again."""

    device: torch.device
    dtype: torch.dtype
    widths: tuple[int, int]
    group_size: int  # query heads for each key head
    pattern: str  # "dense", "window", "documents" or "blocks"
    is_causal: bool
    reach: int  # keys that a row sees, to the next power of 4
    softcap: float | None
    training: bool
    is_long: bool


def kind_of(
    problem: Problem,
    pipelines: list[Pipeline],
    device: torch.device,
    dtype: torch.dtype,
    softcap: float | None,
    training: bool,
) -> Kind | None:
    """None for a call that keeps torch's choice."""
    pattern, (_, width, value_width) = problem.pattern, problem.widths
    pairs = problem.batch * problem.heads * pattern.area / problem.ranks
    if not races_on(device, dtype) or 2 * pairs * (width + value_width) < LEAST_WORK:
        return None
    features = {
        "blocks": pattern.blocks is not None,
        "documents": pattern.documents is not None,
        "window": pattern.has_window,
        "dense": True,
    }
    name = next(name for name, is_there in features.items() if is_there)
    reach = 4 ** ceil(log(max(pattern.area / pattern.rows, 1), 4))
    return Kind(
        device,
        dtype,
        (width, value_width),
        problem.group_size,
        name,
        pattern.high == 0,
        min(max(reach, _REACHES[0]), _REACHES[1]),
        softcap,
        training,
        any(x.strip or pattern.rows > _MOST_ROWS * x.row_groups for x in pipelines),
    )


def races_on(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype.itemsize == 2
