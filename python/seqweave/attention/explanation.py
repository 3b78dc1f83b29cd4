"""A call's plan in words."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from os import PathLike
from typing import Any

from seqweave.attention import drawing
from seqweave.attention.call import PlannedCall
from seqweave.attention.contests import contests_of
from seqweave.attention.norm_rope import describe
from seqweave.attention.options import Options
from seqweave.attention.probe import machine_of
from seqweave.attention.races import Race
from seqweave.plan import cost
from seqweave.plan.footprint import footprint
from seqweave.plan.machine import Machine
from seqweave.plan.problem import Division, Pipeline
from seqweave.plan.rows import union
from seqweave.plan.work import Chunk


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it, or `draw` it. Pass its `pipeline` as `chunks=` to pin the plan."""

    call: PlannedCall
    machine: Machine
    automatic: bool
    qk_transform: str
    race: Race | None

    @classmethod
    def of(cls, call: PlannedCall, options: Options, race: Race | None) -> "Explanation":
        recipe = call.recipe
        machine = machine_of(call.group, recipe.device, recipe.dtype, recipe.repeatable)
        return cls(call, machine, options.chunks == "auto", describe(options.qk_transform), race)

    @property
    def pipeline(self) -> Pipeline:
        return self.call.recipe.plan.pipeline

    @property
    def bytes_sent(self) -> int:
        """By this rank in forward, without the header and a scaled wire's scales."""
        plan = self.call.recipe.plan
        elements = sum(m.sent_by(plan.rank, plan.problem) for m in plan.inbound + plan.outbound)
        return elements * self.call.recipe.wire_dtype.itemsize

    @property
    def mean_bytes(self) -> int:
        """That a rank sends in forward."""
        return self._mean_bytes(self.pipeline.division)

    @property
    def ulysses_bytes(self) -> int:
        """As `mean_bytes`, for the division by heads."""
        return self._mean_bytes(Division())

    def draw(self, path: str | PathLike[str] | None = None) -> Any:
        """A matplotlib figure of which rank computes what, and what travels. Saved to `path`."""
        figure = drawing.draw(self.call.recipe.plan, self.call.recipe.wire_dtype.itemsize)
        if path is not None:
            figure.savefig(path)
        return figure

    def predicted(self, pipeline: Pipeline | None = None) -> tuple[cost.Prediction, ...]:
        """Forward and backward, by the cost model."""
        pipeline, setting = pipeline or self.pipeline, self.call.recipe.setting
        estimate = cost.Estimate(self.call.recipe.plan.problem, pipeline, self.machine, setting)
        return estimate.of_pass(backward=False), estimate.of_pass(backward=True)

    def __repr__(self) -> str:
        recipe, plan = self.call.recipe, self.call.recipe.plan
        problem = plan.problem
        chosen, serial = (
            cost.Prediction(
                *map(
                    sum, zip(*self.predicted(pipeline)[: 1 + recipe.setting.training], strict=True)
                )
            )
            for pipeline in (self.pipeline, Pipeline())
        )
        passes = "forward and backward" if recipe.setting.training else "forward"
        remote = sum(message.remote for message in plan.inbound + plan.outbound)
        raced = f". On a sample: {self.race.described()}" if self.race and self.race.results else ""
        lines = [
            f"attention on {problem.ranks} rank(s): batch {problem.batch}, {problem.queries.total} "
            f"tokens in shards of {list(problem.queries.sizes)}, {problem.heads} query and "
            f"{problem.kv_heads} key heads of {problem.widths[0]}, {recipe.dtype}",
            f"kernel:    {self.call.kernel.name}{raced}",
            f"transform: {self.qk_transform}",
            f"division:  {self.division()}",
            f"chunks:    {self.pipeline}",
            f"why:       {self._reason()}",
            f"machine:   {self.machine.described()}",
            f"predicted: {passes} {chosen.seconds * 1e3:.2f} ms "
            f"(compute {chosen.compute * 1e3:.2f}, wire {chosen.wire * 1e3:.2f}); "
            f"serial exchange {serial.seconds * 1e3:.2f} ms",
            f"bytes:     {self.mean_bytes:,} a rank in forward, against Ulysses' "
            f"{self.ulysses_bytes:,} ({self.mean_bytes / (self.ulysses_bytes or 1):.0%})",
            f"forward:   rank {plan.rank} sends {self.bytes_sent:,} bytes as {recipe.wire_dtype} "
            f"in {remote} all-to-all(s)",
        ]
        for rank, chunks in enumerate(plan.work):
            described = (_describe(chunk, problem.queries.total) for chunk in _joined(chunks))
            lines.append(f"rank {rank}:".ljust(11) + (" | ".join(described) or "no heads"))
        return "\n".join(lines)

    def _mean_bytes(self, division: Division) -> int:
        flows = footprint(self.call.recipe.plan.problem, division).near
        return round(sum(flow.mean for flow in flows) * self.call.recipe.wire_dtype.itemsize)

    def division(self) -> str:
        plan = self.call.recipe.plan
        groups, ranks = self.pipeline.row_groups, plan.problem.ranks
        grid = f"{groups} groups of rows, each divided by heads between {ranks // groups} ranks"
        lends = any(chunk.share > 0 for chunks in plan.work for chunk in chunks)
        refetches = self.call.recipe.setting.training and bool(plan.refetched)
        again = "keys" if self.pipeline.keep else "q, k, v and the output"
        return (
            ("by heads" if groups == 1 else "by rows" if groups == ranks else grid)
            + ", with work lent to even the load" * lends
            + f", and {again} fetched again in backward" * refetches
        )

    def _reason(self) -> str:
        if not self.automatic:
            return "set by chunks="
        group, recipe = self.call.group, self.call.recipe
        if group is not None and recipe.shape in contests_of(group).winners:
            return f"the fastest of {len(recipe.finalists)} plans that were timed on these links"
        if self.pipeline.strip:
            return "a long shard: the best predicted time with no second copy and bounded slabs"
        if self.pipeline == Pipeline():
            return "the serial exchange: overlap would cost more in calls than it hides"
        return "the best predicted time, with a small allowance for saving memory and bytes"


def _joined(chunks: list[Chunk]) -> Iterator[Chunk]:
    """With the strips of the same heads as one."""
    busy = (chunk for chunk in chunks if chunk.rows)
    for (heads, _), strips in groupby(busy, attrgetter("heads", "share")):
        yield Chunk(heads, union(run for strip in strips for run in strip.rows))


def _describe(chunk: Chunk, rows: int) -> str:
    first, last = chunk.heads[0], chunk.heads[-1]
    heads = f"head {first}" if first == last else f"heads {first}-{last}"
    runs = ", ".join(f"{run[0]}-{run[-1]}" for run in chunk.rows)
    return heads if chunk.rows == (range(rows),) else f"{heads} rows {runs}"
