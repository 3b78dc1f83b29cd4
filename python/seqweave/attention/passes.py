"""The schedule's two passes as eager autograd and the custom ops both run them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from seqweave.agreement import agree
from seqweave.attention import schedule
from seqweave.attention.call import Call
from seqweave.attention.options import Inputs
from seqweave.attention.schedule import Saved


def run_forward(
    call: Call, inputs: Inputs[Tensor, Tensor | None], seed: Tensor | None
) -> tuple[Tensor, Saved]:
    with (
        _without_autocast(call.device),
        nullcontext() if seed is None else _own_randomness(call, seed),
    ):
        return schedule.forward(call, inputs)


def run_backward(
    call: Call, saved: Saved, grad: Tensor, mask: Tensor | None, sinks: Tensor | None
) -> Inputs[Tensor | None, Tensor | None]:
    if call.group is not None and call.checks:
        agree(call.group, "attention backward", {"which forward call this is for": call.number})
    with _without_autocast(call.device):
        return schedule.backward(call, saved, grad, mask, sinks)


def _without_autocast(device: torch.device) -> Any:
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()


@contextmanager
def _own_randomness(call: Call, seed: Tensor) -> Iterator[None]:
    """Ranks draw different dropout masks, and leave the caller's generators in step."""
    on_gpu = call.device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("dropout_p cannot be captured: every replay would repeat one mask")
    with torch.random.fork_rng([call.device] if on_gpu else []):
        own_seed = int(seed) + call.plan.rank
        torch.default_generator.manual_seed(own_seed)
        if on_gpu:
            torch.cuda.default_generators[call.device.index].manual_seed(own_seed)
        yield


def flatten(saved: Saved) -> tuple[list[Tensor | None], Any]:
    """`saved` as its tensors, and the rest, which `unflatten` puts together again."""
    tensors: list[Tensor | None] = list(saved.slabs)
    tensors += [x for group in (*saved.outputs, *saved.kernel_tensors) for x in group]
    counts = [len(group) for group in saved.kernel_tensors]
    return tensors, (len(saved.slabs), len(saved.outputs), counts, saved.kernel_memos)


def unflatten(tensors: list[Any], structure: Any) -> Saved:
    slabs, outputs, counts, memos = structure
    rest = iter(tensors[slabs:])
    return Saved(
        tensors[:slabs],
        [(next(rest), next(rest)) for _ in range(outputs)],
        [tuple(next(rest) for _ in range(count)) for count in counts],
        memos,
    )


class AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, seed: Tensor | None, *tensors: Any) -> Tensor:
        inputs = Inputs(*tensors)
        output, saved = run_forward(call, inputs, seed)
        kept, ctx.structure = flatten(saved)
        ctx.call = call
        # The empty tensor makes even a rank with nothing to save rerun under checkpointing.
        ctx.save_for_backward(output.new_empty(0), inputs.attn_mask, inputs.sinks, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, mask, sinks, *kept = ctx.saved_tensors
        saved = unflatten(kept, ctx.structure)
        with torch.no_grad():
            grads = run_backward(ctx.call, saved, grad, mask, sinks)
        if torch.is_grad_enabled():
            anchor = grad.new_empty(0, requires_grad=True)
            return None, None, *(x if x is None else _Final.apply(anchor, x) for x in grads)
        return None, None, *grads


class _Final(torch.autograd.Function):
    """Refuses a second derivative. `once_differentiable` drops it if `grad` is constant."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, gradient: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("seqweave.attention has no second derivative")
