"""Reading a value from a GPU later on, so that the host does not wait for it now."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def read_later(value: Tensor) -> Callable[[], Any]:
    """Start a scalar's copy to the host. The result waits at most for the work queued so far."""
    if not value.is_cuda:
        return value.item
    host = torch.empty((), dtype=value.dtype, device="cpu", pin_memory=True)
    host.copy_(value, non_blocking=True)
    copied = torch.cuda.current_stream(value.device).record_event()

    def read() -> Any:
        if not copied.query():
            copied.synchronize()
        return host.item()

    return read
