"""Log-probabilities and entropy for each token, from logits that are never held whole."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqweave.integrations.installed import unwrap
from seqweave.integrations.transformers.architecture import find_decoder, has_language_head
from seqweave.integrations.transformers.head import (
    IGNORED,
    Scoring,
    check_targets,
    cut_by_tokens,
    head_of,
)
from seqweave.integrations.transformers.origin import origins_of_head
from seqweave.integrations.transformers.patch import Inputs, is_unsplit, shadowing, unsplit
from seqweave.randomness import rank_stream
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
    slice_tokens: int = 1024,
    **inputs: Any,
) -> TokenScores:
    """The log-probability of each target, and the entropy of the distribution that it came from.

    Both are differentiable. Every rank passes the same whole batch and gets the whole result, but
    forms logits only for its own tokens, a slice at a time, and again in backward.

    Args:
        model: a causal language model, parallelized or not. It may be wrapped by PEFT or DDP.
        targets: [B, S]. The logits at token t score `targets[:, t]`, so nothing is shifted.
        temperature: divides the logits, after the model's own scaling and soft-capping.
        slice_tokens: the most tokens, over all samples, whose logits are held at once.
        inputs: the forward's keywords, such as `input_ids`, `attention_mask` and `position_ids`.
    """
    inner = unwrap(model)
    if not has_language_head(inner):
        raise ValueError(f"{type(inner).__name__} has no language-model head")
    if not temperature > 0 or slice_tokens < 1:
        raise ValueError(
            f"temperature and slice_tokens must be positive, got {temperature} and {slice_tokens}"
        )
    if unfit := sorted(inputs.keys() & {"labels", "shift_labels", "logits_to_keep"}):
        raise ValueError(f"token_scores takes no {unfit[0]}: set unwanted targets to {IGNORED}")
    # The call goes through the wrappers: DDP must see it, and prompt tuning lengthens the labels.
    with shadowing(inner, forward=_Scorer(inner, temperature, slice_tokens)):
        scores = model(**inputs, labels=targets)
    return TokenScores(*(x[:, -targets.shape[1] :] for x in scores))


class _Scorer:
    """A forward in two parts: the layers once, then the model's own head on each slice."""

    def __init__(self, model: Any, temperature: float, slice_tokens: int) -> None:
        self._model, self._forward = model, model.forward
        self._temperature, self._slice_tokens = temperature, slice_tokens
        self._keywords: Inputs = {"use_cache": False, "return_dict": True}
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            self._keywords["output_router_logits"] = False

    def __call__(self, *, labels: Tensor, **inputs: Any) -> tuple[Tensor, ...]:
        model, scoring = self._model, Scoring(labels, (self._temperature, self._slice_tokens))
        if head_of(model) is not None and not is_unsplit():
            inputs["scoring"] = scoring
        else:
            check_targets(labels, inputs)
            found = origins_of_head(
                model, self._forward, find_decoder(model) or model.get_decoder()
            )
            if found.foreign or found.hooked:  # Such code may count the tokens that it is given.
                return self._of_logits(self._forward(**inputs | self._keywords).logits, labels)
        backbone, output, first_logits = self._run_layers(inputs)
        if scoring.logits is not None:
            return self._of_logits(scoring.logits, labels)
        layout = scoring.layout
        targets = labels if layout is None else layout.own(labels, 1)
        sizes = [len(labels) * n for n in (labels.shape[1:] if layout is None else layout.sizes)]
        # As many slices on every rank, since FSDP may gather the head's weights for each.
        count = min(-(-max(sizes) // self._slice_tokens), min(sizes))
        score = partial(self._score, backbone, type(output))
        states = output["last_hidden_state"].flatten(0, 1).tensor_split(count)
        with nullcontext() if layout is None else rank_stream(layout.group.rank()):
            slices = [
                checkpoint(score, *pair, use_reentrant=False)
                for pair in zip(states, targets.flatten().tensor_split(count), strict=True)
            ]
        scores = torch.cat(slices).unflatten(0, targets.shape)
        # FSDP may keep the last norm with the head, and gathers both when these get a gradient.
        scores = scores + first_logits[..., :0].sum().to(scores)
        return tuple((scores if layout is None else layout.whole(scores, 1)).unbind(-1))

    def _of_logits(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """For a head that must have all tokens at once. A rank then holds all of its logits."""
        cut = cut_by_tokens(logits)
        if cut is None:
            logits = whole(logits)
        else:
            logits, targets = local(logits), fitted(targets, 1, cut)
        rows = (x.flatten(0, 1).split(self._slice_tokens) for x in (logits, targets))
        slices = [
            checkpoint(self._scores, *x, use_reentrant=False) for x in zip(*rows, strict=True)
        ]
        scores = torch.cat(slices).unflatten(0, targets.shape)
        return tuple((scores if cut is None else whole(placed(scores, cut))).unbind(-1))

    def _run_layers(self, inputs: Inputs) -> tuple[nn.Module, Any, Tensor]:
        """The module whose output the head reads, that output, and a token's logits."""
        model, outputs = self._model, []
        if "logits_to_keep" in inspect.signature(type(model).forward).parameters:
            # Given a number, Gemma 4 would drop the other tokens before its last layers.
            inputs = inputs | {"logits_to_keep": torch.tensor([0], device="cpu")}

        def record(module: nn.Module, args: object, output: Any) -> None:
            if hasattr(output, "last_hidden_state"):
                outputs.append((module, output))

        with ExitStack() as hooks:
            for module in {model.base_model, model.get_decoder()}:
                hooks.enter_context(module.register_forward_hook(record))
            logits = self._forward(**inputs | self._keywords).logits
        if not outputs:
            raise ValueError(f"{type(model).__name__} has no decoder with a last_hidden_state")
        return *outputs[-1], logits

    def _score(
        self, backbone: nn.Module, output_type: Callable[..., Any], states: Tensor, targets: Tensor
    ) -> Tensor:
        """[n, 2] for n tokens. Only the model's forward knows all that it does to its logits."""
        output, ids = output_type(last_hidden_state=states[None]), targets.clamp(min=0)
        with unsplit(), shadowing(backbone, forward=lambda *_, **__: output):
            logits = self._forward(input_ids=ids[None], **self._keywords).logits[0]
        return self._scores(logits, targets)

    def _scores(self, logits: Tensor, targets: Tensor) -> Tensor:
        ids = targets.clamp(min=0)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        log_probs = (logits / self._temperature).log_softmax(-1)
        finite = log_probs.masked_fill(log_probs.isneginf(), 0)  # A head may rule tokens out.
        entropy = -(log_probs.exp() * finite).sum(-1)
        chosen = log_probs.gather(-1, ids[:, None].to(logits.device))[:, 0]
        is_ignored = (targets == IGNORED)[:, None].to(logits.device)
        return torch.stack([chosen, entropy], -1).masked_fill(is_ignored, 0)
