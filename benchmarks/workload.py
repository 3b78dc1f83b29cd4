"""A case's tensors, and the steps that are timed on them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch._functorch.config
import torch.distributed as dist
from torch import Tensor

import seqweave as sw
from benchmarks import pipelines
from benchmarks.cases import BOTH_PASSES, OURS, Case
from benchmarks.local import each_document, local_attention
from benchmarks.timing import Step
from seqweave.attention.explanation import Explanation
from seqweave.check.ulysses import Attention, sdpa, serial_attention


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
        self.passes = 1 + (direction == BOTH_PASSES)
        self.sizes = list(case.sharding(ranks).sizes)
        self.options = case.mask_options | {"order": case.order} | self._options()
        if case.wire_dtype:
            self.options["wire_dtype"] = getattr(torch, case.wire_dtype)
        self.shard = self.tensors(self.sizes[rank], case.heads, case.kv_heads, seed=rank + 1)

    def tensors(self, tokens: int, heads: int, kv_heads: int, seed: int) -> list[Tensor]:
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
        return {}

    def in_rank_order(self, tensors: Sequence[Tensor], group: dist.ProcessGroup) -> list[Tensor]:
        """This rank's shards of the same sequences, had they been cut in order. Collective."""
        if self.case.order is None:
            return list(tensors)
        held = self.case.sharding(self.ranks).shards
        tokens = torch.tensor([token for rows in held for run in rows for token in run])
        places = tokens.argsort().tensor_split(self.ranks)[group.rank()].to(self.device)
        return [sw.all_gather(x, 1, group)[:, places] for x in tensors]

    def step(self, attend: Attention, tensors: list[Tensor] | None = None) -> Step:
        """The pass as a step that returns its tensors. Backward reuses one untimed forward."""
        *inputs, grad = tensors or self.shard
        if self.direction == "forward":
            return torch.no_grad()(lambda: (attend(*inputs),))
        inputs = [x.detach().requires_grad_() for x in inputs]
        if self.direction == BOTH_PASSES:
            return lambda: torch.autograd.grad(attend(*inputs), inputs, grad)
        return partial(torch.autograd.grad, attend(*inputs), inputs, grad, retain_graph=True)

    def compute_steps(self) -> tuple[list[Step], float]:
        """Ways to do the local attention, and the part of their time that is one rank's share.

        Each covers the whole sequence for some heads, so the share is even under any mask.
        """
        case = self.case
        parts = 1 if case.kv_heads % self.ranks else self.ranks
        kernels = [local_attention(case)]
        if "attn_mask" in self.options:
            kernels = [partial(sdpa, causal=case.causal, mask=self.options["attn_mask"])]
        elif case.documents and not case.window:
            kernels.append(each_document(case))
        # One thread is fastest on one key head at a time, which stays in its cache.
        alone = self.device.type == "cpu" and torch.get_num_threads() == 1
        counts = {case.kv_heads // parts if alone else 1}
        if case.is_sparse:  # Its calls are small, and more heads in each may gain more.
            counts.add(1)

        def in_calls(attend: Attention, calls: int) -> Step:
            heads = case.heads // parts // calls, case.kv_heads // parts // calls
            steps = [self.step(attend, self.tensors(case.tokens, *heads, n)) for n in range(calls)]
            return lambda: [step() for step in steps]

        return [in_calls(f, calls) for f in kernels for calls in sorted(counts)], parts / self.ranks

    def explain(self, group: dist.ProcessGroup) -> Explanation:
        inputs = (x.detach().requires_grad_(self.direction != "forward") for x in self.shard[:3])
        return sw.explain(*inputs, group, **self.options)

    def ours(self, group: dist.ProcessGroup, chunks: Any = "auto") -> Attention:
        return lambda q, k, v: sw.attention(q, k, v, group, chunks=chunks, **self.options)

    def own_contenders(self, group: dist.ProcessGroup) -> dict[str, Attention]:
        """Ours with default settings, and with each fixed choice."""
        found = {OURS: self.ours(group)}
        found |= {pipelines.label(x): self.ours(group, x) for x in self.case.chunks}
        if self.case.option == "compiled":
            torch._functorch.config.donated_buffer = False  # Backward is run many times.
            return {name: torch.compile(f, fullgraph=True) for name, f in found.items()}
        return found

    def serial(self, group: dist.ProcessGroup) -> Attention:
        """The serial exchange, which takes its shards in rank order."""
        sizes = sw.shard_sizes(self.case.tokens, self.ranks)
        return partial(
            serial_attention, group=group, sizes=sizes, attend=local_attention(self.case)
        )
