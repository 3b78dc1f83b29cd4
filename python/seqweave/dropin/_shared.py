"""What the drop-ins share: the world, refusals, and the gather whose backward slices."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave import collectives
from seqweave.collectives.request import Request, place_in
from seqweave.compiling import between_graphs
from seqweave.group import Group, resolve, resolve_parallel
from seqweave.ranks.agreement import agree


def start_process_group(
    device: torch.device | None = None,
    backend: str | None = None,
    local_rank: int | None = None,
    **keywords: Any,
) -> None:
    """Unless one is running. The default device is the accelerator, if there is one."""
    if dist.is_initialized():
        return
    device = device or torch.accelerator.current_accelerator(check_available=True)
    device = device or torch.device("cpu")
    if device.type != "cpu":
        devices = torch.get_device_module(device)
        if local_rank is None:
            local_rank = int(
                os.environ.get("LOCAL_RANK")
                or os.environ.get("RANK")
                or max(keywords.get("rank", 0), 0)
            )
        devices.set_device(local_rank % max(devices.device_count(), 1))
    dist.init_process_group(backend or dist.get_default_backend_for_device(device), **keywords)


def or_world(group: Group) -> ProcessGroup | None:
    """torch.distributed's reading of None. The result is None only with no process group at all."""
    return resolve(dist.group.WORLD if group is None else group)


def refuse(group: ProcessGroup | None, operation: str, error: Exception) -> NoReturn:
    """Raise `error` in place of this rank's next header, so that the peers raise rather than wait.

    Peers that have no error of their own get a ValueError that quotes this one.
    """
    if group is not None and group.size() > 1:
        with contextlib.suppress(ValueError):
            agree(group, operation, {}, error=str(error))
    raise error


@between_graphs
def gather_then_slice(x: Tensor, dim: int, group: ProcessGroup | None) -> Tensor:
    """Join the ranks' tensors. Backward keeps this rank's part of the gradient, and sums nothing.

    That counts a loss which all ranks compute alike once, so parameter gradients must then be
    summed over ranks. DDP's average gives 1/P of them.
    """
    group = resolve_parallel(group)
    # Backward sends nothing, so the ranks need not agree on who takes a gradient.
    sizes = Request("all_gather", True, dim).settle(x, False, group)
    return _Gather.apply(x, dim, group, sizes)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dim: int, group: ProcessGroup | None, sizes: Sequence[int]
    ) -> Tensor:
        ctx.split = dim, group, sizes
        return collectives.all_gather(x, dim, group, sizes=sizes, check=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Slice.apply(grad, *ctx.split), None, None, None


class _Slice(torch.autograd.Function):
    """A plain slice's backward would lose the peers' terms of a second derivative."""

    @staticmethod
    def forward(
        ctx: Any, whole: Tensor, dim: int, group: ProcessGroup | None, sizes: Sequence[int]
    ) -> Tensor:
        ctx.split = dim, group, sizes
        return whole.split(list(sizes), dim)[place_in(group)[0]].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Gather.apply(grad, *ctx.split), None, None, None
