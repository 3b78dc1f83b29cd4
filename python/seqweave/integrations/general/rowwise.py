"""Modules that a plan hands plain rows, for kernels that sharded tensors cannot follow."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from seqweave.integrations.common import Split
from seqweave.integrations.patching import Patch
from seqweave.integrations.proof import SHORTEST, Trial, flaws, woken
from seqweave.sharded import Sharded, runs
from seqweave.sharded.tensor import Cut, fitted, placed, whole
from seqweave.torch_private import tree_leaves, tree_map, tree_map_only, uncompiled

_LONGEST = 4099  # rows in a proof, which must not need the memory of the whole sequence


class Rowwise(Patch):
    """Proves that the module treats each row by itself, and again when the input is longer."""

    def __init__(self, model: nn.Module, split: Split, module: nn.Module) -> None:
        super().__init__(model, split)
        self.module = module
        self._proved: dict[tuple[bool, bool], int] = {}  # the longest input in each mode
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
        self._prove(rows, marks, cut)
        return tree_map_only(Tensor, lambda x: placed(x, cut), self.original(*rows[0], **rows[1]))

    @uncompiled
    def _prove(self, rows: Any, marks: Any, cut: Cut) -> None:
        length = min(max(runs.total(cut.runs), SHORTEST), _LONGEST)
        mode = self.module.training, torch.is_grad_enabled()
        if length <= self._proved.get(mode, 0):
            return
        dim, count = cut.dim, runs.held(cut.runs, cut.ranks.rank)

        def run(trial: Trial) -> None:
            def repeated(x: Any, is_cut: bool) -> Any:
                if not is_cut:
                    return x.detach() if isinstance(x, Tensor) else x
                return trial.given(x.index_select(dim, trial.rows.to(x.device) % count), dim)

            args, kwargs = tree_map(repeated, rows, marks)
            for x in tree_leaves(self.original(*args, **kwargs)):
                if isinstance(x, Tensor):
                    trial.found(x if x.dim() > dim else x.new_empty([0] * (dim + 1)), dim)

        # A checkpoint round the module must not count what the proof saves.
        with woken(self.module), saved_tensors_hooks(Tensor.detach, lambda x: x):
            found = flaws(run, length)
        torch.clear_autocast_cache()  # It holds casts of the woken weights.
        if found:
            name = type(self.module).__name__
            raise ValueError(f"the plan calls {name} rowwise, but {min(found).reason}")
        self._proved[mode] = length
