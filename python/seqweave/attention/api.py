"""`attention` and `explain`.

Shapes: B batch, S all tokens, s this rank's tokens, H query heads, Hkv key/value heads,
D and Dv head widths.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.attention.call import Context, prepare
from seqweave.attention.explanation import Explanation
from seqweave.attention.flex.kernel import flex_for
from seqweave.attention.kept import THREAD, attend_once
from seqweave.attention.norm_rope import NormRope
from seqweave.attention.ops import fits_op, through_ops
from seqweave.attention.options import (
    Blocks,
    Inputs,
    Integers,
    KernelChoice,
    Options,
    compute_dtype,
)
from seqweave.attention.passes import attend, dropout_seed
from seqweave.attention.races import on_fastest_kernel
from seqweave.attention.trials import prepare_to_run
from seqweave.compiling import between_graphs, is_watched
from seqweave.group import Group, resolve
from seqweave.plan.orders import OrderChoice
from seqweave.plan.problem import Pipeline
from seqweave.ranks.failures import guard

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_NO_GRADS = Inputs(*[False] * len(Inputs._fields))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    window: Sequence[int | None] | None = None,
    cu_seqlens: Integers | None = None,
    blocks: Blocks | None = None,
    block_mask: "BlockMask | None" = None,
    score_mod: Callable[..., Tensor] | None = None,
    replicated: Sequence[int] = (0, 0),
    order: OrderChoice | Tensor = None,
    sinks: Tensor | None = None,
    qk_transform: NormRope | None = None,
    kernel: KernelChoice = None,
    chunks: int | str | Pipeline = "auto",
    wire_dtype: torch.dtype | None = None,
    sizes: Integers | None = None,
    key_sizes: Integers | None = None,
    check: bool = True,
) -> Tensor:
    """This rank's rows of the attention over all ranks' tokens.

    Args:
        q, k, v: [B, s, H, D], [B, s, Hkv, D] and [B, s, Hkv, Dv], with any strides. s may differ
            between ranks, and between q and k.
        group: the ranks that share the sequence, or None for one device.
        attn_mask, is_causal, scale, dropout_p: as in SDPA, over all S tokens and H heads.
        softcap: scaled scores become `softcap * tanh(scores / softcap)`, before the mask.
        window: (left, right) keys seen on each side of a query; None leaves a side open.
        cu_seqlens: the boundaries of packed documents among all S tokens, with B == 1.
        blocks: MaskBlocks, or an [n, 4 or 5] CPU tensor. Rows see only the keys of their blocks.
        block_mask, score_mod: as in FlexAttention, over all S tokens and H heads.
        replicated: how many leading and trailing tokens of q, k and v every rank holds.
        order: which tokens each rank holds: "zigzag", an Order, or None for one run of them each,
            in rank order. Here it may also be a CPU tensor of an Order's lengths and owners, as two
            rows, so that one compiled graph serves every order.
        sinks: [H] logits that join each softmax's denominator.
        qk_transform: a norm and rotation of q and k, applied as they are packed.
        kernel: the local attention: "sdpa", "flex", "flash2", "flash3", "flash4", "sage", a Kernel,
            or a callable f(q, k, v). By default, the fastest on this device.
        chunks: "auto" for the best division and pipeline, a Pipeline to fix them, or a count
            of chunks of heads (1 is the serial exchange).
        wire_dtype: a narrower dtype in transit: bfloat16, float16 or float8_e4m3fn.
        sizes, key_sizes: every rank's count of sharded queries and keys, if known.
        check: compare the ranks' arguments first. Without it, lengths come from `sizes`, or are
            taken as equal.

    Returns:
        [B, s, H, Dv].

    Raises:
        ValueError: on every rank, if any rank's arguments are bad or the ranks disagree.
        PeerError: if another rank fails, which raises its own exception.
    """
    inputs = Inputs(q, k, v, attn_mask, sinks, *_tensors_of(qk_transform))
    options = Options(
        is_causal,
        scale,
        dropout_p,
        window,
        cu_seqlens,
        replicated,
        kernel,
        chunks,
        wire_dtype,
        sizes,
        key_sizes,
        check,
        qk_transform,
        order,
        blocks,
        softcap,
    )
    if block_mask is not None or score_mod is not None:
        return _with_flex(inputs, options, resolve(group), block_mask, score_mod)
    return _run(inputs, options, resolve(group))


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group,
    *,
    attn_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    block_mask: "BlockMask | None" = None,
    score_mod: Callable[..., Tensor] | None = None,
    **keywords: Any,
) -> Explanation:
    """The plan that `attention` would follow with the same arguments. Every rank must call it."""
    peers = resolve(group)
    with guard(peers, "explain", keywords.get("check", True)):
        options = Options(**keywords)
        if block_mask is not None or score_mod is not None:
            options = _on_flex(options, q, block_mask, score_mod)
        inputs = Inputs(q, k, v, attn_mask, sinks, *_tensors_of(options.qk_transform))
        call, race = on_fastest_kernel(prepare(inputs, options, _context(inputs), peers, "explain"))
        return Explanation.of(call, options, race)


def _tensors_of(transform: NormRope | None) -> tuple[Tensor | None, ...]:
    if not isinstance(transform, NormRope):  # anything but None is reported later, to all ranks
        return None, None, None, None
    return transform.q_weight, transform.k_weight, transform.cos, transform.sin


def _run(
    inputs: Inputs[Tensor, Tensor | None], options: Options, group: ProcessGroup | None
) -> Tensor:
    return (_as_op if is_watched() and fits_op(inputs, options) else _eager)(inputs, options, group)


@between_graphs
def _with_flex(
    inputs: Inputs[Tensor, Tensor | None], options: Options, group: ProcessGroup | None, *given: Any
) -> Tensor:
    return _run(inputs, _on_flex(options, inputs.q, *given), group)


def _on_flex(options: Options, q: Tensor, block_mask: Any, score_mod: Any) -> Options:
    try:
        return options._replace(kernel=flex_for(block_mask, score_mod, options.kernel, q))
    except Exception as error:
        return options._replace(kernel=error)


@between_graphs
def _eager(
    inputs: Inputs[Tensor, Tensor | None], options: Options, group: ProcessGroup | None
) -> Tensor:
    with guard(group, "attention", options.check):
        context = _context(inputs)
        if THREAD.runs and (output := attend_once(inputs, options, context, group)) is not None:
            return output
        call = prepare_to_run(inputs, options, context, group)
        return attend(call, dropout_seed(call.recipe.dropout_p), inputs)


def _as_op(
    inputs: Inputs[Tensor, Tensor | None], options: Options, group: ProcessGroup | None
) -> Tensor:
    return through_ops(inputs, options, _context(inputs), group, dropout_seed(options.dropout_p))


def _context(inputs: Inputs[Tensor, Tensor | None]) -> Context:
    q, needs_grad = inputs.q, _NO_GRADS
    if torch.is_grad_enabled():
        needs_grad = Inputs(*[isinstance(x, Tensor) and x.requires_grad for x in inputs])
    if not isinstance(q, Tensor):  # reported later, to all ranks
        return Context(torch.float32, False, needs_grad)
    autocast = torch.is_autocast_enabled(q.device.type)
    return Context(compute_dtype(q) if autocast else q.dtype, autocast, needs_grad)
