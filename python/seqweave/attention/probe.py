"""Measures the link and the device once for each group, so that all ranks plan alike."""

import time
import weakref
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.distributed import ProcessGroup

from seqweave.agreement import share
from seqweave.plan.cost import Machine
from seqweave_ops import backend

# Starting points. The probe replaces the rates of the link and the kernel, and the lanes.
TYPICAL_CPU = Machine(
    flops=6e10,
    link=1e8,
    latency=2e-4,
    copy=4e9,
    lanes=1,
    lane_rows=None,
    call_overhead=1e-4,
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
    host_overhead=6e-5,
)

_measured: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[str, torch.dtype], Machine]]
_measured = weakref.WeakKeyDictionary()


def machine_of(group: ProcessGroup | None, device: torch.device, dtype: torch.dtype) -> Machine:
    typical = TYPICAL_CPU if device.type == "cpu" else TYPICAL_GPU
    # Timings differ from run to run, and with them the plan and the last bits of the result.
    if group is None or torch.are_deterministic_algorithms_enabled():
        return typical
    known = _measured.setdefault(group, {})
    if (device.type, dtype) not in known:
        known[device.type, dtype] = _measure(group, device, dtype, typical)
    return known[device.type, dtype]


def _measure(
    group: ProcessGroup, device: torch.device, dtype: torch.dtype, typical: Machine
) -> Machine:
    on_cpu, ranks = device.type == "cpu", group.size()
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            'chunks="auto" measures the link on first use, which a CUDA graph cannot capture: '
            "call attention once before the capture"
        )

    def exchange_seconds(peer_bytes: int) -> float:
        counts = [0 if peer == group.rank() else peer_bytes for peer in range(ranks)]
        send, recv = torch.zeros(2, sum(counts), dtype=torch.uint8, device=device)
        transport = backend.transport()
        return _seconds(
            lambda: transport.all_to_all(group, recv, send, counts, counts).wait(), device
        )

    peer_bytes = (2**20 if on_cpu else 2**25) // (ranks - 1) // 16 * 16
    latency = exchange_seconds(16)
    transfer = exchange_seconds(peer_bytes)
    link = peer_bytes * (ranks - 1) / max(transfer - latency, transfer / 2)

    if on_cpu:
        lanes = heads = torch.get_num_threads()
        tokens, width = 768, 64
    else:
        lanes = torch.get_device_module(device).get_device_properties(device).multi_processor_count
        heads, tokens, width = (32, 4096, 128) if dtype.itemsize == 2 else (4, 2048, 128)
    q = torch.full((1, heads, tokens, width), 0.1, dtype=dtype, device=device)
    flops = (
        4 * q.numel() * tokens / _seconds(lambda: F.scaled_dot_product_attention(q, q, q), device)
    )

    flops, link, latency, lanes = map(
        min, zip(*share(group, [flops, link, latency, lanes]), strict=True)
    )
    return typical._replace(flops=flops, link=link, latency=latency, lanes=lanes)


def _seconds(action: Callable[[], object], device: torch.device) -> float:
    """The best of three; the first also pays for connections and for ranks that come late."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        action()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
