"""Predicts a pipeline's time and memory, by replaying its timeline for the busiest rank."""

from math import ceil, log2
from typing import NamedTuple

from seqweave.plan.bands import Native, strip_rows
from seqweave.plan.footprint import Flow, footprint, own_keys_share
from seqweave.plan.pattern import Pattern
from seqweave.plan.problem import Division, Pipeline, Problem
from seqweave.plan.timeline import OWN, Slot, timeline
from seqweave.plan.work import cut_heads

BACKWARD_WORK = 2.5  # five matrix products against forward's two
IDLE_ROWS = 32  # what a kernel call loses to partly filled blocks of rows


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
    host_overhead: float  # host time for a call, which a GPU hides while it has work
    far_link: float  # as `link`, from other machines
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


class Load(NamedTuple):
    """A division as the replay sees it. Rounded, so that a new length seldom means a new search."""

    division: Division
    heads: float  # that a rank computes
    group_size: int
    batch: int
    rows: float  # of a head
    rows_per_call: float
    compute: float  # seconds, at the kernel's best rate
    own_rows: float  # the share of the work that lies in a rank's own rows
    own_keys: float  # and the share of that which reads only its own keys
    wire: tuple[float, ...]  # seconds for q, for k and v, and for the output
    elements: tuple[float, ...]  # that a worker holds of the same three
    kept: float
    refetches: bool

    def least_seconds(self, backward: bool) -> float:
        return max(self.compute * (BACKWARD_WORK if backward else 1), self.wire_seconds(backward))

    def wire_seconds(self, backward: bool) -> float:
        return sum(self.wire) + self.wire[1] * (backward and self.refetches)


class Prediction(NamedTuple):
    seconds: float
    compute: float
    wire: float
    memory: float  # peak elements in flight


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

    flops = 2 * problem.batch * counted.work * (problem.widths[0] + problem.widths[2])
    runs = len(problem.queries.shards[0]) if division.row_groups > 1 else 1
    per_call = _rows_per_call(problem.pattern, setting.native)
    return Load(
        division,
        max(1, round(counted.heads)) if division.balance else round(counted.heads, 2),
        problem.group_size,
        problem.batch,
        rounded(counted.rows),
        rounded(min(per_call, counted.rows / max(runs, 1)), 2),
        rounded(flops / machine.flops, 32),
        1 - rounded(counted.lent_work, 16),
        1 - rounded(1 - own_keys_share(problem), 4 if problem.pattern.documents else 16),
        tuple(rounded(seconds(*flows)) for flows in zip(counted.near, counted.far, strict=True)),
        tuple(map(rounded, (counted.q, counted.kv, counted.out))),
        rounded(counted.kept, 32),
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


def predict(
    load: Load, pipeline: Pipeline, machine: Machine, setting: Setting, link_factor: float = 1.0
) -> tuple[Prediction, Prediction]:
    """Forward and backward, each on one compute stream and one first-in, first-out link."""
    chunks = _chunks(load, pipeline)
    line = timeline(pipeline, len(chunks))
    q_rows = [load.own_rows, *[(1 - load.own_rows) / (pipeline.parts - 1)] * (pipeline.parts - 1)]
    kv_work = [load.own_keys, *[(1 - load.own_keys) / (pipeline.parts - 1)] * (pipeline.parts - 1)]
    by_heads = load.division.row_groups == 1
    compute = [0.0] * len(line.events)
    fixed, calls = compute.copy(), 0.0
    transfers: dict[Slot, tuple[float, float, float, int]] = {}
    source = line.inbound[0] if chunks else []
    for (heads, kv_share), ins, outs in zip(chunks, line.inbound, line.outbound, strict=True):
        share, source = heads / load.heads, ins if kv_share else source
        is_cut = len(ins) > 1 or len(outs) > 1
        for part, rows in enumerate(q_rows if is_cut else [1.0]):
            if not rows:
                continue
            q, out = ins[part % len(ins)], outs[part % len(outs)]
            all_rows = max(1.0, load.rows * rows * min(heads, 1))
            per_call = min(all_rows, load.rows_per_call)
            slowdown = _slowdown(load.batch * ceil(heads), per_call, machine)
            merges = len(source) > 1
            for kv, keys in zip(source, kv_work if merges else [1.0], strict=True):
                if not keys:
                    continue
                place, pieces = line.place(q, kv, out), ceil(all_rows / per_call * keys) + merges
                compute[place] += load.compute * share * rows * keys * slowdown
                # A merge reads and writes the result again, in at least fp32.
                merged = merges * 8 * load.elements[2] * share * rows * min(1, 4 * (1 - kv_work[0]))
                fixed[place] += pieces * machine.call_overhead + merged / machine.copy
                calls += pieces
        for slot in *ins, *outs:
            whole, rest = slot.part is None, 0 if slot.part == OWN else 1 / (pipeline.parts - 1)
            rows = 1 if whole else q_rows[slot.part or 0]
            keys = 1 if whole else q_rows[slot.part or 0] if by_heads else kv_work[slot.part or 0]
            index, with_kv = (0, kv_share) if slot.inbound else (2, 0.0)
            q_wire, kv_wire = (
                (1 if whole else rest) * x / link_factor
                for x in (load.wire[index] * share, load.wire[1] * with_kv)
            )
            size = load.elements[index] * share * rows + load.elements[1] * with_kv * keys
            remote = (q_wire + kv_wire > 0) if by_heads else (q_wire > 0) + (kv_wire > 0)
            transfers[slot] = size, q_wire, kv_wire, remote

    def replay(backward: bool) -> Prediction:
        clock = link_free = wire = held = peak = 0.0
        speed, launches = BACKWARD_WORK if backward else 1, calls
        arrives: dict[Slot, float] = {}
        numbered = list(enumerate(line.events))
        for index, (kind, slot) in reversed(numbered) if backward else numbered:
            if kind == "attend":
                clock += compute[index] * speed + fixed[index]
                continue
            size, q_wire, kv_wire, remote = transfers[slot]
            if (kind == "start") == backward:
                clock = max(clock, arrives[slot])
                # An inbound slab lives until its chunk's output leaves.
                held -= size * (bool(remote) + (not slot.inbound))
                continue
            if not size:
                arrives[slot] = 0
                continue
            held += size * (1 + bool(remote))
            peak = max(peak, held)
            if not slot.inbound and slot == line.outbound[slot.chunk][-1]:
                held -= sum(transfers[x][0] for x in line.inbound[slot.chunk])
            clock += machine.call_overhead + size * setting.item_bytes / machine.copy
            clock += remote * machine.message_overhead
            launches += 1 + 2 * remote
            arrives[slot] = clock
            if remote:
                seconds = q_wire + kv_wire * (1 + (backward and load.refetches))
                arrives[slot] = link_free = max(link_free, clock + machine.latency) + seconds
                wire += seconds
        if backward and load.refetches:  # Nothing covers the first keys' arrival.
            clock += max(kv_wire for _, _, kv_wire, _ in transfers.values())
        seconds = max(clock, launches * machine.host_overhead)
        return Prediction(seconds, sum(compute) * speed, wire, peak)

    return replay(False), replay(True) if setting.training else Prediction(0, 0, 0, 0)


def _chunks(load: Load, pipeline: Pipeline) -> list[tuple[float, float]]:
    """Each chunk's heads, and the share of the keys that comes with it."""
    size, whole = load.group_size, int(load.heads)
    runs = cut_heads(range(whole), pipeline.chunks, pipeline.taper, size)
    spans = [(run.start, run.stop) for run in runs] + [(whole, load.heads)] * (whole < load.heads)
    kv_heads = ceil(load.heads / size)
    return [(b - a, (ceil(b / size) - ceil(a / size)) / kv_heads) for a, b in spans]


def _slowdown(heads: int, rows: float, machine: Machine) -> float:
    items = heads * (ceil(rows / machine.lane_rows) if machine.lane_rows else 1)
    # On average half the lanes idle through the last wave, and all but `items` through a lone one.
    busy = items / max(machine.lanes, items + (machine.lanes - 1) / 2)
    return (1 + IDLE_ROWS / rows) / busy
