"""Rules for matrix products and for attention."""

from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqweave.attention.api import attention
from seqweave.attention.kernels.base import Kernel
from seqweave.compiling import unseen_sizes
from seqweave.sharded import runs
from seqweave.sharded.names import name_of
from seqweave.sharded.proxy import Sharded
from seqweave.sharded.ranks import Cut, SequenceGroup, once, own, summed, will_check
from seqweave.sharded.recipes import step
from seqweave.sharded.runs import EVERY, Runs
from seqweave.sharded.tensor import fitted, operand, placed, rule, whole
from seqweave.tensors import at_least_fp32
from seqweave.torch_private import break_graph, is_tracing

_BATCH = "0123456789"  # labels for dimensions that have no letter
_SCALES = {"alpha", "beta"}


def _contracted(
    run: Any, operands: Sequence[Tensor], labels: Sequence[str], out: str, sums: bool = True
) -> Any:
    """`run` on the rows that go with the first sharded operand's. Sums over them are shared."""
    pairs = zip(operands, labels, strict=True)
    cuts = [(x.cut, names[x.cut.dim]) for x, names in pairs if isinstance(x, Sharded)]
    cut, label = cuts[0]
    dims = [names.find(label) for names in labels]
    lengths = [x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim >= 0]
    if runs.total(cut.runs) == 1 or any([names.count(label) > 1 for names in labels]):
        return NotImplemented
    if label not in out and (not sums or len(lengths) < 2 or 1 in lengths):
        return NotImplemented
    rows = [fitted(x, dim, cut) for x, dim in zip(operands, dims, strict=True)]
    if label in out:
        return placed(step(run, *rows), cut, out.index(label))
    rows = [x if dim < 0 else once(x, dim, cut)[0] for x, dim in zip(rows, dims, strict=True)]
    term = run(*[x if d < 0 else x.narrow(d, 0, 0) for x, d in zip(rows, dims, strict=True)])
    if term.dtype == torch.float16:  # One rank's part may overflow where the sum does not.
        with torch.autocast(term.device.type, enabled=False):
            wide = run(*[x.half().float() for x in rows])
    else:
        wide = run(*rows).to(at_least_fp32(term.dtype) if term.is_floating_point() else term.dtype)
    return summed(wide, cut.ranks).to(term.dtype)


@rule("matmul __matmul__ bmm mm")
def _matmul(func: Any, a: Tensor, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return NotImplemented
    counts = [x.ndim - 2 for x in (a, args[0])]
    if min(counts) < 0:
        return NotImplemented
    left, right, out = [_BATCH[len(_BATCH) - count :] for count in (*counts, max(counts))]
    return _contracted(func, (a, args[0]), (left + "ik", right + "kj"), out + "ij")


@rule("__rmatmul__")
def _reflected(func: Any, b: Tensor, a: Any) -> Any:
    return torch.matmul(a, b) if isinstance(a, Tensor) else NotImplemented


@rule("addmm baddbmm")
def _with_bias(func: Any, bias: Tensor, *factors: Tensor, **scales: Any) -> Any:
    ndim = 2 if name_of(func)[0] == "addmm" else 3
    if [x.ndim for x in factors] != [ndim, ndim] or bias.ndim > ndim or scales.keys() - _SCALES:
        return NotImplemented
    left, right, out = (names[3 - ndim :] for names in ("bik", "bkj", "bij"))
    labels = out[ndim - bias.ndim :], left, right
    return _contracted(partial(func, **scales), (bias, *factors), labels, out, sums=False)


@rule("einsum")
def _einsum(func: Any, equation: Any, *args: Any) -> Any:
    operands = args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args
    if not isinstance(equation, str) or "->" not in equation:
        return NotImplemented
    inputs, out = equation.replace(" ", "").split("->")
    labels, longest = [], ""
    for names, x in zip(inputs.split(","), operands, strict=True):
        dots = _BATCH[len(_BATCH) - (x.ndim - len(names.replace("...", ""))) :]
        labels.append(names.replace("...", dots))
        longest = dots if len(dots) > len(longest) else longest
    return _contracted(lambda *x: func(equation, *x), operands, labels, out.replace("...", longest))


def _body_of(function: Any) -> Any:
    """One of torch's Python functions, less its call of `__torch_function__`."""
    names = {**function.__globals__, "has_torch_function": lambda _: False, "__name__": __name__}
    return FunctionType(function.__code__.replace(), names, None, function.__defaults__)


_heads_body = _body_of(F.multi_head_attention_forward)


@rule("multi_head_attention_forward")
def _heads(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _heads_body(*args, **kwargs)


@rule("scaled_dot_product_attention")
def _sdpa(func: Any, *args: Any, **kwargs: Any) -> Any:
    return attend(*args, **kwargs)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **options: Any,
) -> Any:
    """As SDPA, or NotImplemented. `options` are `sw.attention`'s, for when keys are exchanged."""
    q, k, v = query, key, value
    shapes = [x.shape for x in (q, k, v)]
    cuts = [x.cut for x in (q, k, v) if isinstance(x, Sharded)]
    ndim = len(shapes[0])
    if not cuts or any([len(shape) != ndim for shape in shapes]) or cuts[0].dim == ndim - 1:
        return NotImplemented
    cut = cuts[0]
    is_by_tokens = cut.dim == ndim - 2
    are_keys_whole = not isinstance(k, Sharded) and not isinstance(v, Sharded)
    if not dropout_p and (not is_by_tokens or (are_keys_whole and not is_causal)):
        if not is_by_tokens and any([shape[cut.dim] != shapes[0][cut.dim] for shape in shapes]):
            return NotImplemented
        k, v = [fitted(x, -1 if is_by_tokens else cut.dim, cut) for x in (k, v)]
        if attn_mask is not None:
            attn_mask = fitted(attn_mask, attn_mask.ndim - ndim + cut.dim, cut)
        q = fitted(q, cut.dim, cut)
        if cut.dim == ndim - 3 and q.shape[-3] == 0:  # torch 2.11's kernel divides by the heads.
            out = q @ k.mT @ v
        else:
            arguments = q, k, v, attn_mask, 0.0, is_causal
            out = step(
                F.scaled_dot_product_attention, *arguments, scale=scale, enable_gqa=enable_gqa
            )
        if attn_mask is not None and attn_mask.requires_grad and out.numel() == 0:
            out = out + attn_mask.sum().to(out.dtype)  # Else this rank would skip its backward.
        return placed(out, cut)
    is_usual = (
        ndim in (3, 4) and shapes[0][:-3] == shapes[1][:-3] and shapes[1][:-1] == shapes[2][:-1]
    )
    if not is_by_tokens or not is_usual or shapes[0][-3] % shapes[1][-3] != 0:
        return NotImplemented
    rows, keys = _tokens_cut(q, None, cut), _tokens_cut(k, v, cut)
    if rows is None or keys is None:
        return NotImplemented
    options = {**options, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    out = _exchanged(q, k, v, attn_mask, rows, keys, options)
    return out if isinstance(q, Sharded) or out is NotImplemented else whole(out)


def _tokens_cut(x: Tensor, other: Tensor | None, cut: Cut) -> Cut | None:
    """The cut along the tokens that `x` or `other` has, or else that `x` can be given."""
    for tensor in x, other:
        if isinstance(tensor, Sharded) and tensor.cut.dim == cut.dim:
            return tensor.cut
    length, ranks = x.shape[cut.dim], cut.ranks
    if length == runs.total(cut.runs):
        return cut
    return Cut(cut.dim, runs.even(length, ranks.size), ranks) if length >= ranks.size else None


def _exchanged(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, rows: Cut, keys: Cut, options: dict[str, Any]
) -> Any:
    dim, ranks = rows.dim, rows.ranks
    lead, trail = [
        length if owner == EVERY else 0 for length, owner in (rows.runs[0], rows.runs[-1])
    ]
    middle = rows.runs[
        1 if rows.runs[0][1] == EVERY else 0 : -1 if rows.runs[-1][1] == EVERY else None
    ]
    is_in_order = runs.are_equal(rows.runs, keys.runs) and runs.is_simple(middle, ranks.size)
    has_copies = runs.has_copies(rows.runs)
    if not is_in_order and (options["is_causal"] or (options["dropout_p"] and has_copies)):
        return NotImplemented
    q, k, v = fitted(q, dim, rows), fitted(k, dim, keys), fitted(v, dim, keys)
    mask = operand(mask, ranks)
    if is_in_order:
        options = {
            **options,
            "sizes": [length for length, _ in middle],
            "replicated": (lead, trail),
        }
    else:  # Only a mask knows the tokens' order, so it is put in the ranks'.
        (k, key_runs), v = once(k, dim, keys), once(v, dim, keys)[0]
        mask = _by_rank(_by_rank(mask, -2, rows.runs, ranks.size), -1, key_runs, ranks.size)
        for name, held in ("sizes", rows.runs), ("key_sizes", key_runs):
            options = {**options, name: [runs.held(held, rank) for rank in range(ranks.size)]}
    chosen = {name: x for name, x in ranks.options.items() if x is not None}
    return placed(step(_heads_first, q, k, v, mask, ranks, options | chosen), rows)


def _heads_first(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, ranks: SequenceGroup, options: dict[str, Any]
) -> Tensor:
    if q.dim() == 3:
        return _heads_first(q[None], k[None], v[None], mask, ranks, options)[0]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return attention_among(ranks, q, k, v, attn_mask=mask, **options).transpose(1, 2)


def attention_among(
    ranks: SequenceGroup, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    """`sw.attention` on plain rows, for a rule."""
    if not is_tracing():
        return attention(q, k, v, ranks.group, check=will_check(ranks), **options)
    if not isinstance(options.get("kernel"), str | Kernel | None):  # No graph can hold a callable.
        break_graph("attention with a callable kernel")
    with unseen_sizes(q):
        return attention(q, k, v, ranks.group, check=False, **options)


def _by_rank(mask: Tensor | None, dim: int, held: Runs, ranks: int) -> Tensor | None:
    if mask is None or mask.dim() < -dim or runs.is_simple(held, ranks):
        return mask
    if mask.shape[dim] == 1 or mask.stride(dim) == 0:
        return mask.narrow(dim, 0, 1)
    return torch.cat([own(mask, dim, held, rank) for rank in range(ranks)], dim)
