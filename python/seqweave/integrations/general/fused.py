"""A plan's fused attention, which gets `sw.attention` for tensors that behave as the whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from seqweave.attention.api import attention
from seqweave.attention.norm_rope import NormRope
from seqweave.compiling import in_graph, unseen_sizes
from seqweave.integrations.common import Split
from seqweave.integrations.general.blocks import main_argument
from seqweave.integrations.patching import Arguments, Patch
from seqweave.sharded import SequenceGroup, Sharded, runs, whole
from seqweave.sharded.attention.exchange import attention_among
from seqweave.sharded.dispatch import as_operator
from seqweave.sharded.meter import note_attention
from seqweave.sharded.recipes import step
from seqweave.sharded.tensor import fitted, operand, placed

_FIELDS = tuple(NormRope.__dataclass_fields__)


class FusedAttention(Patch):
    """Runs a plan's `fused` forward wherever the tokens are cut."""

    def __init__(
        self, model: nn.Module, split: Split, module: nn.Module, fused: Callable[..., Any]
    ) -> None:
        super().__init__(model, split)
        self.module, self.fused = module, fused
        self.arguments = Arguments.of(module)
        self.replace(module, "forward", self.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = {} if self.model is None else self.arguments.named(args, kwargs)
        if not isinstance(x := named.get(main_argument(named) or ""), Sharded):
            return self.original(*args, **kwargs)
        return self.fused(self.module, partial(_attend, x), **named)


def _attend(x: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    transform = options.pop("qk_transform", None)
    fields = None if transform is None else tuple(getattr(transform, x) for x in _FIELDS)
    return _attend_in_graph(x, q, k, v, fields, **options)


def _attend_as(x: Sharded, q: Tensor, k: Tensor, v: Tensor, fields: Any, **options: Any) -> Tensor:
    """`x` gives the cut. One that `sw.attention` does not take as it is costs a gather."""
    cut, ranks = x.cut, x.cut.ranks
    is_split = cut.dim == 1 and runs.is_simple(cut.runs, ranks.size) and q.shape[1] == x.shape[1]

    def rows(y: Any, dim: int = -1) -> Any:
        return fitted(y, dim, cut) if is_split else whole(y)

    options = {name: operand(y, ranks) if is_split else whole(y) for name, y in options.items()}
    options |= {name: y for name, y in ranks.options.items() if y is not None}
    sizes = [length for length, _ in cut.runs] if is_split else None
    q_weight, k_weight, eps, cos, sin, interleaved = fields or [None] * 6
    tables = [y if y is None else rows(y, y.dim() - 2) for y in (cos, sin)]
    parts = () if fields is None else (rows(q_weight), rows(k_weight), eps, *tables, interleaved)
    out = step(_on_rows, ranks, sizes, rows(q, 1), rows(k, 1), rows(v, 1), *parts, **options)
    if not is_split:
        return out
    note_attention(q, k.shape[1])
    return placed(out, cut)


def _on_rows(
    ranks: SequenceGroup, sizes: Any, q: Tensor, k: Tensor, v: Tensor, *fields: Any, **options: Any
) -> Tensor:
    options["qk_transform"] = NormRope(*fields) if fields else None
    if sizes is None:
        with unseen_sizes(q):
            return attention(q, k, v, None, **options)
    return attention_among(ranks, q, k, v, sizes=sizes, **options)


_attend_in_graph = in_graph(as_operator(_attend_as))
