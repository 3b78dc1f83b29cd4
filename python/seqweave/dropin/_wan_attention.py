"""Wan's self-attention on a token shard that may end in zero padding."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqweave.attention.api import attention
from seqweave.attention.norm_rope import NormRope
from seqweave.collectives.request import place_in
from seqweave.compiling import between_graphs
from seqweave.plan.rows import consecutive
from seqweave.ranks.agreement import agree
from seqweave.torch_private import forward_hooks_on


class Positions:
    """This rank's real tokens and their rotations, once the ranks have agreed on a forward.

    It passes through the blocks in place of `freqs`. It is no tuple or dataclass, because FSDP
    would look inside those and cast the rotations to its parameter dtype.
    """

    def __init__(self, freqs: Tensor, sizes: Sequence[int], group: ProcessGroup | None) -> None:
        self.group, self.sizes = group, sizes
        rows = consecutive(sizes)[place_in(group)[0]]
        self.start, self.count = rows.start, len(rows)
        self.turns = freqs[rows.start : rows.stop]  # [s, 1 or H, D / 2]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"freqs has no {name} here, as only usp_attn_forward can read it: "
            "bind that onto the self_attn of every block"
        )


@between_graphs
def agree_on_forward(
    module: nn.Module,
    inputs: Sequence[Tensor],
    freqs: Tensor,
    group: ProcessGroup | None,
    operation: str,
    **fields: object,
) -> Positions:
    """Compare all that shapes the exchanges of `module`. The shard is the first of `inputs`."""
    x, device = inputs[0], inputs[0].device.type
    fields["autocast"] = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    fields["deterministic algorithms"] = torch.are_deterministic_algorithms_enabled()
    if torch.is_grad_enabled():
        fields["which inputs need gradients"] = [tensor.requires_grad for tensor in inputs]
        trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        fields |= {f"whether {name} needs a gradient": True for name in trained}
    return locate(x, freqs, group, operation, **fields)


@between_graphs
def locate(
    x: Tensor, freqs: Tensor, group: ProcessGroup | None, operation: str, **fields: object
) -> Positions:
    """Where the shard `x` lies among the tokens that `freqs` covers."""
    lengths = tuple(x.shape[1:2])
    if group is not None and group.size() > 1:
        fields["x, but for its tokens"] = x.dtype, x.device.type, [*x.shape[:1], *x.shape[2:]]
        fields["freqs"] = freqs.dtype, list(freqs.shape)
        lengths = sum(agree(group, operation, fields, lengths), ())
    if x.dim() != 3:
        raise ValueError(f"x must be [B, s, H * D], not {list(x.shape)}")
    if not freqs.is_complex() or freqs.dim() != 3:
        raise ValueError(
            f"freqs must be complex [S, 1 or H, D / 2], not {freqs.dtype} {list(freqs.shape)}"
        )
    total, longest = len(freqs), -(-len(freqs) // len(lengths))
    if set(lengths) == {longest}:
        lengths = tuple(len(range(total)[rows.start : rows.stop]) for rows in consecutive(lengths))
    elif sum(lengths) != total:
        raise ValueError(
            f"freqs has {total} positions, so the shards must add up to that or all be padded to "
            f"{longest} tokens, but they have {list(lengths)}"
        )
    return Positions(freqs, lengths, group)


def attend(layer: Any, x: Tensor, positions: Positions) -> Tensor:
    real = x[:, : positions.count]
    q, k, v = layer.q(real), layer.k(real), layer.v(real)
    heads = layer.num_heads, v.shape[2] // layer.num_heads
    turns, norm_q, norm_k = positions.turns, layer.norm_q, layer.norm_k
    can_fuse_rope = turns.shape[1] == 1
    fused: dict[str, Any] = {}
    if can_fuse_rope and _is_plain(norm_q) and _is_plain(norm_k) and norm_q.eps == norm_k.eps:
        fused = dict(q_weight=norm_q.weight, k_weight=norm_k.weight, eps=norm_q.eps)
    else:
        q, k = norm_q(q).to(v.dtype), norm_k(k).to(v.dtype)
    if can_fuse_rope:
        precise = torch.promote_types(v.dtype, torch.float32)
        fused |= dict(cos=turns[:, 0].real.to(precise), sin=turns[:, 0].imag.to(precise))
    else:
        q, k = (rotated(each, turns, layer.num_heads) for each in (q, k))
    output = attention(
        q.unflatten(2, heads),
        k.unflatten(2, heads),
        v.unflatten(2, heads),
        positions.group,
        qk_transform=NormRope(**fused) if fused else None,
        sizes=positions.sizes,
        check=False,
    )
    return padded(layer.o(output.flatten(2)), 1, x.shape[1])


def rotated(x: Tensor, turns: Tensor, heads: int) -> Tensor:
    """[B, s, H * D], with each pair of channels multiplied by its complex number in `turns`."""
    pairs = x.double().unflatten(2, (heads, x.shape[2] // heads // 2, 2))
    return torch.view_as_real(torch.complex(*pairs.unbind(-1)) * turns).flatten(2).to(x.dtype)


def padded(x: Tensor, dim: int, length: int, value: int = 0) -> Tensor:
    shape = list(x.shape)
    shape[dim] = length - x.shape[dim]
    if shape[dim] < 0:
        raise ValueError(f"cannot pad {x.shape[dim]} rows to {length}")
    return torch.cat([x, x.new_full(shape, value)], dim) if shape[dim] else x


def _is_plain(norm: nn.Module) -> bool:
    """Whether the weight can be read without calling `norm`.

    DiffSynth's VRAM management and offloading wrap or hook it, and fetch the weight only then.
    """
    hooked = forward_hooks_on(norm) or "forward" in vars(norm)
    stock = type(norm).__name__ == "RMSNorm" and norm.weight is not None and norm.eps is not None
    return stock and not hooked
