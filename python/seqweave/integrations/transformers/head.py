"""The language-model head: the whole batch's loss or logits, from each rank's own tokens."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from seqweave.collectives import all_reduce
from seqweave.integrations.patching import holding
from seqweave.integrations.randomness import drawing
from seqweave.integrations.transformers import liger, lone_head, rehearsal, trl_trainers
from seqweave.integrations.transformers.architecture import refuse
from seqweave.integrations.transformers.bounds import Bound
from seqweave.integrations.transformers.decoder import Decoder, HeadRequest
from seqweave.integrations.transformers.forms import converted
from seqweave.integrations.transformers.head_tiles import sum_over_tiles, tile_tokens
from seqweave.integrations.transformers.layout import TokenLayout
from seqweave.integrations.transformers.lone_head import LoneHead
from seqweave.integrations.transformers.origin import Origins, origins_of_head
from seqweave.integrations.transformers.padding import IGNORED, read_by_head, shifted_labels
from seqweave.integrations.transformers.patch import (
    Forward,
    Inputs,
    as_asked,
    refuse_cache,
    shadowing,
    tokens_or_embeddings,
)
from seqweave.integrations.transformers.private import LOSS_FUNCTION
from seqweave.sharded import Sharded, runs, whole
from seqweave.sharded.tensor import Cut, fitted, local
from seqweave.torch_private import CALL, uncompiled

_ATTRIBUTE = "_seqweave_head"

Around = Callable[[lone_head.Forward, Inputs], ModelOutput]  # calls the model's forward


@dataclass
class Scoring:
    """As a forward's `scoring`, it asks the head to leave its outputs split."""

    targets: Tensor
    options: tuple[object, ...]  # for the ranks to agree on
    in_tiles: Around  # gives "scores" for the tokens that the head runs on
    layout: TokenLayout | None = None  # the head's answer; None if it ran whole

    def own_targets(self) -> Tensor:
        return self.targets if self.layout is None else self.layout.own(self.targets, 1)


def head_of(model: object) -> "Head | None":
    return vars(model).get(_ATTRIBUTE)


@uncompiled
def restore_head(model: nn.Module) -> None:
    """Put the `Head` in front of a forward that has since taken its place."""
    if (head := head_of(model)) is not None and liger.has_displaced_head(model):
        head.replace(model, "forward", head)


def _call_with_head(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A hook would be too late, since torch looks the forward up first."""
    restore_head(model)
    return getattr(type(model), CALL)(model, *args, **kwargs)


def check_targets(targets: Tensor, inputs: Inputs) -> None:
    shape = tokens_or_embeddings(inputs).shape[:2]
    if targets.shape != shape:
        raise ValueError(f"labels must be {list(shape)}, got {list(targets.shape)}")


def cut_by_tokens(logits: Tensor) -> Cut | None:
    """Of [B, S, vocabulary], if no two ranks hold the same token."""
    if not isinstance(logits, Sharded) or (logits.dim(), logits.cut.dim) != (3, 1):
        return None
    return None if any(owner == runs.EVERY for _, owner in logits.cut.runs) else logits.cut


def _causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor:
    """transformers' loss, which would gather sharded logits."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets, count, cut = whole(shift_labels), num_items_in_batch, cut_by_tokens(logits)
    if cut is None or targets.shape != logits.shape[:2]:
        return ForCausalLMLoss(whole(logits), None, vocab_size, count, ignore_index, targets)
    count = ((targets != ignore_index).sum() if count is None else count) / cut.ranks.size
    rows, targets = local(logits).contiguous(), fitted(targets, 1, cut).contiguous()
    loss = ForCausalLMLoss(rows, None, vocab_size, count, ignore_index, targets)
    return all_reduce(loss, cut.ranks.group, op="mean", check=False)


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
        self._traits = rehearsal.HeadTraits()
        self._found = Origins([], {}, set(), set())
        self.split.set_attribute(module, _ATTRIBUTE, self)
        self.split.set_attribute(module, CALL, partial(_call_with_head, module))

    def rehearse(self) -> None:
        self._decoder.rehearse()
        self._look()
        self._choose(1)

    @uncompiled
    def _look(self) -> dict[str, str]:
        """Gives what the ranks must agree on."""
        self._found = origins_of_head(self.module, self.original, self._decoder.module)
        has_any = self._found.foreign or self._found.hooked
        return {
            "hooks or added code outside the layers": "some" if has_any else "none",
            "the head's rehearsal": self._rehearsal.verdicts(),
        }

    @uncompiled
    def _choose(self, batch: int) -> bool:
        """Tell whether the head can run on plain rows."""
        traits = self._rehearsal.finding(batch, self._found.parts)
        self._traits = rehearsal.HeadTraits() if isinstance(traits, str) else traits
        if self._found.hooked:
            return False
        if isinstance(traits, str) and not self._found.foreign:
            self._say_why(traits)
        # A keyword may ask in evaluation for a kernel that was seen only in training.
        has_kernels = any(x.has_kernels for x in self._rehearsal.findings())
        return not isinstance(traits, str) and (has_kernels or not self._found.foreign)

    def _say_why(self, reason: str) -> None:
        if self._decoder.route.traits is not None:  # Or the decoder has said it for the model.
            what = f"the head of {type(self.module).__name__}"
            self._decoder.route.notices.on_sharded_tensors(what, reason)

    @uncompiled
    def _takes_tiles(self, inputs: Inputs, takes_rows: bool = True) -> bool:
        """If not, say why, where the logits are large."""
        if takes_rows:
            reason = lone_head.obstacle(self.module, self._decoder.module) or self._traits.untiled
        elif self._found.hooked or self._found.foreign:
            reason = "its head has hooks or added code"
        else:
            reason = "its head runs on sharded tensors"
        if reason is not None and self._exceeds_a_tile(inputs):
            self._decoder.route.notices.untiled(f"the head of {type(self.module).__name__}", reason)
        return reason is None

    @uncompiled
    def _exceeds_a_tile(self, inputs: Inputs, layout: TokenLayout | None = None) -> bool:
        given = tokens_or_embeddings(inputs)
        sizes = self.split.sizes(given.shape[1]) if layout is None else layout.sizes
        batch = len(given) if layout is None else layout.samples(len(given))
        return batch * max(sizes) > tile_tokens(self.module, given.device)

    def _layout(self, inputs: Inputs, targets: Tensor | None = None) -> TokenLayout:
        return self._decoder.layout(inputs, read_by_head(self._found, inputs, targets))

    def _refuse_new_hooks(self) -> None:
        self._look()
        if self._found.hooked:
            refuse(self.module, "a hook was put on its head within its forward: add it before")

    def run(self, inputs: Inputs) -> Any:
        code = self._decoder.route.look() | self._look()
        with self.split.forward(type(self.module).__name__, inputs | code, self.module):
            return self._run_agreed(inputs)

    def _run_agreed(self, inputs: Inputs) -> Any:
        refuse_cache(inputs)
        batch, length = tokens_or_embeddings(inputs).shape[:2]
        self._decoder.route.choose(batch)
        takes_rows = self._choose(batch)
        adapters = getattr(self.module, "peft_config", {}).values()
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            refuse(self.module, "activated LoRA counts tokens from the end of the whole sequence")

        keep = inputs.get("logits_to_keep", 0)
        keeps_all = isinstance(keep, int) and keep == 0
        has_labels = inputs.get("labels") is not None
        scoring, is_short = inputs.pop("scoring", None), length < self.split.size
        is_fused = inputs.get(trl_trainers.FUSED)
        if has_labels and takes_rows and not (self._traits.loss_adds_up or is_fused):
            self._say_why("its loss is not transformers' sum over shift_labels")
            takes_rows = False
        if not takes_rows and not (is_fused and self._leaves_fused_head_alone()):
            if scoring is not None or (has_labels and not (is_fused or self.whole_logits)):
                self._takes_tiles(inputs, takes_rows=False)
            output = self._on_sharded_tensors(inputs, scoring)
        elif scoring is not None:
            scoring.layout = None if is_short else self._layout(inputs, scoring.targets)
            bound = self._bound(scoring.targets, inputs)
            request = HeadRequest(keep_split=scoring.layout, bounds=(bound,))
            output = self._run(
                inputs, request, scoring.in_tiles if self._takes_tiles(inputs) else None
            )
        elif is_fused and not is_short:
            output = self._with_fused_head(inputs | {"use_cache": False})
        elif is_short or self.whole_logits:
            output = self._run_whole(inputs)
        elif has_labels and keeps_all:
            output = self._with_loss(inputs)
        elif not has_labels and (keeps_all or self._is_shared_by_samples(keep)):
            output = self._with_logits(inputs, length, None if keeps_all else keep)
        else:  # Every rank runs the head on the few tokens that are kept.
            output = self._run_whole(inputs)
        return as_asked(output, inputs, self.module)

    def _leaves_fused_head_alone(self) -> bool:
        """TRL's head reads the output layer's weights, and never calls it."""
        layer = set(self.module.get_output_embeddings().modules())
        return layer >= {*self._found.foreign, *self._found.hooked} != set()

    @uncompiled
    def _on_sharded_tensors(self, inputs: Inputs, scoring: Scoring | None) -> Any:
        """The head gets the whole batch, and the decoder's output as a sharded tensor."""
        bounds = () if scoring is None else (self._bound(scoring.targets, inputs),)
        # TRL's kernel takes addresses.
        request = HeadRequest(as_sharded=not inputs.get(trl_trainers.FUSED), bounds=bounds)
        is_stock = self.module.loss_function is ForCausalLMLoss
        with shadowing(self.module, **{LOSS_FUNCTION: _causal_loss} if is_stock else {}):
            output = self._run(inputs, request)
        if scoring is not None:
            return output
        is_split = isinstance(output.get("logits"), Sharded)
        if is_split and inputs.get("labels") is not None and not self.whole_logits:
            output = type(output)(**{**output, "logits": None})
        return converted(output, lambda _, x: whole(x))

    def _is_shared_by_samples(self, keep: object) -> bool:
        is_row = isinstance(keep, int) or (isinstance(keep, Tensor) and keep.dim() == 1)
        return self._takes_indices and is_row

    @uncompiled  # torch 2.11 garbles a replaced named tuple at a graph break.
    def _completed(self, request: HeadRequest, inputs: Inputs, scope: ExitStack) -> HeadRequest:
        # What comes before the decoder is whole. What comes after it may still be on shards.
        draws_on_shards = request.keep_split is not None and drawing(self.module)[0]
        return request._replace(
            use_cache=inputs.get("use_cache"),
            head_inputs=None if request.as_sharded and self._found.foreign else inputs,
            on_new_hooks=self._refuse_new_hooks if request.keep_split is not None else None,
            scope=scope if draws_on_shards else None,
        )

    def _run(
        self, inputs: Inputs, request: HeadRequest, around: Around | None = None
    ) -> ModelOutput:
        with ExitStack() as scope:
            request = self._completed(request, inputs, scope)
            scope.enter_context(holding(self._decoder, "request", request))
            inputs = inputs | {"use_cache": False, "return_dict": True}
            output = self.original(**inputs) if around is None else around(self.original, inputs)
        return output

    def _run_whole(self, inputs: Inputs) -> ModelOutput:
        return self._run(inputs, HeadRequest(read=read_by_head(self._found, inputs)))

    def _run_alone(self, inputs: Inputs) -> ModelOutput:
        return self._run(inputs, HeadRequest(alone=True))

    def _with_loss(self, inputs: Inputs) -> ModelOutput:
        layout = self._layout(inputs)
        is_fused = inputs.get(liger.SKIP_LOGITS)
        if is_fused is None:
            is_fused = self._traits.is_fused
        tiles = not is_fused and self._exceeds_a_tile(inputs, layout) and self._takes_tiles(inputs)
        output = self._run_on_own_labels(inputs, layout, self._loss_in_tiles if tiles else None)
        return type(output)(**{**output, "logits": None})

    def _loss_in_tiles(self, forward: lone_head.Forward, inputs: Inputs) -> ModelOutput:
        def loss(head: lone_head.Forward, states: Tensor, targets: Tensor) -> Tensor:
            targets = targets.contiguous()
            return head(states, labels=targets, shift_labels=targets, **counted)["loss"]

        counted = {"num_items_in_batch": inputs["num_items_in_batch"]}
        most = tile_tokens(self.module, tokens_or_embeddings(inputs).device)
        head, targets = LoneHead(self.module, self._decoder.module, forward, most), inputs["labels"]
        ignored = torch.full_like(targets[:most, :1], inputs.get("ignore_index", IGNORED))
        # This loss is just the terms that need no labels, such as the experts'.
        output = head.on_first_token(inputs | {"labels": ignored, "shift_labels": ignored})
        output["loss"] = output["loss"] + sum_over_tiles(head, loss, targets)
        return output

    def _with_fused_head(self, inputs: Inputs) -> ModelOutput:
        """TRL's head gives values for each token in the place of logits."""
        layout, shifts = self._layout(inputs), inputs.get("shift_labels") is None
        for name in trl_trainers.FUSED_CANDIDATES:
            if (ids := inputs.get(name)) is not None:
                inputs[name] = layout.own(ids.roll(-1, 1) if shifts else ids, 1)
        output = self._run_on_own_labels(inputs, layout)
        for name, value in list(output.items()):
            if value.dim() >= 2:
                output[name] = layout.whole(value, 1)[:, : -1 if shifts else None]
        return output

    def _run_on_own_labels(
        self, inputs: Inputs, layout: TokenLayout, around: Around | None = None
    ) -> ModelOutput:
        """The loss is the whole batch's, and what has a row for each token is still split."""
        ignored, targets = inputs.get("ignore_index", IGNORED), shifted_labels(inputs)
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
        output = self._run(inputs | part, HeadRequest(keep_split=layout, bounds=(bound,)), around)
        liger.join_figures(output, targets != ignored, layout)
        output["loss"] = all_reduce(output["loss"], self.split.group, op="mean", check=False)
        return output

    def _bound(self, targets: Tensor, inputs: Inputs) -> Bound:
        check_targets(targets, inputs)
        classes = range(self.module.config.get_text_config().vocab_size)
        is_ignored = targets == inputs.get("ignore_index", IGNORED)
        return Bound("labels", targets.masked_fill(is_ignored, 0), classes)

    def _with_logits(self, inputs: Inputs, length: int, keep: int | Tensor | None) -> ModelOutput:
        layout = of_logits = self._layout(inputs)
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
