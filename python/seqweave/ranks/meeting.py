"""How a group's ranks find each other: the store that they meet in, and their addresses.

Nothing here involves a rank outside the group, as `dist.new_group` would.
"""

import hashlib
import json
import os
import socket
import uuid
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from seqweave.torch_private import default_store, gloo_backend, known_groups

# Of groups that torch does not list: their global ranks, and what tells them from their like.
UNLISTED: WeakKeyDictionary[ProcessGroup, tuple[list[int], int]] = WeakKeyDictionary()


def members_of(group: ProcessGroup) -> list[int]:
    """Its ranks' numbers in the default group. Collective where another framework made it."""
    return _identity(group)[0]


def store_of(group: ProcessGroup, purpose: str) -> Store:
    """An empty store, which the group's other ranks get from the same call."""
    if group not in known_groups() and (own := _own_store(group)) is not None:
        return fresh_store(own, purpose, group.rank())
    # The group's own store goes by its name, on which ranks differ after an uneven `new_group`.
    return store_among(*_identity(group), purpose)


def store_among(members: list[int], number: int, purpose: str) -> Store:
    name = hashlib.sha256(repr((members, number)).encode()).hexdigest()[:20]
    return fresh_store(default_store(), f"{name}/{purpose}", dist.get_rank())


def fresh_store(store: Store, name: str, rank: int) -> Store:
    """A destroyed group leaves its keys behind, and a later one may have the same name."""
    store = dist.PrefixStore(f"seqweave/{name}", store)
    return dist.PrefixStore(str(store.add(f"generation/{rank}", 1)), store)


def device_of(group: ProcessGroup) -> torch.device:
    """For a group that lists no backend."""
    device = None if "gloo" in group.name() else torch.accelerator.current_accelerator(True)
    return device or torch.device("cpu")


def _identity(group: ProcessGroup) -> tuple[list[int], int]:
    listed = known_groups()
    if group in listed:
        alike = [other for other, ranks in listed.items() if ranks == listed[group]]
        return list(listed[group]), alike.index(group)
    if group not in UNLISTED:
        UNLISTED[group] = _ask_members(group)
    return UNLISTED[group]


def _own_store(group: ProcessGroup) -> Store | None:
    return group.get_group_store() if type(group) is ProcessGroup else None


def _ask_members(group: ProcessGroup) -> tuple[list[int], int]:
    if not dist.is_initialized():
        raise ValueError(
            f"the ranks of a {type(group).__name__} meet in the default group's store: "
            "call torch.distributed.init_process_group first"
        )
    own = torch.tensor([dist.get_rank(), uuid.uuid4().int >> 66], device=device_of(group))
    everyones = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyones, own, group)
    members, numbers = torch.stack(everyones).T.tolist()
    return members, numbers[0]


def connect_gloo(
    store: Store, rank: int, size: int, timeout: timedelta
) -> tuple[Any, tuple[int, ...]]:
    """A gloo backend, and each rank's machine if there are several.

    By itself gloo listens where the host's name resolves, which is often loopback or nowhere.
    """
    keys = [f"place/{peer}" for peer in range(size)]
    store.set(keys[rank], json.dumps([_machine(), _address_towards(_server_of(store))]))
    store.wait(keys, timeout)
    machines, addresses = zip(*map(json.loads, store.multi_get(keys)), strict=True)
    numbers = {machine: number for number, machine in enumerate(dict.fromkeys(machines))}
    hosts = tuple(map(numbers.__getitem__, machines)) if len(numbers) > 1 else ()
    create = dist.ProcessGroupGloo.create_device
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        device = create(interface=names.split(",")[0])
    elif not hosts:
        device = create(hostname="127.0.0.1")
    # The store's own machine may reach it through loopback, and then goes by a peer's address.
    elif address := addresses[rank] or _address_towards(next(filter(None, addresses), None)):
        device = create(hostname=address)
    else:
        device = _on_nccls_interface()
    return gloo_backend(store, rank, size, device, timeout), hosts


def _machine() -> str:
    """A network stack, since ranks in two of them talk as if through a cable."""
    name = socket.gethostname()
    with suppress(OSError):
        name += os.readlink("/proc/self/ns/net")
        name += Path("/proc/sys/kernel/random/boot_id").read_text()
    return name


def _server_of(store: Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _address_towards(host: str | None) -> str | None:
    """This machine's end of the route to `host`, unless that is loopback. Nothing is sent."""
    for family in (socket.AF_INET, socket.AF_INET6) if host else ():
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((host, 9))
            address: str = route.getsockname()[0]
            return None if ip_address(address).is_loopback else address
    return None


def _on_nccls_interface() -> Any:
    """The first that has an address, among those that NCCL_SOCKET_IFNAME allows."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME") or "^docker,lo,virbr"
    patterns, is_exact = tuple(setting.lstrip("^=").split(",")), "=" in setting[:2]
    for _, name in socket.if_nameindex():
        if (name in patterns if is_exact else name.startswith(patterns)) != (setting[0] == "^"):
            with suppress(RuntimeError):
                return dist.ProcessGroupGloo.create_device(interface=name)
    raise RuntimeError(f"no network interface that matches {setting!r} has an address")
