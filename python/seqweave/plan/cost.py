"""A pipeline's time and memory on its busiest rank, estimated without making its plan."""

from math import ceil
from typing import NamedTuple

from seqweave.plan.bands import Native, strip_rows
from seqweave.plan.footprint import Flow, Footprint, footprint, own_keys_share
from seqweave.plan.machine import Machine
from seqweave.plan.packs import FEW
from seqweave.plan.problem import Pipeline, Problem

BACKWARD_WORK = 2.5  # five matrix products against forward's two
CUDNN_SHAPES = 2  # of a plan. It builds a graph for each shape and stride, in 50 ms or more.


class Setting(NamedTuple):
    """What matters to the choice besides the problem and the machine."""

    item_bytes: int
    wire_bytes: int
    training: bool
    may_cut_rows: bool = True
    may_cut_keys: bool = True
    native: Native = Native(windows=True, documents=True)
    is_default_kernel: bool = True
    keeps: bool = True  # as a Pipeline's `keep`


class Prediction(NamedTuple):
    seconds: float
    compute: float
    wire: float


class Estimate:
    def __init__(
        self, problem: Problem, pipeline: Pipeline, machine: Machine, setting: Setting
    ) -> None:
        self.pipeline, self._problem, self._machine = pipeline, problem, machine
        self._setting = setting
        counted = self._counted = footprint(problem, pipeline.division, machine.hosts)
        self._head_chunks = max(1, min(pipeline.chunks, int(counted.heads)))
        self._strips = ceil(counted.rows / pipeline.strip) if pipeline.strip else 1
        self._depth = depth = (self._head_chunks + max(0, counted.pieces - 1)) * self._strips
        key_heads = (counted.heads + counted.pieces - 1) / problem.group_size
        self._key_depth = max(1, min(depth // self._strips, round(key_heads)))
        self._first, self._last = min(pipeline.first, depth), min(pipeline.last, depth)

    def of_pass(self, backward: bool) -> Prediction:
        """Backward takes forward's steps in reverse, so the same transfers are left uncovered."""
        counted, pipeline, depth = self._counted, self.pipeline, self._depth
        q, kv, out = map(self._wire, counted.near, counted.far)
        if pipeline.strip:  # A strip's rows lie on few owners, and the other links stand idle.
            turns = counted.rows / max(pipeline.strip, *self._problem.queries.sizes)
            q, out = (x * max(1, turns / self._machine.solo) for x in (q, out))
        resends = backward and (counted.refetches or not pipeline.keep)
        q, kv = q + (q + out) * (backward and not pipeline.keep), kv * (1 + resends)
        compute = self._kernel_seconds() * (BACKWARD_WORK if backward else 1)
        overhead, launches = self._overheads(q > 0, kv > 0)
        # The work on a rank's own rows covers the first arrival and the last return.
        at_home, own_keys = compute * (1 - counted.lent_work), own_keys_share(self._problem)
        early, late = at_home * own_keys * self._first / depth, at_home * self._last / depth
        ins, outs = (pipeline.parts - 1 if edge else 1 for edge in (self._first, self._last))
        arrival, leaving = (q / depth + kv / self._key_depth) / ins, out / depth / outs
        if pipeline.balance:  # A loan comes in its share of the chunks, between the rank's own.
            pieces, key_pieces = (max(1, n * counted.lent_work) for n in (depth, self._key_depth))
            arrival, leaving = q / pieces + kv / key_pieces, out / pieces
            late = at_home / 2 * (self._head_chunks > 1)
            early = (at_home - late) * (own_keys if self._first or own_keys == 1 else 0)
        exposed = max(0, arrival - early) + max(0, leaving - late)
        exposed = max(0, exposed - compute * counted.slack)
        # A slow link idles once all is in, unless it has a backlog of outputs.
        tail = compute / (depth if q else self._key_depth)
        tail *= (1 - early / compute) / ins if self._first == depth else 1
        wire, idle = q + kv + out, max(0, tail - (out - leaving)) + early * resends
        seconds = max(compute + overhead + exposed, wire + idle) + self._machine.latency
        return Prediction(max(seconds, launches * self._machine.host_overhead), compute, wire)

    def elements_in_flight(self) -> float:
        """At both ends of the link, in a forward that keeps nothing."""
        counted, reach = self._counted, self.pipeline.ahead + 1
        moved = (counted.near.q.most + counted.far.q.most) / (counted.q or 1)
        # Rows that stay are read in place, but by heads they share a slab with those that move.
        copies = moved + (moved > 0 and not self.pipeline.balance)
        rows = (counted.q + counted.out) * min(1, reach / self._depth) * copies
        sums = counted.out * self._first / self._depth * 4 / self._setting.item_bytes
        return rows + sums + 2 * counted.kv * min(1, reach / self._key_depth)

    def _wire(self, near: Flow, far: Flow) -> float:
        """The busiest rank sets the time on links of their own, and the mean on a shared one."""
        machine = self._machine
        return self._setting.wire_bytes * max(
            max(near.most / machine.solo, near.mean) / machine.link,
            max(far.most / machine.far_solo, far.mean) / machine.far_link,
        )

    def _kernel_seconds(self) -> float:
        problem, counted, machine = self._problem, self._counted, self._machine
        pattern, heads = problem.pattern, ceil(counted.heads / self._head_chunks)
        has_edge = pattern.high is not None or pattern.low is not None
        wasted = min(machine.edge_keys, pattern.area / pattern.rows) * has_edge
        pairs = max(pairs + wasted * rows for pairs, rows in counted.busiest)
        flops = 2 * problem.batch * pairs * (problem.widths[0] + problem.widths[2])
        rows = counted.rows / self._strips * min(counted.heads, 1)
        blocks = (
            problem.batch * heads * (ceil(rows / machine.lane_rows) if machine.lane_rows else 1)
        )
        # On average half the lanes idle through the last wave, and all but `blocks` in a lone one.
        busy = blocks / max(machine.lanes, blocks + (machine.lanes - 1) / 2)
        second = (machine.second_kernel - 1) * self._share_off_cudnn()
        return flops / machine.flops / busy * (1 + second)

    def _share_off_cudnn(self) -> float:
        pattern = self._problem.pattern
        if not self._setting.is_default_kernel:
            return 0.0
        if pattern.low is not None or pattern.stripe_count > FEW:
            return 1.0
        # A chunk that arrives in parts has three more shapes, and one that leaves in parts two.
        shapes = self._counted.pieces + 3 * bool(self._first) + 2 * bool(self._last)
        shapes *= self._cuts() * (not self.pipeline.strip)
        return max(0, 1 - (CUDNN_SHAPES / max(1, shapes)) ** self._machine.shape_power)

    def _cuts(self) -> int:
        """The kernel calls for one causal chunk, whose rows and keys may not be one square."""
        pipeline, problem = self.pipeline, self._problem
        if problem.pattern.high is None or not (pipeline.row_groups > 1 or pipeline.share_heads):
            return 1
        return 2 * min(len(problem.queries.shards[0]) if pipeline.row_groups > 1 else 1, 2) or 1

    def _overheads(self, moves_queries: bool, moves_keys: bool) -> tuple[float, float]:
        """The device's time beside attention, and how many things the host starts."""
        counted, machine, depth = self._counted, self._machine, self._depth
        others, cuts = self.pipeline.parts - 1, self._cuts()
        row_parts = 1 + others * moves_queries
        tiles = depth + self._first * (row_parts * (1 + others) - 1) + self._last * (row_parts - 1)
        calls = cuts * tiles + depth * _further_calls(self._problem, counted, self._setting.native)
        messages = (2 * depth + (self._first + self._last) * (others - 1)) * moves_queries
        messages += self._key_depth * others * moves_keys * (self.pipeline.row_groups > 1)
        merged = 1 if cuts > 1 else self._first / depth
        moved = sum(flow.mean for flow in (*counted.near, *counted.far))
        copied = (2 * moved + counted.out) * self._setting.item_bytes
        # A merge passes three times over fp32. Its rows have about half their keys on other ranks.
        copied += 3 * 4 * counted.out * merged * min(1, 2 * (1 - own_keys_share(self._problem)))
        seconds = calls * machine.call_overhead + messages * machine.message_overhead
        seconds += copied / machine.copy + moved * self._setting.wire_bytes * machine.byte_overhead
        return seconds, 1 + calls * (1 + merged) + messages


def _further_calls(problem: Problem, counted: Footprint, native: Native) -> float:
    """For a chunk, where documents, blocks or a window take many."""
    pattern = problem.pattern
    if pattern.low is not None and not native.windows:
        width = (pattern.keys if pattern.high is None else pattern.high) - pattern.low
        return counted.rows / strip_rows(width)
    is_packed = native.documents if pattern.blocks is None else native.bands
    return 0 if is_packed else (pattern.stripe_count - 1) * counted.rows / pattern.rows
