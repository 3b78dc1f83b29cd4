"""Finds the part of a model to split, and refuses what its modules and config show to be unfit."""

import inspect
from typing import Any, NoReturn

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from seqweave.integrations.transformers.private import takes_attention_interface
from seqweave.integrations.transformers.scans import calls_of

_LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "indexed_attention",
    "moe",
    "mlp",
}
_MIXER_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_FIXED_ROPE_TYPES = {"default", "linear", "yarn", "llama3", "proportional"}


class Refusal(ValueError):
    """The model cannot be split."""


def refuse(module: object, reason: str) -> NoReturn:
    raise Refusal(f"seqweave cannot split {type(module).__name__}: {reason}")


def has_language_head(model: nn.Module) -> bool:
    arguments = inspect.signature(type(model).forward).parameters
    return isinstance(model, GenerationMixin) and "labels" in arguments


def find_decoder(model: Any) -> nn.Module:
    """The stack of layers, with its embedding, if nothing about it is known to be unfit."""
    if model.config.is_encoder_decoder:
        refuse(model, "it is an encoder-decoder model, not a causal language model")
    decoder = model.get_decoder()
    # get_decoder goes by attribute names, so it may give the output head, or the model itself.
    if not isinstance(decoder, PreTrainedModel) or has_language_head(decoder):
        decoder = next((x for x in model.children() if isinstance(x, PreTrainedModel)), model)
    arguments = inspect.signature(type(decoder).forward).parameters
    if "input_ids" not in arguments or has_language_head(decoder):
        refuse(model, "it has no text decoder that takes input_ids")
    if reason := _obstacle(decoder):
        refuse(model, reason)
    if "position_ids" not in arguments and not find_mixers(decoder):
        refuse(model, "it takes no position_ids, so a rank cannot tell it where its tokens stand")
    return decoder


def find_outer_models(model: nn.Module, decoder: nn.Module) -> list[nn.Module]:
    """Those that hold the decoder beside other towers."""
    return [
        part
        for part in model.modules()
        if isinstance(part, PreTrainedModel)
        and part.config.get_text_config() is not part.config
        and part is not decoder
        and decoder in part.modules()
    ]


def length_dependent_ropes(decoder: nn.Module) -> list[nn.Module]:
    """The rotary embeddings whose frequencies follow the largest position that they are given."""

    def types(module: nn.Module) -> set[str]:
        rope_type = getattr(module, "rope_type", "default")
        return set(rope_type.values()) if isinstance(rope_type, dict) else {rope_type}

    return [module for module in decoder.modules() if types(module) - _FIXED_ROPE_TYPES]


def find_mixers(decoder: nn.Module) -> list[nn.Module]:
    return [module for module in decoder.modules() if calls_of(module)]


def _obstacle(decoder: Any) -> str | None:
    config = decoder.config
    mixers = find_mixers(decoder)
    known = _LAYER_TYPES | _MIXER_TYPES if mixers else _LAYER_TYPES
    layer_types = set(getattr(config, "layer_types", None) or ()) - known
    if layer_types:
        return (
            f"it has layers of type {', '.join(sorted(layer_types))}. They mix tokens in ways "
            "of their own, which would stop at a rank's edge"
        )
    split_layers = {part for mixer in mixers for part in mixer.modules()}
    for name, module in decoder.named_modules():
        if isinstance(module, nn.RNNBase | nn.Conv1d) and module not in split_layers:
            return f"{name} is a recurrent or convolution layer, which would stop at a rank's edge"
        if isinstance(module, GradientCheckpointingLayer) and length_dependent_ropes(module):
            return f"{name} has a rotary embedding of its own, which depends on the length"
    if getattr(config, "alibi", False):
        return "it uses ALiBi"
    if not takes_attention_interface(decoder):
        return "it has attention code of its own, outside transformers' AttentionInterface"
    return None
