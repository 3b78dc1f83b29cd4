"""Log-probabilities and entropy for each token, from logits that are never held whole."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.utils import ModelOutput

from seqweave.integrations.installed import unwrap
from seqweave.integrations.transformers.architecture import find_decoder, has_language_head
from seqweave.integrations.transformers.head import (
    Scoring,
    check_targets,
    cut_by_tokens,
    head_of,
    restore_head,
)
from seqweave.integrations.transformers.head_tiles import for_each_token, tile_tokens
from seqweave.integrations.transformers.lone_head import Forward, LoneHead, obstacle
from seqweave.integrations.transformers.origin import origins_of_head
from seqweave.integrations.transformers.padding import IGNORED
from seqweave.integrations.transformers.patch import (
    Inputs,
    is_unsplit,
    shadowing,
    tokens_or_embeddings,
)
from seqweave.sharded import whole
from seqweave.sharded.tensor import fitted, local, placed


class TokenScores(NamedTuple):
    """Each is [B, S], in at least float32, and 0 where the target is -100."""

    log_probs: Tensor
    entropy: Tensor


def token_scores(
    model: nn.Module,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    slice_tokens: int | None = None,
    **inputs: Any,
) -> TokenScores:
    """The log-probability of each target, and the entropy of the distribution that it came from.

    Both are differentiable. Every rank passes the same whole batch and gets the whole result, but
    forms logits only for its own tokens, a tile at a time, and again in backward.

    Args:
        model: a causal language model, parallelized or not. It may be wrapped by PEFT or DDP.
        targets: [B, S]. The logits at token t score `targets[:, t]`, so nothing is shifted.
        temperature: divides the logits, after the model's own scaling and soft-capping.
        slice_tokens: the most tokens, over all samples, whose logits are held at once. By default
            that follows from the vocabulary, as it does for `labels`.
        inputs: the forward's keywords, such as `input_ids`, `attention_mask` and `position_ids`.
    """
    inner = unwrap(model)
    if not has_language_head(inner):
        raise ValueError(f"{type(inner).__name__} has no language-model head")
    if not temperature > 0 or (slice_tokens is not None and slice_tokens < 1):
        raise ValueError(
            f"temperature and slice_tokens must be positive, got {temperature} and {slice_tokens}"
        )
    if unfit := sorted(inputs.keys() & {"labels", "shift_labels", "logits_to_keep"}):
        raise ValueError(f"token_scores takes no {unfit[0]}: set unwanted targets to {IGNORED}")
    restore_head(inner)
    # The call goes through the wrappers: DDP must see it, and prompt tuning lengthens the labels.
    with shadowing(inner, forward=_Scorer(inner, temperature, slice_tokens)):
        scores = model(**inputs, labels=targets)
    return TokenScores(*(x[:, -targets.shape[1] :] for x in scores))


class _Scorer:
    """Stands in the place of the model's forward, for one call."""

    _scoring: Scoring

    def __init__(self, model: Any, temperature: float, slice_tokens: int | None) -> None:
        self._model, self._forward = model, model.forward
        self._decoder = find_decoder(model) or model.get_decoder()
        self._temperature, self._slice_tokens = temperature, slice_tokens

    def __call__(self, *, labels: Tensor, **inputs: Any) -> tuple[Tensor, ...]:
        model, options = self._model, (self._temperature, self._slice_tokens)
        scoring = self._scoring = Scoring(labels, options, self._in_tiles)
        inputs |= {"use_cache": False, "return_dict": True}
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = False
        if head_of(model) is not None and not is_unsplit():
            output = self._forward(**inputs, scoring=scoring)
        else:
            check_targets(labels, inputs)
            found = origins_of_head(model, self._forward, self._decoder)
            # Foreign code may count the tokens that it is given.
            takes_all = found.foreign or found.hooked or obstacle(model, self._decoder)
            output = self._forward(**inputs) if takes_all else self._in_tiles(self._forward, inputs)
        scores = output.get("scores")
        if scores is None:
            scores = self._of_logits(output["logits"], scoring.own_targets())
        layout = scoring.layout
        return tuple((scores if layout is None else layout.whole(scores, 1)).unbind(-1))

    def _in_tiles(self, forward: Forward, inputs: Inputs) -> ModelOutput:
        head = LoneHead(
            self._model, self._decoder, forward, self._most(tokens_or_embeddings(inputs))
        )
        logits = head.on_first_token(inputs)["logits"]
        scores = for_each_token(head, self._of_states, self._scoring.own_targets())
        return ModelOutput(scores=scores + logits[..., :0].sum().to(scores))

    def _of_states(self, head: Forward, states: Tensor, targets: Tensor) -> Tensor:
        return self._scores(head(states)["logits"], targets)

    def _of_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        """For a head that must have all tokens at once. A rank then holds all of its logits."""
        cut = cut_by_tokens(logits)
        if cut is None:
            logits = whole(logits)
        else:
            logits, targets = local(logits), fitted(targets, 1, cut)
        rows = (x.flatten(0, 1).split(self._most(logits)) for x in (logits, targets))
        slices = [
            checkpoint(self._scores, *x, use_reentrant=False) for x in zip(*rows, strict=True)
        ]
        scores = torch.cat(slices).unflatten(0, targets.shape)
        return scores if cut is None else whole(placed(scores, cut))

    def _most(self, beside: Tensor) -> int:
        return self._slice_tokens or tile_tokens(self._model, beside.device)

    def _scores(self, logits: Tensor, targets: Tensor) -> Tensor:
        ids = targets.clamp(min=0)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        log_probs = (logits / self._temperature).log_softmax(-1)
        finite = log_probs.masked_fill(log_probs.isneginf(), 0)  # A head may rule tokens out.
        entropy = -(log_probs.exp() * finite).sum(-1)
        chosen = log_probs.gather(-1, ids[..., None].to(logits.device))[..., 0]
        is_ignored = (targets == IGNORED)[..., None].to(logits.device)
        return torch.stack([chosen, entropy], -1).masked_fill(is_ignored, 0)
