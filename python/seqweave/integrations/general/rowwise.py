"""Modules that a plan hands plain rows, for kernels that sharded tensors cannot follow."""

from typing import Any

import torch
from torch import Tensor, nn

from seqweave.integrations.common import Split
from seqweave.integrations.patching import Patch
from seqweave.sharded import Sharded, runs
from seqweave.sharded.tensor import Cut, fitted, placed, whole
from seqweave.torch_private import tree_leaves, tree_map, tree_map_only, uncompiled


class Rowwise(Patch):
    """Its first call shows that the module treats each row by itself, wherever the row stands."""

    def __init__(self, model: nn.Module, split: Split, module: nn.Module) -> None:
        super().__init__(model, split)
        self.name, self.is_proved = type(module).__name__, False
        self.replace(module, "forward", self.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Sharded)]
        if self.model is None or not given:
            return self.original(*args, **kwargs)
        cut, ndim, length = given[0].cut, given[0].dim(), given[0].shape[given[0].cut.dim]
        if min([runs.held(cut.runs, rank) for rank in range(cut.ranks.size)]) < 2:
            return self.original(*tree_map(whole, args), **tree_map(whole, kwargs))

        def has_rows(x: Any) -> bool:
            return isinstance(x, Tensor) and x.dim() == ndim and x.shape[cut.dim] == length

        marks = tree_map(has_rows, (args, kwargs))
        rows = tree_map(
            lambda x: fitted(x, cut.dim, cut) if has_rows(x) else whole(x), (args, kwargs)
        )
        if not self.is_proved:
            self._prove(rows, marks, cut)
        return tree_map_only(Tensor, lambda x: placed(x, cut), self.original(*rows[0], **rows[1]))

    @uncompiled
    @torch.no_grad()
    def _prove(self, rows: Any, marks: Any, cut: Cut) -> None:
        dim, count = cut.dim, runs.held(cut.runs, cut.ranks.rank)

        def run(change: Any) -> list[Tensor]:
            args, kwargs = tree_map(
                lambda x, is_cut: change(x.clone()) if is_cut else x, rows, marks
            )
            return [x for x in tree_leaves(self.original(*args, **kwargs)) if isinstance(x, Tensor)]

        def poisoned(x: Tensor) -> Tensor:
            return (
                x.index_fill(dim, x.new_zeros(1, dtype=torch.long), torch.nan)
                if x.is_floating_point()
                else x
            )

        half = count // 2
        results = (
            run(lambda x: x),
            run(poisoned),
            run(lambda x: x.narrow(dim, count - half, half).contiguous()),
        )
        torch.clear_autocast_cache()  # Its casts of the weights would have no gradient.
        for full, with_nan, tail in zip(*results, strict=True):
            is_rowwise = (
                full.dim() > dim
                and (full.shape[dim], tail.shape[dim]) == (count, half)
                and _are_alike(full.narrow(dim, 1, count - 1), with_nan.narrow(dim, 1, count - 1))
                and _are_alike(full.narrow(dim, count - half, half), tail)
            )
            if not is_rowwise:
                raise ValueError(
                    f"the plan calls {self.name} rowwise, but a token's result depends on other "
                    "tokens, on its place, on the length or on a random draw"
                )
        self.is_proved = True


def _are_alike(a: Tensor, b: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(a.dtype).eps) if a.is_floating_point() else 0
    return bool((a.double() - b.double()).norm() <= tolerance * a.double().norm())
