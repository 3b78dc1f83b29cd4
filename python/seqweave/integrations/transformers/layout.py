"""Which rank holds which tokens of one batch. All layers keep that one order."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.attention.kernel_choice import named_kernel
from seqweave.collectives import all_gather, shard
from seqweave.integrations.common import Split
from seqweave.integrations.transformers.packing import Boundaries, Packing
from seqweave.plan.orders import Order, held_sizes, order_for
from seqweave.plan.pattern import Pattern
from seqweave.plan.problem import Pipeline
from seqweave.sharded import SequenceGroup
from seqweave.sharded.runs import tidy
from seqweave.sharded.tensor import Cut
from seqweave.torch_private import uncompiled

_SHORTEST_SHARD = 64  # Below a kernel's tile, more pieces cost more than balance saves.
# A rough price, in pairs, of a token's norms, rotations, activations and copies in one layer. They
# grow with the width as a pair does, and in a narrow model outweigh the products with weights.
_ELEMENTWISE_COST = 1000


class Layer(NamedTuple):
    """One layer's attention."""

    heads: int
    kv_heads: int
    width: int  # of a key head and a value head together
    low: int | None  # as Pattern's
    high: int | None


@dataclass(frozen=True)
class TokenLayout:
    """Its methods stay out of compiled graphs, which would be compiled again for each order."""

    group: ProcessGroup
    sizes: tuple[int, ...]
    order: Order | None = None
    packing: Packing | None = None  # of a padded batch, whose packed tokens the ranks then hold

    @staticmethod
    def of(order: Order, group: ProcessGroup) -> "TokenLayout":
        sizes = held_sizes(order, sum(order.lengths), group.size())
        return TokenLayout(
            group, sizes, None if list(order.owners) == sorted(order.owners) else order
        )

    @property
    def length(self) -> int:
        """Of the caller's samples."""
        return sum(self.sizes) if self.packing is None else self.packing.length

    def samples(self, batch: int) -> int:
        """In a rank's tensors, if the caller has `batch`."""
        return batch if self.packing is None else 1

    @property
    def pieces(self) -> Order:
        return self.order or Order(self.sizes, tuple(range(len(self.sizes))))

    @property
    def runs(self) -> list[range]:
        """This rank's tokens."""
        runs = starmap(range, pairwise(accumulate(self.pieces.lengths, initial=0)))
        owned = zip(runs, self.pieces.owners, strict=True)
        return [run for run, owner in owned if run and owner == self.group.rank()]

    @uncompiled
    def cut(self, dim: int, ranks: SequenceGroup) -> Cut:
        """The same, for a sharded tensor."""
        return Cut(dim, tidy([*zip(self.pieces.lengths, self.pieces.owners, strict=True)]), ranks)

    @uncompiled
    def own(self, x: Tensor, dim: int) -> Tensor:
        x = x if self.packing is None else self.packing.packed(x, dim)
        own = shard(x, dim, self.group, order=self.order, sizes=self.sizes, check=False)
        # A view would keep the whole alive, and its strides would be constants of a graph.
        return own.clone(memory_format=torch.contiguous_format)

    @uncompiled
    def whole(self, x: Tensor, dim: int) -> Tensor:
        x = all_gather(x, dim, self.group, order=self.order, sizes=self.sizes, check=False)
        return x if self.packing is None else self.packing.padded(x, dim)

    @uncompiled
    def select(self, tokens: Tensor) -> tuple[Tensor, "TokenLayout"]:
        """Where this rank holds its part of the sorted `tokens`, and the layout of just those."""
        order, packing = self.pieces, self.packing
        if packing is not None:
            tokens, packing = packing.select(tokens)
        owners, lengths = torch.tensor([order.owners, order.lengths], device="cpu")
        owners, rank = owners.repeat_interleave(lengths), self.group.rank()
        places, holders = (owners == rank).cumsum(0) - 1, owners[tokens]
        runs, counts = holders.unique_consecutive(return_counts=True)
        selected = TokenLayout.of(Order(counts.tolist(), runs.tolist()), self.group)
        return places[tokens[holders == rank]], replace(selected, packing=packing)


def choose_layout(
    split: Split,
    config: Any,
    layers: tuple[Layer, ...],
    length: int,
    documents: Callable[[], Boundaries | None],
) -> TokenLayout:
    """From values that all ranks share. Reading `documents` waits for the device."""
    plain = TokenLayout(split.group, tuple(split.sizes(length)))
    if not layers or length < _SHORTEST_SHARD * split.size or not _may_divide_rows(split):
        return plain
    boundaries = documents()
    suits_heads = boundaries is None and all(_suits_heads(x, length, split.size) for x in layers)
    if suits_heads and split.options["chunks"] == "auto":
        return plain
    order = _balanced(layers, length, boundaries, split.size, _token_cost(config, layers))
    return TokenLayout.of(order, split.group)


def _may_divide_rows(split: Split) -> bool:
    """Attention that is divided by heads is balanced in any order."""
    kernel, chunks = named_kernel(split.options["kernel"]), split.options["chunks"]
    if kernel is not None and "row_ranges" not in kernel.abilities:
        return False
    return chunks.row_groups > 1 if isinstance(chunks, Pipeline) else chunks == "auto"


def _suits_heads(layer: Layer, length: int, ranks: int) -> bool:
    """Whether, on one document, no division by rows would move fewer bytes."""
    sees_all = layer.low is None or length - 1 <= -layer.low
    return sees_all and layer.heads == layer.kv_heads and layer.heads % ranks == 0


@lru_cache(maxsize=16)
def _balanced(
    layers: tuple[Layer, ...],
    length: int,
    boundaries: Boundaries | None,
    ranks: int,
    token_cost: float,
) -> Order:
    patterns = {
        Pattern(length, length, low, high, documents): in_layers * in_samples
        for (low, high), in_layers in Counter((x.low, x.high) for x in layers).items()
        for documents, in_samples in Counter(boundaries or [None]).items()
    }
    return order_for(patterns, ranks, token_cost)


def _token_cost(config: Any, layers: tuple[Layer, ...]) -> float:
    """A token's work outside attention, over a (query, key) pair's, in an average layer.

    It goes by the config, since sharded weights have sizes that differ between ranks.
    """

    def setting(*names: str, default: int) -> int:
        values = (getattr(config, name, None) for name in names)
        return next((x for x in values if isinstance(x, int) and x > 0), default)

    hidden = setting("hidden_size", default=layers[0].heads * layers[0].width // 2)
    inner = setting("moe_intermediate_size", "intermediate_size", "ffn_dim", default=3 * hidden)
    feed_forward = 3 * inner * setting("num_experts_per_tok", default=1)
    columns = sum((x.heads + x.kv_heads) * x.width + feed_forward for x in layers)
    others = max(0, setting("num_hidden_layers", default=0) - len(layers))  # recurrent ones
    columns += others * (4 * hidden + feed_forward) + setting("vocab_size", default=0)
    elementwise = _ELEMENTWISE_COST * (1 + others / len(layers))
    return elementwise + hidden * columns / sum(x.heads * x.width for x in layers)
