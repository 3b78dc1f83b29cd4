"""Pipelines for long shards: workers keep nothing, and take a strip of a few heads at a time."""

from math import ceil

from seqweave.plan.cost import Load, Machine, Setting
from seqweave.plan.footprint import footprint
from seqweave.plan.problem import Pipeline, Problem
from seqweave.plan.rows import count
from seqweave.plan.shares import row_groups

# So many times larger are slabs of queries that stay on their rank, since they need no buffers.
AT_HOME = 4
MOST_SHRINKING = 4  # of a strip, for many heads or samples. Its merges cost more as it shrinks.


def is_long(problem: Problem, machine: Machine) -> bool:
    return max(*problem.queries.sizes, *problem.keys.sizes) >= machine.long_shard


def pipeline(problem: Problem, load: Load, machine: Machine) -> Pipeline:
    """One head at a time has the fewest merges. At home, calls are short, so it is one key head."""
    is_at_home = load.division.row_groups == problem.ranks
    lanes = 1 if machine.lane_rows else machine.lanes
    heads = problem.group_size if is_at_home else 1
    rows = machine.slab_rows * (AT_HOME if is_at_home else 1) // (heads * problem.batch)
    rows = max(rows, ceil(machine.slab_rows / MOST_SHRINKING))
    chunks = ceil(load.heads / (heads * lanes))
    return Pipeline(chunks, **load.division._asdict(), strip=rows, keep=False)


def in_strips(problem: Problem, load: Load, machine: Machine) -> Load:
    """A strip's rows lie on few owners, so the links of the others stand idle."""
    owners = ceil(machine.slab_rows / max(1, *problem.queries.sizes))
    turns = max(1, problem.ranks / load.division.row_groups / owners / machine.solo)
    q, kv, out = load.wire
    return load._replace(wire=(q * turns, kv, out * turns), refetches=True)


def keys_read(problem: Problem, load: Load) -> int:
    """By the worker that reads most."""
    groups = row_groups(problem, load.division.row_groups)
    return max(count(problem.pattern.seen_by(group.rows)) for group in groups)


def key_scratch(problem: Problem, load: Load, setting: Setting) -> float:
    """What still grows with the length in backward, in tokens of one key head."""
    widening = max(1, 4 // setting.item_bytes)
    # A head and the sums of its gradients; then both ends of the next head's way in.
    copies = 1 + widening + 3 * (load.heads > problem.group_size)
    own = problem.keys.total / problem.ranks * problem.kv_heads
    read = footprint(problem, load.division).kv / problem.batch / sum(problem.widths[1:])
    summed = own * (widening - 1) * (read > 2 * own)  # Owners then sum in fp32.
    return copies * keys_read(problem, load) + summed
