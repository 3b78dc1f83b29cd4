"""Which of a model's modules may draw random numbers, and from which state all ranks draw."""

import hashlib
import pickle
from collections.abc import Sequence

from torch import nn
from torch.distributed import ProcessGroup

from seqweave.compiling import between_graphs
from seqweave.host_generators import States
from seqweave.integrations.settings import may_draw, modules_of
from seqweave.ranks.agreement import broadcast_bytes


@between_graphs
def drawing(model: nn.Module) -> tuple[bool, bool]:
    """Whether `model` may draw, as any module in training mode may, and whether it has dropout."""
    return may_draw(modules_of(model))


class FirstRank:
    """The states of its host generators. They travel only when a rank does not know them."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._states: States = ()
        self._number = 0

    def numbers(self, own: States) -> tuple[int, int]:
        """For a header: the states that this rank knows."""
        return int.from_bytes(hashlib.sha256(b"".join(own)).digest()[:7], "little"), self._number

    def states(self, own: States, numbers: Sequence[Sequence[int]]) -> States:
        """From every rank's `numbers`."""
        wanted = numbers[0][0]
        if not all(wanted in known for known in numbers):
            self._states = pickle.loads(broadcast_bytes(self._group, {}, pickle.dumps(own), 0))
        elif wanted != self._number:
            self._states = own
        self._number = wanted
        return self._states
