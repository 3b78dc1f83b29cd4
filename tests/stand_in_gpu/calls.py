"""What a stretch of host code asked of the device."""

import contextlib
import itertools
import re
from collections import defaultdict
from typing import NamedTuple

from stand_in_gpu import cudnn, library

_ATTENTION = re.compile(
    f"flash_fwd(_splitkv)?_kernel|flash_bwd_dq_dk_dv|fmha_cutlass|{cudnn.ATTENTION}"
)


class Call(NamedTuple):
    # kernel, copy, memset, graph, send, receive, collective, record, wait, sync or (dis)connect
    kind: str
    stream: int
    subject: str  # the kernel, direction, peer, collective, event or most multiprocessors
    nbytes: int

    @property
    def has_priority(self):
        return self.stream % 16 == 8

    @property
    def is_transfer(self):
        return self.kind in ("send", "receive", "collective")

    @property
    def is_attention(self):
        return self.kind == "kernel" and bool(_ATTENTION.search(self.subject))


class Trace(list):
    """The Calls of all threads, in order."""

    def of(self, *kinds):
        return [call for call in self if call.kind in kinds]

    @property
    def kernels(self):
        """Their names. Those of C++ are mangled."""
        return [call.subject for call in self.of("kernel")]

    @property
    def launches(self):
        """Kernels, copies and memsets, without NCCL's."""
        return len(self.of("kernel", "copy", "memset"))

    @property
    def cudnn_graphs(self):
        """The keys by which torch looks up cuDNN's graphs. It builds one for each new key."""
        return {name for name in self.kernels if name.startswith(cudnn.ATTENTION)}

    def in_flight(self, stream=0):
        """The transfers that `stream` has not waited for by the end of the trace."""
        before, events = defaultdict(frozenset), defaultdict(frozenset)
        for index, call in enumerate(self):
            if call.is_transfer:
                before[call.stream] |= {index}
            elif call.kind == "record":
                events[call.subject] = before[call.stream]
            elif call.kind == "wait":
                before[call.stream] |= events[call.subject]
        return [c for i, c in enumerate(self) if c.is_transfer and i not in before[stream]]

    def overlaps(self):
        """For each attention kernel, whether a transfer may run beside it."""
        return [
            bool(Trace(self[:index]).in_flight(call.stream))
            for index, call in enumerate(self)
            if call.is_attention
        ]


@contextlib.contextmanager
def record():
    """Gives a Trace, which is filled as the block ends. Blocks do not nest."""
    trace = Trace()
    library.start_recording()
    try:
        yield trace
    finally:
        for line in library.stop_recording().splitlines():
            kind, stream, subject, nbytes = line.split("\t")
            trace.append(Call(kind, int(stream), subject, int(nbytes)))


def assert_paired(traces, context=""):
    """Each rank's calls of NCCL meet their like on its peers. Otherwise real ranks would hang."""

    def sizes(rank, kind, peer):
        return [call.nbytes for call in traces[rank].of(kind) if call.subject == str(peer)]

    collectives = [[(c.subject, c.nbytes) for c in trace.of("collective")] for trace in traces]
    assert all(own == collectives[0] for own in collectives), f"unpaired {collectives} {context}"
    for source, target in itertools.product(range(len(traces)), repeat=2):
        sent, received = sizes(source, "send", target), sizes(target, "receive", source)
        assert sent == received, f"unpaired {source} to {target}: {sent}, {received} {context}"
