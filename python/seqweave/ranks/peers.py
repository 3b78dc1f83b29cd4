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
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.ranks import meeting
from seqweave.ranks.errors import Failure, group_lost, peer_error, quoted
from seqweave.ranks.ledger import Entry, Ledger
from seqweave.ranks.own_groups import wants_communicator
from seqweave.ranks.side_group import Header, Round, SideGroup, Status, disconnect
from seqweave.torch_private import backend_of, devices_of, in_backward, timeout_of

_TWO_THREADS = "two threads using the group at once, whose calls may pair up wrongly between ranks"

Sequel = Callable[[SideGroup, Round], Any]


class Visitors(Enum):
    """Which threads, besides its own, may call seqweave inside a stretch."""

    NONE = auto()
    AUTOGRAD = auto()
    ANY = auto()


@dataclass
class Stretch:
    """Code in which a failure on one rank is made known to all."""

    visitors: Visitors
    thread: int = field(default_factory=threading.get_ident)
    is_over: bool = False  # All ranks know that it has failed.

    def refuses_this_thread(self) -> bool:
        if self.thread == threading.get_ident() or self.visitors is Visitors.ANY:
            return False
        return self.visitors is Visitors.NONE or not in_backward()


class Peers:
    def __init__(self, group: ProcessGroup) -> None:
        self.agreements = 0
        self.unanimous_rounds = 0
        self.stretches: list[Stretch] = []
        self.late_fields: dict[str, Callable[[], object]] = {}  # for the next agreement
        self.lacks_communicator = wants_communicator(group)
        self.communicator: ProcessGroup | None = None
        self._group = weakref.ref(group)
        self._side: SideGroup | None = None
        self._ledgers = _ledgers(group)
        self._lock = threading.RLock()
        self.recoveries = 0
        self._unraised: Exception | None = None
        self._lost: str | None = None
        self._has_two_threads = False

    def enter(self, stretch: Stretch) -> None:
        # Before the lock, which the other thread might keep until its call is over.
        for last in self.stretches[-1:]:
            self._has_two_threads |= last.visitors is Visitors.NONE and last.refuses_this_thread()
        with self._lock:
            self._check()
            self.stretches.append(stretch)

    def leave(self, stretch: Stretch) -> None:
        with self._lock:
            self.stretches = [other for other in self.stretches if other is not stretch]

    def round(
        self, header: Header, if_unanimous: Sequel | None, otherwise: Sequel
    ) -> tuple[Round, Any]:
        """Every rank's header, and what the fitting sequel gives. Raises if a peer has failed."""
        with self._lock:
            self._check()
            side = self._connected()
            side.begin()
            self._follow_timeout(side)
            try:
                return self._conclude(side.gather_headers(header), if_unanimous, otherwise)
            except BaseException as error:
                if side.rounds_sent and self._unraised is None:
                    self._after_break(error, has_sequel=if_unanimous is not None)
                raise
            finally:
                if self._unraised is not None:
                    self._raise_unraised()

    def _follow_timeout(self, side: SideGroup) -> None:
        group = self._group()
        if group is not None and (timeout := timeout_of(group)) != side.timeout:
            side.set_timeout(timeout)
            if self.communicator is not None:
                self.communicator.set_timeout(timeout)

    def _conclude(
        self, headers: Round, if_unanimous: Sequel | None, otherwise: Sequel
    ) -> tuple[Round, Any]:
        side = self._connected()
        if headers.has_failure:
            with self._all_or_nothing():
                self._recover(None)
            if self._lost is not None:
                raise group_lost(self._lost)
            return headers, None
        self._clear_ledgers()
        if headers.is_unanimous:
            self.unanimous_rounds += 1
            return headers, if_unanimous and if_unanimous(side, headers)
        # All will raise. The stretches that only some are in have nobody else to tell.
        self._end_stretches(min(side.gather_json(len(self.stretches))))
        return headers, otherwise(side, headers)

    def _after_break(self, error: BaseException, has_sequel: bool) -> None:
        """An interrupt mostly arrives after a wait, and is harmless if nothing was to follow."""
        with suppress(RuntimeError):
            if not has_sequel and self._lost is None and self._connected().rounds_sent == 1:
                headers = self._connected().last_headers()
                if headers.is_unanimous:
                    self.unanimous_rounds += 1
                    self._clear_ledgers()
                    return
        self._lose(Failure.of(error).text)

    def start(self, entry: Entry, buffer: Tensor, start: Callable[[], Any]) -> Any:
        """NCCL blocks the host whenever it makes a connection, so the watcher keeps its way in."""
        ledger = self._ledgers.get(buffer.device.type)
        try:
            with self._lock:
                self._check()
                if ledger:
                    ledger.note(entry)
            return start()
        finally:
            if ledger:
                ledger.starting = None

    def use_communicator(self, communicator: ProcessGroup, device: torch.device) -> None:
        """The caller's stays on the books, where a failure must find all ranks level too."""
        own = Ledger(backend_of(communicator, device), device, communicator)
        own.clear()
        self._ledgers |= {"the caller's": self._ledgers[device.type], device.type: own}
        self.communicator, self.lacks_communicator = communicator, False

    def hosts(self) -> tuple[int, ...]:
        """Each rank's machine, where there are several."""
        with self._lock:
            return self._connected().hosts

    def raise_if_failed(self) -> None:
        if self._unraised is not None or self._lost is not None:
            with self._lock:
                self._check()

    def fail(self, failure: Failure) -> None:
        """Tell the peers. Whatever goes wrong in that, the caller raises its own exception."""
        with self._lock, suppress(Exception):
            if self._lost is None and (failure.fatal or not self.stretches[-1].is_over):
                side = self._connected()
                with self._all_or_nothing():
                    side.store.set(self._alarm, "")
                    side.begin()
                    side.gather_headers(Header(status=Status.FAILED))
                    self._recover(failure)
            self._unraised = None

    def has_alarm(self) -> bool:
        return self._may_answer() and self._connected().store.check([self._alarm])

    def answer_alarm(self) -> None:
        """For another thread. A rank that holds the lock may be answering by itself."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if all(map(Ledger.is_settled, self._ledgers.values())) and self.has_alarm():
                with self._all_or_nothing():
                    self._connected().gather_headers(Header())
                    self._recover(None)
        finally:
            self._lock.release()

    def _may_answer(self) -> bool:
        """Not while a failure is still to be raised, or two would count as one."""
        is_running = any(not last.is_over for last in self.stretches[-1:])
        return is_running and self._side is not None and not (self._lost or self._unraised)

    @property
    def _alarm(self) -> str:
        return f"alarm/{self.recoveries}"

    def _check(self) -> None:
        self._has_two_threads |= any(last.refuses_this_thread() for last in self.stretches[-1:])
        if self._has_two_threads:
            self.fail(Failure(_TWO_THREADS, fatal=True))
        if self._unraised is not None or self._lost is not None:
            self._raise_unraised()

    def _raise_unraised(self) -> NoReturn:
        try:
            raise self._unraised or group_lost(str(self._lost))
        finally:
            self._unraised = None

    def _connected(self) -> SideGroup:
        if self._side is None:
            group = self._group()
            assert group is not None
            try:
                self._side = SideGroup(group)
            except BaseException:
                self._end_stretches(0)  # There is no way to tell anyone.
                raise
            self._clear_ledgers()
        return self._side

    def _recover(self, own: Failure | None) -> None:
        side, group = self._connected(), self._group()
        assert group is not None
        reports = side.gather_json([own, len(self.stretches), self.agreements])
        failures = [theirs and Failure(*theirs) for theirs, _, _ in reports]
        self.recoveries += 1
        self.late_fields.clear()
        self._unraised = peer_error(failures)
        # The outer stretches are still running, and will fail in turn if nothing is caught.
        self._end_stretches(min((depth for theirs, depth, _ in reports if theirs), default=1) - 1)
        # The ranks may have been stopped on different sides of an agreement.
        self.agreements = max(agreements for _, _, agreements in reports)
        for ledger in dict.fromkeys(self._ledgers.values()):
            if obstacle := ledger.catch_up(group, side.gather_json):
                side.gather_headers(Header())  # so that no rank is cut off before it knows why
                self._lose(f"{quoted(failures)}, and {obstacle}")
                return
        self._clear_ledgers()
        if any(failure and failure.fatal for failure in failures):
            self._lost, self._unraised = quoted(failures), None

    def _end_stretches(self, kept: int) -> None:
        for stretch in self.stretches[max(kept, 0) :]:
            stretch.is_over = True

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
            disconnect(ledger.backend or self._group())

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Around several rounds. A rank that stops between them leaves the others waiting."""
        try:
            yield
        except BaseException as error:
            self._lose(Failure.of(error).text)
            raise


def _ledgers(group: ProcessGroup) -> dict[str, Ledger]:
    """By device type. gloo serves two with one backend, and either's buffers suit it."""
    by_name: dict[str, Ledger] = {}
    ledgers = {}
    if not devices_of(group):  # another framework's subclass
        device = meeting.device_of(group)
        return {device.type: Ledger(None, torch.empty(0, device=device).device)}
    for device in sorted(devices_of(group), key=lambda device: device.type != "cpu"):
        backend: Any = backend_of(group, device)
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
