"""One rank's device and links. Rates are per second, and times in seconds."""

from typing import NamedTuple


class Machine(NamedTuple):
    # Measured once for each group.
    flops: float  # of the attention kernel when it fills the device
    link: float  # bytes that a rank receives from its own machine, while all others do
    far_link: float  # the same, from other machines
    latency: float  # of one all-to-all
    lanes: int  # threads or multiprocessors
    second_kernel: float  # how many times as long the calls take that cuDNN does not get
    # Fitted by `python -m benchmarks.refit`.
    copy: float  # bytes packed or merged
    call_overhead: float  # device time lost around a kernel call
    message_overhead: float  # compute time lost to each all-to-all
    byte_overhead: float  # and to each byte that a rank receives
    host_overhead: float  # for a call, a merge or a message. A GPU hides it while it has work.
    edge_keys: float  # computed in vain by each row that has a diagonal edge
    shape_power: float  # of the share of a plan's shapes that cuDNN gets, to give that of its work
    # Chosen.
    lane_rows: int | None  # query rows that one lane takes at a time; None is a whole head
    long_shard: int  # tokens a rank, from which memory comes first
    slab_rows: int  # of one head, that fill the device well enough
    # Measured too.
    solo: float = 1.0  # how many times as fast a rank receives while the others do not
    far_solo: float = 1.0
    hosts: tuple[int, ...] = ()  # each rank's machine, where there are several

    def described(self) -> str:
        parts = [f"{self.flops / 1e9:,.0f} GFLOP/s"]
        if not self.hosts or len(set(self.hosts)) < len(self.hosts):
            parts.append(f"link {self.link / 1e6:,.0f} MB/s")
        if self.hosts:
            parts.append(f"{self.far_link / 1e6:,.0f} MB/s between machines")
        return ", ".join([*parts, f"{self.latency * 1e6:,.0f} us latency"])


TYPICAL_CPU = Machine(
    flops=6e10,
    link=1e8,
    far_link=2e7,
    latency=2e-4,
    lanes=1,
    second_kernel=1.0,
    copy=4.5e9,
    call_overhead=8.3e-5,
    message_overhead=1.2e-4,
    byte_overhead=6.7e-11,
    host_overhead=0.0,
    edge_keys=290,
    shape_power=0.5,
    lane_rows=None,
    long_shard=2**15,
    slab_rows=2**13,
)
TYPICAL_GPU = Machine(  # An H100, but for the links and the messages, which are assumed.
    flops=6e14,
    link=1e11,
    far_link=1e10,
    latency=2e-5,
    lanes=132,
    second_kernel=1.75,
    copy=1.4e12,
    call_overhead=5e-6,
    message_overhead=1e-5,
    byte_overhead=5e-13,
    host_overhead=1.3e-4,
    edge_keys=64,
    shape_power=0.5,
    lane_rows=128,
    long_shard=2**16,
    slab_rows=2**17,  # about 8 waves of blocks
)
