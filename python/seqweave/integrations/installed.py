"""The record, on a model, of how it was split."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from seqweave.integrations.common import Split
from seqweave.torch_private import children_of

Install = Callable[[Any, Split], object]

_RECORD = "_seqweave"  # on a parallelized model: its Split, and what installed it


def split_of(model: object) -> Split | None:
    """The Split that `model` was parallelized with, if any."""
    record = getattr(unwrap(model), "__dict__", {}).get(_RECORD)
    return record[0] if record else None


def apply(model: Any, split: Split, install: Install) -> Callable[[], None]:
    """Put `install(model, split)` in the place of any earlier one, which stays if this fails.

    Gives the function that goes back to the earlier one.
    """
    earlier = vars(model).get(_RECORD)

    def revert() -> None:
        split.undo()
        if earlier is not None:
            apply(model, *earlier)

    if earlier is not None:
        earlier[0].undo()
    try:
        split.set_attribute(model, _RECORD, (split, install))
        install(model, split)
    except BaseException:
        revert()
        raise
    return revert


def unwrap(model: Any) -> Any:
    """The model inside any PEFT, DDP, checkpointing and torch.compile wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel) or is_a(
        model, "torch.distributed.fsdp", "FullyShardedDataParallel"
    ):
        return unwrap(model.module)
    if is_a(model, "peft", "PeftModel"):
        return unwrap(model.get_base_model())
    children = children_of(model) if isinstance(model, nn.Module) else {}
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):
        if name in children:
            return unwrap(children[name])
    return model


def is_a(model: object, library: str, name: str) -> bool:
    # Asking a lazy library for a class would import it, and much else that the model never needed.
    is_named = any(kind.__name__ == name for kind in type(model).__mro__)
    return (
        is_named
        and library in sys.modules
        and isinstance(model, getattr(sys.modules[library], name))
    )
