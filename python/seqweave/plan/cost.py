"""What time depends on: the machine, and a division as a few numbers."""

from math import log2
from typing import NamedTuple

from seqweave.plan.bands import Native, strip_rows
from seqweave.plan.footprint import Flow, footprint, own_keys_share
from seqweave.plan.packs import FEW
from seqweave.plan.pattern import Pattern
from seqweave.plan.problem import Division, Problem

BACKWARD_WORK = 2.5  # five matrix products against forward's two
CUDNN_SHAPES = 2  # of a plan. It builds a graph for each shape and stride, in 50 ms or more.
# The host's time, in packs, as measured on an H100's.
HOST_START, HOST_CALL, HOST_MERGE, HOST_MESSAGE = 5, 3, 3, 2


class Machine(NamedTuple):
    """One rank's device and links. Rates are per second and times in seconds."""

    flops: float  # of the attention kernel when it fills the device
    link: float  # bytes that a rank receives from its own machine, while all others do
    latency: float  # of one all-to-all
    copy: float  # bytes packed
    lanes: int  # threads or multiprocessors
    lane_rows: int | None  # query rows that one lane takes at a time; None is a whole head
    call_overhead: float  # device time lost around a pack or a kernel call
    message_overhead: float  # compute time lost to each all-to-all
    host_overhead: float  # host time for a pack, which a GPU hides while it has work
    far_link: float  # as `link`, from other machines
    byte_overhead: float  # compute time lost to each byte that a rank receives
    edge_keys: int  # computed in vain by each row that has a diagonal edge
    long_shard: int  # tokens a rank, from which memory comes first
    slab_rows: int  # of one head, that fill the device well enough
    stride_loss: float = 0.0  # of the kernel's speed, each time that a call's key heads double
    second_kernel: float = 1.0  # how many times as long the calls take that cuDNN does not get
    solo: float = 1.0  # how many times as fast a rank is while the others receive nothing
    far_solo: float = 1.0
    hosts: tuple[int, ...] = ()  # each rank's machine, where there are several


class Setting(NamedTuple):
    """What matters to the choice besides the problem and the machine."""

    item_bytes: int
    wire_bytes: int
    training: bool
    may_cut_rows: bool = True
    may_cut_keys: bool = True
    native: Native = Native(windows=True, documents=True)
    copies_queries: bool = False  # even where they stay on their rank
    is_default_kernel: bool = True


class Prediction(NamedTuple):
    seconds: float
    compute: float
    wire: float


class Load(NamedTuple):
    """A division as the replay sees it. Rounded, so that a new length seldom means a new search."""

    division: Division
    heads: float  # that a rank computes
    group_size: int
    batch: int
    rows: float  # of a head
    rows_per_call: float
    loose_pieces: int  # chunks that the replay's timeline leaves out: loans, and ends of heads
    cuts: int  # the kernel calls for one chunk, where rows or keys are not all in one square
    merges_cuts: bool
    second_kernel: float  # as the machine's, for calls past the few shapes that cuDNN gets
    keys_per_row: float
    compute: float  # seconds, at the kernel's best rate
    own_rows: float  # the share of the work that lies in a rank's own rows
    moved_rows: float  # the share of the rows that it works on which come from other ranks
    own_keys: float  # and the share of the first that reads only its own keys
    wire: tuple[float, ...]  # seconds for q, for k and v, and for the output
    stolen: float  # compute time lost to the transfers
    elements: tuple[float, ...]  # that a worker holds of the same three
    refetches: bool

    @property
    def least_launches(self) -> float:
        calls = self.cuts * (HOST_CALL + HOST_MERGE * self.merges_cuts)
        return HOST_START + self.loose_pieces * (calls + 3 * HOST_MESSAGE)

    def at_best(self, machine: Machine, backward: bool) -> Prediction:
        compute = self.compute * (BACKWARD_WORK if backward else 1) + self.stolen
        wire = sum(self.wire) + self.wire[1] * (backward and self.refetches)
        return Prediction(
            max(compute, wire, self.least_launches * machine.host_overhead), compute, wire
        )


def rounded(value: float, steps: int = 8) -> float:
    """To one of so many values in each doubling."""
    return 2 ** (round(log2(value) * steps) / steps) if value > 0 else 0.0


def load_of(problem: Problem, division: Division, machine: Machine, setting: Setting) -> Load:
    counted = footprint(problem, division, machine.hosts)

    def seconds(near: Flow, far: Flow) -> float:
        # The busiest rank sets the time on links of their own, and the mean on a shared one.
        return setting.wire_bytes * max(
            max(near.most / machine.solo, near.mean) / machine.link,
            max(far.most / machine.far_solo, far.mean) / machine.far_link,
        )

    pattern, work = problem.pattern, counted.work
    mean_keys = pattern.area / max(1, pattern.rows)
    if pattern.high is not None or pattern.low is not None:
        wasted = min(machine.edge_keys, mean_keys)
        work = max(pairs + wasted * rows for pairs, rows in counted.busiest)
    flops = 2 * problem.batch * work * (problem.widths[0] + problem.widths[2])
    moved = sum(flow.mean for flow in (*counted.near, *counted.far))
    runs = len(problem.queries.shards[0]) if division.row_groups > 1 else 1
    per_call = _rows_per_call(problem.pattern, setting.native)
    is_sparse = pattern.low is not None or pattern.stripe_count > FEW
    second_kernel = machine.second_kernel if setting.is_default_kernel else 1.0
    is_cut = pattern.high is not None and (division.row_groups > 1 or division.share_heads)
    heads = max(1, round(counted.heads)) if division.balance else round(counted.heads, 2)
    return Load(
        division,
        heads,
        problem.group_size,
        problem.batch,
        rounded(counted.rows),
        rounded(min(per_call, counted.rows / max(runs, 1)), 2),
        max(0, counted.pieces - (heads >= 1) - (heads % 1 > 0)),
        2 * min(max(runs, 1), 2) if is_cut else 1,
        is_cut and not is_sparse,
        1.0 if is_sparse else second_kernel,
        rounded(mean_keys, 2),
        rounded(flops / machine.flops * (second_kernel if is_sparse else 1), 32),
        1 - rounded(counted.lent_work, 16),
        rounded((counted.near.q.most + counted.far.q.most) / (counted.q or 1), 4),
        1 - rounded(1 - own_keys_share(problem), 4 if problem.pattern.documents else 16),
        tuple(
            rounded(seconds(*flows), 16) for flows in zip(counted.near, counted.far, strict=True)
        ),
        rounded(moved * setting.wire_bytes * machine.byte_overhead, 4),
        tuple(map(rounded, (counted.q, counted.kv, counted.out))),
        counted.refetches,
    )


def _rows_per_call(pattern: Pattern, native: Native) -> float:
    """Where documents, blocks or a window take many kernel calls."""
    limits = [float(pattern.rows)]
    if not (native.documents if pattern.blocks is None else native.bands):
        limits.append(pattern.rows / max(1, pattern.stripe_count))
    if pattern.low is not None and not native.windows:
        width = (pattern.keys if pattern.high is None else pattern.high) - pattern.low
        limits.append(strip_rows(width))
    return min(limits)
