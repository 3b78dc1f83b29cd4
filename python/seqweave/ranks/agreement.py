"""Ranks agree on a call before its data moves.

One fixed-size header goes from every rank to every other. Text is fetched only when something is
wrong.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from seqweave.ranks.peers import KNOWN, Peers, Sequel, peers_of
from seqweave.ranks.side_group import MAX_LENGTHS, Header, Round, SideGroup, Status


def agree(
    group: ProcessGroup,
    operation: str,
    fields: Mapping[str, object],
    lengths: Sequence[int] = (),
    error: str | None = None,
) -> list[tuple[int, ...]]:
    """Give every rank's `lengths`, if all ranks passed the same `operation` and `fields`.

    Fields are compared by their repr. If they differ, or any rank passes an `error`, every rank
    raises the same ValueError, and the group stays usable.
    """
    peers = peers_of(group)
    if peers.late_fields:
        late, peers.late_fields = peers.late_fields, {}
        fields = {**fields, **{name: read() for name, read in late.items()}}
    if len(lengths) > MAX_LENGTHS or not all(-(2**63) <= n < 2**63 for n in lengths):
        error = error or f"lengths must be at most {MAX_LENGTHS} 64-bit integers, not {lengths}"
        lengths = ()
    all_lengths: list[tuple[int, ...]] = _compare(peers, operation, fields, lengths, error)
    peers.agreements += 1
    return all_lengths


def agree_later(group: ProcessGroup, name: str, read: Callable[[], object]) -> None:
    """Add a field to the group's next agreement, for a value that a GPU has yet to compute."""
    peers_of(group).late_fields[name] = read


def confirm(group: ProcessGroup, point: str) -> None:
    """Wait until all ranks have got to this point."""
    _compare(peers_of(group), point, {})


def together(group: ProcessGroup, point: str, action: Callable[[], None]) -> None:
    """Run what blocks until every rank runs it, unless one has failed before this point."""
    _compare(peers_of(group), point, {}, then=lambda *_: action())


def share(group: ProcessGroup, value: Any) -> list[Any]:
    """Give every rank's `value`, which is small and can be written as JSON."""
    error = None
    try:
        json.dumps(value)
    except (TypeError, ValueError) as failure:
        error = str(failure)
    values: list[Any] = _compare(
        peers_of(group), "share", {}, error=error, then=lambda side, _: side.gather_json(value)
    )
    return values


def broadcast_on_host(group: ProcessGroup, buffer: torch.Tensor, src: int) -> None:
    """Copy rank `src`'s contiguous CPU bytes into the others', whatever `group`'s backend."""
    _compare(peers_of(group), "broadcast", {}, then=lambda side, _: side.broadcast(buffer, src))


def broadcast_bytes(
    group: ProcessGroup, fields: Mapping[str, object], message: bytes, src: int
) -> bytes:
    """Rank `src`'s `message`, which is not empty, if the ranks agree on `fields`."""

    def receive(side: SideGroup, headers: Round) -> bytes:
        buffer = bytearray(message if group.rank() == src else headers.lengths[src][0])
        side.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), src)
        return bytes(buffer)

    received: bytes = _compare(peers_of(group), "broadcast", fields, [len(message)], then=receive)
    return received


def round_number(group: ProcessGroup) -> int:
    """How many times `agree` has succeeded on this group; the same on all its ranks."""
    peers = KNOWN.get(group)
    return 0 if peers is None else peers.agreements


def _compare(
    peers: Peers,
    operation: str,
    fields: Mapping[str, object],
    lengths: Sequence[int] = (),
    error: str | None = None,
    then: Sequel | None = None,
) -> Any:
    """All ranks' lengths, or the result of `then`, which runs only if the ranks agree."""
    digest = hashlib.sha256(repr((operation, sorted(fields.items()))).encode()).digest()[:16]
    header = Header(digest, Status.FINE if error is None else Status.REFUSES, lengths)

    def describe(side: SideGroup, _: object) -> str:
        report = operation, {name: repr(value) for name, value in fields.items()}, error
        return _describe(*zip(*side.gather_json(report), strict=True))

    headers, outcome = peers.round(header, then, describe)
    if not headers.is_unanimous:
        raise ValueError(outcome)
    return headers.lengths.copy() if then is None else outcome


def _describe(
    operations: Sequence[str], fields: Sequence[dict[str, str]], errors: Sequence[str | None]
) -> str:
    problems = [
        f"on {ranks}: {error}"
        for error, ranks in _ranks_by_value(dict(enumerate(errors))).items()
        if error is not None
    ]
    if len(set(operations)) > 1:
        calls = _contrast(dict(enumerate(operations)))
        return "; ".join([f"ranks are in different seqweave calls: {calls}", *problems])
    # A rank with an error of its own may not have got as far as working out its fields.
    sound = {rank: theirs for rank, theirs in enumerate(fields) if errors[rank] is None}
    for name in dict.fromkeys(name for theirs in sound.values() for name in theirs):
        values = {rank: theirs.get(name, "not given") for rank, theirs in sound.items()}
        if len(set(values.values())) > 1:
            problems.append(f"ranks disagree on {name}: {_contrast(values)}")
    return f"{operations[0]}: {'; '.join(problems)}"


def _contrast(values: Mapping[int, str]) -> str:
    return ", but ".join(f"{value} on {ranks}" for value, ranks in _ranks_by_value(values).items())


def _ranks_by_value(values: Mapping[int, str | None]) -> dict[str | None, str]:
    holders: dict[str | None, list[str]] = {}
    for rank, value in values.items():
        holders.setdefault(value, []).append(str(rank))
    return {
        value: f"rank{'s' if len(ranks) > 1 else ''} {', '.join(ranks)}"
        for value, ranks in holders.items()
    }
