"""The two passes as opaque custom ops, for `torch.compile` and selective checkpointing.

Traced through, the pipeline would be rescheduled into a serial one.
"""

import pickle
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, fields
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave import compiling
from seqweave.attention.bundle import ALIGNMENT, bundle, unbundle
from seqweave.attention.call import Context, PlannedCall, Recipe
from seqweave.attention.kernels.base import INSTANCES, Kernel
from seqweave.attention.norm_rope import NormRope
from seqweave.attention.options import Inputs, Options
from seqweave.attention.passes import (
    final,
    flatten,
    read_by_backward,
    run_backward,
    run_forward,
    unflatten,
)
from seqweave.attention.trials import prepare_to_run
from seqweave.plan.orders import ZIGZAG, Order, flat_order, unflat_order
from seqweave.plan.problem import Pipeline
from seqweave.plan.steps import cached_plan
from seqweave.ranks.failures import guard
from seqweave.tensors import unless_dense

_PIPELINE_FIELDS = [field.name for field in fields(Pipeline)]


def fits_op(inputs: Inputs[Tensor, Tensor | None], options: Options) -> bool:
    """Whether the op can take these. If not, eager mode runs them or refuses them on all ranks."""

    def integers(values: Any, *others: type) -> bool:
        kinds = int, torch.SymInt, *others
        return isinstance(values, (list, tuple, range)) and all(
            isinstance(x, kinds) for x in values
        )

    number, absent = (int, float, torch.SymFloat), type(None)
    lengths = options.cu_seqlens, options.sizes, options.key_sizes
    transform = options.qk_transform
    return (
        all(isinstance(x, Tensor) and x.dim() == 4 for x in inputs[:3])
        and all(x is None or (not unless_dense(x) and x.device == inputs.q.device) for x in inputs)
        and all(isinstance(x, (Tensor, absent)) or integers(x) for x in lengths)
        and (options.window is None or integers(options.window, absent))
        and integers(options.replicated)
        and (isinstance(options.order, (Order, Tensor, absent)) or options.order == ZIGZAG)
        and (
            isinstance(options.blocks, (Tensor, absent))
            or (
                isinstance(options.blocks, (list, tuple))
                and all(integers(block) and len(block) in (4, 5) for block in options.blocks)
            )
        )
        and isinstance(options.scale, (*number, absent))
        and isinstance(options.softcap, (*number, absent))
        and isinstance(options.dropout_p, number)
        and isinstance(options.kernel, (str, Kernel, Tensor, absent))
        and isinstance(options.chunks, (str, int, Pipeline))
        and isinstance(options.wire_dtype, (torch.dtype, absent))
        and (
            transform is None
            or (isinstance(transform, NormRope) and isinstance(transform.eps, number))
        )
    )


def through_ops(
    inputs: Inputs[Tensor, Tensor | None],
    options: Options,
    context: Context,
    group: ProcessGroup | None,
    seed: Tensor | None,
) -> Tensor:
    chunks, kernel, order = options.chunks, options.kernel, options.order
    pipeline, transform = None, options.qk_transform or NormRope()
    if isinstance(chunks, Pipeline):
        pipeline = [float(getattr(chunks, name)) for name in _PIPELINE_FIELDS]
    lengths = options.cu_seqlens, options.sizes, options.key_sizes
    blocks, listed_blocks = options.blocks, None
    if blocks is not None and not isinstance(blocks, Tensor):
        listed_blocks = [n + 0 for block in blocks for n in (*block, False)[:5]]
    output: Tensor = torch.ops.seqweave.attention.default(
        *inputs,
        kernel if isinstance(kernel, Tensor) else None,
        seed,
        *[x if isinstance(x, Tensor) else None for x in lengths],
        *[None if x is None or isinstance(x, Tensor) else list(x) for x in lengths],
        blocks if isinstance(blocks, Tensor) else None,
        listed_blocks,
        order if isinstance(order, Tensor) else None,
        None if isinstance(order, Tensor) else flat_order(order),
        compiling.group_name(group),
        bool(options.is_causal),
        options.scale,
        options.dropout_p,
        options.softcap,
        None if options.window is None else [-1 if n is None else n for n in options.window],
        list(options.replicated),
        kernel if isinstance(kernel, str) else None,
        id(kernel) if isinstance(kernel, Kernel) else None,
        chunks if isinstance(chunks, str) else None,
        chunks if isinstance(chunks, int) else None,
        pipeline,
        options.wire_dtype,
        bool(options.check),
        transform.eps,
        bool(transform.interleaved),
        context.dtype,
        context.autocast,
        list(context.needs_grad),
    )[0]
    return output


@compiling.communicating_op("attention")
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    sinks: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    kernel_handle: Tensor | None,
    seed: Tensor | None,
    cu_seqlens: Tensor | None,
    sizes: Tensor | None,
    key_sizes: Tensor | None,
    cu_seqlens_list: Sequence[int] | None,
    sizes_list: Sequence[int] | None,
    key_sizes_list: Sequence[int] | None,
    blocks: Tensor | None,
    blocks_list: Sequence[int] | None,
    order: Tensor | None,
    order_list: Sequence[int] | None,
    group: str | None,
    is_causal: bool,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
    window: Sequence[int] | None,
    replicated: Sequence[int],
    kernel_name: str | None,
    kernel_id: int | None,
    chunks_name: str | None,
    chunks: int | None,
    pipeline: Sequence[float] | None,
    wire_dtype: torch.dtype | None,
    check: bool,
    eps: float,
    interleaved: bool,
    dtype: torch.dtype,
    autocast: bool,
    needs_grad: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = Inputs(q, k, v, attn_mask, sinks, q_weight, k_weight, cos, sin)
    kernel_id = kernel_id if kernel_handle is None else int(kernel_handle)
    kernel = kernel_name if kernel_id is None else INSTANCES[kernel_id]
    transforms = not (q_weight is None and k_weight is None and cos is None and sin is None)
    options = Options(
        is_causal=is_causal,
        scale=scale,
        dropout_p=dropout_p,
        softcap=softcap,
        window=window,
        cu_seqlens=cu_seqlens_list if cu_seqlens is None else cu_seqlens,
        replicated=replicated,
        kernel=kernel,
        chunks=_pipeline(pipeline) if pipeline else chunks_name or chunks or 0,
        wire_dtype=wire_dtype,
        sizes=sizes_list if sizes is None else sizes,
        key_sizes=key_sizes_list if key_sizes is None else key_sizes,
        check=check,
        qk_transform=NormRope(q_weight, k_weight, eps, cos, sin, interleaved)
        if transforms
        else None,
        order=unflat_order(order_list) if order is None else order,
        blocks=blocks
        if blocks_list is None
        else [blocks_list[at : at + 5] for at in range(0, len(blocks_list), 5)],
    )
    context = Context(dtype, autocast, Inputs(*needs_grad))
    peers = compiling.named_group(group)
    with guard(peers, "attention", check):
        call = prepare_to_run(inputs, options, context, peers)
        with _unrecorded():
            output, saved = run_forward(call, inputs, seed)
            if not any(needs_grad):
                return output, *_nothing_saved(q)
            tensors, structure = flatten(saved)
            state = _pickled(call.recipe), id(call.kernel), group, call.guarded, call.number
            return output, *bundle(tensors, (state, structure), q.device)


def _unrecorded() -> AbstractContextManager[None]:
    return torch.no_grad() if torch.is_grad_enabled() else nullcontext()


@lru_cache(maxsize=16)
def _pickled(recipe: Recipe) -> bytes:
    plan = recipe.plan
    return pickle.dumps(((plan.problem, plan.pipeline, plan.rank, plan.native), *recipe[1:]))


@lru_cache(maxsize=16)
def _unpickled(recipe: bytes) -> Recipe:
    plan, *rest = pickle.loads(recipe)
    return Recipe(cached_plan(*plan), *rest)


def _pipeline(values: Sequence[float]) -> Pipeline:
    return Pipeline(*(type(old)(new) for old, new in zip(astuple(Pipeline()), values, strict=True)))


def _nothing_saved(q: Tensor, sizes: Sequence[Any] = (0, 0)) -> tuple[Tensor, Tensor]:
    return q.new_empty(sizes[0], dtype=torch.uint8), q.new_empty(
        sizes[1], dtype=torch.uint8, device="cpu"
    )


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    dtype, _, needs_grad = arguments[-3:]
    out = q.new_empty(*q.shape[:-1], v.shape[-1], dtype=dtype)
    compiling.keep_order()
    if not any(needs_grad):
        return out, *_nothing_saved(q)
    if compiling.has_symbols(q):
        return out, *_nothing_saved(q, compiling.run_time_sizes(q, 2, least=ALIGNMENT))
    # For memory estimators: what an even division keeps, with its fp32 log-sum-exp.
    kept = sum(x.numel() for x in (q, k, v, out)) * dtype.itemsize + 4 * q.shape[:-1].numel()
    return out, *_nothing_saved(q, (kept, 0))


@compiling.communicating_op("attention_backward")
def _backward(
    grad: Tensor,
    data: Tensor,
    index: Tensor,
    inputs: Sequence[Tensor | None],
    kernel_handle: Tensor | None,
    templates: Sequence[Tensor],
) -> list[Tensor]:
    """The needed gradients. `templates` hold no memory, and give their shapes and dtypes."""
    tensors, (state, structure) = unbundle(data, index)
    recipe, kernel, name, *rest = state
    kernel = kernel if kernel_handle is None else int(kernel_handle)
    group = compiling.named_group(name)
    call = PlannedCall(_unpickled(recipe), INSTANCES[kernel], group, *rest)
    with _unrecorded(), guard(group, "attention backward", call.recipe.checks):
        grads = run_backward(call, unflatten(tensors, structure), grad, Inputs(*inputs))
        needed = (grad for grad in grads if grad is not None)
        return [grad.to(dtype=like.dtype) for grad, like in zip(needed, templates, strict=True)]


@_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [template.new_empty(template.shape[1:]) for template in arguments[-1]]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.needs_grad = Inputs(*inputs[: len(Inputs._fields)]), inputs[-1]
    ctx.kernels = list(INSTANCES.values())  # the caller may drop its own before backward
    ctx.others = len(inputs) - len(tensors)
    ctx.likes = [
        (x.shape, x.dtype) for x, need in zip(tensors, ctx.needs_grad, strict=True) if need
    ]
    handle = inputs[len(tensors)]
    ctx.save_for_backward(*output[1:], handle, *read_by_backward(tensors, Inputs(*ctx.needs_grad)))


def _differentiate(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    templates = [grad.new_empty(0, *shape, dtype=dtype) for shape, dtype in ctx.likes]
    data, index, handle, *inputs = ctx.saved_tensors
    with torch.no_grad():
        needed = _backward(grad, data, index, inputs, handle, templates)
    grads = iter(final(needed, [grad, *inputs]))
    return *(next(grads) if need else None for need in ctx.needs_grad), *[None] * ctx.others


_forward.register_autograd(_differentiate, setup_context=_remember)
