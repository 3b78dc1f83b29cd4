"""What one measurement of attention is, and what came of it."""

import random
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal

from benchmarks.pipelines import Choice
from benchmarks.timing import Timing
from seqweave import Pipeline, shard_sizes
from seqweave.plan.orders import held_rows
from seqweave.plan.pattern import Pattern
from seqweave.plan.problem import Problem
from seqweave.plan.rows import count
from seqweave.plan.shards import Sharding

PASSES = ("forward", "backward")
BOTH_PASSES = "both passes"
OURS = "seqweave"
UNTIMED = "seqweave, before a shape repeats"
TEXT_TOKENS = 128  # replicated text
Option = Literal["key mask", "replicated text", "callable", "compiled"]


@dataclass(frozen=True)
class Case:
    tokens: int = 3072
    heads: int = 16
    kv_heads: int = 16
    head_dim: int = 64
    batch: int = 1
    causal: bool = False
    dtype: str = "float32"
    order: str | None = None
    window: int | None = None  # keys seen before a query, and after it unless causal
    documents: int | None = None  # how many, each of a half to one and a half times the mean
    long_document: int | None = None  # the tokens of one that is not drawn like the others
    long_at: int = 0  # how many come before that one
    seed: int = 0  # of the documents' lengths
    wire_share: float | None = None  # Ulysses' wire / (compute + wire); None leaves the link be
    wire_dtype: str | None = None
    option: Option | None = None  # runs without the serial exchange and the peers
    chunks: tuple[Choice, ...] = ()  # fixed depths and Pipelines to run beside "auto"
    peers: bool = True
    memory: bool = False
    passes: tuple[str, ...] = PASSES
    model: str = ""

    def __str__(self) -> str:
        link = f"wire share {self.wire_share:.2g}" if self.wire_share else "unshaped"
        return f"{self.shape}, {link}"

    @property
    def shape(self) -> str:
        """In words, without the link."""
        heads = f"{self.heads}/{self.kv_heads}" if self.heads != self.kv_heads else self.heads
        parts = [
            self.model,
            f"{self.tokens:,} tokens",
            f"{heads} heads of {self.head_dim}",
            self.batch > 1 and f"batch {self.batch}",
            self.causal and "causal",
            self.order,
            self.window and f"window {self.window:,}",
            self.documents and f"{self.documents:,} documents",
            self.long_document and f"number {self.long_at + 1} of {self.long_document:,}",
            self.dtype,
            self.wire_dtype and f"{self.wire_dtype} wire",
            self.option,
        ]
        return ", ".join(str(part) for part in parts if part)

    @property
    def text_tokens(self) -> int:
        return TEXT_TOKENS if self.option == "replicated text" else 0

    @property
    def is_sparse(self) -> bool:
        return bool(self.window or self.documents)

    @property
    def cu_seqlens(self) -> tuple[int, ...] | None:
        if not self.documents:
            return None
        long = [self.long_document] if self.long_document else []
        rng, drawn = random.Random(self.seed), self.documents - len(long)
        ends = list(accumulate(rng.uniform(0.5, 1.5) for _ in range(drawn)))
        spare = self.tokens - sum(long) - drawn  # once each document has one token
        edges = [0, *(n + round(spare * x / ends[-1]) for n, x in enumerate(ends, 1))]
        lengths = [stop - start for start, stop in pairwise(edges)]
        lengths[self.long_at : self.long_at] = long
        return tuple(accumulate(lengths, initial=0))

    @property
    def mask_options(self) -> dict[str, Any]:
        """As sw.attention takes them."""
        window = self.window and (self.window, self.window)
        return {"is_causal": self.causal, "window": window, "cu_seqlens": self.cu_seqlens}

    @property
    def pattern(self) -> Pattern:
        low, high = self.window and -self.window, 0 if self.causal else self.window
        return Pattern(self.tokens, self.tokens, low, high, self.cu_seqlens)

    @property
    def forward_flop(self) -> int:
        return 4 * self.batch * self.heads * self.head_dim * self.pattern.area

    def sharding(self, ranks: int) -> Sharding:
        if self.order is None:
            return Sharding(tuple(shard_sizes(self.tokens, ranks)))
        held = held_rows(self.order, self.tokens, ranks)
        return Sharding(tuple(map(count, held)), order=self.order)

    def problem(self, ranks: int) -> Problem:
        shards, widths = self.sharding(ranks), (self.head_dim,) * 3
        return Problem(self.batch, self.heads, self.kv_heads, widths, shards, shards, self.pattern)


@dataclass
class Result:
    """One pass of one case."""

    case: Case
    direction: str
    least_bytes: int
    ulysses_bytes: int
    rate: float | None  # bit/s of the shaped link
    compute: Timing
    wire: Timing  # one plain exchange of the least bytes
    ulysses_wire: Timing  # and of Ulysses'
    contenders: dict[str, Timing]
    absent: dict[str, str]  # contenders that could not run, and why
    peak_bytes: dict[str, float] = field(default_factory=dict)
    pipeline: Pipeline | None = None  # that "auto" chose
    predicted: float | None = None  # our seconds, by the cost model
    untimed: Timing | None = None  # ours before the shape repeats, if that is on another pipeline
    both: Timing | None = None  # compute and wire at once, neither waiting for the other

    def __str__(self) -> str:
        return f"{self.case}: {self.direction}"

    @property
    def limit(self) -> float:
        return max(self.compute.median, self.wire.median)

    def over_limit(self, name: str = OURS) -> float:
        return self.contenders[name].median / self.limit

    def over_compute(self, name: str = OURS) -> float:
        return self.contenders[name].median / self.compute.median
