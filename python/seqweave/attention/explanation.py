"""A call's plan in words."""

from dataclasses import dataclass

from seqweave.attention.call import Call
from seqweave.attention.norm_rope import describe
from seqweave.attention.options import Options
from seqweave.attention.probe import machine_of
from seqweave.plan import cost
from seqweave.plan.work import Chunk, Pipeline


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it. Pass its `pipeline` as `chunks=` to pin the plan."""

    call: Call
    machine: cost.Machine
    automatic: bool
    qk_transform: str

    @classmethod
    def of(cls, call: Call, options: Options) -> "Explanation":
        machine = machine_of(call.group, call.device, call.dtype, call.repeatable)
        return cls(call, machine, options.chunks == "auto", describe(options.qk_transform))

    @property
    def pipeline(self) -> Pipeline:
        return self.call.plan.pipeline

    @property
    def bytes_sent(self) -> int:
        """By this rank in forward, without the header and a scaled wire's scales."""
        plan = self.call.plan
        elements = sum(
            message.traffic(plan.rank, plan.problem)[0 if message.inbound else 1]
            for message in plan.inbound + plan.outbound
        )
        return elements * self.call.wire_dtype.itemsize

    def __repr__(self) -> str:
        call, machine, plan = self.call, self.machine, self.call.plan
        problem = plan.problem
        chosen, serial = (
            cost.slowest(problem, pipeline, machine, call.setting)
            for pipeline in (self.pipeline, Pipeline())
        )
        passes = "forward and backward" if call.setting.training else "forward"
        remote = sum(message.remote for message in plan.inbound + plan.outbound)
        lines = [
            f"attention on {problem.ranks} rank(s): batch {problem.batch}, {problem.queries.total} "
            f"tokens in shards of {list(problem.queries.sizes)}, {problem.heads} query and "
            f"{problem.kv_heads} key heads of {problem.widths[0]}, {call.dtype}",
            f"kernel:    {call.kernel.name}",
            f"transform: {self.qk_transform}",
            f"chunks:    {self.pipeline}",
            f"why:       {self._reason()}",
            f"machine:   {machine.flops / 1e9:,.0f} GFLOP/s, link {machine.link / 1e6:,.0f} MB/s "
            f"with {machine.latency * 1e6:,.0f} us latency",
            f"predicted: {passes} {chosen.seconds * 1e3:.2f} ms "
            f"(compute {chosen.compute * 1e3:.2f}, wire {chosen.wire * 1e3:.2f}); "
            f"serial exchange {serial.seconds * 1e3:.2f} ms",
            f"forward:   rank {plan.rank} sends {self.bytes_sent:,} bytes as {call.wire_dtype} "
            f"in {remote} all-to-all(s)",
        ]
        for rank, chunks in enumerate(plan.work):
            described = (_describe(chunk, problem.queries.total) for chunk in chunks if chunk.heads)
            lines.append(f"rank {rank}:".ljust(11) + (" | ".join(described) or "no heads"))
        return "\n".join(lines)

    def _reason(self) -> str:
        if not self.automatic:
            return "set by chunks="
        if self.pipeline == Pipeline():
            return "the serial exchange: overlap would cost more in calls than it hides"
        return "the best predicted time, with a small allowance for saving memory"


def _describe(chunk: Chunk, rows: int) -> str:
    first, last = chunk.heads[0], chunk.heads[-1]
    heads = f"head {first}" if first == last else f"heads {first}-{last}"
    return heads if len(chunk.rows) == rows else f"{heads} rows {chunk.rows[0]}-{chunk.rows[-1]}"
