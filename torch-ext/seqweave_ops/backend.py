"""Chooses between the compiled extension and the Python fallback, and whether Triton runs."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave_ops import extension, fallback

SETTINGS = ("auto", "native", "python")


class FallbackWarning(RuntimeWarning):
    """The extension could not be built, so the Python fallback runs."""


class Transfer(Protocol):
    """A collective in flight. It keeps its buffers alive, and may be dropped unwaited."""

    def wait(self) -> Tensor:
        """Give the receive buffer, safe to read on the current stream. May be called again."""

    def is_completed(self) -> bool:
        """Say, without blocking, whether the transfer has ended. Reading still needs wait()."""


class Transport(Protocol):
    """Starts collectives on contiguous buffers, which must not be written until wait()."""

    def all_to_all(
        self,
        group: ProcessGroup,
        recv: Tensor,
        send: Tensor,
        recv_counts: Sequence[int],
        send_counts: Sequence[int],
    ) -> Transfer:
        """Counts are in elements, one for each rank, and may be uneven or zero."""

    def all_gather(self, group: ProcessGroup, recv: Tensor, send: Tensor) -> Transfer:
        """Every rank sends the same number of elements."""

    def reduce_scatter(
        self, group: ProcessGroup, recv: Tensor, send: Tensor, direct: bool = False
    ) -> Transfer:
        """Sum equal parts. gloo does it by all-to-all, at half the bytes, unless `direct`."""

    def all_reduce(self, group: ProcessGroup, buffer: Tensor, op: str) -> Transfer:
        """Reduce in place by "sum", "max", "min" or "product"."""

    def broadcast(self, group: ProcessGroup, buffer: Tensor, src: int) -> Transfer:
        """Copy the buffer of the group's rank `src` into the others'."""


_setting: str | None = None
_transport: Transport | None = None


def setting() -> str:
    """SEQWEAVE_BACKEND, read once, or what `use` has put in its place."""
    global _setting
    if _setting is None:
        _setting = _validated(os.environ.get("SEQWEAVE_BACKEND") or "auto")
    return _setting


def transport() -> Transport:
    """The collectives of this process. The first call may compile the extension."""
    global _transport
    if _transport is None:
        _transport = _load(setting())
    return _transport


def transport_name() -> str:
    return "native" if getattr(transport(), "__name__", "") == extension.MODULE else "python"


def native(name: str) -> Any:
    """The extension's function of that name, which only saves time. None on the fallback."""
    return getattr(_transport or transport(), name, None)


def use_triton(device: torch.device) -> bool:
    """Whether tensors on `device` go through the Triton kernels rather than their torch twins."""
    kind = device.type
    runnable = kind == "cuda" or (kind == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")
    return runnable and setting() != "python" and _triton_is_installed()


@functools.cache
def cpu_kernels() -> Any:
    """The extension, if it is to take small work on the CPU from the torch twins, or else None."""
    is_wanted = not use_triton(torch.device("cpu")) and transport_name() == "native"
    return transport() if is_wanted else None


@contextlib.contextmanager
def use(name: str, substitute: Transport | None = None) -> Iterator[None]:
    """Run as under SEQWEAVE_BACKEND=`name`, with `substitute` as the transport if one is given."""
    global _setting, _transport
    before = _setting, _transport
    _setting, _transport = _validated(name), substitute
    cpu_kernels.cache_clear()
    try:
        yield
    finally:
        _setting, _transport = before
        cpu_kernels.cache_clear()


def _validated(name: str) -> str:
    if name not in SETTINGS:
        raise ValueError(f"SEQWEAVE_BACKEND must be one of {', '.join(SETTINGS)}, not {name!r}")
    return name


def _load(name: str) -> Transport:
    if name != "python":
        try:
            return cast(Transport, extension.load())
        except extension.BuildError as error:
            if name == "native":
                raise
            warnings.warn(
                "seqweave is using its Python fallback, which gives the same results, because "
                f"{error}",
                FallbackWarning,
                stacklevel=3,
            )
    return fallback


@functools.cache
def _triton_is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None
