"""`NormRope`: the RMS norm and rotary embedding that attention applies as it packs q and k."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqweave.tensors import at_least_fp32
from seqweave_ops import norm_rope
from seqweave_ops.layout import FLOAT_DTYPES, Block, Layout
from seqweave_ops.norm_rope import Transform
from seqweave_ops.packing import pack


@dataclass(frozen=True, eq=False)
class NormRope:
    """An RMS norm of q and k, then a rotary embedding. Either part may be left out.

    Pass it to `attention` as `qk_transform`, or call it: `q, k = transform(q, k)`. It is checked
    where it is used, so that one rank's mistake becomes an error on all.

    Args:
        q_weight, k_weight: [D] for a norm of each head, [H * D] for one across a token's heads,
            None for no norm.
        eps: added to the mean square.
        cos, sin: [s, R/2] or [B, s, R/2], a row for each of this rank's rows of q and k. The first
            R <= D channels rotate. They get no gradient, and must not ask for one.
        interleaved: channel 2i pairs with 2i + 1; otherwise i pairs with i + R/2.
    """

    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    eps: float = 1e-6
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = True

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """[B, s, H, D] and [B, s, Hkv, D], transformed, contiguous and in their own dtypes."""
        check(self, q, k, torch.is_grad_enabled() and any(map(_trains, (self.cos, self.sin))))
        rest = self.eps, self.cos, self.sin, bool(self.interleaved)
        return _forward(q, self.q_weight, *rest), _forward(k, self.k_weight, *rest)


def check(spec: NormRope, q: Tensor, k: Tensor, tables_need_grad: bool) -> None:
    tensors = {"q": q, "k": k, "q_weight": spec.q_weight, "k_weight": spec.k_weight}
    for name, x in {**tensors, "cos": spec.cos, "sin": spec.sin}.items():
        if x is None and name not in ("q", "k"):
            continue
        if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES:
            got = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"{name} must be a tensor of one of {FLOAT_DTYPES}, got {got}")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")
    if not isinstance(spec.eps, (int, float)) or not spec.eps >= 0:
        raise ValueError(f"eps must be a number >= 0, got {spec.eps!r}")
    for name, x, weight in ("q", q, spec.q_weight), ("k", k, spec.k_weight):
        if x.dim() != 4:
            raise ValueError(f"{name} must be [B, s, heads, D], got {list(x.shape)}")
        heads, width = x.shape[2:]
        if weight is not None and weight.shape != (width,) and weight.shape != (heads * width,):
            raise ValueError(
                f"{name}_weight must be [{width}] for a norm of each head or [{heads * width}] for "
                f"one across heads, got {list(weight.shape)}"
            )
    if spec.cos is None and spec.sin is None:
        return
    if spec.cos is None or spec.sin is None or spec.cos.shape != spec.sin.shape:
        raise ValueError("cos and sin must be given together, in one shape")
    if tables_need_grad:
        raise ValueError(
            "NormRope gives cos and sin no gradient: detach them, or rotate q and k yourself"
        )
    if k.shape[:2] != q.shape[:2]:
        raise ValueError(f"{OWN_LENGTH}: q is {list(q.shape)} and k is {list(k.shape)}")
    (batch, rows), most, shape = q.shape[:2], min(q.shape[3], k.shape[3]) // 2, spec.cos.shape
    if (
        len(shape) not in (2, 3)
        or (len(shape) == 3 and shape[0] != 1 and shape[0] != batch)
        or shape[-2] != rows
        or not 0 < shape[-1] <= most
    ):
        raise ValueError(
            f"cos and sin must be [{rows}, R/2] or [{batch}, {rows}, R/2], a row for each of this "
            f"rank's rows and R/2 from 1 to {most}, got {list(shape)}"
        )


OWN_LENGTH = "cos and sin rotate q and k alike, so keys cannot have a length of their own"


def describe(spec: NormRope | None) -> str:
    """All that ranks must agree on, in words."""
    if spec is None:
        return "none"
    parts = [
        f"norm of {name} over {weight.numel()} channels with eps {float(spec.eps)}"
        for name, weight in (("q", spec.q_weight), ("k", spec.k_weight))
        if weight is not None
    ]
    if spec.cos is not None:
        pairing = "interleaved" if spec.interleaved else "half-split"
        parts.append(f"{pairing} rotation of {2 * spec.cos.shape[-1]} channels")
    return ", ".join(parts) or "none"


def transforms(
    weights: Sequence[Tensor | None],
    eps: float,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    dtype: torch.dtype,
) -> list[Transform | None]:
    """For a tensor of that dtype under each weight: what the kernels apply, or None for nothing."""
    if cos is not None and sin is not None:
        cos, sin = _table(cos, dtype), _table(sin, dtype)
    rest = float(eps), cos, sin, interleaved
    return [
        None
        if weight is None and cos is None
        else Transform(weight if weight is None else weight.contiguous(), *rest)
        for weight in weights
    ]


def _table(table: Tensor, dtype: torch.dtype) -> Tensor:
    if table.dtype is not (wide := at_least_fp32(dtype)):
        table = table.to(wide, memory_format=torch.contiguous_format)
    return (table if table.dim() == 3 else table.unsqueeze(0)).contiguous()


def _trains(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


@torch.library.custom_op("seqweave::norm_rope", mutates_args=())
def _forward(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
) -> Tensor:
    """A pack of one block. Buffers are token-major, so the samples go in end to end."""
    batch, rows, heads, width = x.shape
    cos, sin = (t if t is None else t.expand(batch, rows, -1).flatten(0, 1) for t in (cos, sin))
    (transform,) = transforms([weight], eps, cos, sin, interleaved, x.dtype)
    joined = x.flatten(0, 1)[None]
    transform = transform and norm_rope.with_statistics(transform, joined)
    layout = Layout([Block(range(batch * rows), range(heads), range(0))], 1, (width, 0, 0), x.dtype)
    # Detached, the result is no view in autograd's eyes, and may be changed in place.
    return pack(layout, (joined, None, None), (transform, None, None)).view(x.shape).detach()


@_forward.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("seqweave::norm_rope_backward", mutates_args=())
def _backward(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    interleaved: bool,
    weight_grad: bool,
) -> list[Tensor]:
    (transform,) = transforms([weight], eps, cos, sin, interleaved, grad.dtype)
    if transform is None:
        return [grad.clone(memory_format=torch.contiguous_format)]
    grads = norm_rope.backward(transform, grad, x, grad.dtype, weight_grad)
    return [gradient for gradient in grads if gradient is not None]


@_backward.register_fake
def _(grad: Tensor, x: Tensor | None, weight: Any, *arguments: Any) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in ([grad, weight] if arguments[-1] else [grad])]


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, weight, ctx.eps, cos, sin, ctx.interleaved = inputs
    ctx.save_for_backward(None if weight is None else x, weight, cos, sin)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight_grad = ctx.needs_input_grad[1]
    grads = _backward(grad, *ctx.saved_tensors, ctx.eps, ctx.interleaved, weight_grad)
    return grads[0], grads[1] if weight_grad else None, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_remember)
