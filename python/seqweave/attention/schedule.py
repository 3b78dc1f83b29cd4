"""The one schedule: a plan's steps run forward, and the same steps run in reverse for backward.

No autograd happens in here, so every rank issues its collectives in the plan's order.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqweave.attention import lossy_sums
from seqweave.attention.accumulators import GradientSlab, OutputSlab, select
from seqweave.attention.call import PlannedCall, Recipe
from seqweave.attention.coverage import UNCOVERED, coverages
from seqweave.attention.exchange import Exchange, output_routes, routes
from seqweave.attention.kernels.base import KernelResult
from seqweave.attention.local import LocalAttention
from seqweave.attention.masks import four_dimensional, tile_slice
from seqweave.attention.options import Inputs
from seqweave.attention.tracing import traced
from seqweave.plan.messages import Message
from seqweave.plan.steps import Attend, RankPlan, Refetch, Start, Wait
from seqweave.plan.tiles import Tile
from seqweave.tensors import at_least_fp32
from seqweave_ops.packing import Tensors, Transforms

NO_ADDS = False, False, False


class Saved(NamedTuple):
    """What backward needs, in the order of the steps that made it."""

    slabs: list[Tensors]  # those that are kept
    outputs: list[tuple[Tensor | None, Tensor | None]]  # if kept, and the log-sum-exps
    kernel_tensors: list[tuple[Tensor, ...]]
    originals: list[Tensor | None]  # the caller's q, k, v and output, if any is to be sent again
    kernel_memos: list[Any]
    lossy_sums: bool | int = False


def forward(
    call: PlannedCall, inputs: Inputs[Tensor, Tensor | None], transforms: Transforms
) -> tuple[Tensor, Saved]:
    (q, k, v, mask, sinks), recipe = inputs[:5], call.recipe
    plan, training = recipe.plan, any(recipe.needs_grad)
    route = routes(plan, recipe.dtype, recipe.wire_dtype)
    exchange, local = _exchange(call), LocalAttention(call, mask)
    slabs: dict[Message, Tensors] = {}
    saved = Saved([], [], [], [], [])
    batch, rows, heads, _ = q.shape
    output = q.new_empty((batch, rows, heads, plan.problem.widths[2]), dtype=recipe.dtype)
    keeps = plan.pipeline.keep
    unsaved = None if training and keeps else output  # The caller may write to it.
    covered = coverages(plan, "out")
    results = {
        m: OutputSlab(route[m], covered.get(m, UNCOVERED), recipe.device, unsaved)
        for m in plan.outbound
    }

    def attend(tile: Tile) -> None:
        wants_lse = training or tile.partial or sinks is not None
        result = local.forward(tile, *_operands(tile, slabs), wants_lse)
        results[tile.out.message].add(tile.out, tile.partial, result.out, result.lse)
        if training:
            saved.kernel_tensors.append(result.saved)
            saved.kernel_memos.append(result.memo)
        for message in {tile.q.message, tile.kv.message}:
            if plan.last_use[message] is tile:
                del slabs[message]

    def receive(message: Message) -> None:
        slabs[message] = exchange.receive_slab(route[message])
        if training and message not in plan.refetched:
            saved.slabs.append(slabs[message])

    def send_back(message: Message) -> None:
        out, lse = results.pop(message).finish(_of_heads(sinks, message, plan.rank))
        exchange.send_to_owners(route[message], (out, None, None))
        if training:
            saved.outputs.append((out if keeps else None, lse))

    for step in plan.steps:
        # Not `match`, whose class patterns cost a microsecond each.
        if type(step) is Attend:
            with traced("attend", str(step.tiles[0].out.message.slot.chunk)):
                for tile in step.tiles:
                    attend(tile)
        elif type(step) is Start and step.message.slot.inbound:
            exchange.send_to_workers(route[step.message], (q, k, v), transforms)
        elif type(step) is Start:
            send_back(step.message)
        elif type(step) is Wait and step.message.slot.inbound:
            receive(step.message)
        elif type(step) is Wait:
            exchange.receive_into(route[step.message], (output, None, None), NO_ADDS)
    if training and not keeps:
        saved.originals.extend((q, k, v, output.data))  # A `Watch` stands in for autograd's check.
    elif training and plan.refetched:
        saved.originals.extend((None, k, v, None))
    if training and local.may_lose_sums:
        lses = [lse for _, lse in saved.outputs if lse is not None]
        saved = saved._replace(lossy_sums=lossy_sums.look_for(lses))
    return output, saved


def backward(
    call: PlannedCall,
    saved: Saved,
    grad: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    transforms: Transforms,
) -> list[Tensor | None]:
    """The gradients of q and k as they were packed, and of v, the mask and the sinks."""
    recipe = call.recipe
    plan, needs = recipe.plan, recipe.needs_grad
    route = routes(plan, recipe.dtype, recipe.wire_dtype, recipe.returning_grads)
    exchange = _exchange(call)
    local = LocalAttention(call, mask, lossy_sums.were_found(saved.lossy_sums))
    kept = [message for message in plan.inbound if message not in plan.refetched]
    slabs = dict(zip(kept, saved.slabs, strict=True))
    outputs = dict(zip(plan.outbound, saved.outputs, strict=True))
    kernel_state = list(zip(saved.kernel_tensors, saved.kernel_memos, strict=True))
    of_q, of_kv = coverages(plan, "q"), coverages(plan, "kv")
    sums = {
        m: GradientSlab(route[m], of_q.get(m, UNCOVERED), of_kv.get(m, UNCOVERED), recipe.device)
        for m in plan.inbound
    }
    output_grads: dict[Message, Tensor] = {}
    shared = _sums_keys(plan)
    dq = _input_gradient(recipe, 0)
    dkv: list[Tensor | None] = []  # Made late: by then a worker's sums for its keys may be gone.
    dmask, dsinks = (
        torch.zeros(x.shape, dtype=at_least_fp32(x.dtype), device=x.device)
        if x is not None and need
        else None
        for x, need in zip((mask, sinks), (needs.attn_mask, needs.sinks), strict=True)
    )
    returning = {} if plan.pipeline.keep else output_routes(plan, recipe.dtype, recipe.wire_dtype)

    def send(message: Message) -> None:
        exchange.send_to_workers(route[message], (grad, None, None))
        if returning:
            exchange.send_to_workers(returning[message], (saved.originals[3], None, None))

    def receive(message: Message) -> None:
        dout = exchange.receive_slab(route[message])[0]
        if returning:
            out = exchange.receive_slab(returning[message])[0]
            outputs[message] = out, outputs[message][1]
        if dout is None:
            return
        output_grads[message] = dout
        if (total := _of_heads(dsinks, message, plan.rank)) is not None:
            (out, lse), logits = outputs[message], _of_heads(sinks, message, plan.rank)
            assert out is not None and lse is not None and logits is not None
            total -= ((logits - lse).exp() * (dout.to(lse.dtype) * out).sum(-1)).sum((0, 1))
        if message not in plan.first_use:  # Its rows see no key.
            del output_grads[message], outputs[message]

    def attend(tile: Tile) -> None:
        out, lse = outputs[tile.out.message]
        assert out is not None
        result = KernelResult(
            select(out, tile.out),
            None if lse is None else select(lse, tile.out),
            *kernel_state.pop(),
        )
        dout = select(output_grads[tile.out.message], tile.out)
        *grads, tile_dmask = local.backward(tile, dout, *_operands(tile, slabs), result)
        for index, region in enumerate((tile.q, tile.kv, tile.kv)):
            sums[region.message].add(index, region, grads[index])
        if dmask is not None and tile_dmask is not None:
            part = tile_slice(four_dimensional(dmask), tile)
            part += tile_dmask.sum_to_size(part.shape)
        if plan.first_use[tile.out.message] is tile:
            del output_grads[tile.out.message], outputs[tile.out.message]

    def key_gradients() -> list[Tensor | None]:
        if not dkv:
            dkv.extend((_input_gradient(recipe, 1), _input_gradient(recipe, 2)))
        return dkv

    def refetch(message: Message, arrives: bool) -> None:
        forward_route = routes(plan, recipe.dtype, recipe.wire_dtype)[message]
        if arrives:
            slabs[message] = exchange.receive_slab(forward_route)
        else:
            q, k, v, _ = saved.originals
            exchange.send_to_workers(forward_route, (q, k, v), transforms)

    for step in reversed(plan.steps):
        if type(step) is Attend:
            with traced("attend", f"grad {step.tiles[0].out.message.slot.chunk}"):
                for tile in reversed(step.tiles):
                    attend(tile)
        elif type(step) is Wait and not step.message.slot.inbound:
            send(step.message)
        elif type(step) is Start and not step.message.slot.inbound:
            receive(step.message)
        elif type(step) is Wait:
            del slabs[step.message]
            exchange.send_to_owners(route[step.message], sums.pop(step.message).finish())
        elif type(step) is Start:
            dk, dv = key_gradients() if step.message.has_keys else (None, None)
            exchange.receive_into(route[step.message], (dq, dk, dv), (False, shared, shared))
        elif type(step) is Refetch:
            refetch(*step)
    return [dq, *key_gradients(), dmask, dsinks]


def _exchange(call: PlannedCall) -> Exchange:
    # A kernel of the caller's might write to what it is given.
    return Exchange(call.group, call.recipe.device, not call.recipe.is_named_kernel)


def _operands(tile: Tile, slabs: dict[Message, Tensors]) -> tuple[Tensor, Tensor, Tensor]:
    q, (_, k, v) = slabs[tile.q.message][0], slabs[tile.kv.message]
    assert q is not None and k is not None and v is not None
    return select(q, tile.q), select(k, tile.kv), select(v, tile.kv)


def _of_heads(per_head: Tensor | None, message: Message, rank: int) -> Tensor | None:
    if per_head is None:
        return None
    heads = message.slabs[rank].q_heads
    return per_head[heads.start : heads.stop]


def _sums_keys(plan: RankPlan) -> bool:
    """Whether the gradients of k and v start from zero, since they do not arrive exactly once."""
    return plan.key_terms > 1 or plan.has_unread_keys


def _input_gradient(recipe: Recipe, index: int) -> Tensor | None:
    """Room for the gradient of q, k or v, zeroed only where unpacking will not overwrite it."""
    if not recipe.returning_grads[index]:
        return None
    plan, dtype = recipe.plan, recipe.input_dtypes[index]
    problem = plan.problem
    sharding, heads = (
        (problem.keys, problem.kv_heads) if index else (problem.queries, problem.heads)
    )
    rows = sharding.lead + sharding.sizes[plan.rank] + sharding.trail
    shape = problem.batch, rows, heads, problem.widths[index]
    if index and _sums_keys(plan):
        wide = at_least_fp32(dtype) if plan.key_terms > 2 else dtype
        return torch.zeros(shape, dtype=wide, device=recipe.device)
    grad = torch.empty(shape, dtype=dtype, device=recipe.device)
    # A rank's copy of the replicated rows feeds only its own heads.
    for start, length in (0, sharding.lead), (rows - sharding.trail, sharding.trail):
        if length:
            grad.narrow(1, start, length).zero_()
    return grad
