"""The attention and mask functions that transformers calls, and the config that selects them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from seqweave.integrations.transformers.architecture import refuse
from seqweave.integrations.transformers.indexed import IndexMask
from seqweave.integrations.transformers.masks import Mask, MaskMaker, Outline
from seqweave.integrations.transformers.patch import is_unsplit
from seqweave.integrations.transformers.private import IMPLEMENTATION
from seqweave.integrations.transformers.sight import sight_of
from seqweave.integrations.transformers.views import sees_whole
from seqweave.sharded.tensor import fitted, placed
from seqweave.torch_private import uncompiled

NAME = "seqweave"

# Models hand attention all of the forward's keywords. These do not bear on it, or are in the mask.
_IGNORED = frozenset(
    {
        "cache_position",
        "deterministic",
        "ignore_index",
        "labels",
        "logits_to_keep",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "return_predicted_tokens",
        "return_token_accuracy",
        "shift_labels",
        "skip_logits",
        "sliding_window",
        "token_type_ids",
        "use_cache",
    }
)


class ConfigView:
    """A model's config as its split layers see it: the same object, but for the attention.

    The config itself never changes, so it can be saved, and shared with other models.
    """

    def __init__(self, config: object, masks: MaskMaker) -> None:
        vars(self).update(_config=config, seqweave_masks=masks)

    @property
    def _attn_implementation(self) -> Any:
        is_stock = is_unsplit() or self.seqweave_masks.is_stock
        return getattr(self._config, IMPLEMENTATION) if is_stock else NAME

    def get_text_config(self, *args: Any, **kwargs: Any) -> Any:
        text = self._config.get_text_config(*args, **kwargs)
        return self if text is self._config else text

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_config":  # asked of a copy that is still empty
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: object) -> None:
        if not (name.startswith(IMPLEMENTATION) and value == NAME):
            setattr(self._config, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._config, name)

    def __repr__(self) -> str:
        return repr(self._config)


class OuterView(ConfigView):
    """The config of a model round the decoder. Only masks for the text config become ours."""

    @property
    def _attn_implementation(self) -> Any:
        return getattr(self._config, IMPLEMENTATION)

    @property
    def text_config(self) -> ConfigView:
        return ConfigView(self._config.text_config, self.seqweave_masks)

    def get_text_config(self, *args: Any, **kwargs: Any) -> ConfigView:
        return ConfigView(self._config.get_text_config(*args, **kwargs), self.seqweave_masks)


@uncompiled
def make_mask(
    *,
    config: ConfigView,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Mask | Outline:
    return config.seqweave_masks.make(sight_of(mask_function), attention_mask)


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
    indices: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """transformers gives [B, H, s, D] and takes [B, s, H, D]."""
    mask = attention_mask
    if not isinstance(mask, Mask):
        refuse(module, "its mask does not come from transformers' AttentionMaskInterface")
    if (
        mask.sight.unknown
    ):  # Only now, since models also build masks that none of their layers uses.
        refuse(module, f"its mask has rules of its own ({', '.join(mask.sight.unknown)})")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A rehearsal has no spans, and with those one process always goes by the mask.
    is_ambiguous = mask.sight.spans is None and bool(is_causal) != mask.sight.is_causal
    if is_ambiguous and not mask.tokens.is_rehearsal:
        refuse(
            module,
            f"it has is_causal={is_causal}, but its mask says otherwise. One process follows "
            "either, depending on its kernel and the padding",
        )
    if unknown := [name for name, x in keywords.items() if x is not None and name not in _IGNORED]:
        refuse(module, f"its attention got keywords of unknown meaning: {', '.join(unknown)}")
    options = {"scale": scaling, "dropout_p": dropout, "sinks": s_aux, "softcap": softcap}
    is_foreign = sees_whole() or query.shape[2] == mask.tokens.length
    if is_foreign and mask.tokens.layout is not None:
        if indices is not None or {query.shape[2], key.shape[2]} != {mask.tokens.length}:
            refuse(module, "added code runs its attention on other tokens than its mask is for")
        return _attend_whole(mask, query, key, value, options), None
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if indices is None and not isinstance(mask, IndexMask):
        return mask.attend(q, k, v, **options), None
    if indices is None or not isinstance(mask, IndexMask) or not mask.has_all_keys:
        refuse(module, "its indexer picks keys in a way of its own, from one rank's tokens")
    return mask.attend_to(indices, q, k, v, **options), None


@uncompiled
def _attend_whole(mask: Mask, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """For foreign code, whose tensors behave as the whole."""
    cut = mask.tokens.cut(2)
    assert cut is not None
    rows = (fitted(x, 2, cut) for x in (q, k, v))
    return placed(mask.attend(*(x.transpose(1, 2) for x in rows), **options), cut._replace(dim=1))


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
