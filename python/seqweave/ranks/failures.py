"""Stretches of code in which one rank's failure becomes an exception on every rank."""

import atexit
import functools
import threading
import traceback
from contextlib import AbstractContextManager, nullcontext, suppress
from types import TracebackType

import torch
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import _StopRecomputationError

from seqweave.compiling import between_graphs
from seqweave.group import Group, resolve_parallel
from seqweave.ranks.agreement import confirm
from seqweave.ranks.errors import Failure
from seqweave.ranks.peers import KNOWN, in_backward, peers_of

WATCH_SECONDS = 0.5  # between looks at the store, while a stretch is open
_UNGUARDED = nullcontext()
_BACKWARD = "a backward pass"


def fail_together(group: Group) -> AbstractContextManager[None]:
    """If the block raises on one rank, it raises on all, and they can go on using `group`.

    That rank keeps its own exception, and the others get a `PeerError`. Every rank must enter the
    block. seqweave's own calls need none; it is for your code between them, backward included.
    """
    peers = resolve_parallel(group)
    return _UNGUARDED if peers is None else _Guard(peers, "fail_together", spans_backward=True)


def guard(
    group: ProcessGroup | None, operation: str, wanted: bool = True, spans_backward: bool = False
) -> AbstractContextManager[None]:
    """`fail_together` for one of seqweave's own operations. It ends with a round of headers."""
    if group is None or not wanted or group.size() == 1:
        return _UNGUARDED
    return _Guard(group, operation, spans_backward)


def is_guarded(group: ProcessGroup | None) -> bool:
    peers = None if group is None else KNOWN.get(group)
    return peers is not None and bool(peers.stretches)


def guard_this_backward(group: ProcessGroup) -> None:
    """Guard the rest of this backward pass, for an unchecked call whose forward was guarded."""
    if in_backward() and not is_guarded(group):
        torch.autograd.Variable._execution_engine.queue_callback(_BackwardGuard(group))
        confirm(group, _BACKWARD)


class _Guard:
    def __init__(self, group: ProcessGroup, operation: str, spans_backward: bool) -> None:
        self._group = group
        self._operation = operation
        self._spans_backward = spans_backward

    @between_graphs
    def __enter__(self) -> None:
        _start_watching()
        peers_of(self._group).enter(self._spans_backward)

    @between_graphs
    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # That one is how checkpointing ends a rerun that has given all it needs.
        if error is None or isinstance(error, _StopRecomputationError):
            self.close(None)
            return
        failure = Failure.of(error)
        if failure.out_of_memory:  # Catching up needs room, and the frames hold the buffers.
            traceback.clear_frames(trace)
        self.close(failure)

    def close(self, failure: Failure | None) -> None:
        peers = peers_of(self._group)
        try:
            if failure is None:
                confirm(self._group, f"the end of {self._operation}")
            else:
                peers.fail(failure)
        finally:
            peers.leave()


class _BackwardGuard:
    """Autograd calls this at the end of a backward pass, or drops it uncalled if the pass fails."""

    def __init__(self, group: ProcessGroup) -> None:
        self._guard: _Guard | None = None
        self._failed_allocations = _failed_allocations()
        opened = _Guard(group, _BACKWARD, spans_backward=True)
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
            _answer_alarms()

    thread = threading.Thread(target=watch, name="seqweave watcher", daemon=True)
    thread.start()
    atexit.register(thread.join, 5)
    atexit.register(stop.set)  # The last to be registered runs first.


def _answer_alarms() -> None:
    # A store that has gone shows up in the rank's own calls, which can raise.
    with suppress(Exception):
        for peers in list(KNOWN.values()):
            peers.answer_alarm()
