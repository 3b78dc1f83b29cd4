"""Predicts the longest sequence that a checkpointed bf16 step fits, from a model's config."""

import re
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from json import JSONDecodeError
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from seqweave.integrations.row_tiles import most_rows
from seqweave.torch_private import tree_leaves

GIB = 2**30
USABLE = 0.9  # of a GPU. The rest is for the allocator's gaps, and for NCCL and cuDNN.
_ITEM = 2  # bytes


@dataclass(frozen=True)
class Sizes:
    """Widths are in elements a token."""

    width: int
    heads: int
    key_heads: int
    head_width: int
    inner_width: int  # of the feed-forward, over all of a token's experts
    layers: int
    attending_layers: int
    weights: int
    outer_weights: int  # of the embedding and the head

    @classmethod
    def of(cls, config: Any) -> "Sizes":
        text = config.get_text_config()
        with torch.device("meta"):
            model = _outline(config)
        configs = getattr(text, "per_layer_config", None) or [text]

        def first(*names: str) -> Any:
            """Its largest over the layers."""
            found = (tree_leaves([getattr(x, name, None) or 0 for x in configs]) for name in names)
            return next(filter(None, map(max, found)), 0)

        if not (text.num_hidden_layers and (heads := first("num_attention_heads"))):
            raise ValueError(f"it predicts only for attention, and {text.model_type} has none")
        width, layers = text.hidden_size, text.num_hidden_layers
        dense = first("intermediate_size", "ffn_dim", "n_inner") or 4 * width
        experts = first("num_experts_per_tok") * ((first("moe_intermediate_size") or dense) + width)
        kinds = getattr(text, "layer_types", None) or ["attention"] * layers
        ends = text.vocab_size * width * (1 if getattr(text, "tie_word_embeddings", False) else 2)
        return cls(
            width,
            heads,
            first("num_key_value_heads") or heads,
            first("qk_head_dim", "head_dim") or width // heads,
            max(dense, experts),
            layers,
            sum(not re.search("linear|conv|mamba|recurrent|mlp|moe", kind) for kind in kinds),
            model.num_parameters(),
            ends,
        )

    @property
    def layer_weights(self) -> float:
        return (self.weights - self.outer_weights) / self.layers


def _outline(config: Any) -> Any:
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    raise ValueError(f"{config.model_type} is not a causal language model")


@dataclass(frozen=True)
class Step:
    """One rank's memory, in bytes, for so many `rows` of its own."""

    sizes: Sizes
    ranks: int
    keeps_attention: bool
    offloads: bool

    def kept(self, rows: int) -> int:
        """By all checkpoints: inputs, and attention's outputs with their fp32 log-sum-exps."""
        x = self.sizes
        outputs = x.attending_layers * x.heads * (x.head_width * _ITEM + 4) * self.keeps_attention
        return rows * (x.layers * x.width * _ITEM + outputs)

    def peak(self, rows: int) -> float:
        """Beyond the weights and their gradients. It comes in a tile's backward, or attention's."""
        x = self.sizes
        q, kv = x.heads * x.head_width, 2 * x.key_heads * x.head_width
        # The input's gradient, q, k, v, the output's gradient, and what the checkpoint lacks.
        held = x.width + 2 * q + kv + x.width * self.offloads
        held += q * (self.offloads or not self.keeps_attention)
        # One key head over the whole sequence, its fp32 sums, and the next one's way in.
        keys = 2 * x.head_width * self.ranks * (6 if x.key_heads > self.ranks else 3)
        keys += kv * (self.ranks > x.key_heads)
        tile = min(rows, most_rows(x.width, torch.device("cuda")))
        in_tile = rows * x.width + tile * (6 * x.inner_width + 8 * x.width) + 3 * x.layer_weights
        working = rows * held + max(in_tile, rows * (q + kv + keys) + GIB)
        return working * _ITEM + (0 if self.offloads else self.kept(rows))

    def most_rows(self, room: float, host_room: float | None) -> int:
        def overflows(rows: int) -> bool:
            is_capped = self.offloads and host_room is not None and self.kept(rows) > host_room
            return is_capped or self.peak(rows) > room

        return bisect(range(1, 2**40), False, key=overflows)


def report(
    name: str, ranks: int, memory: float, bytes_per_weight: float, host_memory: float | None
) -> Iterator[str]:
    """Lines of text. Memory is one rank's, in GiB."""
    try:
        sizes = Sizes.of(AutoConfig.from_pretrained(name))
    except Exception as error:  # transformers raises many kinds for a config.
        is_unreadable = isinstance(error.__context__, JSONDecodeError | UnicodeError)
        reason = f"{error} {error.__context__ if is_unreadable else ''}"
        raise ValueError(f"{name}: {' '.join(reason.split())}") from error
    # FSDP holds the model's ends and two layers whole, and their gradients.
    gathered = 2 * _ITEM * (sizes.outer_weights + 2 * sizes.layer_weights)
    state = sizes.weights * bytes_per_weight / ranks + gathered
    if (room := memory * GIB * USABLE - state) <= 0:
        raise ValueError(f"the weights and their state alone take {state / GIB:.1f} GiB of a GPU")
    yield (
        f"{sizes.weights / 1e9:.2f} billion weights on {ranks} GPUs of {memory:.0f} GiB, "
        f"each with {room / GIB:.1f} GiB left for activations. These lengths are projections."
    )
    yield f"{'offload':9}{'keep_attention':16}{'tokens':>12}{'host GiB a rank':>17}"
    for offloads, keeps in product((False, True), (True, False)):
        step = Step(sizes, ranks, keeps, offloads)
        rows = step.most_rows(room, None if host_memory is None else host_memory * GIB)
        on_host = step.kept(rows) * offloads / GIB
        yield f"{offloads!s:9}{keeps!s:16}{rows * ranks // 1000 * 1000:12,}{on_host:17.0f}"
