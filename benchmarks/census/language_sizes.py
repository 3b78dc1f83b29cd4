"""Any transformers model built tiny: its default config, with sizes shrunk by their names."""

import copy
import dataclasses
import re
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

VOCABULARY = 96
_MOST_WEIGHTS = 20_000_000
_LAYERS = 4
_DEPTH = r"(num_|n_)(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth"
# The first pattern that fits a setting's whole name gives its value, if it is a larger number.
_SIZES = {
    _DEPTH: _LAYERS,
    r".*vocab_size.*": VOCABULARY,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed(ding)?_(dim|size)|.*_embed_proj_dim": 32,
    r"(mamba_)?(num|n)_groups?|mamba_ngroups|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"indexer_kv_heads": 1,
    r".*(key_value|kv|key)_heads?": 2,
    r"mamba_(n|num)_heads": 8,
    r"moe_k|indexer_compress_ratio": 2,
    r"index(er)?_(topk|budget)": 6,
    r"num_kv_shared_layers": 0,
    r".*heads?": 4,
    r"qk_head_dim|index(er)?_head_dim": 16,
    r".*head_(dim|size)|.*_d_head|d_head|d_kv|kv_channels|rotary_dim|.*_rank": 8,
    r".*state_size|.*d_state|(mamba_)?chunk_size": 4,
    r".*_per_tok(en)?|.*top_?k(_experts)?": 2,
    r".*experts?(_num)?": 4,
    r".*window(_size)?|attention_chunk_size|local_attention|floor_scale": 5,
    r"mamba_d_ssm": 64,
    r".*(intermediate|hidden|ffn|inner|ff|mlp)(_.*)?_(size|dim).*|[dn]_(ff|inner)|dff|.*_width": 32,
}


def build(model_type: str, auto: Any = transformers.AutoModelForCausalLM) -> nn.Module:
    """In float32 and eval mode. Raises if no tiny model of this type runs."""
    default = transformers.AutoConfig.for_model(model_type)
    failure: Exception | None = None
    for grouped in True, False:
        try:
            model = _model(_shrunk(default, grouped), auto)
            with torch.no_grad():
                model(input_ids=torch.arange(3, 10)[None], use_cache=False)
            return model
        except Exception as error:
            failure = error
    assert failure is not None
    raise failure


def _model(config: Any, auto: Any) -> nn.Module:
    with torch.device("meta"):
        outline = auto.from_config(copy.deepcopy(config))
    if (
        count := sum(x.numel() for x in (*outline.parameters(), *outline.buffers()))
    ) > _MOST_WEIGHTS:
        raise MemoryError(f"it would have {count:,} weights")
    torch.manual_seed(0)
    with mock.patch("torch.empty", torch.zeros):  # Some weights are left for a checkpoint to fill.
        model: nn.Module = auto.from_config(config).float().eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # a memory so long that a lost state shows
                weight.fill_(-3)
            elif weight.is_floating_point() and (weight.dim() > 1 or not weight.any()):
                weight.normal_(std=0.15)  # Attention is far from uniform, and no gate is shut.
    return model


def _shrunk(config: Any, grouped: bool) -> Any:
    declared = {x.name: x.default for x in dataclasses.fields(config)}
    depth = getattr(config, "num_hidden_layers", None)
    lists = [x for x in vars(config).values() if isinstance(x, list) and len(x) == depth]
    kept = _one_of_each_kind(lists)
    settings: dict[str, Any] = {}
    for name in declared.keys() & vars(config).keys():
        value = vars(config)[name]
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, grouped)
        elif any(value is x for x in lists):
            settings[name] = [_size(name, value[layer], grouped) for layer in kept]
        elif re.fullmatch(r".*token_(id|index)|(pad|bos|eos|unk|mask)_index", name):
            if isinstance(value, list) or (value or 0) >= VOCABULARY:
                settings[name] = 2 if re.match("pad|bos|eos", name) else VOCABULARY - 1
        elif (size := _size(name, value, grouped)) is not value and declared[name] is not None:
            settings[name] = size
        elif re.fullmatch(r".*(key_value|kv)_heads|head_dim|.*experts(_per_tok)?|indexer_.*", name):
            settings[name] = _size(name, value or 1000, grouped)
    if "mamba_d_head" in declared:
        settings["mamba_d_head"] = "auto"
    if "expand" in declared and "num_heads" in declared:  # These heads fill the expanded width.
        settings["num_heads"] = 4 * config.expand
    if "is_decoder" in declared:
        settings["is_decoder"] = True
    return type(config)(**settings)


def _one_of_each_kind(lists: list[list[Any]]) -> list[int]:
    """The layers to keep, given the settings that have an entry for each."""
    if not lists:
        return []
    kinds = [repr([x for x in layer if isinstance(x, str)]) for layer in zip(*lists, strict=True)]
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    return sorted([*dict.fromkeys([*firsts, *range(len(kinds))])][:_LAYERS])


def _size(name: str, value: Any, grouped: bool) -> Any:
    if type(value) is not int:
        return value
    if not grouped and name.endswith("heads") and not name.startswith(("mamba", "indexer")):
        return 4
    size = next((size for names, size in _SIZES.items() if re.fullmatch(names, name)), value)
    return size if size < value else value
