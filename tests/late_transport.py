"""A transport that behaves on the CPU as badly as a GPU's may.

The receive buffer holds NaNs until wait(), and the send buffer is read only then. So a missing wait
or a reused buffer gives a wrong result every time. Ranks must wait in the same order.
"""

from seqweave_ops import fallback


class LateHandle:
    def __init__(self, start):
        self._start = start
        self._result = None

    def wait(self):
        if self._start is not None:
            self._result, self._start = self._start().wait(), None
        return self._result

    def is_completed(self):
        return self._start is None


def poison(buffer):
    if buffer.is_contiguous():  # The fallback refuses any other.
        fallback._bytes(buffer.data).fill_(0xFF)


def all_to_all(group, recv, send, recv_counts, send_counts):
    poison(recv)
    return LateHandle(lambda: fallback.all_to_all(group, recv, send, recv_counts, send_counts))


def all_gather(group, recv, send):
    poison(recv)
    return LateHandle(lambda: fallback.all_gather(group, recv, send))


def reduce_scatter(group, recv, send, direct=False):
    poison(recv)
    return LateHandle(lambda: fallback.reduce_scatter(group, recv, send, direct))


def all_reduce(group, buffer, op):
    return LateHandle(lambda: fallback.all_reduce(group, buffer, op))


def broadcast(group, buffer, src):
    if group.rank() != src:
        poison(buffer)
    return LateHandle(lambda: fallback.broadcast(group, buffer, src))
