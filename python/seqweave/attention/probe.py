"""Measures the link and the device once for each group, so that all ranks plan alike."""

import os
import socket
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch.distributed import ProcessGroup
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqweave.plan.cost import Machine, rounded
from seqweave.randomness import is_capturing
from seqweave.ranks import transport
from seqweave.ranks.agreement import confirm, share
from seqweave.torch_private import without_dispatch_modes

# Starting points. The probe replaces the rates of the link and the kernels, and the lanes.
TYPICAL_CPU = Machine(
    flops=6e10,
    link=1e8,
    latency=2e-4,
    copy=4e9,
    lanes=1,
    lane_rows=None,
    call_overhead=2e-4,
    message_overhead=5e-4,  # gloo's threads take turns with attention on the same cores
    host_overhead=0,
    far_link=2e7,
    byte_overhead=1e-9,
    edge_keys=256,
    long_shard=2**15,
    slab_rows=2**13,
    stride_loss=0.028,
)
TYPICAL_GPU = Machine(  # An H100, but for the links and the messages, which are assumed.
    flops=6e14,
    link=1e11,
    latency=2e-5,
    copy=1.4e12,
    lanes=132,
    lane_rows=128,
    call_overhead=5e-6,
    message_overhead=1e-5,
    host_overhead=4.5e-5,
    far_link=1e10,
    byte_overhead=5e-13,
    edge_keys=64,
    long_shard=2**16,
    slab_rows=2**17,  # about 8 waves of blocks
    second_kernel=1.75,
)

_ALL_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]

_Known = dict[tuple[str, torch.dtype], Machine]
_measured: weakref.WeakKeyDictionary[ProcessGroup, _Known] = weakref.WeakKeyDictionary()
_hosts: weakref.WeakKeyDictionary[ProcessGroup, tuple[int, ...]] = weakref.WeakKeyDictionary()


def machine_of(
    group: ProcessGroup | None, device: torch.device, dtype: torch.dtype, repeatable: bool
) -> Machine:
    """Timings differ from run to run, and with them the plan. `repeatable` takes typical rates."""
    typical = TYPICAL_CPU if device.type == "cpu" else TYPICAL_GPU
    if group is None:
        return typical
    if group not in _hosts:
        _refuse_capture()
        _hosts[group] = _find_hosts(group)
    if repeatable:
        return typical._replace(hosts=_hosts[group])
    known = _measured.setdefault(group, {})
    if (device.type, dtype) not in known:
        _refuse_capture()
        typical = typical._replace(hosts=_hosts[group])
        known[device.type, dtype] = _measure(group, device, dtype, typical)
    return known[device.type, dtype]


def _refuse_capture() -> None:
    if is_capturing():
        raise RuntimeError(
            'chunks="auto" measures the link on first use, which a CUDA graph cannot capture: '
            "call attention once before the capture"
        )


def _find_hosts(group: ProcessGroup) -> tuple[int, ...]:
    """A machine is a network stack, since ranks in two of them talk as if through a cable."""
    name = socket.gethostname()
    with suppress(OSError):
        name += os.readlink("/proc/self/ns/net")
    names = share(group, name)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return tuple(map(numbers.__getitem__, names)) if len(numbers) > 1 else ()


def _measure(
    group: ProcessGroup, device: torch.device, dtype: torch.dtype, typical: Machine
) -> Machine:
    """Every rate is rounded, so that the next run is likely to plan as this one does."""
    hosts = typical.hosts or (0,) * group.size()
    # Selective checkpointing must not record calls that its rerun will not make.
    with without_dispatch_modes(), sdpa_kernel(_ALL_BACKENDS):
        rates = share(group, _kernels(device, dtype))
        flops, second_flops, lanes = map(min, zip(*rates, strict=True))
        latency = _exchange_seconds(group, device, lambda sender, receiver: 16)
        near, far = (_link(group, device, hosts, latency, is_far) for is_far in (False, True))
    (link, solo), (far_link, far_solo) = near or far or (0, 0), far or near or (0, 0)
    even_flops = rounded(flops, 2)
    return typical._replace(
        flops=even_flops,
        lanes=lanes,
        second_kernel=typical.second_kernel if flops > 1.3 * second_flops else 1.0,
        latency=max(typical.latency, rounded(latency, 1) * (latency > 4 * typical.latency)),
        link=even_flops * rounded(link / flops, 12),
        far_link=even_flops * rounded(far_link / flops, 12),
        solo=max(1, rounded(solo, 1)),
        far_solo=max(1, rounded(far_solo, 1)),
    )


def _link(
    group: ProcessGroup, device: torch.device, hosts: tuple[int, ...], latency: float, is_far: bool
) -> tuple[float, float] | None:
    """Bytes a second into each rank, and how many times as many into one rank alone."""
    members = Counter(hosts)
    senders = [len(hosts) - members[host] if is_far else members[host] - 1 for host in hosts]
    if not any(senders):
        return None
    nbytes, lone = 2**20 if device.type == "cpu" else 2**25, senders.index(max(senders))

    def to_all(sender: int, receiver: int) -> int:
        is_used = (hosts[sender] != hosts[receiver]) == is_far
        return nbytes // senders[receiver] // 16 * 16 if is_used else 0

    def to_one(sender: int, receiver: int) -> int:
        return to_all(sender, receiver) * (receiver == lone)

    together, alone = (
        max((seconds := _exchange_seconds(group, device, sizes)) - latency, seconds / 2)
        for sizes in (to_all, to_one)
    )
    return nbytes / together, together / alone


def _exchange_seconds(
    group: ProcessGroup, device: torch.device, nbytes: Callable[[int, int], int]
) -> float:
    """The best of a few exchanges, each timed from a common start to the last rank's end."""
    rank, peers = group.rank(), range(group.size())
    arriving = [0 if peer == rank else nbytes(peer, rank) for peer in peers]
    leaving = [0 if peer == rank else nbytes(rank, peer) for peer in peers]
    recv, send = (
        torch.zeros(sum(x), dtype=torch.uint8, device=device) for x in (arriving, leaving)
    )
    times = _times(
        lambda: transport.all_to_all(group, recv, send, arriving, leaving).wait(),
        device,
        before=partial(confirm, group, "the probe"),
    )
    return float(min(map(max, zip(*share(group, times), strict=True))))


def _kernels(device: torch.device, dtype: torch.dtype) -> tuple[float, float, int]:
    """Operations a second with cuDNN allowed and without, and how many lanes share them."""
    clock = time.perf_counter
    if device.type == "cpu":
        lanes = torch.get_num_threads()
        shape = 1, lanes, 768, 64
        clock = time.thread_time  # ranks that just woke each other often share a core for a while
    else:
        lanes = torch.get_device_module(device).get_device_properties(device).multi_processor_count
        shape = (1, 32, 4096, 128) if dtype.itemsize == 2 else (1, 4, 2048, 128)
    q = torch.full(shape, 0.1, dtype=dtype, device=device)
    attend = partial(F.scaled_dot_product_attention, q, q, q)

    def rate() -> float:
        # A core that was idle takes several runs to reach its speed.
        seconds = min(min(_times(attend, device, clock)) for _ in range(4))
        return 4 * q.numel() * shape[2] / seconds

    best = rate()
    with sdpa_kernel(_ALL_BACKENDS[1:]):
        return best, best if q.is_cpu else rate(), lanes


def _times(
    action: Callable[[], object],
    device: torch.device,
    clock: Callable[[], float] = time.perf_counter,
    before: Callable[[], object] = lambda: None,
) -> list[float]:
    """Of three runs, after one that pays for connections and warm-up."""
    times = []
    for _ in range(4):
        before()
        start = clock()
        action()
        torch.get_device_module(device).synchronize(device)
        times.append(clock() - start)
    return times[1:]
