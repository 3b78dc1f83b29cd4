"""Indexed sparse attention: an indexer scores the keys, and each query attends to its best few.

A rank's rows meet all of the indexer's keys, which are narrow, and then all of attention's keys, a
few heads at a time. Nothing has a row for another rank's query. The model's own functions still
compact the keys and make the choice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqweave.attention.api import attention
from seqweave.integrations.transformers.masks import Mask
from seqweave.integrations.transformers.patch import Inputs, LayerForward
from seqweave.integrations.transformers.rerouting import Route, calls_among, rerouted, source_of
from seqweave.integrations.transformers.sight import Sight
from seqweave.integrations.transformers.tokens import Tokens
from seqweave.torch_private import uncompiled

_MASK_BUILDER = "create_compression_mask"


class IndexMask(Mask):
    """`counts` are transformers' masks for indexers: the whole batch's, or one for each sample."""

    def __init__(self, tokens: Tokens, counts: list[Tensor]) -> None:
        super().__init__(tokens, Sight(right=0))
        self.counts = counts
        self.has_all_keys = False

    def attend_to(self, indices: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """`indices` are [B, s, n]: each row's keys in the whole sequence, or -1."""
        if self.tokens.is_rehearsal:
            return self.attend(q, k, v, **options)
        parts = min(self.tokens.ranks, k.shape[2])
        keys, values, sinks = k.tensor_split(parts, 2), v.tensor_split(parts, 2), options["sinks"]
        heads = [x.shape[2] * q.shape[2] // k.shape[2] for x in keys]
        own_sinks = [None] * parts if sinks is None else sinks.split(heads)
        # The backward gathers again, so that no layer keeps the other ranks' keys or the mask.
        outputs = [
            checkpoint(partial(self._attend_to, indices, options), *part, use_reentrant=False)
            for part in zip(q.split(heads, 2), keys, values, own_sinks, strict=True)
        ]
        return torch.cat(outputs, 2)

    def _attend_to(
        self,
        indices: Tensor,
        options: Inputs,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        from transformers.masking_utils import build_selection_mask  # Older releases lack it.

        k, v = self.tokens.whole(torch.cat([k, v], -1)).split([k.shape[-1], v.shape[-1]], -1)
        chosen = build_selection_mask(indices, self.tokens.length)[:, None]
        options = options | {"attn_mask": chosen, "sinks": sinks}
        return attention(q, k, v, None, **options)


def _prepare(function: Route, states: Tensor, mask: IndexMask, *args: Any, **options: Any) -> Any:
    """Compacts or groups the keys of all ranks."""
    mask.has_all_keys = True
    samples = zip(mask.tokens.whole(states).chunk(len(mask.counts)), mask.counts, strict=True)
    results = [function(x, counts.to(x.device), *args, **options) for x, counts in samples]
    if isinstance(results[0], Tensor):
        return _stacked(results)
    return tuple(map(_stacked, zip(*results, strict=True)))


def _stacked(samples: Any) -> Tensor:
    """Each document takes spare places, so samples differ in length."""
    if len(samples) == 1:
        return samples[0]
    return nn.utils.rnn.pad_sequence([x[0] for x in samples], batch_first=True)


def _select(function: Route, scores: Tensor, mask: IndexMask, *args: Any, **options: Any) -> Tensor:
    """`function` takes its rows for the last ones, so it gets one run of this rank's at a time."""
    runs, length = mask.tokens.runs, mask.tokens.length
    candidates = torch.arange(scores.shape[-1], device=scores.device)
    samples = []
    for rows, counts in zip(scores.chunk(len(mask.counts)), mask.counts, strict=True):
        counts = torch.atleast_2d(counts).to(scores.device)
        # A count that leaps starts a document. A run alone would not show where its first began.
        own = counts[:, -length:]
        starts = torch.where(counts.diff()[:, -length:] > 1, own - 1, 0).cummax(1).values
        firsts = starts[..., None] // options.get("group_size", 1)
        chosen = []
        for run, part in zip(runs, rows.split([len(run) for run in runs], 1), strict=True):
            part = part.masked_fill(candidates < firsts[:, run.start : run.stop], -torch.inf)
            so_far = F.pad(counts, (0, run.stop - length)).contiguous()
            chosen.append(function(part, so_far, *args, **options))
        samples.append(torch.cat(chosen, 1))
    return torch.cat(samples)


_ROUTES: dict[str, Callable[..., Any]] = {
    "prepare_indexer_keys": _prepare,
    "prepare_compression_groups": _prepare,
    "select_indexer_tokens": _select,
    "select_compression_indices": _select,
}
_SELECTION_MASK = "build_attention_mask_from_topk"


class IndexedForward(LayerForward):
    """Of an indexer, or of the attention that follows it."""

    marker = IndexMask

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return _calls(module) is not None

    @uncompiled
    def run_split(self, mask: IndexMask, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        with rerouted(
            _calls(self.module).source, _ROUTES | {_SELECTION_MASK: lambda *_, **__: mask}
        ):
            return self.original(*args, **kwargs)


def _calls(module: nn.Module) -> Any:
    return calls_among(module, frozenset({*_ROUTES, _SELECTION_MASK}))


@contextmanager
def making_index_masks(decoder: nn.Module, tokens: Tokens) -> Iterator[None]:
    def make(function: Route, *, config: Any, inputs_embeds: Tensor, **options: Any) -> IndexMask:
        whole = inputs_embeds.new_empty(tokens.batch, tokens.length, 0)
        count = partial(function, config=config, group_size=options.get("group_size"))
        if tokens.boundaries is None:
            return IndexMask(tokens, [count(inputs_embeds=whole, attention_mask=tokens.real)])
        if tokens.real is not None:
            raise ValueError("indexed attention takes padding or packed documents, but not both")
        count = partial(count, inputs_embeds=whole[:1], attention_mask=None)
        return IndexMask(tokens, [count(cu_seq_lens_q=torch.tensor(x)) for x in tokens.boundaries])

    with rerouted(source_of(decoder), {_MASK_BUILDER: make}):
        yield
