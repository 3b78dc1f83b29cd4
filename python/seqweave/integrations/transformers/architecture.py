"""Finds the part of a model to split, and what its modules and config show to be unfit for rows."""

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
    """The model cannot run on plain rows."""

    reason: str


def refuse(module: object, reason: str) -> NoReturn:
    refusal = Refusal(f"seqweave cannot split {type(module).__name__}: {reason}")
    refusal.reason = reason
    raise refusal


def has_language_head(model: nn.Module) -> bool:
    arguments = inspect.signature(type(model).forward).parameters
    return isinstance(model, GenerationMixin) and "labels" in arguments


def find_decoder(model: Any) -> nn.Module | None:
    """The stack of layers, with its embedding, if the model has just one for text."""
    if model.config.is_encoder_decoder:
        return None
    decoder = model.get_decoder()
    # get_decoder goes by attribute names, so it may give the output head, or the model itself.
    if not isinstance(decoder, PreTrainedModel) or has_language_head(decoder):
        decoder = next((x for x in model.children() if isinstance(x, PreTrainedModel)), model)
    arguments = inspect.signature(type(decoder).forward).parameters
    return decoder if "input_ids" in arguments and not has_language_head(decoder) else None


def find_stacks(model: Any) -> list[nn.Module]:
    """Of a model with no decoder to find: the parts that `generate` calls one by one."""
    if not model.config.is_encoder_decoder:
        return [model]
    halves = model.get_encoder(), model.get_decoder()
    return [x for x in halves if isinstance(x, PreTrainedModel) and x is not model] or [model]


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


def obstacle(decoder: Any) -> str | None:
    """Why it cannot run on plain rows, if that shows without a rehearsal."""
    config = decoder.config
    mixers = find_mixers(decoder)
    known = _LAYER_TYPES | _MIXER_TYPES if mixers else _LAYER_TYPES
    layer_types = set(getattr(config, "layer_types", None) or ()) - known
    if layer_types:
        return f"its layers of type {', '.join(sorted(layer_types))} mix tokens in their own way"
    for name, module in decoder.named_modules():
        if isinstance(module, GradientCheckpointingLayer) and length_dependent_ropes(module):
            return f"{name} has a rotary embedding of its own, which depends on the length"
    if getattr(config, "alibi", False):
        return "it uses ALiBi"
    if not takes_attention_interface(decoder):
        return "it has attention code of its own, outside transformers' AttentionInterface"
    if "position_ids" not in inspect.signature(type(decoder).forward).parameters and not mixers:
        return "it takes no position_ids"
    return None
