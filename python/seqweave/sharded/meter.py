"""Counts which of a forward's products are split, and which run whole on every rank."""

import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqweave.sharded import recipes, runs
from seqweave.sharded.names import name_of, words
from seqweave.sharded.proxy import Sharded
from seqweave.torch_private import (
    DisableTorchFunctionSubclass,
    in_backward,
    is_tracing,
    tree_leaves,
)

# By where the first factor stands among the arguments.
_PRODUCTS = dict.fromkeys(words("linear matmul __matmul__ mm bmm _scaled_mm"), 0)
_PRODUCTS |= dict.fromkeys(words("_int_mm _weight_int8pack_mm _weight_int4pack_mm"), 0)
_PRODUCTS |= dict.fromkeys(words("gemm_4bit gemv_4bit int8_scaled_mm qbytes_mm"), 0)
_PRODUCTS |= dict.fromkeys(words("addmm baddbmm"), 1)


class _State(threading.local):
    def __init__(self) -> None:
        self.meter: Meter | None = None


_state = _State()


class Meter(TorchFunctionMode):
    """Work is in floating-point operations, as one process would count them."""

    def __init__(self) -> None:
        super().__init__()
        self.split = 0.0
        self.whole: defaultdict[str, float] = defaultdict(float)  # by the model's line
        self.gathers: Counter[tuple[str, str, tuple[int, ...]]] = Counter()  # operator, line, shape
        self._has_gathered = False
        self._ranks = 0  # while plain tensors are a rank's rows, how many share the work
        self._is_paused = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        outer, _state.meter = _state.meter, self
        try:
            with self:
                yield
        finally:
            _state.meter = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self._is_paused:
            return func(*args, **kwargs or {})
        self._has_gathered = False
        result = func(*args, **kwargs or {})
        with DisableTorchFunctionSubclass():
            operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            if isinstance(result, Tensor) and (work := _work(func, args, operands, result)):
                self._add(work, None if self._has_gathered else _first_split(operands))
        return result

    def _add(self, work: float, x: Sharded | None) -> None:
        if x is None and self._ranks:
            self.split += work * self._ranks
            return
        copied = 1.0 if x is None else runs.held(x.cut.runs, runs.EVERY) / runs.total(x.cut.runs)
        self.split += work * (1 - copied)
        if copied:
            self.whole[place_in_model()] += work * copied


def _first_split(operands: list[Tensor]) -> Sharded | None:
    return next((x for x in operands if isinstance(x, Sharded)), None)


def _work(func: Any, args: Any, operands: list[Tensor], result: Tensor) -> float:
    name = name_of(func)[0].removesuffix(".default").rpartition(".")[2]
    if len(operands) < 2 or any(x.is_nested for x in operands):
        return 0
    if name in _PRODUCTS:
        return 2 * result.numel() * operands[_PRODUCTS[name]].shape[-1]
    if name.startswith("conv") and name.endswith("d"):
        image = operands[0] if "transpose" in name else result
        return 2 * image.numel() * prod(operands[1].shape[1:])
    if name == "einsum" and isinstance(args[0], str):
        pairs = zip(args[0].replace(" ", "").split("->")[0].split(","), operands, strict=False)
        return 2 * prod({c: n for names, x in pairs for c, n in _labelled(names, x)}.values())
    if name == "scaled_dot_product_attention" and _first_split(operands[:3]) is None:
        return 4 * result.numel() * operands[1].shape[-2]
    return 0


def _labelled(names: str, x: Tensor) -> Iterator[tuple[str, int]]:
    before, _, after = names.partition("...")
    yield from zip(before, x.shape, strict=False)
    yield from zip(after[::-1], x.shape[::-1], strict=False)
    yield ".", prod(x.shape[len(before) : x.ndim - len(after)])


def is_metering() -> bool:
    return _state.meter is not None


def _running() -> Meter | None:
    return None if _state.meter is None or in_backward() or is_tracing() else _state.meter


def note_gather(func: Any, split: Sequence[Sharded]) -> None:
    """An operator that gathers three like tensors is taken for attention."""
    if (meter := _running()) is None:
        return
    x, name, place = split[0], name_of(func)[0], place_in_model()
    meter.gathers[name.rpartition(".")[2], place, tuple(x.shape)] += 1
    meter._has_gathered = True
    is_foreign = "." in name and not name.startswith("aten.")
    if "attention" in name or (is_foreign and len(split) >= 3 and x.ndim in (3, 4)):
        meter.whole[place] += 4 * prod(x.shape) * x.shape[x.cut.dim]


def note_new_cut(x: Sharded) -> None:
    """An operand is gathered to be cut like another. The operator itself stays split."""
    if (meter := _running()) is not None:
        meter.gathers["a new cut", place_in_model(), tuple(x.shape)] += 1
        recipes.discard()


def note_attention(q: Tensor, keys: int) -> None:
    """That is split. A mask is not counted."""
    if (meter := _running()) is not None:
        meter.split += 4 * prod(q.shape) * keys
        recipes.discard()


@contextmanager
def on_own_rows(ranks: int) -> Iterator[None]:
    """Around code whose plain tensors are a rank's rows. With 0, it has been counted already."""
    if (meter := _running()) is None:
        yield
        return
    before = meter._ranks, meter._is_paused
    meter._ranks, meter._is_paused = ranks, not ranks
    try:
        yield
    finally:
        meter._ranks, meter._is_paused = before


def place_in_model() -> str:
    """For messages: the innermost line of code that is neither torch's nor seqweave's."""
    for frame, line in traceback.walk_stack(None):
        if str(frame.f_globals.get("__name__")).split(".")[0] not in ("torch", "seqweave"):
            return f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}:{line})"
    return "torch"
