"""Whether the running code's tensors are this rank's plain rows, or behave as the whole."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from seqweave.randomness import Detour, next_seed, rank_stream
from seqweave.sharded.tensor import Cut


@dataclass
class View:
    """Code on plain rows draws from a stream of the rank's own, and the rest from a shared one."""

    rows: Cut | None = None  # how a sample's tokens are cut, if the tensors are plain rows
    batch: int = 1
    seed: int | None = None  # shared by the ranks, while they have streams of their own
    look_again: Callable[[], None] | None = None  # for hooks that foreign code has just added
    detour: Detour | None = None  # from the rank's stream, if foreign code has a shared one


class _Current(threading.local):
    def __init__(self) -> None:
        self.view: View | None = None  # outside a decoder, and in one that has no foreign code


current = _Current()


def sees_rows() -> bool:
    return current.view is not None and current.view.rows is not None


def sees_whole() -> bool:
    return current.view is not None and current.view.rows is None


@contextmanager
def seeing(view: View | None) -> Iterator[None]:
    previous, current.view = current.view, view
    try:
        yield
    finally:
        current.view = previous


@contextmanager
def as_whole(view: View) -> Iterator[None]:
    inner = View(look_again=view.look_again)
    with ExitStack() as stack, seeing(inner):
        if view.seed is not None:
            view.seed = inner.seed = hash((view.seed,)) % 2**62
            inner.detour = Detour()
            stack.enter_context(inner.detour.seeded(view.seed))
        yield


@contextmanager
def as_rows(view: View, may_draw: bool, will_draw: bool) -> Iterator[None]:
    """Stock code draws as if it had no edges, which a checkpoint's rerun may no longer have."""
    assert view.rows is not None
    outer = current.view
    with ExitStack() as stack, seeing(view):
        if outer is not None and outer.detour is not None:
            view.seed = outer.seed = hash((outer.seed, 1)) % 2**62
            stack.enter_context(outer.detour.back())
        elif may_draw:
            view.seed = next_seed()
            stack.enter_context(rank_stream(view.rows.ranks.rank, always_advance=will_draw))
        yield
