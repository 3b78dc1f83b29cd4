"""What a rank knows of its group, and how the ranks get back in step when one of them fails.

The rank that fails sends a header that says so. Peers that wait for a header see it at once. Others
may be waiting for its data, so it also sets a key in the store, on which a thread of theirs joins
the round for them. All then catch up on each other's collectives, and raise.
"""

import atexit
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.ranks.errors import Failure, group_lost, peer_error, quoted
from seqweave.ranks.ledger import Entry, Ledger
from seqweave.ranks.side_group import Header, SideGroup, Status, disconnect

_TWO_THREADS = "two threads using the group at once, whose calls may pair up wrongly between ranks"

Sequel = Callable[[SideGroup, list[Header]], Any]


class Stretch(NamedTuple):
    """Code in which a failure on one rank is made known to all."""

    thread: int
    spans_backward: bool  # so that autograd's threads may work inside it


class Peers:
    def __init__(self, group: ProcessGroup) -> None:
        self.agreements = 0
        self.stretches: list[Stretch] = []
        self.late_fields: dict[str, Callable[[], object]] = {}  # for the next agreement
        # All ranks are raising, and so need not be told.
        self.all_raise = False
        self._group = weakref.ref(group)
        self._side: SideGroup | None = None
        self._ledgers: dict[str, Ledger] = {}
        self._lock = threading.RLock()
        self._recoveries = 0
        self._unraised: Exception | None = None
        self._lost: str | None = None
        self._has_two_threads = False

    def enter(self, spans_backward: bool) -> None:
        # Before the lock, which the other thread might keep until its call is over.
        for thread, is_span in self.stretches[-1:]:
            self._has_two_threads |= thread != threading.get_ident() and not is_span
        with self._lock:
            self._check()
            self.stretches.append(Stretch(threading.get_ident(), spans_backward))

    def leave(self) -> None:
        with self._lock:
            self.stretches.pop()

    def round(
        self, header: Header, if_unanimous: Sequel | None, otherwise: Sequel
    ) -> tuple[list[Header], Any]:
        """Every rank's header, and what the fitting sequel gives. Raises if a peer has failed."""
        with self._lock:
            self._check()
            side = self._connected()
            try:
                headers = side.gather_headers(header)
            except BaseException as error:
                # An interrupt arrives just after the wait. It is harmless if nothing is to follow.
                finished = side.last_headers()
                if if_unanimous or not finished or not are_unanimous(finished):
                    self._lose(Failure.of(error).text)
                else:
                    self._clear_ledgers()
                raise
            if any(theirs.status == Status.FAILED for theirs in headers):
                with self._all_or_nothing():
                    self._recover(None)
                self._raise_unraised()
            self._clear_ledgers()
            self.all_raise = not are_unanimous(headers)
            sequel = otherwise if self.all_raise else if_unanimous
            if sequel is None:
                return headers, None
            with self._all_or_nothing():
                return headers, sequel(side, headers)

    def start(self, entry: Entry, buffer: Tensor, start: Callable[[], Any]) -> Any:
        with self._lock:
            self._check()
            if ledger := self._ledgers.get(buffer.device.type):
                ledger.note(entry)
            return start()

    def raise_if_failed(self) -> None:
        if self._unraised is not None or self._lost is not None:
            with self._lock:
                self._check()

    def fail(self, failure: Failure) -> None:
        """Tell the peers. Whatever goes wrong in that, the caller raises its own exception."""
        with self._lock, suppress(Exception):
            known = self.all_raise or self._unraised is not None
            if self._lost is None and (failure.fatal or not known):
                side = self._connected()
                with self._all_or_nothing():
                    side.store.set(self._alarm, "")
                    side.gather_headers(Header(status=Status.FAILED))
                    self._recover(failure)
            self._unraised, self.all_raise = None, True

    def answer_alarm(self) -> None:
        """For the watching thread. A rank that is in a round of headers answers by itself."""
        alarm, side = self._alarm, self._side
        if side is None or not self.stretches or self._lost or not side.store.check([alarm]):
            return
        with self._lock, self._all_or_nothing():
            if alarm == self._alarm and self.stretches and not self._lost:
                side.gather_headers(Header())
                self._recover(None)

    @property
    def _alarm(self) -> str:
        return f"alarm/{self._recoveries}"

    def _check(self) -> None:
        for thread, is_span in self.stretches[-1:]:
            if thread != threading.get_ident() and not (is_span and in_backward()):
                self._has_two_threads = True
        if self._has_two_threads:
            self.fail(Failure(_TWO_THREADS, fatal=True))
        if self._unraised is not None or self._lost is not None:
            self._raise_unraised()
        self.all_raise = False

    def _raise_unraised(self) -> NoReturn:
        self.all_raise = True
        try:
            raise self._unraised or group_lost(str(self._lost))
        finally:
            self._unraised = None

    def _connected(self) -> SideGroup:
        if self._side is None:
            group = self._group()
            assert group is not None
            self.all_raise = True  # If connecting fails, there is no way to tell anyone.
            self._side, self.all_raise = SideGroup(group), False
            self._ledgers = _ledgers(group)
            self._clear_ledgers()
        return self._side

    def _recover(self, own: Failure | None) -> None:
        side, group = self._connected(), self._group()
        assert group is not None
        failures = [theirs and Failure(*theirs) for theirs in side.gather_json(own)]
        self._recoveries += 1
        self.late_fields.clear()
        self._unraised = peer_error(failures)
        # The ranks may have been stopped on different sides of an agreement.
        self.agreements = max(side.gather_json(self.agreements))
        for ledger in dict.fromkeys(self._ledgers.values()):
            if obstacle := ledger.catch_up(group, side.gather_json):
                side.gather_headers(Header())  # so that no rank is cut off before it knows why
                self._lose(f"{quoted(failures)}, and {obstacle}")
                return
        self._clear_ledgers()
        if any(failure and failure.fatal for failure in failures):
            self._lost, self._unraised = quoted(failures), None

    def _clear_ledgers(self) -> None:
        for ledger in self._ledgers.values():
            ledger.clear()

    def _lose(self, reason: str) -> None:
        self._lost, self._unraised = self._lost or reason, None
        if self._side is None:
            return
        with suppress(RuntimeError):
            self._side.store.set(self._alarm, "")
        self._side.disconnect()
        for ledger in self._ledgers.values() if self.stretches else ():
            disconnect(ledger.backend)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Around several rounds. A rank that stops between them leaves the others waiting."""
        try:
            yield
        except BaseException as error:
            self._lose(Failure.of(error).text)
            raise


def are_unanimous(headers: list[Header]) -> bool:
    return all(h.digest == headers[0].digest and h.status == Status.FINE for h in headers)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _ledgers(group: ProcessGroup) -> dict[str, Ledger]:
    """By device type. gloo serves two with one backend, and either's buffers suit it."""
    by_name: dict[str, Ledger] = {}
    ledgers = {}
    for device in sorted(group._device_types, key=lambda device: device.type != "cpu"):
        backend: Any = group._get_backend(device)
        if backend.name() not in by_name:
            # The watching thread has a current device of its own.
            by_name[backend.name()] = Ledger(backend, torch.empty(0, device=device).device)
        ledgers[device.type] = by_name[backend.name()]
    return ledgers


# Peers end with their group, or else while the interpreter can still serve gloo's threads.
KNOWN: weakref.WeakKeyDictionary[ProcessGroup, Peers] = weakref.WeakKeyDictionary()
atexit.register(KNOWN.clear)


def peers_of(group: ProcessGroup) -> Peers:
    return KNOWN.get(group) or KNOWN.setdefault(group, Peers(group))
