"""Ranks agree on a call before its data moves.

One fixed-size header goes from every rank to every other, on a gloo group beside the caller's, so
that it never synchronises a GPU. Text is fetched only when something is wrong.
"""

import atexit
import hashlib
import json
import struct
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

MAX_LENGTHS = 13

# A digest of the call, whether the rank has an error, how many lengths follow, and the lengths.
_HEADER = struct.Struct(f"<16sii{MAX_LENGTHS}q")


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
    side = _side_group(group)
    all_lengths = _compare(side, operation, fields, lengths, error)
    side.agreements += 1
    return all_lengths


def share(group: ProcessGroup, value: Any) -> list[Any]:
    """Give every rank's `value`, which is small and can be written as JSON."""
    side = _side_group(group)
    text, error = b"", None
    try:
        text = json.dumps(value).encode()
    except (TypeError, ValueError) as failure:
        error = str(failure)
    sizes = _compare(side, "share", {}, [len(text)], error)
    return side.gather_json(text, [size for (size,) in sizes])


def broadcast_on_host(group: ProcessGroup, buffer: torch.Tensor, src: int) -> None:
    """Copy rank `src`'s contiguous CPU bytes into the others', whatever `group`'s backend."""
    _side_group(group).broadcast(buffer, src)


def round_number(group: ProcessGroup) -> int:
    """How many times `agree` has succeeded on this group; the same on all its ranks."""
    side = _side_groups.get(group)
    return 0 if side is None else side.agreements


class _SideGroup:
    def __init__(self, group: ProcessGroup) -> None:
        self.agreements = 0
        self._size = group.size()
        self._gloo = _connect(group)
        # Kept between rounds: making tensors would cost as much as the rest of the host's work.
        self._sent, self._received = (bytearray(_HEADER.size * self._size) for _ in range(2))
        self._tensors = _as_tensor(self._received), _as_tensor(self._sent)

    def gather_headers(self, header: bytes) -> list[tuple[Any, ...]]:
        # An all-to-all is one hop, where gloo's all-gather goes round a ring.
        self._sent[:] = header * self._size
        self._gloo.alltoall_base(*self._tensors, [], []).wait()
        return list(_HEADER.iter_unpack(self._received))

    def broadcast(self, buffer: torch.Tensor, src: int) -> None:
        self._gloo.broadcast(buffer, src).wait()

    def gather_json(self, text: bytes, sizes: list[int]) -> list[Any]:
        width = max(sizes)
        sent, received = bytearray(text.ljust(width) * self._size), bytearray(width * self._size)
        self._gloo.alltoall_base(_as_tensor(received), _as_tensor(sent), [], []).wait()
        return [json.loads(received[at : at + width]) for at in range(0, len(received), width)]


# A side group ends with its group, or else while the interpreter can still serve gloo's threads.
_side_groups: weakref.WeakKeyDictionary[ProcessGroup, _SideGroup] = weakref.WeakKeyDictionary()
atexit.register(_side_groups.clear)


def _side_group(group: ProcessGroup) -> _SideGroup:
    side = _side_groups.get(group)
    if side is None:
        side = _side_groups[group] = _SideGroup(group)
    return side


def _connect(group: ProcessGroup) -> Any:
    # dist.new_group would need the ranks outside the group to call it too.
    rank, size = group.rank(), group.size()
    timeout = group._get_backend(group._device_types[0]).options._timeout
    store = dist.PrefixStore(f"seqweave/{size}", group.get_group_store())
    # A destroyed group leaves its addresses in the store, and a later one may get its name.
    generation = store.add(f"generation/{rank}", 1)
    try:
        return dist.ProcessGroupGloo(dist.PrefixStore(str(generation), store), rank, size, timeout)
    except RuntimeError as error:
        raise RuntimeError(
            "seqweave could not connect the gloo group on which ranks compare their arguments. "
            "Every rank of the group must make this call; if they all do, set GLOO_SOCKET_IFNAME "
            f"to a network interface on which they reach each other. gloo said: {error}"
        ) from error


def _as_tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _compare(
    side: _SideGroup,
    operation: str,
    fields: Mapping[str, object],
    lengths: Sequence[int],
    error: str | None,
) -> list[tuple[int, ...]]:
    digest = hashlib.sha256(repr((operation, sorted(fields.items()))).encode()).digest()[:16]
    try:
        header = _pack(digest, error is not None, lengths)
    except struct.error:
        error = error or f"lengths must be at most {MAX_LENGTHS} 64-bit integers, not {lengths}"
        header = _pack(digest, True, ())
    headers = side.gather_headers(header)
    if all(theirs[0] == digest and not theirs[1] for theirs in headers):
        return [theirs[3 : 3 + theirs[2]] for theirs in headers]

    report = operation, {name: repr(value) for name, value in fields.items()}, error
    text = json.dumps(report).encode()
    sizes = [theirs[3] for theirs in side.gather_headers(_pack(digest, True, [len(text)]))]
    raise ValueError(_describe(*zip(*side.gather_json(text, sizes), strict=True)))


def _pack(digest: bytes, failed: bool, lengths: Sequence[int]) -> bytes:
    return _HEADER.pack(digest, failed, len(lengths), *lengths, *[0] * (MAX_LENGTHS - len(lengths)))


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
