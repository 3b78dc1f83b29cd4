"""Small tables that a plan needs on the device, copied there once."""

from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor

from seqweave.randomness import is_capturing

_KEPT = 64


class _Upload(NamedTuple):
    host: Tensor  # held, so that no other tensor takes its id
    table: Tensor
    stream: torch.cuda.Stream


_recent: OrderedDict[tuple[int, torch.device], _Upload] = OrderedDict()
# A CUDA graph holds only addresses, and nothing says when it is gone.
_captured: dict[int, Tensor] = {}


def uploaded(host: Tensor, device: torch.device) -> Tensor:
    """`host`, which must never change, on `device`. The host does not wait for the copy."""
    if device.type != "cuda":
        return host.to(device)
    key, stream = (id(host), device), torch.cuda.current_stream(device)
    known = _recent.get(key)
    if is_capturing():
        # A captured copy happens only at a replay, so no later call may count on it.
        source = host.pin_memory() if known is None else known.table
        _captured[id(source)] = source
        return source.to(device, non_blocking=True)
    if known is None or known.stream != stream:  # Another stream's copy may not have run yet.
        known = _Upload(host, host.pin_memory().to(device, non_blocking=True), stream)
    _recent[key] = known
    _recent.move_to_end(key)
    if len(_recent) > _KEPT:
        _recent.popitem(last=False)
    return known.table
