"""Padding and packed documents, read from the whole batch before it is split."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.utils.generic import is_flash_attention_requested

from seqweave.attention.kernel_choice import installed_kernel
from seqweave.integrations.transformers.layout import TokenLayout
from seqweave.integrations.transformers.packing import Boundaries, Packing
from seqweave.integrations.transformers.patch import Inputs, tokens_or_embeddings
from seqweave.integrations.transformers.private import IMPLEMENTATION
from seqweave.sharded import SequenceGroup
from seqweave.sharded.tensor import Cut
from seqweave.torch_private import uncompiled

Attend = Callable[..., Tensor]  # as sw.attention, with the group bound
_KERNELS = {f"flash_attention_{n}": f"flash{n}" for n in (2, 3, 4)}


@dataclass(frozen=True)
class Tokens:
    """What the attention layers of one forward must know of the whole batch."""

    batch: int
    length: int
    real: Tensor | None
    boundaries: Boundaries | None
    padding: Tensor | None  # the attention_mask as it was given
    positions: Tensor | None
    attend: Attend
    layout: TokenLayout | None  # None if this rank holds them all
    is_rehearsal: bool
    group: SequenceGroup
    kernel: str | None = None  # that the model's config asks for
    origin: "tuple[Packing, Tokens] | None" = None  # the padded batch that these were packed from

    @uncompiled
    def packed(self) -> "Tokens":
        """As the layers see them, if the layout leaves padding out."""
        if self.layout is None or (packing := self.layout.packing) is None:
            return self
        real = None if self.real is None else packing.packed(self.real, 1)
        return replace(
            self,
            batch=1,
            length=packing.total,
            real=None if real is None or real.all() else real,
            boundaries=packing.documents(self.boundaries),
            layout=replace(self.layout, packing=None),
            origin=(packing, self),
        )

    @property
    def ranks(self) -> int:
        return 1 if self.layout is None else len(self.layout.sizes)

    @property
    def runs(self) -> list[range]:
        """This rank's tokens."""
        return [range(self.length)] if self.layout is None else self.layout.runs

    @property
    def indices(self) -> Tensor:
        """Of this rank's tokens, in the caller's samples."""
        own = torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in self.runs])
        return own if self.origin is None else self.origin[0].columns[own]

    def spans(self, numbers: Tensor) -> Tensor:
        """From the caller's [B, S], where each sample has numbers of its own."""
        if self.origin is None:
            return numbers
        firsts = torch.arange(len(numbers), device=numbers.device)[:, None] * (numbers.max() + 1)
        return self.origin[0].packed(torch.where(numbers < 0, -1, numbers + firsts), 1)

    def cut(self, dim: int = 1) -> Cut | None:
        return None if self.layout is None else self.layout.cut(dim, self.group)

    def whole(self, x: Tensor) -> Tensor:
        return x if self.layout is None else self.layout.whole(x, 1)

    def chunks(self, size: int) -> Boundaries | None:
        """The documents, cut again where transformers starts a chunk of attention."""
        if self.origin is not None:
            packing, padded = self.origin
            return packing.documents(padded.chunks(size))
        places = torch.arange(self.length, device="cpu").repeat(self.batch, 1)
        starts = torch.zeros_like(places, dtype=torch.bool)
        for row, edges in zip(starts, self.boundaries or (), strict=False):
            row[list(edges[:-1])] = True
        if self.padding is not None and not self.padding.all():
            places -= (self.padding.cumsum(1) == 0).sum(1, keepdim=True).cpu()
        elif self.boundaries is not None:  # Each document counts on from its first position.
            firsts = (places * starts).cummax(1).values
            places -= firsts
            if self.positions is not None and self.positions.dim() == 2:
                places += self.positions.cpu().expand_as(places).gather(1, firsts)
        return _boundaries(starts[:, 1:] | ((places // size).diff() != 0))


def read_batch(
    inputs: Inputs, takes_masks: bool, at_gaps: bool
) -> tuple[Tensor | None, Boundaries | None]:
    """Which tokens are real if some must be masked, and the documents if a sample has several."""
    batch, length = tokens_or_embeddings(inputs).shape[:2]
    real = _real_tokens(inputs.get("attention_mask"), batch, length)
    starts = _document_starts(inputs, real, batch, length, at_gaps)
    if real is not None and real.all():
        real = None
    if real is not None and not takes_masks:
        starts, real = _padding_as_documents(real, starts), None
    return real, _boundaries(starts)


def mixer_documents(inputs: Inputs) -> Boundaries | None:
    """Where states start afresh. As in one process, padding and gaps in positions are not such."""
    numbers = inputs.get("seq_idx")
    if numbers is None:
        return read_batch(inputs, takes_masks=True, at_gaps=False)[1]
    shape = tokens_or_embeddings(inputs).shape[:2]
    if numbers.shape != shape:
        raise ValueError(f"seq_idx must be {list(shape)}, got {list(numbers.shape)}")
    return _boundaries(numbers.diff() != 0)


@uncompiled
def requested_kernel(decoder: Any) -> str | None:
    """The FlashAttention that its `attn_implementation` names, if that is installed."""
    config = getattr(decoder.config, "_config", decoder.config)
    name = _KERNELS.get(getattr(config, IMPLEMENTATION))
    return name if name and installed_kernel(name) else None


def splits_at_gaps(decoder: Any, use_cache: bool | None) -> bool:
    """Whether one process would start a document wherever positions do not rise by one."""
    if use_cache is None:
        use_cache = getattr(decoder.config, "use_cache", False)
    checkpoints = getattr(decoder, "gradient_checkpointing", False) and decoder.training
    has_cache = use_cache and not (checkpoints and torch.is_grad_enabled())
    return not has_cache and not is_flash_attention_requested(decoder.config)


def _boundaries(starts: Tensor | None) -> Boundaries | None:
    if starts is None or not starts.any():
        return None
    return tuple((0, *(row.nonzero().flatten() + 1).tolist(), len(row) + 1) for row in starts.cpu())


def _real_tokens(mask: object, batch: int, length: int) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != (batch, length):
        got = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"attention_mask must be [{batch}, {length}], with 0 for padding, but is {got}. A mask "
            "that was built in advance cannot be split. Mark packed documents by position_ids or "
            "cu_seq_lens_q"
        )
    return mask.bool()


def _document_starts(
    inputs: Inputs, real: Tensor | None, batch: int, length: int, at_gaps: bool
) -> Tensor | None:
    """[B, S - 1]: whether each token but the first starts a document."""
    if inputs.get("cu_seq_lens_q") is not None or inputs.get("cu_seq_lens_k") is not None:
        return _starts_at_boundaries(inputs, batch, length)
    positions = inputs.get("position_ids")
    if positions is not None and positions.dim() == 3:
        # Multimodal RoPE has three axes, and may put the place in the text before them.
        positions = positions[0] if len(positions) == 4 else None
    if positions is None:
        return None
    steps = positions.diff().expand(batch, -1)
    if real is None and at_gaps:
        return steps != 1
    if real is None:  # A restart, which after a document of one token repeats the lowest position.
        return (steps < 0) | (positions == positions.amin(1, keepdim=True))[:, 1:]
    if ((steps <= 0).to(real.device) & real[:, 1:] & real[:, :-1]).any():
        raise ValueError(
            "position_ids mark packed documents, but with an attention_mask beside them "
            "transformers lets the documents see each other. Leave the mask out: padding with "
            "position_ids of its own and labels of -100 is just another document"
        )
    return None


def _starts_at_boundaries(inputs: Inputs, batch: int, length: int) -> Tensor:
    edges, key_edges = (
        None if inputs.get(name) is None else torch.as_tensor(inputs[name]).flatten().tolist()
        for name in ("cu_seq_lens_q", "cu_seq_lens_k")
    )
    total = batch * length
    if (
        not edges
        or key_edges not in (None, edges)
        or (edges[0], edges[-1]) != (0, total)
        or any(a > b for a, b in pairwise(edges))
        or not set(range(0, total, length)) <= set(edges)
    ):
        raise ValueError(
            f"cu_seq_lens_q must rise from 0 to the batch's {total} tokens, hold every sample's "
            f"start and equal cu_seq_lens_k, got {edges} and {key_edges}"
        )
    starts = torch.zeros(total + 1, dtype=torch.bool, device="cpu")
    starts[edges] = True
    return starts[:-1].view(batch, length)[:, 1:]


def _padding_as_documents(real: Tensor, starts: Tensor | None) -> Tensor:
    """For kernels without masks. Only the padding's own outputs differ."""
    if ((real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0] > 1).any():
        raise ValueError("this kernel takes no mask, so padding cannot lie between real tokens")
    changes = real[:, 1:] != real[:, :-1]
    return changes if starts is None else changes | starts.to(changes.device)
