"""Which shapes of call have repeated enough to time their finalists, and which plan won.

All of it follows from calls that every rank makes, so the ranks never talk about it.
"""

from collections import Counter
from weakref import WeakKeyDictionary

from torch.distributed import ProcessGroup

from seqweave.plan.problem import Pipeline
from seqweave.randomness import is_capturing
from seqweave.ranks.peers import peers_of
from seqweave.torch_private import backward_keeps_graph, in_backward

REPEATS = 200  # calls, beside which the timing costs a tenth. No model has so many layers.
MOST_SHAPES = 1024


class Contests:
    def __init__(self) -> None:
        self.repeats = REPEATS
        self.winners: dict[str, Pipeline] = {}
        self._calls: Counter[str] = Counter()
        self._open: Counter[str] = Counter()  # forwards whose backward is still to come
        self._recoveries = 0

    def is_due(self, shape: str, group: ProcessGroup, training: bool) -> bool:
        """Counts a call. A plan never changes between a forward and a checkpoint's rerun of it."""
        recoveries = peers_of(group).recoveries  # A failure stops the ranks at different counts.
        if recoveries != self._recoveries or len(self._calls) > MOST_SHAPES:
            self._recoveries, self._calls, self._open = recoveries, Counter(), Counter()
        if shape in self.winners or len(self.winners) > MOST_SHAPES or in_backward():
            return False
        is_due = self._calls[shape] >= self.repeats and not self._open[shape] and not is_capturing()
        self._calls[shape] += 1
        self._open[shape] += training and self._open[shape] >= 0
        return is_due

    def note_backward(self, shape: str) -> None:
        """One whose forward was not counted leaves the count below zero for good."""
        if shape in self._calls and not (in_backward() and backward_keeps_graph()):
            self._open[shape] -= 1


_KNOWN: WeakKeyDictionary[ProcessGroup, Contests] = WeakKeyDictionary()


def contests_of(group: ProcessGroup) -> Contests:
    return _KNOWN.get(group) or _KNOWN.setdefault(group, Contests())
