"""`broadcast`: tensors travel as tensors, and whatever holds them as a pickle."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.collectives import dispatch
from seqweave.collectives.buffers import dense
from seqweave.collectives.handle import Several
from seqweave.collectives.request import Request, place_in, refusal, source_rank
from seqweave.compiling import between_graphs
from seqweave.group import Group, resolve_parallel
from seqweave.ranks import transport
from seqweave.ranks.agreement import agree, broadcast_bytes, broadcast_on_host
from seqweave.ranks.failures import guard
from seqweave.torch_private import devices_of


def broadcast(item: Any, group: Group, *, src: int = 0, check: bool = True) -> Any:
    """The `item` of the group's rank `src`; the others' is ignored. There is no gradient.

    Tensors anywhere inside it arrive contiguous, on the receiver's own device of the same type.
    The rest is pickled, so the group must be trusted. With `check=False`, every rank passes one
    tensor of the same shape, dtype and device type.
    """
    if check:
        return _broadcast_item(item, resolve_parallel(group), src)
    x = item.detach() if isinstance(item, Tensor) else item
    return dispatch.run(Request("broadcast", False, src=src), x, group)


@between_graphs
def _broadcast_item(item: Any, group: ProcessGroup | None, src: int) -> Any:
    with guard(group, "broadcast"):
        return _send_item(item, group, src)


def _send_item(item: Any, group: ProcessGroup | None, src: int) -> Any:
    rank, ranks = place_in(group)
    tensors: list[Tensor] = []
    skeleton = message = b""
    is_tensor = _travels(item)
    try:
        src = source_rank(src, ranks)
        if rank == src:
            skeleton, tensors = _take_apart(item)
            kinds = [(x.shape, x.dtype, x.device.type) for x in tensors]
            message = pickle.dumps((skeleton, kinds, is_tensor))
    except Exception as error:  # Pickling runs the item's own code.
        raise refusal("broadcast", f"{type(error).__name__}: {error}", group) from error
    if group is None:
        return _Unpickler(skeleton, tensors).load()

    # Every rank gets the source's bytes straight after the header that gives their count.
    message = broadcast_bytes(group, {"src": src}, message, src)
    if rank != src:
        skeleton, kinds, is_tensor = pickle.loads(message)
        tensors = [torch.empty(shape, dtype=dtype, device=on) for shape, dtype, on in kinds]
    _fill(tensors, group, src)
    if is_tensor:
        return tensors[0]
    try:
        result = _Unpickler(skeleton, tensors).load()
    except Exception as error:  # such as a class that only the source can import
        raise refusal("broadcast", f"{type(error).__name__}: {error}", group) from error
    agree(group, "broadcast", {})
    return result


def _fill(tensors: list[Tensor], group: ProcessGroup, src: int) -> None:
    transfers = []
    for x in tensors:
        if x.numel() == 0:
            continue
        if x.is_cpu and not _carries_cpu_tensors(group):
            broadcast_on_host(group, x.as_strided((x.numel(),), (1,)).view(torch.uint8), src)
        else:
            transfers.append(transport.broadcast(group, x, src))
    Several(transfers).wait()


def _carries_cpu_tensors(group: ProcessGroup) -> bool:
    return any(device.type == "cpu" for device in devices_of(group))


def _travels(value: object) -> bool:
    """Whether `value` is all in its shape, dtype and bytes."""
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def _take_apart(item: Any) -> tuple[bytes, list[Tensor]]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(item)
    return file.getvalue(), [dense(x.detach()) for x in pickler.positions]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.positions: dict[Tensor, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        return self.positions.setdefault(value, len(self.positions)) if _travels(value) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, position: int) -> Tensor:
        return self._tensors[position]
