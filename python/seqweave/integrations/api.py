"""`parallelize` and `unparallelize`."""

import importlib
from functools import partial
from typing import Any, TypeVar

import torch

from seqweave.attention.options import KernelChoice
from seqweave.group import Group, resolve
from seqweave.integrations.common import Split
from seqweave.integrations.general.plan import Plan
from seqweave.integrations.guidance_mesh import GuidanceMesh, resolve_guidance
from seqweave.integrations.installed import Install, apply, is_a, split_of, unwrap
from seqweave.integrations.versions import TESTED, warn_if_untested
from seqweave.plan.problem import Pipeline

Model = TypeVar("Model")


def parallelize(
    model: Model,
    group: Group,
    *,
    kernel: KernelChoice = None,
    chunks: int | str | Pipeline = "auto",
    wire_dtype: torch.dtype | None = None,
    check: bool = True,
    plan: Plan | None = None,
    keep_attention: bool = True,
    skip_padding: bool = True,
) -> Model:
    """Split `model`'s sequence over `group`, in place, and return `model`.

    Every rank then passes the same whole inputs, and gets what one process would. Parameters and
    `state_dict` keys stay as they are. Average the gradients over the group, as DDP and FSDP do.
    A second call replaces the first, and a call that fails changes nothing.

    Args:
        model: a diffusers model or pipeline, a transformers language model, or any nn.Module.
            It may be wrapped by PEFT, DDP or torch.compile.
        group: the ranks that share the sequence. With None the model runs on one device. A
            pipeline also takes a 2-D DeviceMesh, guidance by sequence, and then runs its
            conditional and unconditional passes side by side.
        kernel, chunks, wire_dtype: as in `attention`.
        check: compare the ranks' inputs once per forward. That waits for the device, so turn it
            off to capture a CUDA graph.
        plan: hints on where to cut the tokens. No model needs one.
        keep_attention: a checkpointed layer also keeps its attention's output, so that attention
            runs once. False halves what each layer keeps, and runs attention again in backward.
        skip_padding: a language model leaves out the padding that has no label. With False it runs
            every token, for a caller that reads the padding's own outputs.
    """
    for library in TESTED:
        warn_if_untested(library)
    inner = unwrap(model)
    mesh = resolve_guidance(group) if _is_pipeline(inner) else None
    process_group = resolve(group) if mesh is None else mesh.whole
    if process_group is None:
        return unparallelize(model)
    split = Split(
        process_group,
        kernel=kernel,
        chunks=chunks,
        wire_dtype=wire_dtype,
        check=check,
        keep_attention=keep_attention,
        skip_padding=skip_padding,
    )
    apply(inner, split, _installer(inner, plan, mesh))
    return model


def unparallelize(model: Model) -> Model:
    """Undo `parallelize`, if it was called on `model`, and return `model`."""
    if split := split_of(model):
        split.undo()
    return model


def _installer(model: object, plan: Plan | None, mesh: GuidanceMesh | None) -> Install:
    if plan is None and is_a(model, "transformers", "PreTrainedModel"):
        return _integration("transformers").install
    if not (_is_pipeline(model) or isinstance(model, torch.nn.Module)):
        raise ValueError(
            f"parallelize does not know how to split a {type(model).__name__}. It takes an "
            "nn.Module or a diffusers pipeline: if this holds one, pass that"
        )
    return partial(_integration("diffusers").install, plan=plan, mesh=mesh)


def _is_pipeline(model: object) -> bool:
    return is_a(model, "diffusers", "DiffusionPipeline") or is_a(
        model, "diffusers.modular_pipelines.modular_pipeline", "ModularPipeline"
    )


def _integration(library: str) -> Any:
    return importlib.import_module(f"seqweave.integrations.{library}")
