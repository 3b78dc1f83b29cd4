"""The attention and mask functions that transformers calls, and the config that selects them."""

import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from seqweave.integrations.transformers.architecture import refuse
from seqweave.integrations.transformers.patch import is_unsplit
from seqweave.integrations.transformers.tokens import Tokens

if TYPE_CHECKING:
    from seqweave.integrations.transformers.decoder import Decoder

NAME = "seqweave"

# Models hand attention all of the forward's keywords. These do not bear on it, or are in the mask.
_IGNORED = frozenset(
    {
        "cache_position",
        "ignore_index",
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "shift_labels",
        "skip_logits",
        "sliding_window",
        "token_type_ids",
        "use_cache",
    }
)
# Tokens reads documents from the whole batch, so the rules that one shard suggests are passed over.
_DOCUMENT_RULE = "packed_sequence_mask_function"


class ConfigView:
    """A model's config as its split layers see it: the same object, but for the attention.

    The config itself never changes, so it can be saved, and shared with other models.
    """

    def __init__(self, config: object, decoder: "Decoder") -> None:
        vars(self).update(_config=config, seqweave_decoder=decoder)

    @property
    def _attn_implementation(self) -> Any:
        return self._config._attn_implementation if is_unsplit() else NAME

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_config":  # asked of a copy that is still empty
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: object) -> None:
        if not (name.startswith("_attn_implementation") and value == NAME):
            setattr(self._config, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._config, name)

    def __repr__(self) -> str:
        return repr(self._config)


class Mask:
    """Goes to the layers as their attention mask, so a checkpointed layer reruns with its own."""

    def __init__(self, tokens: Tokens, window: int | None, other_rules: list[str]) -> None:
        self.tokens = tokens
        self.window = window
        self.other_rules = other_rules  # Models also build masks that none of their layers uses.


@torch._disable_dynamo
def make_mask(*, config: ConfigView, mask_function: Callable[..., Any], **_: Any) -> Mask:
    decoder = config.seqweave_decoder
    tokens = decoder.tokens
    if tokens is None:
        raise RuntimeError("the layers of a parallelized model run only through its forward")
    rules = list(_rules(mask_function))
    if any(name == _DOCUMENT_RULE for name, _ in rules):
        decoder.masks_read_positions = True  # The rehearsal's reversed tokens show it, if so.
    windows = [free["sliding_window"] for name, free in rules if name == "sliding_window_overlay"]
    known = {"causal_mask_function", "sliding_window_overlay", _DOCUMENT_RULE}
    return Mask(
        tokens, min(windows, default=None), [name for name, _ in rules if name not in known]
    )


def _rules(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the captured values of each rule that a key must pass."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        yield repr(getattr(function, "__qualname__", function)), {}
        return
    name = function.__qualname__.partition(".")[0]
    captured = dict(inspect.getclosurevars(function).nonlocals)
    if name == "and_masks":
        for part in captured["mask_functions"]:
            yield from _rules(part)
    elif name == "remap_positions_for_packed_sequence":
        yield from _rules(captured["mask_function"])
    else:
        yield name, captured


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """transformers gives [B, H, s, D] and takes [B, s, H, D]."""
    if not isinstance(attention_mask, Mask):
        refuse(module, "its mask does not come from transformers' AttentionMaskInterface")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if attention_mask.other_rules or not is_causal:
        rules = ", ".join(attention_mask.other_rules) or "is_causal=False"
        refuse(module, f"its attention is not causal with at most a sliding window ({rules})")
    if softcap is not None:
        refuse(module, "it soft-caps the attention logits, which seqweave's attention cannot do")
    if unknown := [name for name, x in keywords.items() if x is not None and name not in _IGNORED]:
        refuse(module, f"its attention got keywords of unknown meaning: {', '.join(unknown)}")
    window = None if attention_mask.window is None else (attention_mask.window - 1, 0)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options = {"scale": scaling, "dropout_p": dropout, "window": window, "sinks": s_aux}
    return attention_mask.tokens.attend(q, k, v, **options), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
