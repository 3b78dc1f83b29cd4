"""Python's and NumPy's global generators, which a split model's ranks borrow from the first."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import numpy as np
import torch

from seqweave.compiling import between_graphs
from seqweave.torch_private import after_backward

States = tuple[bytes, ...]  # one for each generator


@between_graphs
def host_states() -> States:
    return pickle.dumps(random.getstate()), pickle.dumps(np.random.get_state(legacy=False))


@contextmanager
def borrowing(own: States, borrowed: States) -> Iterator[None]:
    """Draw from `borrowed` in a block. A generator that was in that state anyway goes on from it.

    After an exception all are as before, since the ranks may have got to different points.
    """
    _switch(own, borrowed)
    try:
        yield
    except BaseException:
        _switch(host_states(), own)
        raise
    _give_back(own, borrowed)


def borrow_in_backward() -> None:
    """For the rest of this backward pass, go on with the last forward's stream.

    A checkpoint restores only torch's generators, so its rerun draws afresh, as in one process.
    """
    if _BackwardLoan.stream is not None and not _BackwardLoan.is_open:
        after_backward(_BackwardLoan(_BackwardLoan.stream))


class _BackwardLoan:
    """Autograd calls this at the end of a backward pass, or drops it uncalled if the pass fails."""

    stream: ClassVar[States | None] = None  # None until a split forward has drawn
    is_open: ClassVar[bool] = False

    def __init__(self, borrowed: States) -> None:
        self._own: States | None = host_states()
        self._borrowed = borrowed
        _switch(self._own, borrowed)
        _BackwardLoan.is_open = True

    def __call__(self) -> None:
        own, self._own = self._own, None
        if own is not None:
            _BackwardLoan.stream, _BackwardLoan.is_open = host_states(), False
            _switch(self._borrowed, own)

    def __del__(self) -> None:
        if self._own is not None:
            _BackwardLoan.is_open = False
            _switch(host_states(), self._own)


@between_graphs
def _give_back(own: States, borrowed: States) -> None:
    if torch.is_grad_enabled():
        reached = host_states()
        if reached != borrowed or _BackwardLoan.stream is not None:
            _BackwardLoan.stream = reached
    _switch(borrowed, own)


@between_graphs
def _switch(old: States, new: States) -> None:
    """Set the generators whose `new` state is not their `old` one."""
    for set_state, was, state in zip((random.setstate, np.random.set_state), old, new, strict=True):
        if state != was:
            set_state(pickle.loads(state))
