"""Work that treats each token by itself runs on a tile of rows at a time, to bound its memory."""

from collections.abc import Sequence

from torch import Tensor

from seqweave.plan.rows import consecutive, shard_sizes
from seqweave.tensors import at_least_fp32


def tiles_of(rows: int, most: int) -> list[range]:
    """As few as will do, and of even sizes."""
    return consecutive(shard_sizes(rows, max(1, -(-rows // max(most, 1)))))


class GradientSums:
    """Of some weights, over tiles. Returned once, they fire DDP's and FSDP's hooks once."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = weights
        self._sums: list[Tensor | None] = [None] * len(weights)

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        for index, (total, x) in enumerate(zip(self._sums, gradients, strict=True)):
            if x is not None and total is not None:
                total.add_(x)
            elif x is not None:  # Many sums in bf16 would lose bits.
                self._sums[index] = x.to(at_least_fp32(x.dtype), copy=True)

    def totals(self) -> list[Tensor | None]:
        """Each in at least fp32, which autograd casts to its weight's dtype."""
        return self._sums
