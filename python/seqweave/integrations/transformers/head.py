"""The language-model head: the whole batch's loss or logits, from each rank's own tokens."""

import inspect
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput

from seqweave.collectives import all_reduce
from seqweave.integrations.randomness import drawing
from seqweave.integrations.transformers import rehearsal, trl_trainers
from seqweave.integrations.transformers.architecture import refuse
from seqweave.integrations.transformers.bounds import Bound
from seqweave.integrations.transformers.decoder import Decoder, HeadRequest
from seqweave.integrations.transformers.layout import TokenLayout
from seqweave.integrations.transformers.patch import (
    Forward,
    Inputs,
    as_asked,
    holding,
    refuse_cache,
    tokens_or_embeddings,
)
from seqweave.torch_private import uncompiled

IGNORED = -100
_ATTRIBUTE = "_seqweave_head"


@dataclass
class Scoring:
    """As a forward's `scoring`, it asks the head to leave its outputs split."""

    targets: Tensor
    options: tuple[object, ...]  # for the ranks to agree on
    layout: TokenLayout | None = None  # the head's answer; None if it ran whole


def head_of(model: object) -> "Head | None":
    return vars(model).get(_ATTRIBUTE)


def check_targets(targets: Tensor, inputs: Inputs) -> None:
    shape = tokens_or_embeddings(inputs).shape[:2]
    if targets.shape != shape:
        raise ValueError(f"labels must be {list(shape)}, got {list(targets.shape)}")


class Head(Forward):
    def __init__(self, module: Any, decoder: Decoder) -> None:
        super().__init__(module, decoder.split)
        self.whole_logits = False  # return them beside the loss, as Trainer's metrics need
        self._decoder = decoder
        # Gemma 4's head takes a rank's tokens for ones that its decoder has already picked.
        takes_indices = "logits_to_keep" in inspect.signature(module.forward).parameters
        self._takes_indices = takes_indices and not decoder.trims_tokens
        script = partial(rehearsal.rehearse_head, module, decoder.module, self._run_alone)
        self._rehearsal = rehearsal.Rehearsal(module, script)
        self._loss_adds_up = False
        self.split.set_attribute(module, _ATTRIBUTE, self)

    @uncompiled
    def rehearse(self, batch: int = 1) -> None:
        self._decoder.rehearse(batch)
        self._rehearsal.update(batch, self.module.loss_function)

    def run(self, inputs: Inputs) -> Any:
        with self.split.forward(type(self.module).__name__, inputs, self.module):
            return self._run_agreed(inputs)

    def _run_agreed(self, inputs: Inputs) -> Any:
        refuse_cache(inputs)
        batch, length = tokens_or_embeddings(inputs).shape[:2]
        self.rehearse(batch)
        self._loss_adds_up = self._rehearsal.finding(batch)
        adapters = getattr(self.module, "peft_config", {}).values()
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            refuse(self.module, "activated LoRA counts tokens from the end of the whole sequence")

        keep = inputs.get("logits_to_keep", 0)
        keeps_all = isinstance(keep, int) and keep == 0
        has_labels = inputs.get("labels") is not None
        scoring, is_short = inputs.pop("scoring", None), length < self.split.size
        if scoring is not None and not is_short:
            scoring.layout = self._decoder.layout(inputs)
            bound = self._bound(scoring.targets, inputs)
            output = self._run(inputs, HeadRequest(keep_split=scoring.layout, bounds=(bound,)))
        elif inputs.get(trl_trainers.FUSED) and not is_short:
            output = self._with_fused_head(inputs | {"use_cache": False})
        elif is_short or self.whole_logits:
            output = self._run(inputs, HeadRequest())
        elif has_labels and keeps_all:
            output = self._with_loss(inputs)
        elif not has_labels and (keeps_all or self._is_shared_by_samples(keep)):
            output = self._with_logits(inputs, length, None if keeps_all else keep)
        else:  # Every rank runs the head on the few tokens that are kept.
            output = self._run(inputs, HeadRequest())
        return as_asked(output, inputs, self.module)

    def _is_shared_by_samples(self, keep: object) -> bool:
        is_row = isinstance(keep, int) or (isinstance(keep, Tensor) and keep.dim() == 1)
        return self._takes_indices and is_row

    @uncompiled  # torch 2.11 garbles a replaced named tuple at a graph break.
    def _completed(self, request: HeadRequest, inputs: Inputs, scope: ExitStack) -> HeadRequest:
        # What comes before the decoder is whole. What comes after it may still be on shards.
        draws_on_shards = request.keep_split is not None and drawing(self.module)[0]
        return request._replace(
            use_cache=inputs.get("use_cache"),
            head_inputs=inputs,
            scope=scope if draws_on_shards else None,
        )

    def _run(self, inputs: Inputs, request: HeadRequest) -> ModelOutput:
        with ExitStack() as scope:
            request = self._completed(request, inputs, scope)
            scope.enter_context(holding(self._decoder, "request", request))
            output: ModelOutput = self.original(
                **inputs | {"use_cache": False, "return_dict": True}
            )
        return output

    def _run_alone(self, inputs: Inputs) -> ModelOutput:
        return self._run(inputs, HeadRequest(alone=True))

    def _with_loss(self, inputs: Inputs) -> ModelOutput:
        if not self._loss_adds_up:
            refuse(
                self.module,
                "its loss is not transformers' cross-entropy of shift_labels over "
                "num_items_in_batch, so the ranks' parts would not add up. Leave out labels, "
                "and compute the loss from the logits",
            )
        output = self._run_on_own_labels(inputs, self._decoder.layout(inputs))
        return type(output)(**{**output, "logits": None})

    def _with_fused_head(self, inputs: Inputs) -> ModelOutput:
        """TRL's head gives values for each token in the place of logits."""
        layout, shifts = self._decoder.layout(inputs), inputs.get("shift_labels") is None
        for name in trl_trainers.FUSED_CANDIDATES:
            if (ids := inputs.get(name)) is not None:
                inputs[name] = layout.own(ids.roll(-1, 1) if shifts else ids, 1)
        output = self._run_on_own_labels(inputs, layout)
        for name, value in list(output.items()):
            if value.dim() >= 2:
                output[name] = layout.whole(value, 1)[:, : -1 if shifts else None]
        return output

    def _run_on_own_labels(self, inputs: Inputs, layout: TokenLayout) -> ModelOutput:
        """The loss is the whole batch's, and what has a row for each token is still split."""
        ignored = inputs.get("ignore_index", IGNORED)
        targets = inputs.get("shift_labels")
        if targets is None:
            targets = F.pad(inputs["labels"][..., 1:], (0, 1), value=ignored)
        bound = self._bound(targets, inputs)
        count = inputs.get("num_items_in_batch")
        if count is None:  # With no label, TRL's loss is 0 and transformers' is NaN.
            count = (targets != ignored).sum().clamp(min=1 if inputs.get(trl_trainers.FUSED) else 0)
        targets = layout.own(targets, 1)
        # A mean over ranks, not a sum, so that a term that all hold whole, such as the experts'
        # auxiliary loss, counts once.
        part = {
            "labels": targets,
            "shift_labels": targets,
            "num_items_in_batch": count / self.split.size,
        }
        output = self._run(inputs | part, HeadRequest(keep_split=layout, bounds=(bound,)))
        output["loss"] = all_reduce(output["loss"], self.split.group, op="mean", check=False)
        return output

    def _bound(self, targets: Tensor, inputs: Inputs) -> Bound:
        check_targets(targets, inputs)
        classes = range(self.module.config.get_text_config().vocab_size)
        is_ignored = targets == inputs.get("ignore_index", IGNORED)
        return Bound("labels", targets.masked_fill(is_ignored, 0), classes)

    def _with_logits(self, inputs: Inputs, length: int, keep: int | Tensor | None) -> ModelOutput:
        layout = of_logits = self._decoder.layout(inputs)
        places = None
        if keep is not None:
            every = torch.arange(length, device="cpu")
            kept, places = (every[-keep:] if isinstance(keep, int) else every[keep.cpu()]).sort()
            own, of_logits = layout.select(kept)
            inputs = inputs | {"logits_to_keep": own}
        output = self._run(inputs, HeadRequest(keep_split=layout))
        logits = of_logits.whole(output["logits"], 1)
        if places is not None and not isinstance(keep, int):
            logits = logits[:, places.argsort()]
        output["logits"] = logits
        return output
