"""The schedule's two passes as eager autograd and the custom ops both run them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from seqweave.attention import schedule
from seqweave.attention.call import PlannedCall, Recipe
from seqweave.attention.contests import contests_of
from seqweave.attention.kernels.plain import PlainKernel
from seqweave.attention.norm_rope import transforms
from seqweave.attention.options import Inputs
from seqweave.attention.schedule import Saved
from seqweave.attention.tracing import traced
from seqweave.attention.watch import Watch, on_any_rank
from seqweave.randomness import is_capturing, rank_stream, seeded_stream
from seqweave.ranks.agreement import agree
from seqweave.ranks.failures import guard, guard_this_backward
from seqweave.torch_private import has_dual_level, under_functorch
from seqweave_ops import norm_rope
from seqweave_ops.norm_rope import Transform
from seqweave_ops.packing import AS_THEY_ARE, Transforms

SomeInputs = Inputs[Any, Tensor | None]
_AS_IT_IS = nullcontext()


def run_forward(
    call: PlannedCall, inputs: Inputs[Tensor, Tensor | None], seed: Tensor | None
) -> tuple[Tensor, Saved]:
    with _without_autocast(call.recipe.device), _own_randomness(call, seed):
        ready = _ready(_transforms(call.recipe, inputs), inputs.q, inputs.k)
        return schedule.forward(call, inputs, ready)


def read_by_backward(inputs: SomeInputs, needs_grad: Inputs[bool, bool]) -> SomeInputs:
    """The inputs to save. Only a norm's backward reads q or k as it was given."""
    q_is_read = inputs.q_weight is not None and (needs_grad.q or needs_grad.q_weight)
    k_is_read = inputs.k_weight is not None and (needs_grad.k or needs_grad.k_weight)
    return Inputs(
        inputs.q if q_is_read else None, inputs.k if k_is_read else None, None, *inputs[3:]
    )


def run_backward(
    call: PlannedCall,
    saved: Saved,
    grad: Tensor,
    inputs: SomeInputs,
    watch: Watch | None = None,
    seed: Tensor | None = None,
) -> list[Tensor | None]:
    """A gradient for each input that needs one, and None for the others.

    Where the saved output is the caller's own, `watch` is on it, and `seed` is forward's.
    """
    recipe = call.recipe
    if call.group is not None and recipe.checks:
        agree(call.group, "attention backward", {"which forward call this is for": call.number})
    elif call.group is not None and call.guarded:
        guard_this_backward(call.group)
    if call.group is not None and recipe.shape:
        contests_of(call.group).note_backward(recipe.shape)
    if watch is not None and on_any_rank(call.group, watch.saw_a_write()):
        qkv = saved.originals[:3]
        output, _ = run_forward(call, Inputs._make((*qkv, *inputs[3:])), seed)
        saved = saved._replace(originals=[*qkv, output])
    with _without_autocast(recipe.device):
        both = _transforms(recipe, inputs)
        ready = _ready(both, *saved.originals[:2]) if saved.originals else AS_THEY_ARE
        grads = schedule.backward(call, saved, grad, inputs.attn_mask, inputs.sinks, ready)
        weight_grads: list[Tensor | None] = [None, None]
        trains_weight = recipe.needs_grad.q_weight, recipe.needs_grad.k_weight
        for i, transform in enumerate(both):
            if transform is not None and (packed := grads[i]) is not None:
                with traced("transform", f"grad {'qk'[i]}"):
                    dx, weight_grads[i] = norm_rope.backward(
                        transform, packed, inputs[i], recipe.input_dtypes[i], trains_weight[i]
                    )
                grads[i] = dx if recipe.needs_grad[i] else None
    return [*grads, *weight_grads, None, None]


def _transforms(recipe: Recipe, inputs: SomeInputs) -> list[Transform | None]:
    q_weight, k_weight, cos, sin = inputs[5:]
    if q_weight is None and k_weight is None and cos is None:
        return [None, None]
    return transforms((q_weight, k_weight), recipe.eps, cos, sin, recipe.interleaved, recipe.dtype)


def _ready(both: list[Transform | None], q: Tensor | None, k: Tensor | None) -> Transforms:
    return _measured(both[0], q, "q"), _measured(both[1], k, "k"), None


def _measured(transform: Transform | None, x: Tensor | None, name: str) -> Transform | None:
    if x is None:
        return None
    if transform is None or not transform.spans_heads(x.shape[3]):
        return transform
    with traced("statistics", name):
        return norm_rope.with_statistics(transform, x)


def _without_autocast(device: torch.device) -> Any:
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else _AS_IT_IS


def dropout_seed(dropout_p: float) -> Tensor | None:
    return torch.randint(2**62, (), device="cpu") if dropout_p else None


def _own_randomness(call: PlannedCall, seed: Tensor | None) -> AbstractContextManager[None]:
    """Ranks draw different dropout masks, and leave the caller's generators in step."""
    plan = call.recipe.plan
    if seed is not None:
        if is_capturing():
            raise RuntimeError("dropout_p cannot be captured: every replay would repeat one mask")
        return _unseen(seeded_stream(int(seed) + plan.rank))
    if call.group is None or type(call.kernel) is not PlainKernel:
        return _AS_IT_IS
    # A rank with no head cannot know whether the callable draws.
    has_idle_rank = plan.problem.heads < plan.problem.ranks and not is_capturing()
    return rank_stream(plan.rank, always_advance=has_idle_rank)


@contextmanager
def _unseen(stream: AbstractContextManager[None]) -> Iterator[None]:
    """The seed was the call's one draw, and selective checkpointing reruns only that."""
    with torch.random.fork_rng(devices=[]), stream:
        yield


def flatten(saved: Saved) -> tuple[list[Tensor | None], Any]:
    """`saved` as its tensors, and the rest, which `unflatten` puts together again."""
    groups = *saved.slabs, *saved.outputs, *saved.kernel_tensors, saved.originals
    counts = [len(group) for group in saved.kernel_tensors]
    structure = len(saved.slabs), len(saved.outputs), counts, *saved[4:]
    return [x for group in groups for x in group], structure


def unflatten(tensors: list[Any], structure: Any) -> Saved:
    slabs, outputs, counts, *plain = structure
    rest = iter(tensors)
    return Saved(
        [(next(rest), next(rest), next(rest)) for _ in range(slabs)],
        [(next(rest), next(rest)) for _ in range(outputs)],
        [tuple(next(rest) for _ in range(count)) for count in counts],
        list(rest),
        *plain,
    )


def attend(
    call: PlannedCall,
    seed: Tensor | None,
    inputs: Inputs[Tensor, Tensor | None],
    done: tuple[Tensor, Saved] | None = None,
) -> Tensor:
    """The output, with its backward. `done` is the result of a forward that has run already."""
    is_transformed = has_dual_level() or under_functorch()
    if torch.is_grad_enabled() or is_transformed:
        return cast(Tensor, _Attention.apply((call, seed), done, *inputs)[0])
    return (done or run_forward(call, inputs, seed))[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        seeded: tuple[PlannedCall, Tensor | None],
        done: tuple[Tensor, Saved] | None,
        *tensors: Any,
    ) -> tuple[Tensor, Tensor]:
        (call, seed), inputs = seeded, Inputs(*tensors)
        output, saved = done or run_forward(call, inputs, seed)
        ctx.if_written = () if call.recipe.plan.pipeline.keep else (Watch(output), seed)
        kept, ctx.structure = flatten(saved)
        ctx.call = call
        # The empty tensor makes even a rank with nothing to save rerun under checkpointing.
        anchor = output.new_empty(0)
        ctx.save_for_backward(anchor, *read_by_backward(inputs, call.recipe.needs_grad), *kept)
        return output, anchor

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        call, count = ctx.call, len(Inputs._fields)
        with guard(call.group, "attention backward", call.recipe.checks):
            anchor, *kept = ctx.saved_tensors  # which may rerun a checkpointed forward
            inputs, saved = Inputs(*kept[:count]), unflatten(kept[count:], ctx.structure)
            with torch.no_grad():
                grads = run_backward(call, saved, grad, inputs, *ctx.if_written)
        return None, None, *final(grads, [anchor, grad])


def final(grads: Sequence[Tensor | None], sources: Sequence[Any]) -> Sequence[Tensor | None]:
    """Under create_graph=True, gradients that raise when they are differentiated again.

    `autograd.grad` runs only what leads to its inputs, so these lead to `sources`.
    """
    if not torch.is_grad_enabled():
        return grads
    sources = [torch.empty(0, requires_grad=True), *sources]
    return [x if x is None else _Final.apply(x, *sources) for x in grads]


class _Final(torch.autograd.Function):
    """Refuses a second derivative. `once_differentiable` drops it if `grad` is constant."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Any) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("seqweave.attention has no second derivative")
