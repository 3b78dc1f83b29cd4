"""Predicts a pipeline's time and memory, by replaying its timeline for the busiest rank."""

from itertools import accumulate
from math import ceil, log2
from typing import NamedTuple

from seqweave.plan.cost import (
    BACKWARD_WORK,
    CUDNN_SHAPES,
    HOST_CALL,
    HOST_MERGE,
    HOST_MESSAGE,
    Load,
    Machine,
    Prediction,
    Setting,
)
from seqweave.plan.problem import Pipeline
from seqweave.plan.timeline import OWN, Slot, timeline
from seqweave.plan.work import cut_heads

IDLE_ROWS = 32  # what a kernel call loses to partly filled blocks of rows
CACHED_KEYS = 2048  # Fewer stay in the cache at any stride.
LOAN_GAP = 0.35  # of the compute
TIGHT_LENDING = 1.05  # what ranks lose to each other where unlike chunks have little slack
REPEATED_CALL = 0.35  # of a call's overhead, for each further strip or document of a tile


class _Transfer(NamedTuple):
    elements: float  # in the worker's slab
    packing: float  # seconds
    wire: float
    key_wire: float  # the part of that which carries keys
    messages: int  # that use the link


class Replay:
    """One compute stream, and one first-in, first-out link."""

    def __init__(self, load: Load, pipeline: Pipeline, machine: Machine, setting: Setting) -> None:
        self._load, self._machine, self._setting = load, machine, setting
        self._pipeline = pipeline
        chunks, rest = _chunks(load, pipeline), pipeline.parts - 1
        self._line = line = timeline(pipeline, len(chunks))
        # By part: its share of the rows, and of the work on some rows.
        self._rows = [load.own_rows, *[(1 - load.own_rows) / rest] * rest]
        self._keys = [load.own_keys, *[(1 - load.own_keys) / rest] * rest]
        self._compute, self._overhead = [0.0] * len(line.events), [0.0] * len(line.events)
        self._launches = load.least_launches
        self._shapes: set[tuple[object, ...]] = set()
        self._transfers: dict[Slot, _Transfer] = {}
        keys: list[Slot] = []
        for (heads, key_share), ins, outs in zip(chunks, line.inbound, line.outbound, strict=True):
            keys = ins if key_share else keys
            self._add_tiles(heads, ins, keys, outs)
            for slot in *ins, *outs:
                self._transfers[slot] = self._transfer(slot, heads / load.heads, key_share)
        # The largest shapes go to cuDNN. The roots are fitted to the tiles of real plans.
        shapes = (len(self._shapes) + load.loose_pieces / 2) * load.cuts**0.5
        rest = max(0, 1 - (CUDNN_SHAPES / max(1, shapes)) ** 0.5)
        self._speed = 1 + rest * (load.second_kernel - 1)

    def predict(self, backward: bool, link_factor: float = 1.0) -> Prediction:
        machine, refetches = self._machine, backward and self._load.refetches
        lends, resends = self._load.division.balance > 0, backward and not self._pipeline.keep
        clock = link_free = wire = 0.0
        speed, launches = self._speed * (BACKWARD_WORK if backward else 1), self._launches
        stolen = self._load.stolen / (sum(self._load.wire) or 1)
        arrives: dict[Slot, float] = {}
        numbered = list(enumerate(self._line.events))
        for index, (kind, slot) in reversed(numbered) if backward else numbered:
            if kind == "attend":
                clock += self._compute[index] * speed + self._overhead[index]
            elif (kind == "start") == backward:
                clock = clock if lends else max(clock, arrives.get(slot, 0))
            else:
                elements, packing, seconds, key_seconds, messages = self._transfers[slot]
                clock += packing + messages * machine.message_overhead
                launches += bool(elements) + HOST_MESSAGE * messages
                if messages:
                    clock += stolen * seconds
                    again = seconds if resends else key_seconds * refetches
                    seconds = (seconds + again) / link_factor
                    arrives[slot] = link_free = max(link_free, clock + machine.latency) + seconds
                    wire += seconds
        if refetches or resends:  # Nothing covers the first keys' arrival.
            clock += max(transfer.key_wire for transfer in self._transfers.values())
        compute = sum(self._compute) * speed + self._load.stolen
        if lends:
            clock = self._with_loans(clock, compute, wire)
        return Prediction(max(clock, launches * machine.host_overhead), compute, wire)

    def _with_loans(self, busy: float, compute: float, wire: float) -> float:
        """No one rank's waits stand for the others', so these are rules fitted to measurements."""
        pipeline, depth = self._pipeline, len(self._line.inbound)
        if pipeline.first < max(1, depth - 2):
            busy += wire / depth
        if pipeline.ahead < depth - 2:
            busy *= TIGHT_LENDING
        # The link idles while a loan is computed, unless it is slow enough to have a backlog.
        return max(busy, wire + LOAN_GAP * max(0, min(compute, 3 * compute - 2 * wire)))

    def peak_elements(self) -> float:
        """In the buffers of a forward that keeps nothing, beside its result."""
        line = self._line
        changes = [0.0] * len(line.events)
        places: dict[tuple[str, Slot], int] = {
            event: index for index, event in enumerate(line.events)
        }
        for ins, outs in zip(line.inbound, line.outbound, strict=True):
            leaves = max(places["start", slot] for slot in outs)
            for slot in *ins, *outs:
                elements, _, _, _, messages = self._transfers[slot]
                start, wait = (places[kind, slot] for kind in ("start", "wait"))
                # The owner's side. With lending, that is on another rank.
                if messages and not self._load.division.balance:
                    changes[start] += elements
                    changes[wait] -= elements
                if not slot.inbound and len(ins) > 1:  # It holds the sums of the first parts.
                    start = places["wait", ins[0]]
                    elements *= messages or self._setting.item_bytes < 4
                changes[start] += elements
                changes[leaves if slot.inbound else wait] -= elements
        return max(accumulate(changes), default=0)

    def _add_tiles(self, heads: float, ins: list[Slot], keys: list[Slot], outs: list[Slot]) -> None:
        load, machine, merges = self._load, self._machine, len(keys) > 1
        share = heads / load.heads
        is_narrow = self._setting.item_bytes < 4
        for part, rows in enumerate(self._rows if len(ins) > 1 or len(outs) > 1 else [1.0]):
            all_rows = max(1.0, load.rows * rows * min(heads, 1))
            per_call = min(all_rows, load.rows_per_call)
            seconds = load.compute * share * rows * self._slowdown(ceil(heads), per_call)
            # A merge reads and writes the rows that see other ranks' keys again, in fp32.
            merged = merges * 3 * load.elements[2] * share * rows * min(1, 4 * (1 - load.own_keys))
            if is_narrow:  # There are casts too, of all the slab if it must be held in fp32.
                casts = (
                    8
                    if len(keys) * (load.cuts if load.merges_cuts else 1) > 2
                    else 2 * (merges or load.merges_cuts)
                )
                merged = 2 * merged + casts * load.elements[2] * share * rows / len(keys)
            for kv, work in zip(keys, self._keys if merges else [1.0], strict=True):
                if rows and work:
                    place = self._line.place(ins[part % len(ins)], kv, outs[part % len(outs)])
                    calls = 1 + merges + REPEATED_CALL * (ceil(all_rows / per_call * work) - 1)
                    self._compute[place] += seconds * work
                    self._overhead[place] += calls * machine.call_overhead + merged / machine.copy
                    self._launches += max(calls - merges, load.cuts) * HOST_CALL
                    self._launches += (merges or load.merges_cuts) * load.cuts * HOST_MERGE
                    self._shapes.add((part, heads, len(outs), len(keys), kv.part or 0))

    def _slowdown(self, heads: int, rows: float) -> float:
        load, machine = self._load, self._machine
        items = load.batch * heads * (ceil(rows / machine.lane_rows) if machine.lane_rows else 1)
        # On average half the lanes idle through the last wave, and all but `items` in a lone one.
        busy = items / max(machine.lanes, items + (machine.lanes - 1) / 2)
        key_heads = max(1, heads / load.group_size / machine.lanes)
        loss = machine.stride_loss * log2(key_heads) * min(1, load.keys_per_row / CACHED_KEYS)
        return (1 + IDLE_ROWS / rows) * (1 + loss) / busy

    def _transfer(self, slot: Slot, share: float, key_share: float) -> _Transfer:
        load, machine, by_heads = self._load, self._machine, self._load.division.row_groups == 1
        index, key_share = (0, key_share) if slot.inbound else (2, 0)
        rows = keys = far = 1.0
        if slot.part is not None:
            far = (slot.part != OWN) / (len(self._rows) - 1)
            rows = far * load.moved_rows if far else max(0, 1 - load.moved_rows)
            keys = rows if by_heads else self._keys[slot.part]
        elif load.division.balance:  # Only the borrowed rows are copied.
            rows = load.moved_rows
        wire, key_wire = far * share * load.wire[index], far * key_share * load.wire[1]
        is_copied = wire or self._setting.copies_queries or not slot.inbound
        elements = load.elements[index] * share * rows * bool(is_copied)
        elements += load.elements[1] * key_share * keys * bool(key_wire or is_copied)
        # Own keys that ride with the others' are copied again by the collective.
        copies = 2.5 if slot.part is None and key_wire and not by_heads else 1
        copied = copies * elements * self._setting.item_bytes
        packing = machine.call_overhead + copied / machine.copy
        messages = int(wire + key_wire > 0) if by_heads else (wire > 0) + (key_wire > 0)
        return _Transfer(elements, packing * bool(elements), wire + key_wire, key_wire, messages)


def _chunks(load: Load, pipeline: Pipeline) -> list[tuple[float, float]]:
    """Each chunk's heads, and the share of the keys that comes with it."""
    size, whole = load.group_size, int(load.heads)
    runs = cut_heads(range(whole), pipeline.chunks, pipeline.taper, size)
    spans = [(run.start, run.stop) for run in runs] + [(whole, load.heads)] * (whole < load.heads)
    kv_heads = ceil(load.heads / size)
    return [(b - a, (ceil(b / size) - ceil(a / size)) / kv_heads) for a, b in spans]
