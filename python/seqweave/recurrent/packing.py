"""Several documents in one call of a kernel, for the recurrences."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqweave.attention.kernels.uploads import uploaded

Lengths = tuple[int, ...]
Pair = tuple[Tensor, Any]  # a kernel's output, and its last state or None


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    """By that name. Where `**kwargs` take it, it may well be ignored."""
    with suppress(ValueError):  # A built-in may have no signature.
        return name in inspect.signature(function).parameters
    return False


def over_documents(
    kernel: Callable[..., Any],
    mark: str,
    run: Callable[..., Pair],
    tokens: list[Tensor],
    lengths: Lengths,
) -> Pair:
    """`run(*tokens, **marks)` from a fresh state at each document, and the last one's state.

    That is one call if the kernel takes `mark`, which is "cu_seqlens" or "seq_idx".
    """
    if len(lengths) == 1:
        return run(*tokens)
    batch, device = len(tokens[0]), tokens[0].device
    if batch and has_parameter(kernel, mark):
        with suppress(ValueError):  # transformers' functions say so if they lack their package.
            if mark == "seq_idx":
                return run(*tokens, seq_idx=uploaded(_numbers(lengths, batch), device))
            edges = uploaded(_edges(lengths * batch), device)
            out, states = run(*(x.flatten(0, 1)[None] for x in tokens), cu_seqlens=edges)
            last = None if states is None else states[len(lengths) - 1 :: len(lengths)].clone()
            return out[0].unflatten(0, (batch, -1)), last
    documents = zip(*(x.split_with_sizes(lengths, 1) for x in tokens), strict=True)
    outs, states = zip(*(run(*document) for document in documents), strict=True)
    return torch.cat(outs, 1), states[-1]


class Gaps:
    """Puts `width` made-up tokens between documents, and takes them out again."""

    def __init__(self, lengths: Lengths, width: int, device: torch.device) -> None:
        self._added = width * (len(lengths) - 1)
        self._places = uploaded(_places(lengths, width), device) if self._added else None

    def opened(self, x: Tensor, dim: int, value: float = 0.0) -> Tensor:
        if self._places is None:
            return x
        shape = *x.shape[:dim], x.shape[dim] + self._added, *x.shape[dim + 1 :]
        return x.new_full(shape, value).index_copy_(dim, self._places, x)

    def closed(self, x: Tensor, dim: int) -> Tensor:
        return x if self._places is None else x.index_select(dim, self._places)


def added_to_first(out: Tensor, reads: Tensor) -> Tensor:
    """`reads` are for the first tokens of [B, s, ...]."""
    rest = out.shape[1] - reads.shape[1]
    if rest:
        reads = F.pad(reads.to(out.dtype), (0, 0) * (out.dim() - 2) + (0, rest))
    return (out + reads).to(out.dtype)


# One tensor serves all layers, and with it what a kernel has worked out from it.
@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _edges(lengths: Lengths) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], device="cpu")


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _numbers(lengths: Lengths, batch: int) -> Tensor:
    return torch.repeat_interleave(_edges(lengths).diff()).int().repeat(batch, 1)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _places(lengths: Lengths, width: int) -> Tensor:
    return torch.arange(sum(lengths), device="cpu") + width * _numbers(lengths, 1)[0]
