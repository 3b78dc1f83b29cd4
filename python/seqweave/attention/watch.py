"""Notices that a caller has written to an output which is needed again."""

from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.randomness import is_capturing
from seqweave.ranks.agreement import agree
from seqweave.torch_private import write_count


class Watch:
    """Shares a tensor's count of writes, and holds none of its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._alias = tensor.detach()
        self._alias.data = tensor.new_empty(0)
        self._writes = write_count(self._alias)

    def saw_a_write(self) -> bool:
        return write_count(self._alias) != self._writes


def on_any_rank(group: ProcessGroup | None, is_spoilt: bool) -> bool:
    """Asked even with check=False: a write to a few rows reaches only their owner."""
    if group is None or is_capturing():
        return is_spoilt
    return (1,) in agree(group, "attention's kept output", {}, (int(is_spoilt),))
