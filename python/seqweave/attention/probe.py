"""Measures the links and the device once for each group, so that all ranks plan alike."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from math import log2
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqweave.plan.machine import TYPICAL_CPU, TYPICAL_GPU, Machine
from seqweave.randomness import is_capturing
from seqweave.ranks import transport
from seqweave.ranks.agreement import share
from seqweave.ranks.peers import peers_of
from seqweave.torch_private import without_dispatch_modes

Action = Callable[[], object]

ROUNDS = 3  # after one that pays for connections and warm-up
_BESIDE_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_Known = dict[tuple[str, torch.dtype], Machine]
_measured: weakref.WeakKeyDictionary[ProcessGroup, _Known] = weakref.WeakKeyDictionary()


def machine_of(
    group: ProcessGroup | None, device: torch.device, dtype: torch.dtype, repeatable: bool
) -> Machine:
    """Timings differ from run to run, and with them the plan. `repeatable` takes typical rates."""
    typical = TYPICAL_CPU if device.type == "cpu" else TYPICAL_GPU
    if group is None:
        return typical
    if repeatable:
        return typical._replace(hosts=peers_of(group).hosts())
    known = _measured.setdefault(group, {})
    if (device.type, dtype) not in known:
        if is_capturing():
            raise RuntimeError(
                'chunks="auto" measures the link on first use, which a CUDA graph cannot capture: '
                "call attention once before the capture"
            )
        # Selective checkpointing must not record calls that its rerun will not make.
        with without_dispatch_modes():
            typical = typical._replace(hosts=peers_of(group).hosts())
            known[device.type, dtype] = _measure(group, device, dtype, typical)
    return known[device.type, dtype]


def seconds_of(
    actions: Sequence[Action], group: ProcessGroup | None, device: torch.device
) -> list[float]:
    """Of each, its best round on the slowest rank. The same on all ranks.

    A GPU's own clock times it, between two points where the devices wait for each other. So it does
    not matter how far apart their hosts are.
    """
    token = torch.zeros(1, device=device)

    def mark() -> Any:
        if group is not None:
            transport.all_reduce(group, token, "sum").wait()
        if device.type == "cpu":
            return time.perf_counter()
        (event := torch.Event(device, enable_timing=True)).record()
        return event

    marks = []
    for action in list(actions) * (1 + ROUNDS):
        marks.append(mark())
        action()
    marks.append(mark())
    torch.get_device_module(device).synchronize(device)
    own = [b - a if device.type == "cpu" else a.elapsed_time(b) / 1e3 for a, b in pairwise(marks)]
    slowest = own[len(actions) :]
    if group is not None:
        slowest = list(map(max, zip(*share(group, slowest), strict=True)))
    return [max(1e-9, min(slowest[at :: len(actions)])) for at in range(len(actions))]


def _measure(
    group: ProcessGroup, device: torch.device, dtype: torch.dtype, typical: Machine
) -> Machine:
    """Every rate is rounded, so that the next run is likely to plan as this one does."""
    if device.type == "cpu":
        lanes = min(share(group, torch.get_num_threads()))
        shape, nbytes = (1, lanes, 1536, 64), 2**20
    else:
        properties = torch.get_device_module(device).get_device_properties(device)
        lanes = min(share(group, properties.multi_processor_count))
        shape, nbytes = (1, 32, 4096, 128) if dtype.itemsize == 2 else (1, 4, 2048, 128), 2**26
    q = torch.full(shape, 0.1, dtype=dtype, device=device)

    def attend(*backends: SDPBackend) -> None:
        with sdpa_kernel([*backends, *_BESIDE_CUDNN]):
            F.scaled_dot_product_attention(q, q, q)

    hosts = typical.hosts or (0,) * group.size()
    buffer = torch.zeros(nbytes, dtype=torch.uint8, device=device)
    exchanges = [_exchange(group, buffer, hosts, far, to) for far in (0, 1) for to in (0, 1)]
    # The kernels come first, so that the host is well ahead by the short transfers.
    kernels: list[Action] = [partial(attend, SDPBackend.CUDNN_ATTENTION), attend]
    *timed, latency = seconds_of([*kernels, *exchanges, lambda: None], group, device)
    best, second, near, near_solo, far, far_solo = (max(x - latency, x / 2) for x in timed)
    flops = 4 * q.numel() * shape[2] / min(best, second)
    even_flops = _rounded(flops, 2)
    has_near = len(set(hosts)) < len(hosts)
    return typical._replace(
        flops=even_flops,
        lanes=lanes,
        second_kernel=max(1, _rounded(second / best, 4)) if second > 1.3 * best else 1.0,
        latency=max(typical.latency, _rounded(latency, 1) * (latency > 4 * typical.latency)),
        link=even_flops * _rounded(nbytes / (near if has_near else far) / flops, 12),
        far_link=even_flops * _rounded(nbytes / (far if typical.hosts else near) / flops, 12),
        solo=max(1, _rounded(near / near_solo, 1)) if has_near else 1.0,
        far_solo=max(1, _rounded(far / far_solo, 1)) if typical.hosts else 1.0,
    )


def _exchange(
    group: ProcessGroup, buffer: Tensor, hosts: tuple[int, ...], is_far: int, to_one: int
) -> Action:
    """Fills `buffer` on each rank, or on one, from its own machine or from the others."""
    members, rank = Counter(hosts), group.rank()
    senders = [len(hosts) - members[host] if is_far else members[host] - 1 for host in hosts]
    if not any(senders):
        return lambda: None
    lone = senders.index(max(senders))

    def count(sender: int, receiver: int) -> int:
        is_used = sender != receiver and (hosts[sender] != hosts[receiver]) == is_far
        is_used = is_used and (receiver == lone or not to_one)
        return len(buffer) // senders[receiver] // 16 * 16 if is_used else 0

    arriving = [count(peer, rank) for peer in range(len(hosts))]
    leaving = [count(rank, peer) for peer in range(len(hosts))]
    recv, send = buffer[: sum(arriving)], buffer.new_zeros(sum(leaving))
    return lambda: transport.all_to_all(group, recv, send, arriving, leaving).wait()


def _rounded(value: float, steps: int) -> float:
    """To one of so many values in each doubling."""
    return 2 ** (round(log2(value) * steps) / steps)
