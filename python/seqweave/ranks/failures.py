"""Stretches of code in which one rank's failure becomes an exception on every rank."""

import atexit
import functools
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import TracebackType

import torch
from torch.distributed import ProcessGroup

from seqweave.compiling import between_graphs
from seqweave.group import Group, resolve_parallel
from seqweave.host_generators import borrow_in_backward
from seqweave.ranks.agreement import agree, agree_later, confirm
from seqweave.ranks.errors import Failure
from seqweave.ranks.peers import KNOWN, Peers, Stretch, Visitors, peers_of
from seqweave.torch_private import StopRecomputation, after_backward, in_backward

WATCH_SECONDS = 0.5  # between looks at the store, while a stretch is open
_UNGUARDED = nullcontext()
_BACKWARD = "a backward pass"


@contextmanager
def fail_together(group: Group) -> Iterator[None]:
    """If the block raises on one rank, it raises on all, and they can go on using `group`.

    That rank keeps its own exception, and the others get a `PeerError`. Every rank must enter the
    block. seqweave's own calls need none; it is for your code between them, backward included.
    """
    peers = resolve_parallel(group)
    if peers is None:
        yield
        return
    with _Guard(peers, "fail_together", Visitors.ANY):
        between_graphs(agree)(peers, "fail_together", {})
        yield


def guard(
    group: ProcessGroup | None, operation: str, wanted: bool = True, spans_backward: bool = False
) -> AbstractContextManager[None]:
    """`fail_together` for one of seqweave's own operations, which begins with an agreement."""
    if group is None or not wanted or group.size() == 1:
        return _UNGUARDED
    return _Guard(group, operation, Visitors.AUTOGRAD if spans_backward else Visitors.NONE)


def is_guarded(group: ProcessGroup | None) -> bool:
    peers = None if group is None else KNOWN.get(group)
    return peers is not None and bool(peers.stretches)


def guard_this_backward(group: ProcessGroup) -> None:
    """Guard the rest of this backward pass, for an unchecked call whose forward was guarded."""
    if in_backward():
        borrow_in_backward()
    if in_backward() and not is_guarded(group):
        after_backward(_BackwardGuard(group))
        confirm(group, _BACKWARD)


class _Guard:
    def __init__(self, group: ProcessGroup, operation: str, visitors: Visitors) -> None:
        self._group = group
        self._operation = operation
        self._visitors = visitors

    @between_graphs
    def __enter__(self) -> None:
        _start_watching()
        self._stretch = Stretch(self._visitors)
        peers_of(self._group).enter(self._stretch)

    @between_graphs
    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # That one is how checkpointing ends a rerun that has given all it needs.
        if error is None or isinstance(error, StopRecomputation):
            self.close(None)
            return
        failure = Failure.of(error)
        if failure.out_of_memory:  # Catching up needs room, and the frames hold the buffers.
            traceback.clear_frames(trace)
        self.close(failure)

    def close(self, failure: Failure | None) -> None:
        peers = peers_of(self._group)
        rounds = peers.unanimous_rounds
        try:
            if failure is not None:
                peers.fail(failure)
            elif self._stretch.is_over:
                peers.raise_if_failed()
            else:
                confirm(self._group, f"the end of {self._operation}")
        except BaseException as error:
            if peers.unanimous_rounds == rounds:
                peers.fail(Failure.of(error))
            else:  # Too late: the others have left. A retry must not pair with their next call.
                agree_later(self._group, "whether the last call was interrupted", lambda: True)
            raise
        finally:
            peers.leave(self._stretch)


class _BackwardGuard:
    """Autograd calls this at the end of a backward pass, or drops it uncalled if the pass fails."""

    def __init__(self, group: ProcessGroup) -> None:
        self._guard: _Guard | None = None
        self._failed_allocations = _failed_allocations()
        opened = _Guard(group, _BACKWARD, Visitors.AUTOGRAD)
        opened.__enter__()
        self._guard = opened

    def __call__(self) -> None:
        self._close(None)

    def __del__(self) -> None:
        if self._guard is None:
            return
        # Autograd does not show the exception, but the allocator knows if it was the cause.
        if _failed_allocations() > self._failed_allocations:
            self._close(Failure("CUDA out of memory. It was in backward", out_of_memory=True))
        else:
            self._close(Failure("an exception in backward"))

    def _close(self, failure: Failure | None) -> None:
        opened, self._guard = self._guard, None
        if opened is not None:
            opened.close(failure)


def _failed_allocations() -> int:
    return int(torch.cuda.memory_stats_as_nested_dict().get("num_ooms", 0))


@functools.cache
def _start_watching() -> None:
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(WATCH_SECONDS):
            with suppress(RuntimeError):  # A group may be added while they are listed.
                _answer_alarms()

    thread = threading.Thread(target=watch, name="seqweave watcher", daemon=True)
    thread.start()
    atexit.register(thread.join, 5)
    atexit.register(stop.set)  # The last to be registered runs first.


def _answer_alarms() -> None:
    for peers in list(KNOWN.values()):
        # A store that has gone shows up in the rank's own calls, which can raise.
        with suppress(RuntimeError):
            if peers.has_alarm():  # A thread for each, as one group's answer may wait on another's.
                threading.Thread(target=_answer, args=(peers,), daemon=True).start()


def _answer(peers: Peers) -> None:
    with suppress(Exception):  # The group is then lost, which the rank's next call will say.
        peers.answer_alarm()
