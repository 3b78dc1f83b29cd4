"""The ways in which models number tokens when given no position_ids. The rehearsal picks one."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from seqweave.integrations.transformers.patch import Inputs, tokens_or_embeddings

Numbering = Callable[[nn.Module, Inputs], Tensor]


def from_zero(decoder: nn.Module, inputs: Inputs) -> Tensor:
    given = tokens_or_embeddings(inputs)
    return torch.arange(given.shape[1], device=given.device)[None]


def _over_real_tokens(decoder: nn.Module, inputs: Inputs) -> Tensor:
    """As OPT does. Its table starts at an offset, which leaves a place for padding's -1."""
    real = inputs.get("attention_mask")
    tables = (x for x in decoder.modules() if isinstance(x, nn.Embedding))
    if real is None or not any(getattr(table, "offset", 0) for table in tables):
        return from_zero(decoder, inputs)
    return real.long().cumsum(1) * real.long() - 1


def _by_the_embeddings(decoder: nn.Module, inputs: Inputs) -> Tensor:
    """As RoBERTa does."""
    source = "inputs_embeds" if inputs.get("input_ids") is None else "input_ids"
    for module in decoder.modules():
        if number := getattr(module, f"create_position_ids_from_{source}", None):
            return number(inputs[source], module.padding_idx)
    return from_zero(decoder, inputs)


NUMBERINGS: tuple[Numbering, ...] = from_zero, _over_real_tokens, _by_the_embeddings
