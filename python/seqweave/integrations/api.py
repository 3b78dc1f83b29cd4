"""`parallelize` and `unparallelize`."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from seqweave.attention.options import KernelChoice
from seqweave.group import Group, resolve
from seqweave.integrations.common import Split
from seqweave.plan.problem import Pipeline

if TYPE_CHECKING:
    from seqweave.integrations.diffusers import Plan

Model = TypeVar("Model")
Install = Callable[[Any, Split], object]

_RECORD = "_seqweave"  # on a parallelized model: its Split, and what installed it


def parallelize(
    model: Model,
    group: Group,
    *,
    kernel: KernelChoice = None,
    chunks: int | str | Pipeline = "auto",
    wire_dtype: torch.dtype | None = None,
    check: bool = True,
    plan: "Plan | None" = None,
) -> Model:
    """Split `model`'s sequence over `group`, in place, and return `model`.

    Every rank then passes the same whole inputs, and gets what one process would. Parameters and
    `state_dict` keys stay as they are. Average the gradients over the group, as DDP and FSDP do.
    A second call replaces the first, and a call that fails changes nothing.

    Args:
        model: a diffusers transformer, video VAE or pipeline, or a transformers language model.
            It may be wrapped by PEFT, DDP or torch.compile.
        group: the ranks that share the sequence. With None the model runs on one device.
        kernel, chunks, wire_dtype: as in `attention`.
        check: compare the ranks' inputs once per forward. That waits for the device, so turn it
            off to capture a CUDA graph.
        plan: where to split a transformer that seqweave does not know.
    """
    process_group = resolve(group)
    if process_group is None:
        return unparallelize(model)
    inner = unwrap(model)
    split = Split(process_group, kernel=kernel, chunks=chunks, wire_dtype=wire_dtype, check=check)
    apply(inner, split, _installer(inner, plan))
    return model


def unparallelize(model: Model) -> Model:
    """Undo `parallelize`, if it was called on `model`, and return `model`."""
    if record := getattr(unwrap(model), "__dict__", {}).get(_RECORD):
        record[0].undo()
    return model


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

    unparallelize(model)
    try:
        split.set_attribute(model, _RECORD, (split, install))
        install(model, split)
    except BaseException:
        revert()
        raise
    return revert


def unwrap(model: Any) -> Any:
    """The model inside any PEFT, DDP, checkpointing and torch.compile wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel) or _is_a(
        model, "torch.distributed.fsdp", "FullyShardedDataParallel"
    ):
        return unwrap(model.module)
    if _is_a(model, "peft", "PeftModel"):
        return unwrap(model.get_base_model())
    children = model._modules if isinstance(model, nn.Module) else {}
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):
        if name in children:
            return unwrap(children[name])
    return model


def _installer(model: object, plan: "Plan | None") -> Install:
    if plan is not None:
        return partial(_integration("diffusers").install, plan=plan)
    if _is_a(model, "diffusers", "ModelMixin") or _is_a(model, "diffusers", "DiffusionPipeline"):
        return _integration("diffusers").install
    if _is_a(model, "transformers", "PreTrainedModel"):
        return _integration("transformers").install
    raise ValueError(
        f"parallelize does not know how to split a {type(model).__name__}. It takes diffusers "
        "models and pipelines, and transformers language models: if this holds one, pass that. "
        "For a model of your own, pass plan= (see docs/diffusers.md), or call sw.shard, "
        "sw.attention and sw.all_gather in its forward"
    )


def _integration(library: str) -> Any:
    return importlib.import_module(f"seqweave.integrations.{library}")


def _is_a(model: object, library: str, name: str) -> bool:
    # A library that was never imported has made no model.
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))
