"""An operator that has no rule runs on gathered operands, which is always exact."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from seqweave.compiling import between_graphs
from seqweave.sharded import recipes, runs
from seqweave.sharded.aliases import note_write
from seqweave.sharded.history import gathered, has_own_node, local
from seqweave.sharded.meter import note_gather, on_own_rows, place_in_model
from seqweave.sharded.names import (
    caller_named,
    is_in_place,
    name_of,
    updates_statistics,
    written_by_schema,
)
from seqweave.sharded.proxy import Proxy, Sharded, in_order, memory_order
from seqweave.sharded.ranks import Cut, own
from seqweave.sharded.tensor import cut_as
from seqweave.torch_private import (
    DisableTorchFunctionSubclass,
    are_aliases,
    is_below_autograd,
    is_other_subclass,
    is_tracing,
    tree_leaves,
    tree_map,
    tree_map_only,
    wait_for_collective,
    writes_to,
)

_log = logging.getLogger("seqweave")


def natively(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch runs it as on any tensor, with its own autograd, and asks us for each aten operator."""
    recipes.discard()
    with DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def log_gather(func: Any, *split: Sharded) -> None:
    note_gather(func, split)
    if _log.isEnabledFor(logging.INFO) and not is_tracing():
        _log.info("%s gathers %s in %s", name_of(func)[0], list(split[0].shape), place_in_model())


class _Copy:
    """A plain tensor that stands for a proxy in one call."""

    def __init__(self, x: Proxy, will_write: bool) -> None:
        self._written = self.owner = x  # of the rows that a write must reach
        if will_write and x.origin is not None:
            self.owner = x.origin.source
            self._all, self.tensor = x.origin.gather()
        elif isinstance(x, Sharded):
            self._all = self.tensor = in_order(gathered(x), memory_order(x))
        else:
            self._all = self.tensor = gathered(x)
        self._shape, self._version = self.tensor.shape, writes_to(self.tensor)

    def was_written(self) -> bool:
        return writes_to(self.tensor) != self._version

    def write_back(self) -> None:
        x = self.owner
        if self.tensor.shape != self._shape:
            raise resizing()
        rows = local(x) if isinstance(x, Sharded) else self._all
        if isinstance(x, Sharded):
            rows.copy_(own(self._all, x.cut.dim, x.cut.runs, x.cut.ranks.rank))
        note_write(x, rows, self._written)


def gathering(func: Any, *args: Any, **kwargs: Any) -> Any:
    recipes.discard()
    sources = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, Proxy)}
    if not sources:
        return natively(func, *args, **kwargs)
    written = [x for x in written_by(func, args, kwargs) if isinstance(x, Proxy)]
    is_first_only = len(sources) == 1 and args and id(args[0]) in sources
    is_hidden = not is_first_only and updates_statistics(func)  # Only aten's schema tells which.
    if not is_below_autograd() and (is_hidden or any(map(_has_foreign_history, written))):
        return natively(func, *args, **kwargs)
    lead = next((x for x in sources.values() if isinstance(x, Sharded)), None)
    if lead is not None:
        log_gather(func, *(x for x in tree_leaves((args, kwargs)) if isinstance(x, Sharded)))
    marked = set(map(id, written))
    copies = {key: _Copy(x, key in marked) for key, x in sources.items()}
    given, named = tree_map(
        lambda x: copies[id(x)].tensor if id(x) in copies else x, (args, kwargs)
    )
    result = _completed(func, func(*given, **named))
    for key, copy in copies.items():
        if key in marked or copy.was_written():
            copy.write_back()

    def restored(x: Any) -> Any:
        return next((sources[key] for key, copy in copies.items() if x is copy.tensor), x)

    results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
    if any(restored(x) is not x for x in results):
        is_sequence = isinstance(result, tuple | list)
        return type(result)(list(map(restored, result))) if is_sequence else restored(result)
    is_view = any(are_aliases(x, copy.tensor) for x in results for copy in copies.values())
    if is_view and not is_below_autograd():
        return natively(func, *args, **kwargs)
    if lead is None or not isinstance(result, Tensor) or is_in_place(func) or "out" in kwargs:
        return result
    # Below autograd, a result of another shape may be a weight's gradient.
    is_safe = not is_below_autograd() or result.shape == lead.shape
    return _cut_again(result, lead.cut) if is_safe else result


@between_graphs
def on_whole_tensors(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a function that is no operator of torch's."""
    names = (getattr(function, x, None) or "a function" for x in ("__module__", "__name__"))
    with on_own_rows(0):
        return gathering(caller_named(*names), function, *args, **kwargs)


def _completed(func: Any, result: Any) -> Any:
    """A collective, as in tensor parallelism, gives its result before the values."""
    if "c10d_functional" in name_of(func)[0]:
        return tree_map_only(Tensor, wait_for_collective, result)
    for x in tree_leaves(result):
        if isinstance(x, Work | torch.ScriptObject) and hasattr(x, "wait"):
            x.wait()
    return result


def resizing() -> ValueError:
    return ValueError(
        f"{place_in_model()} changes a split tensor's shape or storage in place, which "
        "seqweave cannot follow. Make a new tensor"
    )


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if keys := written_by_schema(func):
        return tree_leaves([x for key, x in (*enumerate(args), *kwargs.items()) if key in keys])
    first = [*args, *kwargs.values()][0] if is_in_place(func) or kwargs.get("inplace") else None
    return tree_leaves((first, kwargs.get("out")))


def _has_foreign_history(x: Proxy) -> bool:
    """Whether a write to a gathered view's source would pass over the view's own node."""
    return x.origin is not None and x.requires_grad and not has_own_node(x)


def _cut_again(result: Tensor, cut: Cut) -> Tensor:
    """So that one operator with no rule does not leave all that follows it whole."""
    length = runs.total(cut.runs)
    is_ordinary = result.layout == torch.strided and not (result.is_nested or result.is_quantized)
    if not is_ordinary or is_other_subclass(result) or result.is_meta or length == 1:
        return result
    if result.dim() > cut.dim and result.shape[cut.dim] == length:
        return cut_as(result, cut)
    dims = [dim for dim in range(result.dim()) if result.shape[dim] == length]
    return cut_as(result, Cut(dims[0], cut.runs, cut.ranks)) if len(dims) == 1 else result
