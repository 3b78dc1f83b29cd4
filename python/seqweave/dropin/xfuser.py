"""Stands in for what Wan 2.1 and HunyuanVideo import from xfuser.

Shapes: B batch, s this rank's tokens, T joint tokens that every rank holds, H heads, D head width.
Gradients are right when averaged over all ranks, as DDP and FSDP do.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqweave.attention.api import attention
from seqweave.dropin._sequence_group import (  # noqa: F401 (callers import them from here)
    current_group,
    form_groups,
    get_data_parallel_rank,
    get_data_parallel_world_size,
    get_sequence_parallel_rank,
    get_sequence_parallel_world_size,
    get_sp_group,
)
from seqweave.dropin._shared import refuse, start_process_group


def init_distributed_environment(
    world_size: int = -1,
    rank: int = -1,
    distributed_init_method: str = "env://",
    local_rank: int = -1,
    backend: str | None = None,
) -> None:
    """Start the process group, unless it is running."""
    start_process_group(
        backend=backend,
        local_rank=None if local_rank < 0 else local_rank,
        init_method=distributed_init_method,
        world_size=world_size,
        rank=rank,
    )


def initialize_model_parallel(
    data_parallel_degree: int = 1,
    classifier_free_guidance_degree: int = 1,
    sequence_parallel_degree: int | None = None,
    ulysses_degree: int = 1,
    ring_degree: int = 1,
    tensor_parallel_degree: int = 1,
    pipeline_parallel_degree: int = 1,
) -> None:
    """Make groups of consecutive ranks. How a group divides its work is the planner's choice."""
    name, world = "initialize_model_parallel", dist.group.WORLD
    if world is None:
        raise RuntimeError("there is no process group: call init_distributed_environment first")
    size = sequence_parallel_degree or ulysses_degree * ring_degree
    if {classifier_free_guidance_degree, tensor_parallel_degree, pipeline_parallel_degree} != {1}:
        refuse(world, name, ValueError("the guidance, tensor and pipeline degrees must be 1"))
    if size * data_parallel_degree != world.size():
        message = (
            f"a sequence degree of {size} and a data degree of {data_parallel_degree} "
            f"do not make the world of {world.size()} ranks"
        )
        refuse(world, name, ValueError(message))
    form_groups(size, name)


class xFuserLongContextAttention(nn.Module):
    """`use_pack_qkv`, `use_sync` and `attn_type` only tune xfuser, and have no effect here."""

    def __init__(
        self,
        scatter_idx: int = 2,
        gather_idx: int = 1,
        ring_impl_type: str = "basic",
        use_pack_qkv: bool = False,
        use_kv_cache: bool = False,
        use_sync: bool = False,
        attn_type: object = None,
    ) -> None:
        super().__init__()
        if (scatter_idx, gather_idx, ring_impl_type, use_kv_cache) != (2, 1, "basic", False):
            raise ValueError(
                "scatter_idx, gather_idx, ring_impl_type and use_kv_cache must keep their defaults"
            )

    def forward(
        self,
        attn: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        joint_tensor_query: Tensor | None = None,
        joint_tensor_key: Tensor | None = None,
        joint_tensor_value: Tensor | None = None,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        joint_strategy: str = "none",
    ) -> Tensor:
        """[B, s, H, D] each, and [B, T, H, D] each, to [B, s + T, H, D] in the strategy's order."""
        joint = joint_tensor_query, joint_tensor_key, joint_tensor_value
        try:
            if alibi_slopes is not None:
                raise ValueError("alibi_slopes is not supported")
            # xfuser's diagonal would end at the last key, while ours starts at the first.
            if (causal or tuple(window_size) != (-1, -1)) and query.shape[1] != key.shape[1]:
                raise ValueError("causal and window_size need as many keys as queries")
            (q, k, v), replicated = _joined((query, key, value), joint, joint_strategy)
        except Exception as error:  # whatever an odd argument raises, the peers must hear of it
            refuse(current_group(), "attention", error)
        return attention(
            q,
            k,
            v,
            current_group(),
            is_causal=causal,
            scale=softmax_scale,
            dropout_p=dropout_p,
            window=window_size,
            replicated=replicated,
        )


def _joined(
    shards: Sequence[Tensor], joint: Sequence[Tensor | None], strategy: str
) -> tuple[Sequence[Tensor], tuple[int, int]]:
    """q, k and v with their joint tokens, and how many of those lead and trail."""
    lengths = {None if x is None else x.shape[1] for x in joint}
    if lengths == {None}:
        return shards, (0, 0)
    if len(lengths) > 1:
        raise ValueError("the three joint tensors must all be given, with one number of tokens")
    if strategy not in ("front", "rear"):
        raise ValueError(f'joint_strategy must be "front" or "rear", not {strategy!r}')
    texts = cast(Sequence[Tensor], joint)
    count, is_front = texts[0].shape[1], strategy == "front"
    pairs = zip(texts, shards, strict=True) if is_front else zip(shards, texts, strict=True)
    return [torch.cat(pair, 1) for pair in pairs], (count, 0) if is_front else (0, count)
