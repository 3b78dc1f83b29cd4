"""Modules that a plan hands plain rows, for kernels that sharded tensors cannot follow."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from seqweave.compiling import in_graph
from seqweave.integrations.common import Split
from seqweave.integrations.patching import Patch
from seqweave.integrations.proof import MIXES, SHORTEST, Flaw, Trial, flaws, woken
from seqweave.sharded import Sharded, runs
from seqweave.sharded.meter import on_own_rows
from seqweave.sharded.quantized import reads_all_rows
from seqweave.sharded.tensor import fitted, operand, placed, whole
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
        # A graph cannot hold a proof, so compiled code makes do with the first.
        if not (torch.compiler.is_compiling() and self._mode() in self._proved):
            self._prove(given[0], (args, kwargs))
        args, kwargs = tree_map_only(Tensor, partial(_rows, given[0]), (args, kwargs))
        with nullcontext() if torch.compiler.is_compiling() else on_own_rows(self.split.size):
            output = self.original(*args, **kwargs)
        return tree_map_only(Tensor, partial(_placed, given[0]), output)

    def _mode(self) -> tuple[bool, bool]:
        return self.module.training, torch.is_grad_enabled()

    @uncompiled
    def _prove(self, lead: Sharded, given: Any) -> None:
        cut, mode = lead.cut, self._mode()
        length = min(max(runs.total(cut.runs), SHORTEST), _LONGEST)
        if length <= self._proved.get(mode, 0) or _is_thin(lead):
            return
        with on_own_rows(0):
            found = flaws_on_rows(self.module, self.original, lead, given, length)
        if found:
            name = type(self.module).__name__
            raise ValueError(f"the plan calls {name} rowwise, but {min(found).reason}")
        self._proved[mode] = length


def flaws_on_rows(
    module: nn.Module, forward: Callable[..., Any], lead: Sharded, given: Any, length: int
) -> set[Flaw]:
    """The prover's, on `length` rows like those of the arguments that are `given`."""
    dim, count = lead.cut.dim, runs.held(lead.cut.runs, lead.cut.ranks.rank)
    rows = tree_map_only(Tensor, partial(_rows, lead), given)
    marks = tree_map(partial(_has_rows, lead), given)

    def run(trial: Trial) -> None:
        def repeated(x: Any, is_cut: bool) -> Any:
            if not is_cut:
                return x.detach() if isinstance(x, Tensor) else x
            return trial.given(x.detach().index_select(dim, trial.rows.to(x.device) % count), dim)

        args, kwargs = tree_map(repeated, rows, marks)
        for x in tree_leaves(forward(*args, **kwargs)):
            if isinstance(x, Tensor):
                trial.found(x if x.dim() > dim else x.new_empty([0] * (dim + 1)), dim)

    # A checkpoint round the module must not count what the proof saves.
    with woken(module), saved_tensors_hooks(Tensor.detach, lambda x: x), _Mixing() as seen:
        found = flaws(run, length) | seen.flaws
    torch.clear_autocast_cache()  # It holds casts of the woken weights.
    return found


class _Mixing(TorchFunctionMode):
    """Notes the operators whose mixing the prover would miss."""

    def __init__(self) -> None:
        super().__init__()
        self.flaws: set[Flaw] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reads_all_rows(func):
            self.flaws.add(Flaw("", MIXES))
        return func(*args, **kwargs or {})


def _is_thin(lead: Sharded) -> bool:
    """Then the module gets the whole."""
    return runs.is_thin(lead.cut.runs, lead.cut.ranks.size)


def _has_rows(lead: Sharded, x: Any) -> bool:
    dim = lead.cut.dim
    return isinstance(x, Tensor) and x.dim() == lead.dim() and x.shape[dim] == lead.shape[dim]


@in_graph
def _rows(lead: Sharded, x: Tensor) -> Any:
    if _is_thin(lead):
        return whole(x)
    return fitted(x, lead.cut.dim, lead.cut) if _has_rows(lead, x) else operand(x, lead.cut.ranks)


@in_graph
def _placed(lead: Sharded, rows: Tensor) -> Tensor:
    return rows if _is_thin(lead) else placed(rows, lead.cut)
