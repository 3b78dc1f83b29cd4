"""Attention within one process, for the contenders that bring none and for the limit."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

import seqweave as sw
from benchmarks.cases import Case
from seqweave.check.ulysses import Attention, sdpa


def local_attention(case: Case) -> Attention:
    """The kernel that we run ourselves. Plain SDPA would not skip what a mask excludes."""
    if case.is_sparse:
        return partial(sw.attention, group=None, **case.mask_options)
    return partial(sdpa, causal=case.causal)


def each_document(case: Case) -> Attention:
    """One plain SDPA call a document, which owes nothing to our own code."""
    lengths = [stop - start for start, stop in pairwise(case.cu_seqlens or (0, case.tokens))]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        documents = zip(*(x.split(lengths, 1) for x in (q, k, v)), strict=True)
        return torch.cat([sdpa(*document, case.causal) for document in documents], 1)

    return attend
