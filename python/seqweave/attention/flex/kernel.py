"""FlexAttention as a kernel: for the planner's bands, or for a caller's BlockMask and score_mod."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from torch import Tensor

from seqweave.attention.flex import strips, tilings
from seqweave.attention.flex.formulas import Formula, recorded
from seqweave.attention.flex.tables import Lists, Table, table_of
from seqweave.attention.kernels.base import (
    ABILITIES,
    Gradients,
    Kernel,
    KernelOptions,
    KernelResult,
)

_OF_BANDS = {"causal", "window", "documents", "packed_documents", "packed_bands"}
_NO_WEIGHT = 1e30
_ONE_BLOCK = 2**30  # FlexAttention's own mask, where none is given


class Flex(Kernel):
    marks_blind_rows = True

    def __init__(
        self,
        table: Table | None = None,
        mask_mod: Formula | None = None,
        score_mod: Formula | None = None,
    ) -> None:
        self.table, self._formulas = table, (mask_mod, score_mod)
        self.changes_scores = score_mod is not None
        self._writes = self._count_writes()
        given = ["a block_mask"] * (table is not None) + ["a score_mod"] * (score_mod is not None)
        self.name = " with ".join(["flex", " and ".join(given)]) if given else "flex"
        self.abilities = ABILITIES - {"mask", "mask_grad", "dropout", *(_OF_BANDS if table else ())}

    @staticmethod
    def of(lists: Lists | None, mask_mod: Any, score_mod: Any, q: Tensor) -> "Flex":
        """Only the device and the dtype of `q` count."""
        if lists is not None and lists.block == (_ONE_BLOCK, _ONE_BLOCK):
            lists = None
        if lists is not None and lists.counts.device != q.device:
            raise ValueError(f"block_mask is on {lists.counts.device}, but q is on {q.device}")
        sees = None if lists is None else recorded("mask_mod", mask_mod, q)
        changed = None if score_mod is None else recorded("score_mod", score_mod, q)
        if changed is not None and not changed.steps and changed.result == (0, 0):
            changed = None
        return Flex(lists and table_of(lists), sees, changed)

    def with_own_operands(self) -> "Flex":
        """For a compiled graph, which may reuse the memory of those that it passed."""
        return Flex(self.table, *(x and x.with_own_operands() for x in self._formulas))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        engine, rows, _, arguments = self._prepared(q, k, v, options)
        out, lse = engine.forward(*arguments)
        return KernelResult(rows.closed(out), rows.closed(lse, 2))

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Gradients:
        if self._count_writes() != self._writes:
            raise RuntimeError(
                "a tensor that mask_mod or score_mod reads was changed in place before backward"
            )
        assert result.lse is not None
        engine, rows, keys, arguments = self._prepared(q, k, v, options)
        # A gap's rows get no weight. With a lower sum, a bias could make theirs infinite.
        lse = rows.spread(result.lse, 2, _NO_WEIGHT)
        dq, dk, dv = engine.backward(rows.spread(grad), rows.spread(result.out), lse, *arguments)
        return rows.closed(dq), keys.closed(dk), keys.closed(dv), None

    def _prepared(
        self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions
    ) -> tuple[Any, tilings.Places, tilings.Places, tuple[Any, ...]]:
        if self.table is None:
            tiling = tilings.of_band(options, q.device, self.changes_scores)
        else:
            tiling = tilings.of_table(self.table, options)
        engine: Any = strips
        if q.is_cuda and (compiled := import_module(f"{__package__}.compiled")).takes(q, v, tiling):
            engine = compiled
        if operands := [x for formula in self._formulas if formula for x in formula.operands]:
            tiling = replace(tiling, operands=tuple(operands))
        (mask_mod, score_mod), rows, keys = self._formulas, tiling.rows, tiling.keys
        mods = tiling.mask_mod(mask_mod), tiling.score_mod(score_mod, options.softcap)
        tensors = rows.spread(q), keys.spread(k), keys.spread(v)
        return engine, rows, keys, (*tensors, tiling, *mods, options.scale)

    def _count_writes(self) -> list[list[int | None]]:
        return [formula.writes() for formula in self._formulas if formula is not None]


FLEX = Flex()


def flex_for(block_mask: Any, score_mod: Any, kernel: Any, q: Any) -> Flex:
    """From `attention`'s arguments."""
    if kernel not in (None, "flex"):
        raise ValueError(f'block_mask and score_mod run on kernel="flex", not on {kernel!r}')
    if not isinstance(q, Tensor):
        raise ValueError(f"q must be a tensor, got {type(q).__name__}")
    if block_mask is None:
        return Flex.of(None, None, score_mod, q)
    if not hasattr(block_mask, "kv_num_blocks"):
        raise ValueError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    return Flex.of(Lists.of(block_mask), block_mask.mask_mod, score_mod, q)
