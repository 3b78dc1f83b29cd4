"""A case's tensors, and the steps that are timed on them."""

from functools import partial
from typing import Any

import torch
import torch._functorch.config
import torch.distributed as dist
from torch import Tensor

import seqweave as sw
from benchmarks.cases import OURS, SPAN, Case
from benchmarks.peers import Attention
from benchmarks.serial import even_slices, sdpa, serial_attention
from benchmarks.timing import Step


def exchange_step(nbytes: int, group: dist.ProcessGroup, device: torch.device) -> Step:
    """One plain all-to-all in which the ranks send each other `nbytes` in all."""
    ranks = group.size()
    splits = [max(1, nbytes // (ranks * (ranks - 1)))] * ranks
    splits[group.rank()] = 0
    sent, received = torch.zeros(2, sum(splits), dtype=torch.uint8, device=device)
    return partial(dist.all_to_all_single, received, sent, splits, splits, group)


def side_by_side(exchange: Step, compute: Step) -> Step:
    """The limit's two halves at once and with no dependence: the best that any overlap can do."""

    def step() -> None:
        transfer: Any = partial(exchange, async_op=True)()
        compute()
        transfer.wait()

    return step


class Workload:
    """One pass of a case, on this rank."""

    def __init__(self, case: Case, direction: str, rank: int, ranks: int, device: torch.device):
        self.case, self.direction, self.ranks, self.device = case, direction, ranks, device
        self.sizes = [part.stop - part.start for part in even_slices(case.tokens, ranks)]
        self.options = self._options()
        self.shard = self._tensors(self.sizes[rank], case.heads, case.kv_heads, seed=rank + 1)

    def _tensors(self, tokens: int, heads: int, kv_heads: int, seed: int) -> list[Tensor]:
        """q, k, v and the output's gradient. Text comes first, and is the same on every rank."""
        case = self.case

        def draw(length: int, seed: int) -> list[Tensor]:
            generator = torch.Generator(self.device).manual_seed(seed)
            normal = partial(torch.randn, generator=generator, device=self.device)
            counts = heads, kv_heads, kv_heads, heads
            return [normal(case.batch, length, count, case.head_dim) for count in counts]

        pairs = zip(draw(case.text_tokens, 0), draw(tokens, seed), strict=True)
        return [torch.cat(pair, 1).to(getattr(torch, case.dtype)) for pair in pairs]

    def _options(self) -> dict[str, Any]:
        tokens = self.case.tokens
        match self.case.option:
            case "key mask":  # Scattered, so that there is no work to skip.
                kept = torch.arange(tokens, device=self.device) % 8 != 7
                return {"attn_mask": kept.view(1, 1, 1, tokens)}
            case "replicated text":
                return {"replicated": (self.case.text_tokens, 0)}
            case "callable":
                return {"kernel": sdpa}
            case "compiled":
                return {"sizes": self.sizes}
            case "window":
                return {"window": (SPAN // 2, SPAN // 2)}
            case "documents":
                return {"cu_seqlens": [*range(0, tokens, SPAN), tokens]}
        return {}

    def step(self, attend: Attention, tensors: list[Tensor] | None = None) -> Step:
        """The pass as a step that returns its tensors. Backward reuses one untimed forward."""
        *inputs, grad = tensors or self.shard
        if self.direction == "forward":
            return torch.no_grad()(lambda: (attend(*inputs),))
        inputs = [x.detach().requires_grad_() for x in inputs]
        return partial(torch.autograd.grad, attend(*inputs), inputs, grad, retain_graph=True)

    def compute_step(self) -> tuple[Step, float]:
        """Local attention with no exchange, and the part of its time that is one rank's share."""
        case = self.case
        parts = 1 if case.kv_heads % self.ranks else self.ranks
        attend: Attention = partial(sdpa, causal=case.causal, mask=self.options.get("attn_mask"))
        if case.option in ("window", "documents"):  # SDPA would not skip the excluded work.
            attend = partial(sw.attention, group=None, is_causal=case.causal, **self.options)
        # One thread is fastest on one key head at a time, which stays in its cache.
        alone = self.device.type == "cpu" and torch.get_num_threads() == 1
        calls = case.kv_heads // parts if alone else 1
        heads = case.heads // parts // calls, case.kv_heads // parts // calls
        steps = [
            self.step(attend, self._tensors(case.tokens, *heads, seed)) for seed in range(calls)
        ]
        return lambda: [step() for step in steps], parts / self.ranks

    def predicted_seconds(self, group: dist.ProcessGroup) -> float | None:
        """What the cost model expects of this rank, for a call with no further option."""
        case, backward = self.case, self.direction == "backward"
        if case.option:
            return None
        inputs = [x.detach().requires_grad_(backward) for x in self.shard[:3]]
        plan = sw.explain(*inputs, group, is_causal=case.causal, **self._wire())
        return plan.predicted()[backward].seconds

    def _wire(self) -> dict[str, Any]:
        return {"wire_dtype": getattr(torch, self.case.wire_dtype)} if self.case.wire_dtype else {}

    def own_contenders(self, group: dist.ProcessGroup) -> dict[str, Attention]:
        """Ours with default settings and with each fixed depth, and the serial exchange."""
        case = self.case
        options = self.options | self._wire()

        def ours(q: Tensor, k: Tensor, v: Tensor, chunks: int | str = "auto") -> Tensor:
            return sw.attention(q, k, v, group, is_causal=case.causal, chunks=chunks, **options)

        found: dict[str, Attention] = {OURS: ours}
        found |= {f"chunks={depth}": partial(ours, chunks=depth) for depth in case.chunks}
        if case.option == "compiled":
            torch._functorch.config.donated_buffer = False  # Backward is run many times.
            return {name: torch.compile(f, fullgraph=True) for name, f in found.items()}
        if case.option is None:
            found["serial"] = partial(
                serial_attention, group=group, sizes=self.sizes, causal=case.causal
            )
        return found
