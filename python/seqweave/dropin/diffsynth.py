"""Stands in for `xdit_context_parallel.py` of DiffSynth-Studio's Wan, and needs no xfuser.

Shapes: B batch, S all tokens, s this rank's rows, H heads, D head width, P ranks. DiffSynth pads
every shard with zeros to ceil(S / P) rows. The padding is never attended to. Gradients are right
when averaged over all ranks, as DDP and FSDP do.
"""

import contextlib
import sys
from collections.abc import Callable, Sequence
from functools import partialmethod, wraps
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqweave import collectives
from seqweave.collectives.broadcasting import broadcast
from seqweave.collectives.request import place_in
from seqweave.compiling import Arguments, Result, between_graphs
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
from seqweave.dropin._wan_attention import (
    Positions,
    agree_on_forward,
    attend,
    locate,
    padded,
    rotated,
)
from seqweave.integrations.fingerprint import fingerprints
from seqweave.ranks.agreement import agree
from seqweave.ranks.failures import guard


def initialize_usp(device_type: str | torch.device, sp_size: int | None = None) -> None:
    """Make groups of `sp_size` consecutive ranks; the rest is data parallel. All ranks call it."""
    start_process_group(torch.device(device_type))
    form_groups(dist.get_world_size() if sp_size is None else sp_size, "initialize_usp")
    _adapt_noise()


def sinusoidal_embedding_1d(dim: int, position: Tensor) -> Tensor:
    """[n, dim]: cosines, then sines. Integer positions give torch's default dtype."""
    steps = torch.arange(dim // 2, dtype=torch.float64, device=position.device)
    angles = position.double().unsqueeze(-1) * 10000 ** (-steps / (dim // 2))
    dtype = position.dtype if position.is_floating_point() else torch.get_default_dtype()
    return torch.cat([angles.cos(), angles.sin()], -1).to(dtype)


def pad_freqs(original_tensor: Tensor, target_len: int) -> Tensor:
    return padded(original_tensor, 0, target_len, value=1)


def rope_apply(x: Tensor, freqs: Tensor, num_heads: int) -> Tensor:
    """Rotate the local [B, s, H * D] by its rows of the whole complex [S, 1 or H, D/2] `freqs`."""
    return rotated(
        x, pad_freqs(locate(x, freqs, current_group(), "rope_apply").turns, x.shape[1]), num_heads
    )


def usp_attn_forward(self: nn.Module, x: Tensor, freqs: Tensor | Positions) -> Tensor:
    """A Wan `SelfAttention`'s forward on this rank's shard, padded or not."""
    if isinstance(freqs, Positions):
        return attend(self, x, freqs)
    with guard(current_group(), "usp_attn_forward"):
        positions = agree_on_forward(self, [x], freqs, current_group(), "usp_attn_forward")
        _adapt_speech_to_video()
        return attend(self, x, positions)


def _guarded(forward: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(forward)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with guard(current_group(), forward.__name__, spans_backward=True):
            return forward(*args, **kwargs)

    return call


@_guarded
def usp_dit_forward(
    self: Any,
    x: Tensor,
    timestep: Tensor,
    context: Tensor,
    clip_feature: Tensor | None = None,
    y: Tensor | None = None,
    use_gradient_checkpointing: bool = False,
    use_gradient_checkpointing_offload: bool = False,
    **kwargs: Any,
) -> Tensor:
    """A `WanModel`'s forward. Every rank passes the whole input and gets the whole output."""
    name = "usp_dit_forward"
    values = _checksums(video=x, timestep=timestep, context=context, clip=clip_feature, y=y)
    time = self.time_embedding(sinusoidal_embedding_1d(self.freq_dim, timestep).to(x.dtype))
    modulation = self.time_projection(time).unflatten(1, (6, self.dim))
    context = self.text_embedding(context)
    if self.has_image_input:
        if y is None or clip_feature is None:
            refuse(
                current_group(),
                name,
                ValueError("a model with image input needs y and clip_feature"),
            )
        x = torch.cat([x, y], 1)
        context = torch.cat([self.img_emb(clip_feature), context], 1)
    tokens, grid = _tokens_and_grid(self.patchify(x))
    if any(length > len(table) for length, table in zip(grid, self.freqs, strict=True)):
        refuse(
            current_group(),
            name,
            ValueError(f"the grid {grid} is beyond the model's rotary tables"),
        )
    freqs = _grid_freqs(self.freqs, grid, tokens.device)

    offload = self.training and use_gradient_checkpointing_offload
    recompute = offload or (self.training and use_gradient_checkpointing)
    x = get_current_chunk(tokens)
    positions = agree_on_forward(
        self,
        [x, context, modulation],
        freqs,
        current_group(),
        name,
        grid=grid,
        checkpointing=recompute,
        **values,
    )
    for block in self.blocks:
        x = _run(block, recompute, offload, x, context, modulation, positions)
    x = self.head(x, time)[:, : positions.count]
    x = collectives.all_gather(x, 1, current_group(), sizes=positions.sizes, check=False)
    return self.unpatchify(x, grid)


@_guarded
def usp_vace_forward(
    self: Any,
    x: Tensor,
    vace_context: Sequence[Tensor] | Tensor,
    context: Tensor,
    t_mod: Tensor,
    freqs: Tensor,
    use_gradient_checkpointing: bool = False,
    use_gradient_checkpointing_offload: bool = False,
) -> tuple[Tensor, ...]:
    """A `VaceWanModel`'s forward: the hints for the shard `x`, from the whole `vace_context`."""
    offload = use_gradient_checkpointing_offload
    recompute = offload or use_gradient_checkpointing
    videos = [self.vace_patch_embedding(video.unsqueeze(0)) for video in vace_context]
    positions = agree_on_forward(
        self,
        [x, context, t_mod, *videos],
        freqs,
        current_group(),
        "usp_vace_forward",
        vace_context=[list(video.shape) for video in videos],
        checkpointing=recompute,
        **_checksums(context=context, t_mod=t_mod, control=vace_context),
    )
    whole = torch.cat([padded(_tokens_and_grid(video)[0], 1, len(freqs)) for video in videos])
    hints = padded(whole.narrow(1, positions.start, positions.count), 1, x.shape[1])
    for block in self.vace_blocks:
        hints = _run(block, recompute, offload, hints, x, context, t_mod, positions)
    return hints.unbind()[:-1]


def get_current_chunk(x: Tensor, dim: int = 1) -> Tensor:
    """This rank's ceil(S / P) rows of the whole `x`, with zeros past its end."""
    rank, size = place_in(current_group())
    rows = -(-x.shape[dim] // size)
    start, stop = (min(edge * rows, x.shape[dim]) for edge in (rank, rank + 1))
    return padded(x.narrow(dim, start, stop - start), dim, rows)


def gather_all_chunks(x: Tensor, seq_len: int | None = None, dim: int = 1) -> Tensor:
    whole = get_sp_group().all_gather(x, dim)
    return whole if seq_len is None else whole.narrow(dim, 0, min(seq_len, whole.shape[dim]))


def all_to_all_4d(x: Tensor, scatter_dim: int, gather_dim: int) -> Tensor:
    return collectives.all_to_all(x, scatter_dim, gather_dim, current_group())


def is_evenly_divisible(seq_len: int) -> bool:
    return seq_len % get_sequence_parallel_world_size() == 0


@between_graphs
def _checksums(**whole: object) -> dict[str, str]:
    return fingerprints(whole) if get_sequence_parallel_world_size() > 1 else {}


def _adapt_noise() -> None:
    """With no seed, each rank of DiffSynth's pipeline would denoise its own noise."""
    try:
        pipeline = import_module("diffsynth.diffusion.base_pipeline").BasePipeline
    except ImportError:  # the functions here also serve copies of the model alone
        return
    stock = vars(pipeline)["generate_noise"]
    if not isinstance(stock, partialmethod):
        pipeline.generate_noise = partialmethod(_first_ranks_noise, stock)


def _first_ranks_noise(
    pipeline: Any, stock: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    noise = stock(pipeline, *args, **kwargs)
    is_split = getattr(pipeline, "use_unified_sequence_parallel", False)
    return broadcast(noise, current_group()) if is_split else noise


@between_graphs
def _adapt_speech_to_video() -> None:
    """DiffSynth's pipeline hands S2V's audio layers a shard, which they take for all the frames."""
    module = sys.modules.get("diffsynth.models.wan_video_dit_s2v")
    stock = vars(module.WanS2VModel)["after_transformer_block"] if module else None
    if module and not isinstance(stock, partialmethod):
        module.WanS2VModel.after_transformer_block = partialmethod(_inject_audio, stock)


def _inject_audio(
    model: Any,
    stock: Callable[..., Tensor],
    block_idx: int,
    hidden_states: Tensor,
    audio_emb_global: Tensor,
    audio_emb: Tensor,
    original_seq_len: int,
    use_unified_sequence_parallel: bool = False,
) -> Tensor:
    """Without the last argument, `original_seq_len` counts only this rank's tokens of video."""
    audio, length = (audio_emb_global, audio_emb), int(original_seq_len)
    forward = model.blocks[block_idx].self_attn.forward
    is_split = getattr(forward, "__func__", None) is usp_attn_forward
    group = current_group()
    if group is None or not is_split or block_idx not in model.audio_injector.injected_block_id:
        return stock(model, block_idx, hidden_states, *audio, length, use_unified_sequence_parallel)
    if not use_unified_sequence_parallel:
        length = sum(own for (own,) in agree(group, "after_transformer_block", {}, [length]))
    whole = stock(model, block_idx, gather_all_chunks(hidden_states).clone(), *audio, length)
    return get_current_chunk(whole)


def _tokens_and_grid(patches: Any) -> tuple[Tensor, tuple[int, ...]]:
    """`patchify` gives [B, C, f, h, w] in DiffSynth 2.1, and this very pair in older trees."""
    if isinstance(patches, Tensor):
        return patches.flatten(2).transpose(1, 2), tuple(patches.shape[2:])
    tokens, grid = patches
    return tokens, tuple(map(int, grid))


def _grid_freqs(tables: Sequence[Tensor], grid: Sequence[int], device: torch.device) -> Tensor:
    """[f * h * w, 1, D / 2]: for each token, the rows of its frame, its row and its column."""
    places = torch.cartesian_prod(*[torch.arange(length, device=device) for length in grid])
    rows = [table.to(device)[place] for table, place in zip(tables, places.T, strict=True)]
    return torch.cat(rows, 1).unsqueeze(1)


def _run(block: nn.Module, recompute: bool, offload: bool, *inputs: Any) -> Tensor:
    if not recompute:
        return block(*inputs)
    with torch.autograd.graph.save_on_cpu() if offload else contextlib.nullcontext():
        return checkpoint(block, *inputs, use_reentrant=False)
