"""From sharded q, k and v to one call of `sw.attention`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqweave.attention.api import attention
from seqweave.attention.kernels.base import Kernel
from seqweave.compiling import unseen_sizes
from seqweave.plan.orders import Order
from seqweave.sharded import runs
from seqweave.sharded.meter import note_attention, on_own_rows
from seqweave.sharded.proxy import Sharded
from seqweave.sharded.ranks import Cut, SequenceGroup, once, own, will_check
from seqweave.sharded.recipes import step
from seqweave.sharded.runs import EVERY, Runs
from seqweave.sharded.tensor import fitted, operand, placed, whole
from seqweave.torch_private import break_graph, is_tracing

# Options that name tokens by their place in the sequence.
_PLACING = "is_causal", "window", "cu_seqlens", "blocks"


class Layout(NamedTuple):
    """A cut in the words of `sw.attention`."""

    sizes: list[int]
    replicated: tuple[int, int]
    order: Order | None

    @staticmethod
    def of(cut: Cut) -> "Layout | None":
        held, ranks = cut.runs, cut.ranks.size
        lead, trail = [length if owner == EVERY else 0 for length, owner in (held[0], held[-1])]
        middle = held[1 if held[0][1] == EVERY else 0 : -1 if held[-1][1] == EVERY else None]
        if runs.has_copies(middle):
            return None
        owners = [owner for _, owner in middle]
        order = None if owners == sorted(owners) else Order(*zip(*middle, strict=True))
        return Layout([runs.held(middle, rank) for rank in range(ranks)], (lead, trail), order)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    knows_places: bool = False,
    **options: Any,
) -> Any:
    """As SDPA, or NotImplemented. `options` are `sw.attention`'s.

    A kernel that `knows_places` tells samples, heads and tokens apart by their indices.
    """
    q, k, v = query, key, value
    shapes = [x.shape for x in (q, k, v)]
    cuts = [x.cut for x in (q, k, v) if isinstance(x, Sharded)]
    ndim = len(shapes[0])
    if not cuts or any([len(shape) != ndim for shape in shapes]) or cuts[0].dim == ndim - 1:
        return NotImplemented
    cut = cuts[0]
    is_by_tokens = cut.dim == ndim - 2
    are_keys_whole = not isinstance(k, Sharded) and not isinstance(v, Sharded)
    options = {name: x for name, x in options.items() if x is not None}
    is_placed = knows_places or is_causal or any([name in options for name in _PLACING])
    is_alone = (are_keys_whole and not is_placed) if is_by_tokens else not knows_places
    if is_alone and not dropout_p and (ndim == 4 or not options):
        if not is_by_tokens and any([shape[cut.dim] != shapes[0][cut.dim] for shape in shapes]):
            return NotImplemented
        k, v = [fitted(x, -1 if is_by_tokens else cut.dim, cut) for x in (k, v)]
        if attn_mask is not None:
            attn_mask = fitted(attn_mask, attn_mask.ndim - ndim + cut.dim, cut)
        q = fitted(q, cut.dim, cut)
        if cut.dim == ndim - 3 and q.shape[-3] == 0:  # torch 2.11's kernel divides by the heads.
            out = q @ k.mT @ v
        elif options and q.numel() > 0:
            given = {**options, "is_causal": is_causal, "scale": scale}
            out = step(_heads_first, q, k, v, attn_mask, None, given)
        else:
            arguments = q, k, v, attn_mask, 0.0, is_causal
            with on_own_rows(0):
                out = step(
                    F.scaled_dot_product_attention, *arguments, scale=scale, enable_gqa=enable_gqa
                )
        if attn_mask is not None and attn_mask.requires_grad and out.numel() == 0:
            out = out + attn_mask.sum().to(out.dtype)  # Else this rank would skip its backward.
        note_attention(query, shapes[1][-2])
        return placed(out, cut)
    is_usual = (
        ndim in (3, 4) and shapes[0][:-3] == shapes[1][:-3] and shapes[1][:-1] == shapes[2][:-1]
    )
    if not is_by_tokens or not is_usual or shapes[0][-3] % shapes[1][-3] != 0:
        return NotImplemented
    rows, keys = _tokens_cut(q, None, cut), _tokens_cut(k, v, cut)
    if rows is None or keys is None:
        return NotImplemented
    chosen = {name: x for name, x in cut.ranks.options.items() if x is not None}
    options = chosen | options if knows_places else options | chosen  # No other kernel would do.
    options = {**options, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    out = _exchanged(q, k, v, attn_mask, rows, keys, is_placed, options)
    note_attention(query, shapes[1][-2])
    return out if isinstance(q, Sharded) else whole(out)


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
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    rows: Cut,
    keys: Cut,
    is_placed: bool,
    options: dict[str, Any],
) -> Any:
    dim, ranks = rows.dim, rows.ranks
    layouts = _layouts(rows, keys)
    is_simple = layouts is not None and layouts[0] == layouts[1] and layouts[0].order is None
    # Each rank would draw its own dropout for its copy of a row.
    keeps_order = is_simple or is_placed or (options["dropout_p"] and runs.has_copies(rows.runs))
    if keeps_order and layouts is None:
        rows, keys = [_alike(cut, rows) for cut in (rows, keys)]
        layouts = _layouts(rows, keys)
    q, k, v = fitted(q, dim, rows), fitted(k, dim, keys), fitted(v, dim, keys)
    mask = operand(mask, ranks)
    if keeps_order and layouts is not None:
        options = {**options, **layouts[0]._asdict(), "key_sizes": layouts[1].sizes}
    else:  # Only a mask knows the tokens' order, so it is put in the ranks'.
        (k, key_runs), v = once(k, dim, keys), once(v, dim, keys)[0]
        mask = _by_rank(_by_rank(mask, -2, rows.runs, ranks.size), -1, key_runs, ranks.size)
        for name, held in ("sizes", rows.runs), ("key_sizes", key_runs):
            options = {**options, name: [runs.held(held, rank) for rank in range(ranks.size)]}
    return placed(step(_heads_first, q, k, v, mask, ranks, options), rows)


def _layouts(rows: Cut, keys: Cut) -> tuple[Layout, Layout] | None:
    """If one call can describe both."""
    first, second = Layout.of(rows), Layout.of(keys)
    return None if first is None or second is None or first[1:] != second[1:] else (first, second)


def _alike(cut: Cut, rows: Cut) -> Cut:
    """A cut of the same tokens that `_layouts` takes, which keeps that of `rows` if it can."""
    length, layout = runs.total(cut.runs), Layout.of(rows)
    if layout is not None and layout[1:] == ((0, 0), None) and length == runs.total(rows.runs):
        return rows
    return cut._replace(runs=runs.tidy(runs.even(length, cut.ranks.size)))


def _heads_first(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, ranks: SequenceGroup | None, options: dict[str, Any]
) -> Tensor:
    if q.dim() == 3:
        return _heads_first(q[None], k[None], v[None], mask, ranks, options)[0]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return attention_among(ranks, q, k, v, attn_mask=mask, **options).transpose(1, 2)


def attention_among(
    ranks: SequenceGroup | None, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    """`sw.attention` on plain rows, for a rule."""
    group = None if ranks is None else ranks.group
    if not is_tracing():
        check = ranks is not None and will_check(ranks)
        with on_own_rows(0):
            return attention(q, k, v, group, check=check, **options)
    if not isinstance(options.get("kernel"), str | Kernel | Tensor | None):
        break_graph("attention with a callable kernel")
    with unseen_sizes(q):
        return attention(q, k, v, group, check=False, **options)


def _by_rank(mask: Tensor | None, dim: int, held: Runs, ranks: int) -> Tensor | None:
    if mask is None or mask.dim() < -dim or runs.is_simple(held, ranks):
        return mask
    if mask.shape[dim] == 1 or mask.stride(dim) == 0:
        return mask.narrow(dim, 0, 1)
    return torch.cat([own(mask, dim, held, rank) for rank in range(ranks)], dim)
