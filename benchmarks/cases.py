"""What one measurement of attention is, and what came of it."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

import torch

from benchmarks.timing import Timing

PASSES = ("forward", "backward")
OURS = "seqweave"
TEXT_TOKENS = 128  # replicated text
SPAN = 256  # tokens in a window or a document
Option = Literal["key mask", "replicated text", "callable", "compiled", "window", "documents"]


@dataclass(frozen=True)
class Case:
    tokens: int = 3072
    heads: int = 16
    kv_heads: int = 16
    head_dim: int = 64
    batch: int = 1
    causal: bool = False
    dtype: str = "float32"
    wire_share: float | None = None  # wire / (compute + wire); None leaves the link as it is
    wire_dtype: str | None = None
    option: Option | None = None  # runs without the serial exchange and the peers
    chunks: tuple[int, ...] = ()  # fixed depths to run beside "auto"
    peers: bool = True
    memory: bool = False
    passes: tuple[str, ...] = PASSES
    model: str = ""

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.heads != self.kv_heads else self.heads
        parts = [
            self.model,
            f"{self.tokens:,} tokens",
            f"{heads} heads of {self.head_dim}",
            self.batch > 1 and f"batch {self.batch}",
            self.causal and "causal",
            self.dtype,
            self.wire_dtype and f"{self.wire_dtype} wire",
            self.option,
            f"wire share {self.wire_share:.2g}" if self.wire_share else "unshaped",
        ]
        return ", ".join(str(part) for part in parts if part)

    @property
    def text_tokens(self) -> int:
        return TEXT_TOKENS if self.option == "replicated text" else 0

    @property
    def forward_flop(self) -> float:
        return 4 * self.batch * self.heads * self.tokens**2 * self.head_dim / (1 + self.causal)

    def ideal_bytes(self, ranks: int, *, narrowed: bool = True) -> int:
        """Bytes that all ranks send in one pass, when each has an even share of the heads.

        Queries and outputs travel at most once, and a rank that shares a head takes its own rows
        first. A key/value head goes once to each rank that needs it.
        """
        own = Fraction(1, ranks)
        away = Fraction(0)  # in heads of all tokens, for each of q and the output, or k and v
        for rank in range(ranks):
            start, stop = rank * own, (rank + 1) * own
            for head in range(self.heads):
                part = min(stop * self.heads, head + 1) - max(start * self.heads, head)
                away += max(part - own, 0)
            needed = math.ceil(stop * self.kv_heads) - math.floor(start * self.kv_heads)
            away += needed * (1 - own)
        rows = round(2 * away * self.tokens)
        rows += self.text_tokens * self.heads * (ranks - 1)  # Every rank gets the text's output.
        dtype: torch.dtype = getattr(torch, (narrowed and self.wire_dtype) or self.dtype)
        return rows * self.batch * self.head_dim * dtype.itemsize


@dataclass
class Result:
    """One pass of one case."""

    case: Case
    direction: str
    ideal_bytes: int
    rate: float | None  # bit/s of the shaped link
    compute: Timing
    wire: Timing
    latency: Timing  # one round of a few bytes, like the agreement header's
    contenders: dict[str, Timing]
    absent: dict[str, str]  # contenders that could not run, and why
    peak_bytes: dict[str, float] = field(default_factory=dict)
    predicted: float | None = None  # our seconds, by the cost model
    both: Timing | None = None  # compute and wire at once, neither waiting for the other

    def __str__(self) -> str:
        return f"{self.case}: {self.direction}"

    @property
    def limit(self) -> float:
        return max(self.compute.median, self.wire.median)

    def over_limit(self, name: str = OURS) -> float:
        return self.contenders[name].median / self.limit

    def over_ideal_bytes(self, name: str = OURS) -> float | None:
        moved = self.contenders[name].wire_bytes
        return moved and moved / self.ideal_bytes
