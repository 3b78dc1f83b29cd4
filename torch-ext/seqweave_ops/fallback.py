"""The Python twin of csrc/: the same checks, collectives and stream rules."""

import contextlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

_OPS = {"sum": ReduceOp.SUM, "max": ReduceOp.MAX, "min": ReduceOp.MIN, "product": ReduceOp.PRODUCT}

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class PythonTransfer:
    """See csrc/handle.h."""

    def __init__(self, work: Work, recv: Tensor, send: Tensor, terms: Tensor | None = None) -> None:
        self._work: Work | None = work
        self._recv = recv
        self._send: Tensor | None = send
        self._terms = terms
        self._stream = None if recv.is_cpu else torch.accelerator.current_stream(recv.device)

    def wait(self) -> Tensor:
        self._finish()
        if self._stream is not None:
            current = torch.accelerator.current_stream(self._recv.device)
            if current != self._stream:
                current.wait_stream(self._stream)
                self._recv.record_stream(current)
        return self._recv

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def _finish(self) -> None:
        if self._work is None:
            return
        with contextlib.nullcontext() if self._stream is None else self._stream:
            self._work.wait()
            if self._terms is not None:
                torch.sum(self._terms, 0, out=_flat(self._recv))
        self._work = self._send = self._terms = None

    def __del__(self) -> None:
        if self._stream is not None:
            self._terms = None
            with contextlib.suppress(RuntimeError):
                self._finish()


def all_to_all(
    group: ProcessGroup,
    recv: Tensor,
    send: Tensor,
    recv_counts: Sequence[int],
    send_counts: Sequence[int],
) -> PythonTransfer:
    _check_pair(recv, send)
    recv_bytes = _byte_counts("recv", recv, recv_counts, group.size())
    send_bytes = _byte_counts("send", send, send_counts, group.size())
    if recv_counts[group.rank()] != send_counts[group.rank()]:
        raise ValueError("a rank must receive from itself as much as it sends to itself")
    work = dist.all_to_all_single(
        _bytes(recv), _bytes(send), recv_bytes, send_bytes, group, async_op=True
    )
    return PythonTransfer(work, recv, send)


def all_gather(group: ProcessGroup, recv: Tensor, send: Tensor) -> PythonTransfer:
    _check_pair(recv, send)
    _check_size("recv", recv, send.numel() * group.size())
    return PythonTransfer(_all_gather(_bytes(recv), _bytes(send), group, async_op=True), recv, send)


def reduce_scatter(
    group: ProcessGroup, recv: Tensor, send: Tensor, direct: bool = False
) -> PythonTransfer:
    _check_pair(recv, send)
    _check_size("send", send, recv.numel() * group.size())
    if direct or (group._device_types and group._get_backend(recv.device).name() != "gloo"):
        work = _reduce_scatter(_numbers(recv), _numbers(send), group=group, async_op=True)
        return PythonTransfer(work, recv, send)
    terms = send.new_empty((group.size(), recv.numel()))
    work = dist.all_to_all_single(_bytes(terms), _bytes(send), group=group, async_op=True)
    return PythonTransfer(work, recv, send, terms)


def all_reduce(group: ProcessGroup, buffer: Tensor, op: str) -> PythonTransfer:
    _check_layout("buffer", buffer)
    if op not in _OPS:
        raise ValueError(f"op must be sum, max, min or product, not '{op}'")
    if buffer.is_complex() and op != "sum":
        raise ValueError("a complex buffer can only be summed")
    work = dist.all_reduce(_numbers(buffer), _OPS[op], group, async_op=True)
    return PythonTransfer(work, buffer, buffer)


def broadcast(group: ProcessGroup, buffer: Tensor, src: int) -> PythonTransfer:
    _check_layout("buffer", buffer)
    if not 0 <= src < group.size():
        raise ValueError("src must be a rank of the group")
    work = dist.broadcast(_bytes(buffer), group=group, async_op=True, group_src=src)
    return PythonTransfer(work, buffer, buffer)


def _flat(buffer: Tensor) -> Tensor:
    # view(-1) would keep the arbitrary stride of a tensor with one element or none.
    return buffer.detach().as_strided((buffer.numel(),), (1,))


def _bytes(buffer: Tensor) -> Tensor:
    return _flat(buffer).view(torch.uint8)


def _numbers(buffer: Tensor) -> Tensor:
    return _flat(buffer).view(buffer.dtype.to_real())


def _check_layout(name: str, buffer: Tensor) -> None:
    if not buffer.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    if buffer.is_conj() or buffer.is_neg():
        raise ValueError(f"{name} must not be a lazily conjugated or negated view")


def _check_pair(recv: Tensor, send: Tensor) -> None:
    _check_layout("recv", recv)
    _check_layout("send", send)
    if recv.dtype != send.dtype or recv.device != send.device:
        raise ValueError("recv and send must have the same dtype and device")


def _check_size(name: str, buffer: Tensor, expected: int) -> None:
    if buffer.numel() != expected:
        raise ValueError(f"{name} has {buffer.numel()} elements, but {expected} are needed")


def _byte_counts(name: str, buffer: Tensor, counts: Sequence[int], ranks: int) -> list[int]:
    if len(counts) != ranks or min(counts) < 0:
        raise ValueError(f"{name}_counts must be {ranks} counts, none negative")
    _check_size(name, buffer, sum(counts))
    return [count * buffer.element_size() for count in counts]
