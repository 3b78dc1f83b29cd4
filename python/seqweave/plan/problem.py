"""The attention to be done, and the choices that shape its plan."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from seqweave.plan.pattern import Pattern
from seqweave.plan.rows import NOTHING
from seqweave.plan.shards import Sharding

# Kernel calls grow with the square of the parts, and the gain is gone long before this.
MAX_PARTS = 8


@dataclass(frozen=True)
class Problem:
    """Everything about one call that shapes the plan. Equal on all ranks."""

    batch: int
    heads: int
    kv_heads: int
    widths: tuple[int, int, int]  # of a q, k and v head
    queries: Sharding
    keys: Sharding
    pattern: Pattern

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Each call looks a problem up several times, and its documents may be many."""
        return hash((self.batch, self.heads, self.queries.sizes, self.pattern.area))

    @property
    def ranks(self) -> int:
        return len(self.queries.sizes)

    @property
    def group_size(self) -> int:
        """The query heads that read one key head."""
        return self.heads // self.kv_heads

    def divides_heads_among(self, ranks: int) -> bool:
        """Whether whole heads give so many ranks equal work."""
        return ranks == 1 or not (self.heads % ranks or self.pattern.heads_differ)

    def kv_heads_of(self, heads: range) -> range:
        group = self.group_size
        return range(heads[0] // group, heads[-1] // group + 1) if heads else NOTHING


class Division(NamedTuple):
    """The fields of a Pipeline that say which rank computes what. The default is by heads."""

    row_groups: int = 1
    share_heads: bool = False
    balance: float = 0.0


@dataclass(frozen=True)
class Pipeline:
    """How the work is divided, cut and sent ahead. The default is the serial exchange of heads.

    chunks: the most chunks that a rank's whole heads are cut into.
    ahead: chunks that are sent ahead of the one being computed.
    taper: make the first and the last chunk short.
    share_heads: where heads do not divide, split some between ranks by query rows.
    first, last: how many leading chunks arrive, and trailing chunks leave, in parts.
    parts: how many. One part is this rank's own rows, which need no link.
    row_groups: the ranks form this many groups of neighbours. Each group computes its own rows,
        and its ranks divide the heads. 1 divides by heads alone, and the number of ranks by rows.
    balance: the share, from 0 to 1, of its work above the mean that a rank lends to others.
    strip: unless 0, the most rows of a chunk, and the most keys of a kernel call.
    keep: whether workers keep their q, k, v and output for backward. If not, it sends them again.
    """

    chunks: int = 1
    ahead: int = 1
    taper: bool = False
    share_heads: bool = False
    first: int = 0
    last: int = 0
    parts: int = 2
    row_groups: int = 1
    balance: float = 0.0
    strip: int = 0
    keep: bool = True

    def __post_init__(self) -> None:
        least = {"chunks": 1, "ahead": 1, "first": 0, "last": 0, "parts": 2, "row_groups": 1}
        for name, bound in (least | {"strip": 0}).items():
            value = getattr(self, name)
            if not isinstance(value, int) or value < bound:
                raise ValueError(f"Pipeline's {name} must be an integer >= {bound}, got {value!r}")
        if self.parts > MAX_PARTS:
            raise ValueError(f"Pipeline's parts must be at most {MAX_PARTS}, got {self.parts}")
        if not isinstance(self.balance, int | float) or not 0 <= self.balance <= 1:
            raise ValueError(f"Pipeline's balance must be from 0 to 1, got {self.balance!r}")
        object.__setattr__(self, "balance", float(self.balance))

    @property
    def cuts_rows(self) -> bool:
        return any((self.share_heads, self.first, self.last, self.row_groups > 1, self.strip))

    @property
    def division(self) -> Division:
        return Division(self.row_groups, self.share_heads, self.balance)
