"""Measures the link and the device once for each group, so that all ranks plan alike."""

import statistics
import time
import weakref
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch.distributed import ProcessGroup
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from seqweave.plan.cost import Machine
from seqweave.randomness import is_capturing
from seqweave.ranks import transport
from seqweave.ranks.agreement import share

# Starting points. The probe replaces the rates of the link and the kernel, and the lanes.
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
)
TYPICAL_GPU = Machine(
    flops=4e14,
    link=1e11,
    latency=2e-5,
    copy=1e12,
    lanes=132,
    lane_rows=128,
    call_overhead=5e-6,
    message_overhead=1e-5,
    host_overhead=6e-5,
)

_ALL_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]

_measured: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[str, torch.dtype], Machine]]
_measured = weakref.WeakKeyDictionary()


def machine_of(
    group: ProcessGroup | None, device: torch.device, dtype: torch.dtype, repeatable: bool
) -> Machine:
    """Timings differ from run to run, and with them the plan. `repeatable` takes typical rates."""
    typical = TYPICAL_CPU if device.type == "cpu" else TYPICAL_GPU
    if group is None or repeatable:
        return typical
    known = _measured.setdefault(group, {})
    if (device.type, dtype) not in known:
        known[device.type, dtype] = _measure(group, device, dtype, typical)
    return known[device.type, dtype]


def _measure(
    group: ProcessGroup, device: torch.device, dtype: torch.dtype, typical: Machine
) -> Machine:
    if is_capturing():
        raise RuntimeError(
            'chunks="auto" measures the link on first use, which a CUDA graph cannot capture: '
            "call attention once before the capture"
        )
    # Selective checkpointing must not record calls that its rerun will not make.
    with _disable_current_modes(), sdpa_kernel(_ALL_BACKENDS):
        own = [*_kernel(device, dtype), *_link(group, device)]
    flops, lanes, link, latency = map(min, zip(*share(group, own), strict=True))
    return typical._replace(flops=flops, link=link, latency=latency, lanes=lanes)


def _link(group: ProcessGroup, device: torch.device) -> tuple[float, float]:
    """Bytes a second, and seconds of latency."""
    ranks = group.size()

    def times(peer_bytes: int) -> list[float]:
        counts = [0 if peer == group.rank() else peer_bytes for peer in range(ranks)]
        send, recv = torch.zeros(2, sum(counts), dtype=torch.uint8, device=device)
        return _times(
            lambda: transport.all_to_all(group, recv, send, counts, counts).wait(), device
        )

    peer_bytes = (2**20 if device.type == "cpu" else 2**25) // (ranks - 1) // 16 * 16
    # Not the least for the transfer: a rank that comes late sees a link that is too fast.
    latency, transfer = min(times(16)), statistics.median(times(peer_bytes))
    return peer_bytes * (ranks - 1) / max(transfer - latency, transfer / 2), latency


def _kernel(device: torch.device, dtype: torch.dtype) -> tuple[float, int]:
    """Operations a second, and how many lanes share them."""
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
    # A core that was idle takes several runs to reach its speed.
    seconds = min(min(_times(attend, device, clock)) for _ in range(4))
    return 4 * q.numel() * shape[2] / seconds, lanes


def _times(
    action: Callable[[], object],
    device: torch.device,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Of three runs, after one that pays for connections and warm-up."""
    times = []
    for _ in range(4):
        start = clock()
        action()
        torch.get_device_module(device).synchronize(device)
        times.append(clock() - start)
    return times[1:]
