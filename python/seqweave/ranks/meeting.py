"""How a group's ranks find each other: the store that they meet in, and their addresses.

Nothing here involves a rank outside the group, as `dist.new_group` would.
"""

import json
import os
import re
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

from seqweave.torch_private import (
    default_store,
    devices_of,
    gloo_backend,
    known_groups,
    without_dispatch_modes,
)

# Of groups that torch does not list: their ranks' numbers in the default group.
UNLISTED: WeakKeyDictionary[ProcessGroup, list[int]] = WeakKeyDictionary()
_STORES: WeakKeyDictionary[ProcessGroup, Store] = WeakKeyDictionary()
_HASHED_NAME = re.compile("[0-9a-f]{40}")


def members_of(group: ProcessGroup) -> list[int]:
    """Its ranks' numbers in the default group. Collective where another framework made it."""
    if group in known_groups():
        return list(known_groups()[group])
    if group not in UNLISTED:
        UNLISTED[group] = _gathered(
            group, dist.get_rank() if dist.is_initialized() else group.rank()
        )
    return UNLISTED[group]


def store_of(group: ProcessGroup, purpose: str) -> Store:
    """An empty store, which the group's other ranks get from the same call."""
    if group not in _STORES:
        _STORES[group] = _common_store(group)
    return fresh_store(_STORES[group], purpose, group.rank())


def fresh_store(store: Store, name: str, rank: int) -> Store:
    """A destroyed group leaves its keys behind, and a later one may have the same name."""
    store = dist.PrefixStore(f"seqweave/{name}", store)
    return dist.PrefixStore(str(store.add(f"generation/{rank}", 1)), store)


def device_of(group: ProcessGroup) -> torch.device:
    """One that the group serves, also if it lists no backend."""
    if devices := devices_of(group):
        return min(devices, key=lambda device: device.type != "cpu")
    device = None if "gloo" in group.name() else torch.accelerator.current_accelerator(True)
    return device or torch.device("cpu")


def _common_store(group: ProcessGroup) -> Store:
    """A group's own store goes by its name, which torch before 2.14 may hash differently on each
    rank. Then, and where it has no store, the first rank draws a name."""
    own = group.get_group_store() if type(group) is ProcessGroup else None
    if own is not None and not (
        group in known_groups() and _HASHED_NAME.fullmatch(group.group_name)
    ):
        return own
    if own is None and not dist.is_initialized():
        raise ValueError(
            f"the ranks of a {type(group).__name__} meet in the default group's store: "
            "call torch.distributed.init_process_group first"
        )
    name = _gathered(group, uuid.uuid4().int >> 66)[0], *members_of(group)[:2]
    return dist.PrefixStore(str(name), default_store() if own is None else _root_of(own))


def _gathered(group: ProcessGroup, number: int) -> list[int]:
    with without_dispatch_modes():
        own = torch.tensor([number], device=group.bound_device_id or device_of(group))
        everyones = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(everyones, own, group)
        return torch.cat(everyones).tolist()


def _root_of(store: Store) -> Store:
    return _root_of(store.underlying_store) if isinstance(store, dist.PrefixStore) else store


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
    root = _root_of(store)
    return root.host if isinstance(root, dist.TCPStore) else None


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
