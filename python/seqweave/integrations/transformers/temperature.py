"""Llama 4 scales each query by its index, which it counts on from the length of its cache."""

from typing import Any

import torch
from torch import Tensor, nn

from seqweave.integrations.transformers.masks import Mask
from seqweave.integrations.transformers.patch import Inputs, LayerForward
from seqweave.torch_private import uncompiled


class TunedForward(LayerForward):
    marker = Mask

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return bool(vars(module).get("attn_temperature_tuning"))

    @uncompiled
    def run_split(self, mask: Mask, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        tokens = mask.tokens
        indices = tokens.indices
        if tokens.is_rehearsal:  # Its tokens must come out the same in any order.
            indices.zero_()
        device = next(x.device for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        cache = _Offsets((indices - torch.arange(len(indices))).to(device))
        name = "cache" if "cache" in self.signature.parameters else "past_key_values"
        return self.original(*args, **kwargs | {name: cache})


class _Offsets:
    """A cache that keeps nothing. Its length, one for each token, is the other ranks' before it."""

    def __init__(self, offsets: Tensor) -> None:
        self._offsets = offsets

    def get_seq_length(self, layer: int) -> Tensor:
        return self._offsets

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values
